//! Floating addresses on one machine, which holds them for good.

use anyhow::Result;
use wgnode_lab::client::setting;
use wgnode_lab::manifest::{self, peer};
use wgnode_lab::site::{GATEWAY, SERVER, Site};
use wgnode_lab::traffic::seen_over_tcp;

const FOR_CLIENTS: &str = "198.51.100.200";
const SOURCES: [&str; 2] = ["192.0.2.200", "2001:db8::200"];

fn manifest(sources: &str) -> String {
    let addresses = format!("floatingAddress: {FOR_CLIENTS}, masquerade: {{address: '{sources}'}}");
    manifest::network("vpn", &format!("peerCIDRv6: 'fd00:8::/64', {addresses}"))
        + &peer("alice", "")
}

#[test]
fn flows_leave_from_the_fixed_address_and_the_nodes_own_do_not() -> Result<()> {
    let site = Site::start(&manifest(&SOURCES.join(",")))?;
    assert!(
        setting(&site.wgnode.config("alice")?, "Endpoint").eq([format!("{FOR_CLIENTS}:51820")])
    );
    let alice = site.connect("alice")?;
    for family in 0..2 {
        assert_eq!(seen_over_tcp(alice.host(), SERVER[family])?.ip().to_string(), SOURCES[family]);
        assert_eq!(seen_over_tcp(&site.gateway, SERVER[family])?.ip(), GATEWAY[family]);
    }

    site.wgnode.reload("vpn.yaml", &manifest("192.0.2.201"))?;
    assert_eq!(seen_over_tcp(alice.host(), SERVER[0])?.ip().to_string(), "192.0.2.201");
    assert_eq!(seen_over_tcp(alice.host(), SERVER[1])?.ip(), GATEWAY[1]);
    let addresses = site.gateway.run("ip -brief address")?;
    assert!(!SOURCES.iter().any(|source| addresses.contains(source)), "{addresses}");

    site.wgnode.daemon()?.terminate()?;
    site.wgnode.run("down")?;
    let addresses = site.gateway.run("ip -brief address")?;
    assert!(!addresses.contains(FOR_CLIENTS) && !addresses.contains(".201"), "{addresses}");
    Ok(())
}

#[test]
fn an_address_on_no_link_is_an_error_and_no_flow_leaves_from_another() -> Result<()> {
    let site = Site::start(&manifest(SOURCES[0]))?;
    let alice = site.connect("alice")?;
    site.wgnode.reload("vpn.yaml", &manifest("203.0.113.9"))?;
    let cause = "203.0.113.9 is on none of this node's links";
    crate::assert_says(&site.wgnode.daemon()?.output(), &["spec.masquerade.address", cause]);
    assert!(seen_over_tcp(alice.host(), SERVER[0]).is_err());
    Ok(())
}
