//! Egress policy, and the destinations that are closed whatever it says.

use std::io::ErrorKind;
use std::net::IpAddr;

use anyhow::Result;
use wgnode_abi::Counter;
use wgnode_lab::manifest::{self, peer, peer_of};
use wgnode_lab::site::{self, ENDPOINT, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, Probe, Servers, WHO, exchange, udp};

use wgnode_tests::{add_service, refusal, until_direct};

use crate::{eventually, maps};

#[test]
fn rules_are_applied_in_order_and_a_change_cuts_open_flows() -> Result<()> {
    let with_rules = |rules: &str| {
        site::network("")
            + &peer("alice", &format!("egressNetworkPolicies: [{rules}]"))
            + &peer("bob", "")
    };
    let site = Site::start(&with_rules(
        "{action: Reject, protocol: TCP, to: {port: 7}}, {action: Accept, to: {port: 7}}, {action: ACCEPT, protocol: TCP, to: {ip: 192.0.2.0/24}}",
    ))?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);
    for server in SERVER {
        assert_eq!(exchange(&udp(alice.host(), 0, (server, ECHO))?, b"x")?, b"x");
        assert_eq!(
            refusal(traffic::tcp(alice.host(), (server, ECHO))),
            Some(ErrorKind::ConnectionRefused)
        );
        assert_eq!(
            refusal(traffic::seen_over_udp(&udp(alice.host(), 0, (server, WHO))?)),
            Some(ErrorKind::ConnectionRefused)
        );
        assert!(!alice.pings(server));
        assert_eq!(traffic::seen_over_tcp(alice.host(), server).is_ok(), server.is_ipv4());
    }
    assert!(alice.pings("10.8.0.1") && alice.pings("fd00:8::1"), "the gateway answers every peer");

    let bystander = Probe::start(bob.host(), SERVER[0])?;
    let socket = udp(alice.host(), 0, (SERVER[0], ECHO))?;
    until_direct(&site, socket.local_addr()?.port(), || Ok(exchange(&socket, b"x").map(drop)?))?;
    site.wgnode.reload("vpn.yaml", &with_rules("{}"))?;
    assert_eq!(exchange(&socket, b"x").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    site.wgnode.reload("vpn.yaml", &with_rules(""))?;
    assert!(alice.pings(SERVER[0]));
    assert_eq!(bystander.finish()?.lost, 0);
    Ok(())
}

#[test]
fn a_peer_reaches_neither_the_gateways_services_nor_another_network() -> Result<()> {
    let other =
        manifest::network("other", &format!("externalAddress: {ENDPOINT}, peerCIDR: 10.9.0.0/24"));
    let site = Site::start(
        &(site::network("") + &peer("alice", "") + &other + &peer_of("other", "bob", "")),
    )?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);
    let _servers = Servers::start(&site.gateway)?;
    assert!(alice.pings(SERVER[0]) && bob.pings(SERVER[0]));

    assert!(!alice.pings(bob.addresses()[0]));
    assert_eq!(maps::count(&site, Counter::OtherNetwork)?, 1);
    for node in ["10.8.0.1", "10.8.0.255", "10.9.0.1", "fd00:8::"] {
        let before = site.wgnode.drops("alice", "closed_address")?;
        udp(alice.host(), 0, (node.parse::<IpAddr>()?, ECHO))?.send(b"x")?;
        eventually(node, || Ok(site.wgnode.drops("alice", "closed_address")? > before))?;
    }
    Ok(())
}

#[test]
fn a_rule_follows_its_service_and_install_settings_beat_every_rule() -> Result<()> {
    let service = |address| {
        format!(
            "---\napiVersion: v1\nkind: Service\nmetadata: {{name: db}}\nspec: {{clusterIP: {address}}}\n"
        )
    };
    let rules =
        "egressNetworkPolicies: [{action: Accept, to: {service: {name: db}, port: 5, endPort: 7}}]";
    let peers = peer("alice", "")
        + &peer("root", "egressNetworkPolicies: [{action: Accept}]")
        + &peer("site", "routes: [172.17.0.0/24]");
    let elsewhere = manifest::network("other", "peerCIDR: 10.9.0.0/24");
    let mut site = Site::new(&(site::network(rules) + &peers + &elsewhere))?;
    site.wgnode.write("service.yaml", &service("10.31.0.7"))?;
    site.wgnode.flags = "--close-nodes --closed-ranges 10.31.0.9,2001:db8::/64 --allowed-pools 10.8.0.0/16,fd00::/8 --allowed-routes 172.16.0.0/16".to_owned();
    site.wgnode.start()?;
    ["10.31.0.7", "10.31.0.8", "10.31.0.9"]
        .iter()
        .try_for_each(|address| add_service(&site, address))?;
    let (alice, root) = (site.connect("alice")?, site.connect("root")?);
    let reaches =
        |host: u8, port| refusal(traffic::tcp(alice.host(), ([10, 31, 0, host], port))).is_none();
    assert_eq!([reaches(7, ECHO), reaches(7, WHO), reaches(8, ECHO)], [true, false, false]);
    site.wgnode.reload("service.yaml", &service("10.31.0.8"))?;
    assert_eq!([reaches(7, ECHO), reaches(8, ECHO)], [false, true]);

    assert!(root.pings(SERVER[0]) && root.pings("10.8.0.1"));
    for closed in ["10.31.0.9", "2001:db8::2", "192.0.2.1"] {
        assert!(!root.pings(closed), "{closed}");
    }
    assert_eq!(site.wgnode.drops("root", "closed_range")?, 3);
    let said = site.wgnode.daemon()?.output();
    for refused in
        ["spec.peerCIDR: 10.9.0.0/24 is outside", "spec.routes: 172.17.0.0/24 is outside"]
    {
        assert!(said.contains(refused), "{said}");
    }
    Ok(())
}
