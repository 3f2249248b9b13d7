//! A change of the node or of a policy ends offloads that would otherwise last for half a minute.

use std::net::UdpSocket;
use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use wgnode_abi::Counter;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO};
use wgnode_lab::wait;
use wgnode_tests::maps::count;
use wgnode_tests::site_with_alice;

/// The longest that a change may take to apply, with a margin for the coarse clock.
const DEADLINE: Duration = Duration::from_millis(1250);
const IN_FLIGHT: usize = 50;

/// One socket's flows, each to a port of its own.
struct Flows<'a> {
    site: &'a Site,
    socket: UdpSocket,
    ports: Vec<u16>,
}

impl<'a> Flows<'a> {
    fn new(site: &'a Site, host: &wgnode_lab::netns::Netns, ports: Range<u16>) -> Result<Self> {
        let redirect = format!("-p udp --dport 20000:29999 -j REDIRECT --to-ports {ECHO}");
        site.server.run(&format!("iptables -t nat -A PREROUTING {redirect}"))?;
        let socket = host.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
        Ok(Self { site, socket, ports: ports.collect() })
    }

    /// Sends a datagram on each flow. Returns the number of answers, and of packets that went direct.
    fn send(&self, patience: Duration) -> Result<(usize, usize)> {
        let (before, mut answers) = (count(self.site, Counter::Direct)?, 0);
        self.socket.set_read_timeout(Some(patience))?;
        for ports in self.ports.chunks(IN_FLIGHT) {
            for port in ports {
                self.socket.send_to(b"x", (SERVER[0], *port))?;
            }
            answers += ports.iter().take_while(|_| self.socket.recv(&mut [0]).is_ok()).count();
        }
        Ok((answers, (count(self.site, Counter::Direct)? - before) as usize))
    }

    fn until_direct(&self) -> Result<()> {
        wait::until("nine in ten packets to go direct", Duration::from_secs(90), || {
            let (_, direct) = self.send(traffic::patience())?;
            Ok((10 * direct >= 18 * self.ports.len()).then_some(()))
        })
    }

    fn assert_ended_by(&self, change: &str) -> Result<()> {
        sleep(DEADLINE);
        assert_eq!(self.send(Duration::from_millis(5))?, (0, 0), "{change}");
        Ok(())
    }
}

#[test]
fn thousands_of_slow_flows_go_direct_and_obey_a_new_rule_route_or_policy_within_a_second()
-> Result<()> {
    let (site, alice) = site_with_alice()?;
    // They need more cells than the table starts with.
    let flows = Flows::new(&site, alice.host(), 20_000..26_000)?;
    site.gateway.run("iptables-legacy -A FORWARD -p udp -j ACCEPT")?;
    for (change, undo) in [
        ("iptables-nft -I FORWARD -j DROP", "iptables-nft -D FORWARD -j DROP"),
        ("iptables-legacy -R FORWARD 1 -p udp -j DROP", "iptables-legacy -F"),
        ("ip route add blackhole 192.0.2.2", "ip route del blackhole 192.0.2.2"),
    ] {
        flows.until_direct()?;
        // Offloads go on being ended for a while after an earlier change of rules.
        sleep(Duration::from_secs(3));
        flows.until_direct()?;
        site.gateway.run(change)?;
        flows.assert_ended_by(change)?;
        site.gateway.run(undo)?;
    }
    flows.until_direct()?;
    sleep(2 * DEADLINE);
    let (_, direct) = flows.send(traffic::patience())?;
    assert!(direct > 10_000, "only {direct} packets went direct after a pause");

    let rejecting = peer("alice", "egressNetworkPolicies: [{action: Reject}]");
    site.wgnode.reload("vpn.yaml", &(site::network("") + &rejecting))?;
    flows.assert_ended_by("a policy")
}

#[test]
fn a_slow_flow_obeys_an_ipset_although_nothing_announces_its_changes() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let flows = Flows::new(&site, alice.host(), 20_000..20_001)?;
    site.gateway.run("ipset create banned hash:ip")?;
    site.gateway.run("iptables -I FORWARD -m set --match-set banned dst -j DROP")?;
    sleep(Duration::from_secs(4));
    flows.until_direct()?;
    site.gateway.run(&format!("ipset add banned {}", SERVER[0]))?;
    flows.assert_ended_by("an ipset")
}

#[test]
fn no_packet_goes_direct_while_the_agent_cannot_watch_the_node() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let flows = Flows::new(&site, alice.host(), 20_000..20_001)?;
    flows.until_direct()?;
    // The userspace device stops with the agent, so this looks at a reply.
    let nat = wgnode_tests::maps::flows(&site)?.iter().next().unwrap()?.1;
    let server = site.server.enter(|| Ok(UdpSocket::bind((SERVER[0], ECHO + 1))?))?;
    site.server
        .run("iptables -t nat -A POSTROUTING -p udp --sport 8 -j SNAT --to-source :20000")?;
    site.server.run("conntrack --flush")?;
    let reply = || {
        let before = count(&site, Counter::Direct)?;
        server.send_to(b"x", (site::GATEWAY[0], u16::from_be(nat.port)))?;
        sleep(Duration::from_millis(50));
        anyhow::Ok(count(&site, Counter::Direct)? > before)
    };
    wgnode_tests::eventually("a reply to go direct", reply)?;
    site.wgnode.daemon()?.signal(nix::sys::signal::Signal::SIGSTOP)?;
    sleep(DEADLINE);
    let went_direct = [reply()?, reply()?];
    site.wgnode.daemon()?.signal(nix::sys::signal::Signal::SIGCONT)?;
    assert_eq!(went_direct, [false; 2]);
    Ok(())
}
