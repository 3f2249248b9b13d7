//! Rules by host name.

use std::io::ErrorKind;
use std::net::IpAddr;

use anyhow::Result;
use wgnode_lab::client::Client;
use wgnode_lab::dns::{Dnsmasq, dig};
use wgnode_lab::manifest::{labelled_peer, peer, policy};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, WHO};
use wgnode_tests::maps::expire_hosts;
use wgnode_tests::{eventually, refusal, until_direct};

use crate::{assert_says, findings};

const GATEWAY: &str = "10.8.0.1";
const OTHER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 3));

fn is_rejected(client: &Client, address: IpAddr, port: u16) -> bool {
    refusal(traffic::tcp(client.host(), (address, port))) == Some(ErrorKind::ConnectionRefused)
}

fn start(fields: &str, rest: &str, hosts: &str) -> Result<(Site, Dnsmasq)> {
    let network = site::network(&format!(
        "defaultAction: Reject, flowLog: true, dns: {}, {fields}",
        SERVER[0]
    ));
    let mut site =
        Site::new(&(network + &labelled_peer("alice", "team: web", "") + &peer("bob", "")))?;
    site.server.add_address("eth0", &format!("{OTHER}/24"))?;
    let upstream = Dnsmasq::start(
        &site.server,
        SERVER[0],
        hosts,
        "--local=/test/ --cname=www.example.test,git.example.test",
    )?;
    site.wgnode.write("policy.yaml", rest)?;
    site.wgnode.start()?;
    Ok((site, upstream))
}

#[test]
fn a_lookup_opens_an_address_for_its_asker_until_it_expires_and_connections_go_on() -> Result<()> {
    let rules = format!(
        "{{action: Accept, to: {{host: '*.example.test', port: {ECHO}}}}}, {{action: Reject, to: {{ip: {OTHER}}}}}"
    );
    let hosts = format!(
        "{} git.example.test\n{} git.example.test\n{OTHER} closed.example.test",
        SERVER[0], SERVER[1]
    );
    let (site, _upstream) = start("peerDomain: vpn.test", &policy("all", "", &rules), &hosts)?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);
    eventually("the tunnel", || Ok(alice.pings(GATEWAY) && bob.pings(GATEWAY)))?;
    assert!(is_rejected(&alice, SERVER[0], ECHO));
    let trace = site.wgnode.json(&format!("trace bob git.example.test:{ECHO}"))?;
    assert_eq!([&trace["verdict"], &trace["host"]], ["forwarded", "git.example.test"]);

    dig(alice.host(), GATEWAY, "www.example.test A www.example.test AAAA closed.example.test")?;
    let streams = [
        traffic::tcp(alice.host(), (SERVER[0], ECHO))?,
        traffic::tcp(alice.host(), (SERVER[1], ECHO))?,
    ];
    let datagrams = traffic::udp(alice.host(), 4000, (SERVER[0], ECHO))?;
    assert_eq!(traffic::exchange(&datagrams, &[7; 3000])?.len(), 3000);
    assert!(is_rejected(&bob, SERVER[0], ECHO));
    assert!(is_rejected(&alice, SERVER[0], WHO) && is_rejected(&alice, OTHER, ECHO));
    let permitted = site.wgnode.json(&format!("who-can {}:{ECHO}", SERVER[0]))?["peers"].take();
    assert_eq!(
        [&permitted[0]["peer"], &permitted[0]["host"]],
        ["default/alice", "www.example.test"]
    );
    assert!(permitted[1].is_null());
    assert_says(&site.wgnode.run("history alice")?, &["flow", "www.example.test"]);

    assert!(expire_hosts(&site)? > 0);
    assert!(is_rejected(&alice, SERVER[0], ECHO));
    assert!(
        traffic::exchange(&traffic::udp(alice.host(), 4001, (SERVER[0], ECHO))?, b"new").is_err()
    );
    streams.iter().try_for_each(traffic::echo)?;
    until_direct(&site, 4000, || Ok(traffic::exchange(&datagrams, b"old").map(drop)?))?;

    site.wgnode
        .reload("policy.yaml", &policy("all", "", &rules.replace("*.example", "*.other")))?;
    assert!(traffic::exchange(&datagrams, b"old").is_err());
    assert_eq!(expire_hosts(&site)?, 0);
    Ok(())
}

#[test]
fn without_a_peer_domain_the_gateway_follows_a_name_by_itself_and_refuses_a_wildcard() -> Result<()>
{
    let rule = |host: &str| format!("{{action: Accept, to: {{host: '{host}', port: {ECHO}}}}}");
    let rules =
        [rule("git.example.test"), rule("typo.example.test"), rule("*.example.test")].join(", ");
    let team = policy("web", "matchLabels: {team: web}", &rules);
    let (site, upstream) =
        start("", &team, &format!("{} git.example.test\n{OTHER} wiki.example.test", SERVER[0]))?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);
    let mut stream = None;
    eventually("the address to open", || {
        Ok(stream.replace(traffic::tcp(alice.host(), (SERVER[0], ECHO))?).is_none())
    })?;
    assert!(is_rejected(&bob, SERVER[0], ECHO) && is_rejected(&alice, OTHER, ECHO));

    upstream.set_hosts(&format!("{OTHER} git.example.test"))?;
    eventually("the new address", || Ok(traffic::tcp(alice.host(), (OTHER, ECHO)).is_ok()))?;
    site.wgnode.reload(
        "policy.yaml",
        &(team + &policy("more", "", "{action: Accept, to: {ip: 203.0.113.1}}")),
    )?;
    stream.iter().try_for_each(traffic::echo)?;

    let found = findings(&site, "", "hosts")?;
    assert_says(&found, &["warning", "typo.example.test", "no address"]);
    assert_says(&found, &["broken", "*.example.test"]);
    let checked = site.wgnode.command("check -f manifests").output()?;
    let said = String::from_utf8([checked.stdout, checked.stderr].concat())?;
    assert!(!checked.status.success());
    assert_says(&said, &["spec.rules[2].to.host", "needs peerDomain"]);
    Ok(())
}
