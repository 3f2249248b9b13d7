//! `WireguardPolicy`, and the replies that need no rule.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::client::Client;
use wgnode_lab::manifest::{labelled_peer, network, policy};
use wgnode_lab::policy_model::{Model, Packet, Protocol, SERVICE, addresses};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, Servers, WHO, echo, exchange, patience, udp};
use wgnode_tests::{add_service, refusal, until_direct};

const TO_PRINTERS: &str = "{action: Accept, to: {peers: {matchLabels: {role: printer}}}}";
const EPHEMERAL: u16 = 50_000;

fn is_answered(client: &Client, Packet { to, protocol, port }: Packet) -> bool {
    let to = SocketAddr::new(to, port);
    match protocol {
        Protocol::Tcp => {
            client.host().enter(|| Ok(TcpStream::connect_timeout(&to, patience())?)).is_ok()
        }
        Protocol::Udp => {
            udp(client.host(), 0, to).is_ok_and(|socket| exchange(&socket, b"x").is_ok())
        }
        _ => client.pings(to.ip()),
    }
}

fn receives(socket: &UdpSocket) -> bool {
    socket.recv(&mut [0; 64]).is_ok()
}

#[test]
fn real_packets_get_the_verdicts_of_a_plain_interpreter() -> Result<()> {
    let site = Site::start(&Model::random(0, 3).manifest())?;
    add_service(&site, &SERVICE.to_string())?;
    let clients = ["p0", "p1", "p2"].map(|name| site.connect(name).unwrap());
    let _servers = clients.each_ref().map(|client| Servers::start(client.host()).unwrap());
    assert!(clients.iter().all(|client| client.pings("10.8.0.1")));
    let kinds =
        [(Protocol::Tcp, ECHO), (Protocol::Udp, ECHO), (Protocol::Udp, WHO), (Protocol::Icmp, 0)];
    let hosts = SERVER.into_iter().chain([SERVICE.into()]).map(|to| (None, to));
    let peers = (0..3).flat_map(|peer| addresses(peer).map(|to| (Some(peer), to)));
    let destinations: Vec<(Option<usize>, IpAddr)> = hosts.chain(peers).collect();

    // An emulated kernel has time for fewer.
    let seeds = if patience() > Duration::from_secs(2) { 1..3 } else { 1..9 };
    let mut stateful_replies = 0;
    for model in seeds.map(|seed| Model::random(seed, 3)) {
        site.wgnode.reload("vpn.yaml", &model.manifest())?;
        let mut closed = Vec::new();
        for (sender, client) in clients.iter().enumerate() {
            for &(receiver, to) in destinations.iter().filter(|(peer, _)| *peer != Some(sender)) {
                for (protocol, port) in kinds {
                    let packet = Packet { to, protocol, port };
                    let reply = Packet {
                        to: addresses(sender)[usize::from(to.is_ipv6())],
                        protocol,
                        port: EPHEMERAL,
                    };
                    if model.may_open(sender, packet)
                        && receiver.is_none_or(|peer| model.may_reply(peer, reply))
                    {
                        assert!(
                            is_answered(client, packet),
                            "p{sender}, {packet:?}:\n{}",
                            model.manifest()
                        );
                        stateful_replies +=
                            usize::from(receiver.is_some_and(|peer| !model.may_open(peer, reply)));
                    } else {
                        closed.push((sender, packet));
                    }
                }
            }
        }
        // Some of these end only with a timeout.
        std::thread::scope(|scope| {
            for (sender, packet) in closed {
                let (client, model) = (&clients[sender], &model);
                scope.spawn(move || {
                    assert!(
                        !is_answered(client, packet),
                        "p{sender}, {packet:?}:\n{}",
                        model.manifest()
                    )
                });
            }
        });
    }
    assert!(stateful_replies > 0);
    Ok(())
}

