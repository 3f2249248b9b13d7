//! The same generated rules and traffic through iptables and through wgnode.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use wgnode_lab::manifest::peer;
use wgnode_lab::netns::Netns;
use wgnode_lab::plain::PlainTunnel;
use wgnode_lab::process::run_with_input;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::WHO;

use crate::request::{Kind, send};

const POLICIES: usize = 50;
const PACKETS: usize = 200;
/// Every address in these leads to the server, and every port to [`WHO`].
const TARGETS: [(&str, u8); 2] = [("203.0.113.", 32), ("2001:db8:5::", 128)];

struct Rule {
    accept: bool,
    protocol: Option<&'static str>,
    to: Option<(usize, String)>,
    ports: Option<(u16, u16)>,
}

fn address(random: &mut Rng, family: usize) -> String {
    format!("{}{}", TARGETS[family].0, random.u8(0..8))
}

fn port(random: &mut Rng) -> u16 {
    [1, 2, 3, 255, 256, 257, 65_534, 65_535][random.usize(..8)]
}

impl Rule {
    fn generate(random: &mut Rng) -> Self {
        let protocol = [None, None, Some("TCP"), Some("UDP"), Some("ICMP")][random.usize(..5)];
        let family = random.usize(..2);
        let to = (random.u8(..3) > 0).then(|| {
            (family, format!("{}/{}", address(random, family), TARGETS[family].1 - random.u8(0..4)))
        });
        let (one, other) = (port(random), port(random));
        let ports = (protocol != Some("ICMP") && random.bool())
            .then(|| if random.bool() { (one, one) } else { (one.min(other), one.max(other)) });
        Self { accept: random.u8(..3) > 0, protocol, to, ports }
    }

    fn as_spec(&self) -> String {
        let ip = self.to.as_ref().map(|(_, prefix)| format!("ip: '{prefix}', "));
        let ports = self.ports.map(|(first, last)| {
            if first == last {
                format!("port: {first}")
            } else {
                format!("port: {first}, endPort: {last}")
            }
        });
        let protocol = self.protocol.map(|name| format!("protocol: {name}, "));
        let action = if self.accept { "Accept" } else { "Reject" };
        format!(
            "{{action: {action}, {}to: {{{}{}}}}}",
            protocol.unwrap_or_default(),
            ip.unwrap_or_default(),
            ports.unwrap_or_default()
        )
    }

    fn as_iptables(&self, family: usize) -> String {
        let protocols = match (self.protocol, self.ports) {
            _ if self.to.as_ref().is_some_and(|(own, _)| *own != family) => vec![],
            (Some("ICMP"), _) => vec![["icmp", "icmpv6"][family]],
            (Some(name), _) => vec![name],
            (None, Some(_)) => vec!["tcp", "udp"],
            (None, None) => vec!["all"],
        };
        let to = self.to.as_ref().map(|(_, prefix)| format!("-d {prefix}")).unwrap_or_default();
        let ports =
            self.ports.map(|(first, last)| format!("--dport {first}:{last}")).unwrap_or_default();
        let target = if self.accept { "ACCEPT" } else { "REJECT" };
        protocols
            .iter()
            .map(|name| format!("-A PEER -p {} {to} {ports} -j {target}\n", name.to_lowercase()))
            .collect()
    }
}

fn prepare(site: &Site, client: &Netns) -> Result<()> {
    for (family, tool) in ["iptables", "ip6tables"].into_iter().enumerate() {
        let (prefix, server) =
            (format!("{}0/{}", TARGETS[family].0, TARGETS[family].1 - 8), SERVER[family]);
        site.gateway.run(&format!("ip route add {prefix} via {server}"))?;
        for (protocol, to) in [
            ("tcp", SocketAddr::new(server, WHO).to_string()),
            ("udp", SocketAddr::new(server, WHO).to_string()),
            ("all", server.to_string()),
        ] {
            site.server.run(&format!("{tool} -t nat -A PREROUTING -d {prefix} -p {protocol} -j DNAT --to-destination {to}"))?;
        }
    }
    site.gateway.sysctl("net.ipv4.icmp_ratelimit", "0")?;
    site.gateway.sysctl("net.ipv6.icmp.ratelimit", "0")?;
    client.sysctl("net.ipv4.ping_group_range", "0 0")
}

#[test]
fn ten_thousand_verdicts_equal_those_of_iptables_and_trace_predicts_them() -> Result<()> {
    let (ours, theirs) = (Site::start(&(site::network("") + &peer("alice", "")))?, Site::new("")?);
    let (alice, plain) = (ours.connect("alice")?, PlainTunnel::connect(&theirs, &theirs.gateway)?);
    prepare(&ours, alice.host())?;
    prepare(&theirs, plain.client.host())?;
    theirs.firewall("-t nat -A POSTROUTING -o lan -j MASQUERADE")?;
    ours.watch_forwarding()?;

    let (mut random, mut tally) = (Rng::with_seed(4), BTreeMap::new());
    for _ in 0..POLICIES {
        let rules: Vec<Rule> =
            (0..random.usize(1..12)).map(|_| Rule::generate(&mut random)).collect();
        let spec = format!(
            "egressNetworkPolicies: [{}]",
            rules.iter().map(Rule::as_spec).collect::<Vec<_>>().join(", ")
        );
        ours.wgnode.reload("vpn.yaml", &(site::network("") + &peer("alice", &spec)))?;
        for (family, tool) in ["iptables-restore", "ip6tables-restore"].into_iter().enumerate() {
            let chain: String = rules.iter().map(|rule| rule.as_iptables(family)).collect();
            let table = format!(
                "*filter\n:PEER -\n-A FORWARD -i {} -j PEER\n{chain}-A PEER -j REJECT\nCOMMIT\n",
                plain.server.device()
            );
            run_with_input(&mut theirs.gateway.command(tool), &table)?;
        }
        for number in 0..PACKETS {
            let (kind, family) = (Kind::draw(&mut random), random.usize(..2));
            let to = SocketAddr::new(address(&mut random, family).parse()?, port(&mut random));
            let seen = send(alice.host(), kind, to);
            assert_eq!(seen, send(plain.client.host(), kind, to), "{kind:?} to {to} under {spec}");
            assert!(
                matches!(seen, Ok(_) | Err(ErrorKind::ConnectionRefused)),
                "{seen:?} for {kind:?} to {to}"
            );
            *tally.entry((kind, family, seen.is_ok())).or_insert(0) += 1;
            if number % 20 == 0 {
                let protocol = kind.protocol();
                let trace = ours.wgnode.json(&format!("trace alice {to} --protocol {protocol}"))?;
                assert_eq!(
                    trace["verdict"],
                    if seen.is_ok() { "forwarded" } else { "rejected" },
                    "{trace} under {spec}"
                );
                assert!(
                    seen.ok()
                        .flatten()
                        .is_none_or(|source| trace["source"] == source.to_string()
                            && trace["device"] == "lan"),
                    "{trace}"
                );
            }
            // A peer gets at most 100 ICMP errors a second.
            std::thread::sleep(Duration::from_millis(if seen.is_ok() { 0 } else { 10 }));
        }
    }
    assert!(
        tally.len() == 16 && tally.values().all(|count| *count > 200),
        "too few of some kind: {tally:?}"
    );
    Ok(())
}
