//! A standby takes over by itself, and stock clients keep their connections. The clients' own
//! initiations are dropped, so only a handshake that the new gateway starts brings them back.

use std::net::TcpListener;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use wgnode_lab::client::Client;
use wgnode_lab::cluster::lan_address;
use wgnode_lab::cluster::pair::{FLOATING, Gateway, MASQUERADE, Pair, SERVER, SERVER_V6};
use wgnode_lab::traffic::{self, Connections, fetch};
use wgnode_lab::wait;

use crate::site::{NETWORK, Outcome, PATIENCE, Site, text};

fn floating() -> Value {
    json!({"floatingAddress": FLOATING, "masquerade": {"address": MASQUERADE}})
}

/// A client of the new network `vpn` that cannot start a handshake any more, and its connections.
fn connect(pair: &Pair<'_>, spec: Value) -> Result<(Client, Connections)> {
    pair.objects.add_network("vpn", spec)?;
    let client = pair.connect("vpn", "laptop")?;
    client.hold_initiations(true)?;
    let connections = Connections::open(client.host(), (&pair.server, SERVER), 4)?;
    Ok((client, connections))
}

fn assert_working(connections: &Connections) {
    assert_eq!(connections.count_working(PATIENCE), connections.sources.len());
}

fn until_only_on(gateway: &Gateway, other: &Gateway) -> Result<()> {
    wait::until(&format!("the addresses to be on {} alone", gateway.name), PATIENCE, || {
        let has =
            |one: &Gateway| anyhow::Ok([one.has_address(FLOATING)?, one.has_address(MASQUERADE)?]);
        Ok((has(gateway)? == [true; 2] && has(other)? == [false; 2]).then_some(()))
    })
}

/// Waits until the gateway's NAT has this many open flows.
fn until_flows(gateway: &Gateway, count: usize) -> Result<()> {
    wait::until(&format!("{count} flows on {}", gateway.name), PATIENCE, || {
        let flows = gateway.json("flows")?["flows"].take();
        let open = flows.as_array().into_iter().flatten().filter(|flow| flow["protocol"] == "tcp");
        Ok((open.count() == count).then_some(()))
    })
}

fn drop_between(gateway: &Gateway, other: u8, action: &str) -> Result<()> {
    gateway
        .host()
        .run(&format!("iptables {action} INPUT -s {} -j DROP", lan_address(other)))
        .map(drop)
}

#[test]
fn connections_of_both_families_outlive_an_unplugged_gateway_with_no_controller_and_its_return()
-> Outcome {
    let site = Site::new()?;
    let pair = site.pair()?;
    let masquerade = json!({"address": format!("{MASQUERADE}, fd00:30::101")});
    let spec = json!({"floatingAddress": format!("fd00:30::100,{FLOATING}"), "masquerade": masquerade, "peerCIDRv6": "fd00:8::/64"});
    let (client, mut connections) = connect(&pair, spec)?;
    connections.extend(Connections::open(client.host(), (&pair.server, SERVER_V6), 4)?);
    assert_eq!(
        [0, 7].map(|number| connections.sources[number].to_string()),
        [MASQUERADE, "fd00:30::101"]
    );

    let phone = pair.connect("vpn", "phone")?;
    phone.configure(&pair.objects.config("phone")?.replace(FLOATING, "[fd00:30::100]"))?;
    wait::until("an answer over IPv6", PATIENCE, || Ok(phone.pings(SERVER).then_some(())))?;
    phone.hold_initiations(true)?;
    connections.extend(Connections::open(phone.host(), (&pair.server, SERVER), 2)?);
    let [holder, standby] = pair.until_ready_to_fail("vpn")?;
    drop(Connections::open(client.host(), (&pair.server, SERVER), 3)?);
    until_flows(standby, 10)?;

    standby.host().sysctl("net.netfilter.nf_conntrack_tcp_loose", "0")?;
    pair.controller.signal(Signal::SIGSTOP)?;
    pair.plug(holder, false)?;
    assert_working(&connections);
    pair.controller.signal(Signal::SIGCONT)?;
    pair.objects.until(NETWORK, "vpn", |network| network["status"]["gateway"] == standby.name)?;

    pair.plug(holder, true)?;
    until_only_on(standby, holder)?;
    assert_working(&connections);
    assert_eq!(pair.until_ready_to_fail("vpn")?[0].name, standby.name);
    Ok(())
}

