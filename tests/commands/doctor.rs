//! `doctor` on a lab that is broken in one way for each kind of fact that it reads from the kernel.
//! The unit tests in `agent/src/inspect/doctor` cover what it concludes from those facts.

use std::net::UdpSocket;

use anyhow::{Context, Result};
use serde_json::Value;
use wgnode_lab::client::Client;
use wgnode_lab::manifest::{key, peer, secret};
use wgnode_lab::site::{self, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, udp};
use wgnode_tests::eventually;

const NODE: &str = "doctor";
const ALICE: &str = "doctor --peer alice";
const BOB: &str = "doctor bob";

/// Alice is connected, and Bob has never been.
struct Lab {
    site: Site,
    alice: Client,
}

fn manifest(network: &str, alice: &str) -> String {
    let dns = if network.contains("dns") { String::new() } else { format!("dns: {}, ", SERVER[0]) };
    site::network(&(dns + network)) + &peer("alice", alice) + &peer("bob", "")
}

impl Lab {
    fn start(flags: &str) -> Result<Self> {
        Self::serving(&manifest("", ""), flags)
    }

    /// Also checks that nothing is found while nothing is wrong.
    fn serving(manifest: &str, flags: &str) -> Result<Self> {
        let mut site = Site::new(manifest)?;
        flags.clone_into(&mut site.wgnode.flags);
        site.wgnode.start()?;
        let lab = Self { alice: site.connect("alice")?, site };
        traffic::seen_over_tcp(lab.alice.host(), SERVER[0])?;
        for command in [NODE, ALICE] {
            assert_eq!(lab.problems(command)?, [] as [Value; 0]);
            assert!(lab.site.wgnode.run(command)?.ends_with("0 broken, 0 warnings\n"));
        }
        Ok(lab)
    }

    fn problems(&self, command: &str) -> Result<Vec<Value>> {
        let findings: Vec<Value> =
            serde_json::from_value(self.site.wgnode.json(command)?["findings"].take())?;
        Ok(findings.into_iter().filter(|finding| finding["level"] != "ok").collect())
    }

    /// Waits for a finding and returns its fix. Also checks that the exit code is 1 exactly when
    /// something is broken.
    fn finds(&self, command: &str, level: &str, check: &str, cause: &str) -> Result<String> {
        let mut fix = None;
        eventually(cause, || {
            let all = self.problems(command)?;
            let is_it = |finding: &&Value| {
                finding["level"] == level
                    && finding["check"] == check
                    && finding["cause"].as_str().is_some_and(|text| text.contains(cause))
            };
            fix = fix_of(all.iter().find(is_it).with_context(|| format!("{all:?}"))?);
            let is_broken = all.iter().any(|finding| finding["level"] == "broken");
            Ok(self.site.wgnode.command(command).output()?.status.code() == Some(is_broken.into()))
        })?;
        fix.context("it has no fix")
    }

    /// Runs a fix as it is printed, and waits until nothing is found and packets get through.
    fn apply(&self, fix: &str) -> Result<()> {
        wgnode_lab::process::run(self.site.gateway.command("sh").args(["-ec", fix]))?;
        eventually("the finding to go", || {
            Ok(self.problems(NODE)?.is_empty() && self.alice.pings(SERVER[0]))
        })
    }

    fn edit(&self, network: &str, alice: &str) -> Result<()> {
        self.site.wgnode.reload("vpn.yaml", &manifest(network, alice))
    }

    /// Opens a new flow from Alice to the server, with one datagram.
    fn send_udp(&self, port: u16) -> Result<()> {
        Ok(udp(self.alice.host(), 0, (SERVER[0], port))?.send(b"x").map(drop)?)
    }
}

fn fix_of(finding: &Value) -> Option<String> {
    finding["fix"].as_str().map(str::to_owned)
}

#[test]
fn each_kind_of_firewall_is_found_and_its_printed_fix_lets_packets_through() -> Result<()> {
    let lab = Lab::start("")?;
    for command in [
        "iptables -P FORWARD DROP",
        "ip6tables -A FORWARD -j REJECT",
        "nft add table inet wall",
        "nft add chain inet wall through { type filter hook forward priority 0 ; policy drop ; }",
    ] {
        lab.site.gateway.run(command)?;
    }
    assert!(!lab.alice.pings(SERVER[0]));
    let mut fixes = Vec::new();
    eventually("three chains", || {
        fixes = lab.problems(NODE)?.iter().filter_map(fix_of).collect();
        Ok(fixes.len() == 3)
    })?;
    lab.finds(NODE, "broken", "firewall", "chain through in table wall")?;
    lab.apply(&fixes.join("; "))?;
    eventually("IPv6 to get through", || Ok(lab.alice.pings(SERVER[1])))?;

    lab.site.gateway.run("iptables -P INPUT DROP")?;
    lab.apply(&lab.finds(BOB, "warning", "firewall", "no rule names UDP port 51820")?)?;
    assert!(lab.problems(BOB)?.iter().all(|finding| finding["check"] != "firewall"));
    Ok(())
}

