//! What is closed stays closed: in both directions, without the pins, and however an address got here.

use std::net::UdpSocket;

use anyhow::Result;
use wgnode_lab::manifest::peer;
use wgnode_lab::process;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, Probe, Servers, exchange, udp};
use wgnode_tests::until_direct;

use crate::eventually;

const REJECT_SERVER: &str = "egressNetworkPolicies: [{action: Reject, to: {ip: 192.0.2.2}}, \
                             {action: Reject, to: {ip: '2001:db8::2'}}, {action: Accept}]";

#[test]
fn a_new_reject_rule_ends_what_a_server_sends_on_an_open_flow() -> Result<()> {
    let site = Site::start(&(site::network("") + &peer("alice", "")))?;
    let alice = site.connect("alice")?;
    let mut flows = Vec::new();
    for address in SERVER {
        let server = site.server.enter(|| Ok(UdpSocket::bind((address, 0))?))?;
        let client = udp(alice.host(), 0, server.local_addr()?)?;
        server.set_read_timeout(Some(traffic::patience()))?;
        until_direct(&site, client.local_addr()?.port(), || {
            client.send(b"x")?;
            server.connect(server.recv_from(&mut [0])?.1)?;
            server.send(b"x")?;
            Ok(client.recv(&mut [0]).map(drop)?)
        })?;
        flows.push((client, server));
    }
    site.wgnode.reload("vpn.yaml", &(site::network("") + &peer("alice", REJECT_SERVER)))?;
    for (client, server) in flows {
        server.send(b"x")?;
        assert!(client.recv(&mut [0]).is_err(), "from {}", server.local_addr()?);
    }
    assert_eq!(site.wgnode.drops("alice", "policy_inbound")?, 2);
    Ok(())
}

#[test]
fn pins_that_are_removed_come_back_with_no_gap_in_policy_and_no_loss() -> Result<()> {
    let manifest = site::network("") + &peer("alice", REJECT_SERVER) + &peer("bob", "");
    let site = Site::start(&manifest)?;
    // With this route, a packet that no program has seen is answered too.
    site.server.run("ip route add 10.8.0.0/24 via 192.0.2.1")?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);
    let bystander = Probe::start(bob.host(), SERVER[0])?;
    let pins = || {
        let mut find = std::process::Command::new("find");
        anyhow::Ok(process::run(find.arg(site.wgnode.bpf_dir()))?.lines().count())
    };
    let before = pins()?;
    for folder in ["maps", "links"].map(|name| site.wgnode.bpf_dir().join(name)) {
        if folder.exists() {
            std::fs::remove_dir_all(folder)?;
        }
    }
    assert!(!alice.pings(SERVER[0]));
    eventually("the pins", || Ok(pins()? == before))?;
    assert!(site.wgnode.daemon()?.output().contains("restored"));
    assert_eq!(bystander.finish()?.lost, 0);

    site.wgnode.reload("vpn.yaml", &(site::network(REJECT_SERVER) + &peer("bob", "")))?;
    assert!(!bob.pings(SERVER[0]) && bob.pings("10.8.0.1"));
    Ok(())
}

#[test]
fn close_nodes_covers_addresses_that_only_a_route_or_a_rule_makes_local() -> Result<()> {
    let mut site = Site::new(&(site::network("") + &peer("alice", "")))?;
    site.wgnode.flags = "--close-nodes".to_owned();
    site.wgnode.start()?;
    let (alice, _servers) = (site.connect("alice")?, Servers::start(&site.gateway)?);
    site.gateway.run("ip rule add to 203.0.113.128/25 table 9")?;
    for (change, address) in [
        ("ip address add 203.0.113.1/26 dev lo", [203, 0, 113, 9]),
        ("ip route add local 203.0.113.64/26 dev lo", [203, 0, 113, 70]),
        ("ip route add local default dev lo table 9", [203, 0, 113, 200]),
    ] {
        site.gateway.run(change)?;
        let before = site.wgnode.drops("alice", "closed_range")?;
        eventually(change, || {
            udp(alice.host(), 0, (address, ECHO))?.send(b"x")?;
            Ok(site.wgnode.drops("alice", "closed_range")? > before)
        })?;
        assert!(traffic::tcp(alice.host(), (address, ECHO)).is_err(), "{change}");
    }
    assert_eq!(exchange(&udp(alice.host(), 0, (SERVER[0], ECHO))?, b"x")?, b"x");
    Ok(())
}