#[test]
fn behind_a_service_a_client_is_woken_by_its_next_packet_and_a_cluster_ip_keeps_its_endpoint()
-> Outcome {
    let site = Site::new()?;
    let (pair, (_proxy, mut spec)) = (site.pair()?, site.entrance()?);
    spec["masquerade"] = json!({"address": MASQUERADE});
    let (client, mut connections) = connect(&pair, spec)?;
    let [holder, standby] = pair.until_ready_to_fail("vpn")?;

    // Each gateway's kube-proxy would pick an endpoint of its own.
    let listener = pair.server.enter(|| Ok(TcpListener::bind((SERVER, 8080))?))?;
    for (gateway, port) in [(holder, 8080), (standby, 8081)] {
        gateway.host().run(&format!(
            "iptables -t nat -A PREROUTING -d 10.31.0.9 -p tcp -j DNAT --to {SERVER}:{port}"
        ))?;
    }
    connections.extend(Connections::by_way_of(
        client.host(),
        "10.31.0.9:80".parse()?,
        &listener,
        2,
    )?);
    until_flows(standby, 6)?;

    let _sending = traffic::GapProbe::start(client.host(), SERVER)?;
    pair.plug(holder, false)?;
    assert_working(&connections);
    Ok(())
}

#[test]
fn a_planned_move_a_drain_and_a_lost_label_keep_the_connections() -> Outcome {
    let site = Site::new()?;
    let pair = site.pair()?;
    let (_client, connections) = connect(&pair, floating())?;
    let [first, second] = pair.until_ready_to_fail("vpn")?;
    let moved_to = |to: &Gateway, from: &Gateway| {
        until_only_on(to, from)?;
        assert_working(&connections);
        anyhow::Ok(())
    };
    until_flows(second, 4)?;
    let refusal = site.wgnode("failover vpn --to three").unwrap_err().to_string();
    assert!(refusal.contains("is no gateway that serves it"), "{refusal}");
    assert_eq!(
        site.wgnode("failover vpn")?,
        format!("Wireguard default/vpn has moved from {} to {}\n", first.name, second.name)
    );
    moved_to(second, first)?;

    site.kubectl(&format!("cordon {}", second.name))?;
    moved_to(first, second)?;

    pair.until_ready_to_fail("vpn")?;
    pair.controller.signal(Signal::SIGSTOP)?;
    site.kubectl(&format!("label node {} vpn.wireguard-operator.io/gateway-", first.name))?;
    Ok(moved_to(second, first)?)
}

#[test]
fn a_paused_agent_is_waited_out_and_takes_nothing_back_when_it_resumes() -> Outcome {
    let site = Site::new()?;
    let pair = site.pair()?;
    let (_client, connections) = connect(&pair, floating())?;
    let [holder, standby] = pair.until_ready_to_fail("vpn")?;
    until_flows(standby, 4)?;
    pair.controller.signal(Signal::SIGSTOP)?;
    holder.agent.signal(Signal::SIGSTOP)?;
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(pair.holder("vpn")?, holder.name, "its node still answers");

    wait::until("the standby to take the address", PATIENCE, || {
        Ok(standby.has_address(FLOATING)?.then_some(()))
    })?;
    until_only_on(standby, holder)?;
    holder.agent.signal(Signal::SIGCONT)?;
    assert_eq!(pair.until_ready_to_fail("vpn")?[0].name, standby.name);
    assert!(!holder.has_address(FLOATING)?);
    assert_working(&connections);
    Ok(())
}

