//! Cached lookups through a tunnel, answered by wgnode and by dnsmasq on the same gateway.

use std::net::{IpAddr, UdpSocket};
use std::time::Instant;

use anyhow::{Result, ensure};
use wgnode_lab::client::Client;
use wgnode_lab::dns::{Dnsmasq, query};
use wgnode_lab::manifest::{network, peer_of};
use wgnode_lab::site::{ENDPOINT, SERVER, Site};
use wgnode_lab::traffic;

use super::procfs;
use super::report::{Report, Spread};

const ROUNDS: usize = 11;
const LOOKUPS: usize = 40_000;
const NAMES: usize = 100;
/// How many queries are on their way at once.
const WINDOW: usize = 64;
const ANSWER: [u8; 4] = [203, 0, 113, 1];

pub fn run(report: &mut Report) -> Result<()> {
    eprintln!("==> Cached lookups from wgnode and from dnsmasq");
    let with_peer = |name, fields: &str| {
        network(name, &format!("externalAddress: {ENDPOINT}, {fields}")) + &peer_of(name, name, "")
    };
    let ours = with_peer("ours", &format!("peerDomain: vpn.test, dns: {}", SERVER[0]));
    let mut site =
        Site::new(&(ours + &with_peer("theirs", "peerCIDR: 10.9.0.0/24, dns: 10.9.0.1")))?;
    site.wgnode.flags = "--dns-queries-per-peer 10000000".to_owned();
    site.wgnode.start()?;
    let names: Vec<String> =
        (0..NAMES).map(|number| format!("host{number}.example.test")).collect();
    let hosts: String =
        names.iter().map(|name| format!("{} {name}\n", IpAddr::from(ANSWER))).collect();
    let upstream = Dnsmasq::start(&site.server, SERVER[0], &hosts, "--local-ttl=3600")?;
    let flags = format!("--server={} --cache-size=1000", SERVER[0]);
    let dnsmasq = Dnsmasq::start(&site.gateway, "10.9.0.1", "", &flags)?;

    let mut servers = [
        Server::new(site.connect("ours")?, [10, 8, 0, 1], (site.wgnode.daemon()?.pid(), "dns"))?,
        Server::new(site.connect("theirs")?, [10, 9, 0, 1], (dnsmasq.daemon.pid(), "dnsmasq"))?,
    ];
    let queries: Vec<Vec<u8>> = names.iter().zip(0..).map(|(name, id)| query(id, name)).collect();
    servers.iter().try_for_each(|server| server.look_up(&queries, NAMES))?;
    // From here on only a cache can answer.
    drop(upstream);
    for _ in 0..ROUNDS {
        servers.iter_mut().try_for_each(|server| server.measure(&queries))?;
    }

    let [ours, theirs] = &servers;
    report.add(
        "dns_vs_dnsmasq",
        "wgnode's cached lookups for a second of its server's CPU time, over dnsmasq's",
        Spread::of_ratios(&ours.by_cpu_time, &theirs.by_cpu_time),
    );
    report.add(
        "dns_through_tunnel_vs_dnsmasq",
        "The same by the clock, with the client and both ends of the tunnel on the same cores",
        Spread::of_ratios(&ours.by_clock, &theirs.by_clock),
    );
    for (key, server) in [("dns", ours), ("dnsmasq", theirs)] {
        let meaning = "Cached lookups for a second of that server's CPU time";
        report.add(
            format!("{key}_lookups_per_second"),
            meaning,
            Spread::of(server.by_cpu_time.clone()),
        );
    }
    Ok(())
}

struct Server {
    socket: UdpSocket,
    /// The process, and the name of its thread that answers.
    thread: (u32, &'static str),
    /// Lookups a second, for each round.
    by_cpu_time: Vec<f64>,
    by_clock: Vec<f64>,
    _client: Client,
}

impl Server {
    fn new(client: Client, address: [u8; 4], thread: (u32, &'static str)) -> Result<Self> {
        let socket = traffic::udp(client.host(), 0, (address, 53))?;
        Ok(Self { socket, thread, by_cpu_time: Vec::new(), by_clock: Vec::new(), _client: client })
    }

    fn measure(&mut self, queries: &[Vec<u8>]) -> Result<()> {
        let cpu_time = || procfs::thread_time(self.thread.0, &[self.thread.1]);
        let (before, started) = (cpu_time()?, Instant::now());
        self.look_up(queries, LOOKUPS)?;
        self.by_clock.push(LOOKUPS as f64 / started.elapsed().as_secs_f64());
        self.by_cpu_time.push(LOOKUPS as f64 / (cpu_time()? - before).as_secs_f64());
        Ok(())
    }

    /// Fails unless every query gets the right address.
    fn look_up(&self, queries: &[Vec<u8>], count: usize) -> Result<()> {
        let (mut unsent, mut answer) = (queries.iter().cycle().take(count), [0; 512]);
        unsent.by_ref().take(WINDOW).try_for_each(|query| self.socket.send(query).map(drop))?;
        for _ in 0..count {
            let length = self.socket.recv(&mut answer)?;
            ensure!(answer[..length].ends_with(&ANSWER), "{} gave a wrong answer", self.thread.1);
            unsent.next().map(|query| self.socket.send(query)).transpose()?;
        }
        Ok(())
    }
}
