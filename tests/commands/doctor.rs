//! A working lab is broken in one way at a time, and `doctor` must name the cause.

use std::net::UdpSocket;

use anyhow::{Context, Result};
use serde_json::Value;
use wgnode_lab::client::Client;
use wgnode_lab::manifest::{key, peer, secret};
use wgnode_lab::site::{self, ENDPOINT, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, udp};
use wgnode_tests::eventually;

const NODE: &str = "doctor";
const ALICE: &str = "doctor --peer alice";
const BOB: &str = "doctor --peer bob";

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
    /// Also checks that nothing is found while nothing is wrong.
    fn start(flags: &str) -> Result<Self> {
        let mut site = Site::new(&manifest("", ""))?;
        flags.clone_into(&mut site.wgnode.flags);
        site.wgnode.start()?;
        let lab = Self { alice: site.connect("alice")?, site };
        traffic::seen_over_tcp(lab.alice.host(), SERVER[0])?;
        for command in [NODE, ALICE] {
            assert_eq!(lab.complaints(command)?, [] as [Value; 0]);
            assert!(lab.site.wgnode.run(command)?.ends_with("0 broken, 0 warnings\n"));
        }
        Ok(lab)
    }

    fn complaints(&self, command: &str) -> Result<Vec<Value>> {
        let findings: Vec<Value> =
            serde_json::from_value(self.site.wgnode.json(command)?["findings"].take())?;
        Ok(findings.into_iter().filter(|finding| finding["level"] != "ok").collect())
    }

    /// Returns the fix. The exit code is 1 if, and only if, something is broken.
    fn finds(&self, command: &str, level: &str, check: &str, cause: &str) -> Result<String> {
        let mut fix = None;
        eventually(cause, || {
            let all = self.complaints(command)?;
            let is_it = |finding: &&Value| {
                finding["level"] == level
                    && finding["check"] == check
                    && finding["cause"].as_str().is_some_and(|text| text.contains(cause))
            };
            fix = all.iter().find(is_it).with_context(|| format!("{all:?}"))?["fix"]
                .as_str()
                .map(str::to_owned);
            let is_broken = all.iter().any(|finding| finding["level"] == "broken");
            Ok(self.site.wgnode.command(command).output()?.status.code() == Some(is_broken.into()))
        })?;
        fix.context("it has no fix")
    }

    /// Runs a fix as it is printed, after which nothing is found and packets get through.
    fn mend(&self, fix: &str) -> Result<()> {
        wgnode_lab::process::run(self.site.gateway.command("sh").args(["-ec", fix]))?;
        eventually("the finding to go", || {
            Ok(self.complaints(NODE)?.is_empty() && self.alice.pings(SERVER[0]))
        })
    }

    fn edit(&self, network: &str, alice: &str) -> Result<()> {
        self.site.wgnode.reload("vpn.yaml", &manifest(network, alice))
    }

    fn send(&self, to: &str, flows: usize, datagrams: usize) -> Result<()> {
        for _ in 0..flows {
            let socket = udp(self.alice.host(), 0, to.parse::<std::net::SocketAddr>()?)?;
            for _ in 0..datagrams {
                socket.send(&[0; 1000]).ok();
                std::thread::sleep(traffic::patience() / 2000);
            }
        }
        Ok(())
    }
}

/// Each case gets a lab of its own.
macro_rules! cases {
    ($($name:ident $(with $flags:literal)?: |$lab:ident| $body:expr;)*) => {$(
        #[test]
        fn $name() -> Result<()> {
            let $lab = Lab::start(concat!($($flags)?))?;
            $body.map(drop)
        }
    )*};
}

fn firewall(lab: &Lab, commands: &[&str], chain: &str) -> Result<()> {
    commands.iter().try_for_each(|command| lab.site.gateway.run(command).map(drop))?;
    assert!(!lab.alice.pings(SERVER[0]));
    lab.mend(&lab.finds(NODE, "broken", "firewall", chain)?)
}