#[test]
fn with_no_api_server_the_holder_serves_on_and_cut_off_alone_it_lets_go() -> Outcome {
    let site = Site::new()?;
    let (pair, control) = (site.pair()?, &site.plane().control);
    let (_client, connections) = connect(&pair, floating())?;
    let [holder, standby] = pair.until_ready_to_fail("vpn")?;
    until_flows(standby, 4)?;
    control.stop_api_server()?;
    drop_between(holder, standby.last_octet, "-A")?;
    drop_between(standby, holder.last_octet, "-A")?;
    std::thread::sleep(Duration::from_secs(9));
    until_only_on(holder, standby)?;
    assert_working(&connections);

    drop_between(holder, 1, "-A")?;
    control.start_api_server()?;
    until_only_on(standby, holder)?;
    assert_working(&connections);
    Ok(())
}

#[test]
fn a_gateway_without_heartbeats_fails_over_slowly_and_doctor_says_why() -> Outcome {
    let site = Site::new()?;
    let mut pair = site.pair()?;
    pair.gateways[1].host().run("iptables -A INPUT -p udp --dport 9587 -j DROP")?;
    pair.gateways[1].restart_with(&[])?;
    let _client = connect(&pair, floating())?;
    let [one, two] = &pair.gateways;
    site.wgnode("failover vpn --to one")?;
    wait::until("doctor's warning", PATIENCE, || {
        let findings = two.json("doctor")?.to_string();
        Ok(findings.contains("no heartbeat of one has ever arrived").then_some(()))
    })?;
    pair.plug(one, false)?;
    pair.until_held_by("vpn", two)?;
    assert_eq!(
        two.json("status")?["gateways"][0]["failover"]["takeovers"],
        0,
        "the controller did it"
    );
    Ok(wait::until("the address", PATIENCE, || Ok(two.has_address(FLOATING)?.then_some(())))?)
}

#[test]
fn no_peer_reaches_the_port_and_what_others_send_there_is_dropped_and_counted() -> Outcome {
    let site = Site::new()?;
    let pair = site.pair()?;
    let (client, connections) = connect(&pair, floating())?;
    let [holder, standby] = pair.until_ready_to_fail("vpn")?;
    for gateway in [holder, standby] {
        let address = lan_address(gateway.last_octet);
        client.host().run(&format!("ip route add {address} dev {}", client.device()))?;
        assert!(traffic::tcp(client.host(), (address, 9586)).is_ok(), "another port is open");
        traffic::udp(client.host(), 0, (address, 9587))?.send(b"heartbeat")?;
        assert_eq!(
            holder.json(&format!("trace laptop {address}:9587"))?["reason"],
            "closed_address"
        );
    }
    wait::until("both drops", PATIENCE, || {
        Ok((holder.json("status")?["gateways"][0]["drops"]["closed_address"] == 2).then_some(()))
    })?;

    // The server gets a copy of the holder's heartbeats.
    let tap = pair.server.enter(|| Ok(std::net::UdpSocket::bind("0.0.0.0:9587")?))?;
    tap.set_read_timeout(Some(PATIENCE))?;
    let (own, copy_to) = (lan_address(standby.last_octet), lan_address(23));
    pair.server.add_address("lo", &format!("{own}/32"))?;
    pair.server.sysctl("net.ipv4.conf.all.arp_ignore", "1")?;
    pair.server.sysctl("net.ipv4.conf.all.arp_announce", "2")?;
    holder.host().run(&format!(
        "iptables -t mangle -A OUTPUT -p udp --dport 9587 -j TEE --gateway {copy_to}"
    ))?;
    let mut genuine = vec![0; 1500];
    let length = tap.recv(&mut genuine)?;
    genuine.truncate(length);
    let mut forged = genuine.clone();
    forged[length - 1] ^= 1;
    let socket = traffic::udp(&pair.nat, 0, (own, 9587))?;
    for datagram in [&genuine, &forged, &genuine[..9]] {
        socket.send(datagram)?;
    }
    wait::until("the counters", PATIENCE, || {
        let metrics = fetch(standby.host(), "http://127.0.0.1:9586/metrics")?;
        let is_counted = |reason| {
            metrics.contains(&format!("wgnode_failover_dropped_total{{reason=\"{reason}\"}} 1\n"))
        };
        Ok(["replayed", "forged", "malformed"].into_iter().all(is_counted).then_some(()))
    })?;
    assert_eq!(text(&pair.lease("vpn")?["spec"]["holderIdentity"]), holder.name);
    assert_working(&connections);
    Ok(())
}
