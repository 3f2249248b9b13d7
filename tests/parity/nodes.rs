//! Whatever works through netfilter's masquerade on a node works through wgnode on that node, with
//! the same source, and `trace` predicts it. The one difference is that netfilter ignores a route's
//! `src`.
//!
//! `WGNODE_LAYOUTS` sets the number of layouts, and `WGNODE_FIRST_LAYOUT` the seed of the first.

use std::collections::BTreeMap;
use std::iter::{Cycle, StepBy};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use wgnode_lab::client::Client;
use wgnode_lab::manifest::peer;
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::plain::PlainTunnel;
use wgnode_lab::site::{self, Site};
use wgnode_lab::traffic::{self, ECHO, Servers, WHO, seen_over_udp, udp};
use wgnode_lab::wait::scaled;
use wgnode_tests::eventually;

use crate::layout::{Layout, TUNNEL};
use crate::request::{Kind, send};

const LAYOUTS: u64 = 8;
/// Before the layout's changes, and again after them.
const REQUESTS: usize = 250;
const PORTS_IN_A_RANGE: usize = 300;
/// The world turns every destination into these, so that it can answer for any address.
const SERVERS: [&str; 2] = ["100.64.0.1", "2001:db8:ffff::1"];

/// A gateway, with wgnode or with netfilter, and the world beyond it.
struct Node<'a> {
    gateway: &'a Netns,
    tunnel: String,
    client: &'a Client,
    world: Netns,
    _servers: Vec<Servers>,
}

impl<'a> Node<'a> {
    fn new(site: &'a Site, tunnel: &str, client: &'a Client) -> Result<Self> {
        let (world, mut servers) = (Netns::new("world")?, Vec::new());
        world.sysctl("net.ipv6.conf.default.accept_dad", "0")?;
        for (tool, address) in ["iptables", "ip6tables"].into_iter().zip(SERVERS) {
            world.add_address("lo", address)?;
            world
                .run(&format!("{tool} -t nat -A PREROUTING -j DNAT --to-destination {address}"))?;
            servers.push(Servers::on(&world, address.parse()?)?);
        }
        client.host().sysctl("net.ipv4.ping_group_range", "0 0")?;
        // So that both gateways choose the same one of several next hops.
        client.host().sysctl("net.ipv6.auto_flowlabels", "0")?;
        site.gateway.run("ip link del lan")?;
        site.watch_forwarding()?;
        Ok(Self {
            gateway: &site.gateway,
            tunnel: tunnel.to_owned(),
            client,
            world,
            _servers: servers,
        })
    }

    fn run(&self, lines: &[String]) -> Result<()> {
        lines
            .iter()
            .try_for_each(|line| self.gateway.run(&line.replace(TUNNEL, &self.tunnel)).map(drop))
    }

    fn build(&self, layout: &Layout) -> Result<()> {
        for (key, value) in &layout.sysctls {
            self.gateway.sysctl(key, &value.to_string())?;
        }
        for cable in &layout.cables {
            netns::link((self.gateway, cable, ""), (&self.world, cable, ""))?;
        }
        layout.on_world.iter().try_for_each(|line| self.world.run(line).map(drop))?;
        let (addresses, routes): (Vec<_>, Vec<_>) =
            layout.on_gateway.iter().cloned().partition(|line| !line.starts_with("ip -"));
        self.run(&addresses)?;
        self.until_addresses_are_usable()?;
        self.run(&routes)
    }

    fn until_addresses_are_usable(&self) -> Result<()> {
        eventually("the links to be up", || {
            let pending = |host: &Netns| {
                let has_no_carrier = host.run("ip -br link show up")?.contains("DOWN");
                anyhow::Ok(
                    has_no_carrier || host.run("ip address show tentative")?.contains("inet6"),
                )
            };
            Ok(!pending(self.gateway)? && !pending(&self.world)?)
        })
    }

    fn dismantle(&self, layout: &Layout) -> Result<()> {
        let bridges = layout
            .on_gateway
            .iter()
            .filter_map(|line| line.strip_prefix("ip link add ")?.split(' ').next());
        for link in bridges.chain(layout.cables.iter().map(String::as_str)) {
            self.gateway.run(&format!("ip link del {link}"))?;
        }
        let rules = layout.on_gateway.iter().filter(|line| line.contains("rule add"));
        self.run(&rules.map(|line| line.replace("rule add", "rule del")).collect::<Vec<_>>())?;
        self.world.run("conntrack -F").map(drop)
    }