#[test]
fn replies_need_no_rule_open_nothing_and_end_with_the_openers_access() -> Result<()> {
    // The first network has the pool, so `vpn` gets an alias.
    let manifest = |default: &str, team: &str| {
        network("first", "")
            + &site::network(&format!("defaultAction: {default}"))
            + &labelled_peer("ann", &format!("team: {team}"), "")
            + &labelled_peer("printer", "role: printer", "")
            + &policy("office", "matchLabels: {team: office}", TO_PRINTERS)
    };
    let site = Site::start(&manifest("Accept", "office"))?;
    site.watch_forwarding()?;
    let (ann, printer) = (site.connect("ann")?, site.connect("printer")?);
    let _servers = (Servers::start(ann.host())?, Servers::start(printer.host())?);
    assert!(ann.pings("10.8.0.1") && printer.pings("10.8.0.1"));
    let (anns, printers) = (ann.addresses(), printer.addresses());
    let earlier = traffic::tcp(ann.host(), (printers[0], ECHO))?;
    let backwards = udp(printer.host(), 0, (anns[0], ECHO))?;
    exchange(&backwards, b"x")?;

    site.wgnode.reload("vpn.yaml", &manifest("Reject", "office"))?;
    echo(&earlier)?;
    assert_eq!(exchange(&backwards, b"x").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    for (own, to) in anns.iter().zip(printers) {
        assert!(ann.pings(to) && !printer.pings(own));
        assert_eq!(
            exchange(&udp(ann.host(), 0, (*to, ECHO))?, &[7; 4000])?,
            [7; 4000],
            "in fragments"
        );
        assert_eq!(
            exchange(&udp(ann.host(), 0, (*to, 9))?, b"x").unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        assert_eq!(
            refusal(traffic::tcp(printer.host(), (*own, ECHO))),
            Some(ErrorKind::ConnectionRefused)
        );
    }
    assert_eq!(
        site.wgnode.drops("ann", "policy")?,
        0,
        "the closed port's error was the printer's own"
    );

    let (asking, answering) =
        (udp(ann.host(), 4000, (printers[0], 5000))?, udp(printer.host(), 5000, (anns[0], 4000))?);
    until_direct(&site, 4000, || {
        asking.send(b"x")?;
        assert!(receives(&answering));
        answering.send(b"x")?;
        assert!(receives(&asking));
        Ok(())
    })?;
    site.wgnode.reload("vpn.yaml", &manifest("Reject", "left"))?;
    answering.send(b"x")?;
    assert!(!receives(&asking));
    asking.send(b"x")?;
    assert!(!receives(&answering));
    Ok(())
}

#[test]
fn a_host_may_connect_to_a_closed_peer_and_its_answers_do_not_keep_a_revoked_flow_open()
-> Result<()> {
    let manifest = |rules: &str| {
        site::network("defaultAction: Reject, masquerade: {enabled: false}")
            + &labelled_peer("ann", "", "")
            + &policy("all", "", rules)
    };
    let site = Site::start(&manifest("{action: Accept, to: {port: 5000}}"))?;
    site.server.run("ip route add 10.8.0.0/24 via 192.0.2.1")?;
    let ann = site.connect("ann")?;
    let (own, _servers) = (ann.addresses()[0], Servers::start(ann.host())?);
    let (asking, answering) =
        (udp(ann.host(), 4000, (SERVER[0], 5000))?, udp(&site.server, 5000, (own, 4000))?);
    asking.send(b"x")?;
    assert!(receives(&answering));
    answering.send(b"x")?;
    assert!(receives(&asking));

    site.wgnode.reload("vpn.yaml", &manifest(""))?;
    answering.send(b"x")?;
    assert!(!receives(&asking));
    asking.send(b"x")?;
    assert!(!receives(&answering));
    for host in [&site.server, &site.gateway] {
        echo(&traffic::tcp(host, (own, ECHO))?)?;
        assert_eq!(exchange(&udp(host, 0, (own, ECHO))?, b"x")?, b"x");
    }
    Ok(())
}
