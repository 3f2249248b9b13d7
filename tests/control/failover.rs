//! Two gateways behind a real kube-proxy, and a stock client that keeps its config.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use wgnode_lab::client::Client;
use wgnode_lab::process::Daemon;
use wgnode_lab::traffic::fetch;

use crate::site::*;

/// The controller and kube-proxy, the active gateway `one`, the standby `two`, and the client.
fn pair(site: &Site) -> Result<([Daemon; 2], [Gateway; 2], Client)> {
    let (objects, controller, (proxy, spec)) =
        (site.objects("default"), site.controller()?, site.entrance()?);
    let first = site.gateway("one")?;
    objects.add_network("vpn", spec)?;
    let client = site.connect("laptop", json!({}))?;
    site.settle()?;
    let (audit, second) = (site.audit(), site.gateway("two")?);
    assert_eq!(
        writes_after_a_pause(&audit)?,
        [],
        "a gateway that joins writes its Lease, and no more"
    );
    // A standby may take over only after it has renewed its Lease steadily for a while.
    std::thread::sleep(Duration::from_secs(2));
    Ok(([controller, proxy], [first, second], client))
}

fn until_led_to(site: &Site, node: &str) -> Result<()> {
    let is_there = |slice: &serde_json::Value| {
        slice["endpoints"][0]["nodeName"] == node && slice["endpoints"][1].is_null()
    };
    site.objects("default").until("EndpointSlice", "vpn-svc-ipv4", is_there).map(drop)
}

fn exports_the_peer(gateway: &Gateway) -> Result<bool> {
    Ok(fetch(gateway.host(), "http://127.0.0.1:9586/metrics")?.contains(r#"peer_name="laptop""#))
}

#[test]
fn clients_move_to_the_standby_when_their_gateway_is_cut_off_and_do_not_move_back() -> Outcome {
    let site = Site::new()?;
    let (_daemons, [first, second], client) = pair(&site)?;
    assert_eq!([exports_the_peer(&first)?, exports_the_peer(&second)?], [true, false]);
    until_pings(&client, SERVER)?;

    first.host().run("iptables -A INPUT -i eth0 -j DROP")?;
    first.host().run("iptables -A OUTPUT -o eth0 -j DROP")?;
    let started = Instant::now();
    until_led_to(&site, "two")?;
    println!("the slice named the standby after {:.1?}", started.elapsed());
    until_pings(&client, SERVER)?;
    println!("the client worked again after {:.1?}", started.elapsed());
    let events = site.objects("default").list("Event")?;
    let moves = events.iter().filter(|event| event["reason"] == "GatewayChanged");
    assert_eq!(
        moves.map(|event| &event["message"]).collect::<Vec<_>>(),
        ["its clients are now sent to two, and no longer to one"]
    );

    first.host().run("iptables -F")?;
    first.agent.wait_for("ending its sessions here", PATIENCE * 2)?;
    site.settle()?;
    until_led_to(&site, "two")?;
    assert!(first.json("status")?["gateways"][0]["networks"][0]["peers"][0]["endpoint"].is_null());
    assert_eq!([exports_the_peer(&first)?, exports_the_peer(&second)?], [false, true]);
    Ok(())
}

#[test]
fn an_outage_of_the_api_server_and_a_restart_of_the_agent_cause_no_failover() -> Outcome {
    let site = Site::new()?;
    let (_daemons, [mut first, _second], client) = pair(&site)?;
    let slice = || site.objects("default").get("EndpointSlice", "vpn-svc-ipv4");
    let (before, control, longer_than_a_lease) =
        (slice()?, &site.plane().control, Duration::from_secs(9));

    control.stop_api_server()?;
    std::thread::sleep(longer_than_a_lease);
    assert!(client.pings(SERVER));
    control.start_api_server()?;
    site.connect("later", json!({}))?;

    first.agent.terminate()?;
    std::thread::sleep(longer_than_a_lease);
    first.restart()?;
    site.settle()?;
    assert_eq!(slice()?, before);
    Ok(())
}

/// As when one of several API servers loses power.
#[test]
fn connections_that_die_silently_cause_no_failover() -> Outcome {
    let site = Site::new()?;
    let (_daemons, [first, _second], _client) = pair(&site)?;
    let slice = || site.objects("default").get("EndpointSlice", "vpn-svc-ipv4");
    let (before, sockets) = (slice()?, first.host().run("ss -Htn state established")?);
    let own_ends = sockets.lines().filter_map(|line| line.split_whitespace().nth(2));
    let ports: Vec<_> = own_ends.filter_map(|end| end.rsplit(':').next()).collect();
    assert!(!ports.is_empty());
    for port in ports {
        first.host().run(&format!("iptables -A OUTPUT -p tcp --sport {port} -j DROP"))?;
    }
    std::thread::sleep(Duration::from_secs(9));
    assert_eq!(slice()?, before);
    Ok(())
}

#[test]
fn a_node_that_loses_its_label_serves_until_it_has_handed_over() -> Outcome {
    let site = Site::new()?;
    let ([controller, _proxy], [first, _second], client) = pair(&site)?;
    let has_device = || anyhow::Ok(first.host().run("ip link")?.contains("wgn"));
    controller.signal(nix::sys::signal::Signal::SIGSTOP)?;
    site.kubectl("label node one vpn.wireguard-operator.io/gateway-")?;
    site.objects(INSTALL).until_gone("Lease", "gateway-one")?;
    std::thread::sleep(Duration::from_secs(3));
    assert!(has_device()? && client.pings(SERVER));

    controller.signal(nix::sys::signal::Signal::SIGCONT)?;
    until_led_to(&site, "two")?;
    first.agent.wait_for("no longer a gateway", PATIENCE)?;
    assert!(!has_device()?);
    Ok(until_pings(&client, SERVER)?)
}

#[test]
fn only_an_agent_whose_pod_is_being_replaced_asks_for_time() -> Outcome {
    let site = Site::new()?;
    let mut gateway = site.gateway("one")?;
    site.plane().control.apply(
        "{apiVersion: v1, kind: Pod, metadata: {name: agent, namespace: wgnode-system},
          spec: {nodeName: one, serviceAccountName: wgnode-agent, containers: [{name: a, image: a}]}}",
    )?;
    let (leases, duration) = (site.objects(INSTALL), "/spec/leaseDurationSeconds");
    for (is_replaced, seconds) in [(false, 7), (true, 120)] {
        gateway.restart_with(&["--pod=agent"])?;
        leases.until("Lease", "gateway-one", |lease| lease.pointer(duration) == Some(&json!(7)))?;
        if is_replaced {
            site.kubectl("delete pod agent -n wgnode-system --wait=false")?;
        }
        gateway.agent.terminate()?;
        assert_eq!(leases.get("Lease", "gateway-one")?.pointer(duration), Some(&json!(seconds)));
    }
    Ok(())
}

#[test]
fn a_new_leader_fails_over_from_a_gateway_that_died_with_the_last() -> Outcome {
    let site = Site::new()?;
    let ([leader, _proxy], [first, _second], _client) = pair(&site)?;
    let _follower = site.controller()?;
    leader.kill()?;
    first.agent.kill()?;
    let started = Instant::now();
    until_led_to(&site, "two")?;
    println!("the slice named the standby after {:.1?}", started.elapsed());
    Ok(())
}