    /// Waiting long for every destination that a layout cuts off would take minutes.
    fn reaches(&self, to: IpAddr) -> Result<bool> {
        let socket = udp(self.client.host(), 0, (to, WHO))?;
        socket.set_read_timeout(Some(scaled(Duration::from_millis(150))))?;
        Ok(seen_over_udp(&socket).is_ok())
    }

    /// The route that the kernel takes for the client's packets.
    fn route(&self, to: IpAddr) -> Result<Route> {
        let from = self.client.addresses()[usize::from(to.is_ipv6())];
        let get = |how| {
            self.gateway.run(&format!("ip route get {how} {to} from {from} iif {}", self.tunnel))
        };
        let after = |name, text: &str| {
            text.split_whitespace().skip_while(|word| *word != name).nth(1).map(str::to_owned)
        };
        let entry = get("fibmatch")?;
        let varies = to.is_ipv6() && entry.contains("nexthop");
        let device = after("dev", &get("")?).filter(|_| !varies);
        Ok(Route { source: after("src", &entry).map(|text| text.parse()).transpose()?, device })
    }

    fn has(&self, address: IpAddr) -> Result<bool> {
        Ok(self.gateway.run("ip -br address")?.contains(&format!(" {address}/")))
    }
}

struct Route {
    source: Option<IpAddr>,
    /// `None` for IPv6 multipath, where it depends on the protocol and the flow label.
    device: Option<String>,
}

/// Two flows to one destination, which stay open during the layout's changes.
struct Open {
    to: IpAddr,
    device: Option<String>,
    source: SocketAddr,
    socket: UdpSocket,
    stream: TcpStream,
}

#[derive(Debug, Default)]
struct Tally {
    verdicts: usize,
    traces: usize,
    kept_flows: usize,
    moved_flows: usize,
    with_route_source: usize,
    cut_off: usize,
}

struct Comparison<'a> {
    site: &'a Site,
    ours: Node<'a>,
    theirs: Node<'a>,
    port_ranges: Cycle<StepBy<Range<usize>>>,
    tally: Tally,
}

impl Comparison<'_> {
    fn layout(&mut self, layout: &Layout, random: &mut Rng) -> Result<()> {
        self.on_both(|node| node.build(layout))?;
        let routes = self.requests(layout, random).context("before the changes")?;
        let open = |(to, route): (IpAddr, Route)| {
            let host = self.ours.client.host();
            let (socket, stream) = (udp(host, 0, (to, WHO))?, traffic::tcp(host, (to, ECHO))?);
            let source = seen_over_udp(&socket)?;
            traffic::echo(&stream).map(|()| Open {
                to,
                device: route.device,
                source,
                socket,
                stream,
            })
        };
        let flows: Vec<Open> = routes.into_iter().map(open).collect::<Result<_>>()?;

        self.on_both(|node| {
            node.run(&layout.changes).and_then(|()| node.until_addresses_are_usable())
        })?;
        let routes = self.requests(layout, random).context("after the changes")?;
        for (flow, route) in flows.iter().filter_map(|flow| Some((flow, routes.get(&flow.to)?))) {
            self.open_flow(flow, route)
                .with_context(|| format!("the open flow to {} from {}", flow.to, flow.source))?;
        }
        self.on_both(|node| node.dismantle(layout))
    }

    fn on_both(&self, work: impl Fn(&Node) -> Result<()> + Sync) -> Result<()> {
        std::thread::scope(|scope| {
            let theirs = scope.spawn(|| work(&self.theirs));
            work(&self.ours).and(theirs.join().unwrap())
        })
    }

    /// Returns the route to each destination that netfilter's client reaches.
    fn requests(&mut self, layout: &Layout, random: &mut Rng) -> Result<BTreeMap<IpAddr, Route>> {
        self.site.wgnode.reload("touched.yaml", "")?;
        // A request from the port of an earlier flow would rightly get that flow's source.
        let first = self.port_ranges.next().context("the cycle has ended")?;
        let range = format!("{first} {}", first + PORTS_IN_A_RANGE - 1);
        self.on_both(|node| node.client.host().sysctl("net.ipv4.ip_local_port_range", &range))?;
        let mut routes = BTreeMap::new();
        for &to in &layout.destinations {
            if !self.theirs.reaches(to)? {
                self.tally.cut_off += 1;
                continue;
            }
            let (route, kind) = (self.ours.route(to)?, Kind::draw(random));
            let seen = self.request(kind, to, &route)?.filter(|_| route.device.is_some());
            let arguments = format!("{} --protocol {}", SocketAddr::new(to, WHO), kind.protocol());
            let trace = self.site.wgnode.json(&format!("trace alice {arguments}"))?;
            let has_source = seen.is_none_or(|seen| trace["source"] == seen.to_string());
            ensure!(trace["verdict"] == "forwarded" && has_source, "{seen:?} is not in {trace}");
            self.tally.traces += 1;
            routes.insert(to, route);
        }
        for _ in routes.len()..REQUESTS {
            let Some((to, route)) = random.choice(&routes) else { break };
            self.request(Kind::draw(random), *to, route)?;
        }
        Ok(routes)
    }

    /// Returns the source that the server saw, if it tells.
    fn request(&mut self, kind: Kind, to: IpAddr, route: &Route) -> Result<Option<IpAddr>> {
        let request = |node: &Node| send(node.client.host(), kind, (to, WHO).into());
        let Ok(theirs) = request(&self.theirs) else { return Ok(None) };
        let (ours, expected) =
            (request(&self.ours), theirs.map(|seen| route.source.unwrap_or(seen)));
        ensure!(
            ours == Ok(expected),
            "{kind:?} to {to} gave {ours:?}, and not {expected:?}; netfilter gave {theirs:?}"
        );
        self.tally.verdicts += 1;
        self.tally.with_route_source += usize::from(expected != theirs);
        Ok(expected)
    }

    /// A flow keeps its source while the node has that address and the flow its uplink.
    fn open_flow(&mut self, flow: &Open, route: &Route) -> Result<()> {
        let seen = seen_over_udp(&flow.socket)?;
        if self.ours.has(flow.source.ip())? && route.device.is_some() && route.device == flow.device
        {
            ensure!(seen == flow.source, "it now comes from {seen}");
            self.tally.kept_flows += 1;
            return traffic::echo(&flow.stream);
        }
        ensure!(self.ours.has(seen.ip())?, "it comes from {seen}, which the node does not have");
        self.tally.moved_flows += usize::from(seen != flow.source);
        Ok(())
    }
}

fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |value| value.parse().context(name.to_owned()))
}

#[test]
fn on_seeded_node_layouts_all_that_works_through_masquerade_works() -> Result<()> {
    let (site, plain_site) =
        (Site::start(&(site::network("") + &peer("alice", "")))?, Site::new("")?);
    let (alice, plain) =
        (site.connect("alice")?, PlainTunnel::connect(&plain_site, &plain_site.gateway)?);
    plain_site.gateway.run("iptables -t nat -A POSTROUTING -s 10.8.0.0/24 -j MASQUERADE")?;
    plain_site.gateway.run("ip6tables -t nat -A POSTROUTING -s fd00:8::/64 -j MASQUERADE")?;
    eventually("both tunnels", || {
        Ok(alice.pings(site::SERVER[0]) && plain.client.pings(site::SERVER[0]))
    })?;
    let mut comparison = Comparison {
        ours: Node::new(&site, &site.wgnode.device()?.0, &alice)?,
        theirs: Node::new(&plain_site, plain.server.device(), &plain.client)?,
        site: &site,
        port_ranges: (2000..65_000).step_by(PORTS_IN_A_RANGE).cycle(),
        tally: Tally::default(),
    };

    // Without tcx, pods see the pool, by design.
    let has_pods = wgnode_tests::has_tcx()?;
    let (first, count) = (setting("WGNODE_FIRST_LAYOUT", 0)?, setting("WGNODE_LAYOUTS", LAYOUTS)?);
    // Whether other changes move a flow can depend on the multipath hash, whose key each boot draws.
    let surely_moves = (first + count..)
        .find(|seed| Layout::draw(&mut Rng::with_seed(*seed), has_pods).removes_an_ipv6_address());
    for seed in (first..first + count).chain(surely_moves) {
        let mut random = Rng::with_seed(seed);
        let layout = Layout::draw(&mut random, has_pods);
        let Layout { on_gateway, changes, sysctls, .. } = &layout;
        let describe =
            || format!("layout {seed}: {on_gateway:#?}\n{sysctls:?}\nchanged by {changes:?}");
        comparison.layout(&layout, &mut random).with_context(describe)?;
    }
    let tally = comparison.tally;
    println!("{count} layouts: {tally:?}");
    assert!(
        tally.verdicts > count as usize * REQUESTS * 18 / 10 && tally.cut_off < tally.traces / 5,
        "{tally:?}"
    );
    assert!(
        count < LAYOUTS
            || [tally.kept_flows, tally.moved_flows, tally.with_route_source]
                .iter()
                .all(|n| *n > 0)
    );
    Ok(())
}