cases! {
    dockers_forward_policy: |lab| firewall(&lab, &["iptables -P FORWARD DROP"], "chain FORWARD in table filter");
    a_last_rule_that_rejects: |lab| firewall(&lab, &["iptables -A FORWARD -j REJECT"], "chain FORWARD in table filter");
    a_native_nftables_firewall: |lab| {
        let chain = "nft add chain inet wall through { type filter hook forward priority 0 ; policy drop ; }";
        firewall(&lab, &["nft add table inet wall", chain], "chain through in table wall")
    };
    a_closed_listen_port: |lab| {
        lab.site.gateway.run("iptables -P INPUT DROP")?;
        let fix = lab.finds(BOB, "warning", "firewall", "no rule names UDP port 51820")?;
        lab.mend(&fix).map(|()| assert!(lab.complaints(BOB).unwrap().iter().all(|finding| finding["check"] != "firewall")))
    };
    forwarding_off_on_the_uplink: |lab| {
        lab.site.gateway.sysctl("net.ipv4.conf.lan.forwarding", "0")?;
        lab.mend(&lab.finds(NODE, "broken", "forwarding", "off on lan")?)
    };
    a_strict_reverse_path_filter: |lab| {
        lab.site.gateway.sysctl("net.ipv4.conf.all.rp_filter", "1")?;
        assert!(lab.complaints(NODE)?.is_empty(), "it has done no harm yet");
        lab.site.server.add_address("eth0", "198.51.100.77/32")?;
        let stray = lab.site.server.enter(|| Ok(UdpSocket::bind("198.51.100.77:0")?))?;
        stray.send_to(b"x", (GATEWAY[0], 9))?;
        lab.mend(&lab.finds(NODE, "warning", "rp-filter", "rp_filter is strict")?)
    };
    a_listen_port_that_is_taken: |lab| {
        let _squatter = lab.site.gateway.enter(|| Ok(UdpSocket::bind("0.0.0.0:5000")?))?;
        lab.edit("agentListenPort: 5000", "")?;
        lab.finds(NODE, "broken", "listen-port", "UDP port 5000 is in use")
    };
    an_mtu_that_does_not_fit: |lab| {
        lab.site.gateway.run("ip link set wan mtu 1400")?;
        lab.site.gateway.run("ip route add default dev wan")?;
        lab.finds(NODE, "warning", "mtu", "does not fit the uplink's 1400")
    };
    a_route_that_takes_part_of_the_pool: |lab| {
        lab.site.gateway.run("ip route add 10.8.0.0/28 dev lan")?;
        lab.finds(NODE, "broken", "routes", "overlaps 10.8.0.0/28, a route of lan")
    };
    no_address_to_translate_to: |lab| {
        lab.site.gateway.run(&format!("ip address del {}/64 dev lan", GATEWAY[1]))?;
        lab.finds(NODE, "broken", "routes", "no IPv6 address")
    };
    ephemeral_ports_in_the_nats_range: |lab| {
        lab.site.gateway.sysctl("net.ipv4.ip_local_port_range", "1024 65535")?;
        lab.mend(&lab.finds(NODE, "warning", "nat-ports", "1024 to 65535")?)
    };
    a_full_table with "--max-flows 64": |lab| {
        lab.send("192.0.2.2:7", 70, 1)?;
        lab.finds(NODE, "broken", "nat-table", "has been full")
    };
    a_program_that_was_removed: |lab| {
        lab.site.gateway.run("tc qdisc del dev lan clsact").ok();
        std::fs::read_dir(lab.site.wgnode.bpf_dir().join("links"))?.flatten().for_each(|link| _ = std::fs::remove_file(link.path()));
        lab.finds(NODE, "warning", "programs", "wgn_to_ether on lan was removed")
    };
    an_ebpf_cni: |lab| {
        lab.site.gateway.run("ip link add cilium_host type veth peer name cilium_net")?;
        lab.finds(NODE, "warning", "cni", "Cilium")
    };
    a_peer_that_someone_added_by_hand: |lab| {
        // It is taken off again within seconds.
        eventually("the difference", || {
            lab.site.gateway.run(&format!("wg set {} peer {}", lab.site.wgnode.device()?.0, key("stranger")))?;
            Ok(lab.complaints(NODE)?.iter().any(|finding| finding["check"] == "drift" && finding["cause"].to_string().contains(&key("stranger"))))
        })
    };
    a_process_that_has_died: |lab| {
        lab.site.wgnode.daemon()?.kill()?;
        lab.finds(NODE, "broken", "process", "no wgnode runs")
    };
    a_client_that_never_came: |lab| {
        let fix = lab.finds(BOB, "broken", "handshake", "never made a handshake");
        fix.map(|fix| assert!(fix.contains(&format!("{ENDPOINT}:51820")), "{fix}"))
    };
    a_preshared_key_that_the_client_lacks: |lab| {
        let old = lab.site.wgnode.config("bob")?;
        lab.site.wgnode.reload("key.yaml", &secret("bob-peer", &format!("presharedKey: {}", key("shared"))))?;
        let bob = Client::connect(&lab.site.host("bob")?, &old)?;
        assert!(!bob.pings(SERVER[0]));
        lab.finds(BOB, "broken", "handshake", "its preshared key differs")
    };
    a_disabled_peer: |lab| lab.edit("", "disabled: true").and_then(|()| lab.finds(ALICE, "broken", "disabled", "disabled"));
    an_expired_peer: |lab| {
        lab.edit("", "expiresAt: '2020-01-01T00:00:00Z'")?;
        lab.finds(ALICE, "broken", "expired", "expired at 2020-01-01")
    };
    a_peer_with_a_mistake: |lab| {
        lab.edit("", "routes: [192.0.2.0/25]")?;
        lab.finds(ALICE, "broken", "refused", "192.0.2.0/25 overlaps")
    };
    a_rule_that_rejects: |lab| {
        lab.edit("", "egressNetworkPolicies: [{action: Accept, protocol: TCP}, {action: Reject, to: {port: 7}}]")?;
        lab.send("192.0.2.2:7", 1, 1)?;
        lab.finds(ALICE, "broken", "policy", "rejected by the peer's spec.egressNetworkPolicies[1] (reject to anywhere port 7)")?;
        lab.edit("", "").map(|()| assert!(lab.complaints(ALICE).unwrap().is_empty(), "the rule has gone"))
    };
    the_networks_default_policy: |lab| {
        lab.edit("egressNetworkPolicies: [{action: Accept, protocol: TCP}]", "")?;
        lab.send("192.0.2.2:7", 1, 1)?;
        lab.finds(ALICE, "broken", "policy", "none of the Wireguard's spec.egressNetworkPolicies matches")
    };
    an_upload_limit: |lab| {
        lab.edit("", "uploadSpeed: {config: 8, unit: kbps}")?;
        lab.send("192.0.2.2:7", 1, 100)?;
        lab.finds(ALICE, "warning", "limit", "over its uploadSpeed")
    };
    a_download_limit: |lab| {
        lab.edit("", "downloadSpeed: {config: 8, unit: kbps}")?;
        lab.send("192.0.2.2:7", 1, 100)?;
        lab.finds(ALICE, "warning", "limit", "over its downloadSpeed")
    };
    a_quota with "--flows-per-peer 5": |lab| {
        lab.send("192.0.2.2:7", 6, 1)?;
        lab.finds(ALICE, "broken", "quota", "as many flows as it may have")
    };
    a_server_that_does_not_answer: |lab| {
        lab.site.server.run(&format!("iptables -A INPUT -p udp --dport {ECHO} -j DROP"))?;
        lab.send("192.0.2.2:7", 1, 1)?;
        lab.finds(ALICE, "warning", "replies", "got no reply, such as udp to 192.0.2.2:7")
    };
    a_dns_server_that_does_not_answer: |lab| {
        lab.send("192.0.2.2:53", 1, 1)?;
        lab.finds(ALICE, "broken", "dns", "answered none of its queries")
    };
    a_dns_server_with_no_route: |lab| {
        lab.edit("dns: 203.0.113.53", "")?;
        lab.finds(ALICE, "broken", "dns", "203.0.113.53 cannot be reached")
    };
    a_dns_server_outside_the_tunnel: |lab| {
        lab.edit("dns: 10.31.0.10", "allowedIPs: 192.0.2.0/24")?;
        lab.finds(ALICE, "broken", "dns", "outside its AllowedIPs")
    };
    a_closed_range with "--closed-ranges 192.0.2.64/26": |lab| {
        lab.send("192.0.2.65:7", 1, 1)?;
        lab.finds(ALICE, "broken", "closed", "the install settings close")
    };
}

#[test]
fn before_an_install_the_machine_itself_is_checked() -> Result<()> {
    let site = Site::new("")?;
    assert!(site.wgnode.run("doctor --local")?.ends_with("0 broken, 0 warnings\n"));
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