#[test]
fn sysctls_and_kernel_counters_are_read_and_their_printed_fixes_work() -> Result<()> {
    let lab = Lab::start("")?;
    let (gateway, server) = (&lab.site.gateway, &lab.site.server);
    gateway.sysctl("net.ipv4.conf.lan.forwarding", "0")?;
    lab.apply(&lab.finds(NODE, "broken", "forwarding", "off on lan")?)?;

    gateway.sysctl("net.ipv4.ip_local_port_range", "1024 65535")?;
    lab.apply(&lab.finds(NODE, "warning", "nat-ports", "1024 to 65535")?)?;

    // The gateway routes this source by `wan`, and the packet arrives on `lan`.
    gateway.sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    server.add_address("eth0", "198.51.100.77/32")?;
    let stray = server.enter(|| Ok(UdpSocket::bind("198.51.100.77:0")?))?;
    stray.send_to(b"x", (GATEWAY[0], 9))?;
    lab.apply(&lab.finds(NODE, "warning", "rp-filter", "rp_filter is strict")?)
}

#[test]
fn what_others_do_to_the_node_is_noticed() -> Result<()> {
    // `wg` finds a userspace device by its name alone, so no other test may have this network's.
    let own = |fields| manifest(fields, "").replace(": vpn}", ": drifting}");
    let lab = Lab::serving(&own(""), "")?;
    let Site { gateway, wgnode, .. } = &lab.site;
    // The gateway removes the stranger within seconds, so it is added until `doctor` has seen it.
    eventually("the drift", || {
        gateway.run(&format!("wg set {} peer {}", wgnode.device()?.0, key("stranger")))?;
        let names_it = |finding: &Value| finding["cause"].to_string().contains(&key("stranger"));
        Ok(lab.problems(NODE)?.iter().any(|found| found["check"] == "drift" && names_it(found)))
    })?;

    // A program is attached by a clsact filter or by a pinned tcx link, depending on the kernel.
    gateway.run("tc qdisc del dev lan clsact").ok();
    for link in std::fs::read_dir(wgnode.bpf_dir().join("links"))?.flatten() {
        std::fs::remove_file(link.path()).ok();
    }
    lab.finds(NODE, "warning", "programs", "wgn_to_ether on lan was removed")?;

    gateway.run("ip route add 10.8.0.0/28 dev lan")?;
    lab.finds(NODE, "broken", "routes", "overlaps 10.8.0.0/28, a route of lan")?;

    let _squatter = gateway.enter(|| Ok(UdpSocket::bind("0.0.0.0:5000")?))?;
    wgnode.reload("vpn.yaml", &own("agentListenPort: 5000"))?;
    lab.finds(NODE, "broken", "listen-port", "UDP port 5000 is in use")?;

    wgnode.daemon()?.kill()?;
    lab.finds(NODE, "broken", "process", "no wgnode runs").map(drop)
}

#[test]
fn a_peers_flows_drops_routes_and_handshakes_are_read_from_the_kernel() -> Result<()> {
    let lab = Lab::start("--max-flows 64")?;
    let Site { server, wgnode, .. } = &lab.site;
    server.run(&format!("iptables -A INPUT -p udp --dport {ECHO} -j DROP"))?;
    lab.send_udp(ECHO)?;
    lab.finds(ALICE, "warning", "replies", "got no reply, such as udp to 192.0.2.2:7")?;

    (0..70).try_for_each(|_| lab.send_udp(ECHO))?;
    lab.finds(NODE, "broken", "nat-table", "has been full")?;

    let rules = "egressNetworkPolicies: [{action: Reject, to: {port: 9}}]";
    lab.edit("dns: 203.0.113.53", rules)?;
    lab.send_udp(9)?;
    lab.finds(ALICE, "warning", "policy", "rejected by the peer's spec.egressNetworkPolicies[0]")?;
    lab.finds(ALICE, "broken", "dns", "203.0.113.53 cannot be reached")?;

    let old_config = wgnode.config("bob")?;
    wgnode.reload("key.yaml", &secret("bob-peer", &format!("presharedKey: {}", key("shared"))))?;
    let bob = Client::connect(&lab.site.host("bob")?, &old_config)?;
    udp(bob.host(), 0, (SERVER[0], ECHO))?.send(b"x")?;
    lab.finds(BOB, "broken", "handshake", "its preshared key differs").map(drop)
}

#[test]
fn before_an_install_the_machine_itself_is_checked() -> Result<()> {
    let site = Site::new("")?;
    for command in ["doctor --local", "doctor --preflight"] {
        assert!(site.wgnode.run(command)?.ends_with("0 broken, 0 warnings\n"));
    }
    site.gateway.run("ip link add cilium_host type veth peer cilium_net")?;
    assert!(site.wgnode.run("doctor --preflight")?.contains("bpf.lbExternalClusterIP"));
    site.gateway.run("ip link del cilium_host")?;
    site.gateway.run("iptables -P FORWARD DROP")?;
    site.gateway.run("ip route add 10.8.0.0/24 dev lan")?;
    let _squatter = site.gateway.enter(|| Ok(UdpSocket::bind("0.0.0.0:51820")?))?;
    let report = site.wgnode.json("doctor --local")?;
    let found = report["findings"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|finding| finding["level"] != "ok");
    assert!(
        found.map(|finding| &finding["check"]).eq(["firewall", "listen-port", "routes"]),
        "{report}"
    );
    assert!(report["healthy"] == false && !site.wgnode.state_dir().exists());
    Ok(())
}

#[test]
fn doctor_looks_at_the_firewall_when_it_is_asked() -> Result<()> {
    let lab = Lab::start("")?;
    for (policy, findings) in [("DROP", 1), ("ACCEPT", 0), ("DROP", 1)] {
        lab.site.gateway.run(&format!("iptables -P FORWARD {policy}"))?;
        assert_eq!(lab.problems(NODE)?.len(), findings, "{policy}");
    }
    Ok(())
}
