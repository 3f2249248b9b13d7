//! The DNS server of a `peerDomain`, asked by dig through stock clients.

use anyhow::Result;
use wgnode_lab::client::setting;
use wgnode_lab::dns::{self, Dnsmasq, dig};
use wgnode_lab::manifest::{network, peer, peer_of};
use wgnode_lab::site::{self, ENDPOINT, SERVER, Site};
use wgnode_lab::traffic;

use crate::{assert_says, findings};

const GATEWAY: &str = "10.8.0.1";

#[test]
fn peers_get_their_own_networks_names_and_the_rest_from_upstream() -> Result<()> {
    let vpn = site::network(&format!("peerDomain: vpn.test, dns: {}", SERVER[0]))
        + &peer("alice", "")
        + &peer("bob", "");
    let lab = format!(
        "externalAddress: {ENDPOINT}, peerDomain: vpn.test, gatewayAddress: 10.8.0.254, dns: 192.0.2.9"
    );
    let site = Site::start(&(vpn.clone() + &network("lab", &lab) + &peer_of("lab", "carol", "")))?;
    let many: String =
        (1..=100).map(|host| format!("203.0.113.{host} many.example.test\n")).collect();
    let upstream = Dnsmasq::start(
        &site.server,
        SERVER[0],
        &(many + "192.0.2.7 git.example.test"),
        "--local-ttl=600",
    )?;
    assert!(setting(&site.wgnode.config("alice")?, "DNS").eq([GATEWAY, "fd00:8::1", "vpn.test"]));
    let (alice, carol) = (site.connect("alice")?, site.connect("carol")?);
    let ask = |arguments: &str| dig(alice.host(), GATEWAY, arguments);

    assert_eq!(
        ask("bob.vpn.test -x 10.8.0.3 git.example.test carol.vpn.test")?,
        "10.8.0.3 bob.vpn.test. 192.0.2.7"
    );
    assert_eq!(dig(alice.host(), "fd00:8::1", "+tcp bob.vpn.test AAAA")?, "fd00:8::3");
    // This answer fits no datagram, on either side of the gateway.
    assert_eq!(ask("many.example.test")?.split(' ').count(), 100);
    upstream.set_hosts("")?;
    assert_eq!(ask("+tcp git.example.test")?, "192.0.2.7");
    assert_says(&findings(&site, "", "names")?, &["ok", "vpn.test"]);

    // The other network has the same pool and the same domain, and a server that is not there.
    assert_eq!(
        dig(carol.host(), "10.8.0.254", "carol.vpn.test bob.vpn.test git.example.test")?,
        "10.8.0.1"
    );
    assert_says(&findings(&site, "", "names")?, &["broken", "192.0.2.9"]);
    site.server.run(&format!("ip route add 10.8.0.0/24 via {}", site::GATEWAY[0]))?;
    assert!(dig(&site.server, GATEWAY, "bob.vpn.test").is_err());

    site.wgnode.reload("vpn.yaml", &vpn.replace("name: bob", "name: dora"))?;
    assert_eq!(ask("bob.vpn.test dora.vpn.test")?.split(' ').count(), 1);
    assert_eq!(ask("bob.vpn.test")?, "");
    Ok(())
}

#[test]
fn a_peer_that_floods_is_limited_alone() -> Result<()> {
    let fields = format!("peerDomain: vpn.test, dns: {}", SERVER[0]);
    let mut site = Site::new(&(site::network(&fields) + &peer("alice", "") + &peer("noisy", "")))?;
    site.wgnode.flags = "--dns-queries-per-peer 20".to_owned();
    site.wgnode.start()?;
    let _upstream = Dnsmasq::start(
        &site.server,
        SERVER[0],
        "192.0.2.7 git.example.test",
        "--server=/slow.test/192.0.2.9",
    )?;
    let (alice, noisy) = (site.connect("alice")?, site.connect("noisy")?);
    assert!(noisy.pings(GATEWAY));
    let flood = traffic::udp(noisy.host(), 0, ([10, 8, 0, 1], 53))?;
    for id in 0..500 {
        flood.send(&dns::query(id, &format!("n{id}.slow.test")))?;
    }
    assert_eq!(dig(alice.host(), GATEWAY, "git.example.test")?, "192.0.2.7");
    assert!(site.wgnode.drops("noisy", "dns_limit")? > 100);
    assert_eq!(site.wgnode.drops("alice", "dns_limit")?, 0);
    Ok(())
}
