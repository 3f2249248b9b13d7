//! Seeded layouts of a node: uplinks, addresses, routes, rules, pods and sysctls. One other host,
//! the world, is at the far end of every uplink, and plays all routers, servers and pods.

use std::net::IpAddr;

use fastrand::Rng;

/// How many routed prefixes each family has.
const BLOCKS: u8 = 6;
const POOLS: [&str; 2] = ["10.8.0.0/24", "fd00:8::/64"];
const IP: [&str; 2] = ["ip -4", "ip -6"];
/// Stands for the name of the gateway's WireGuard device in a command.
pub const TUNNEL: &str = "TUNNEL";

#[derive(Debug, Default)]
pub struct Layout {
    /// The veths between the gateway and the world, which have the same name at both ends.
    pub cables: Vec<String>,
    pub on_gateway: Vec<String>,
    pub on_world: Vec<String>,
    pub sysctls: Vec<(&'static str, u8)>,
    /// Commands for the gateway while flows are open.
    pub changes: Vec<String>,
    /// The world's addresses on the cables.
    pub neighbours: Vec<IpAddr>,
    pub destinations: Vec<IpAddr>,
    subnets: Vec<Subnet>,
    /// Addresses that a route may name as its source, each with its family.
    sources: Vec<(usize, String)>,
}

#[derive(Clone, Debug)]
struct Subnet {
    family: usize,
    device: String,
    /// An address without its last number.
    base: String,
}

impl Subnet {
    fn host(&self, number: u8) -> String {
        format!("{}{number}", self.base)
    }

    fn address(&self, verb: &str, number: u8) -> String {
        let length = [24, 64][self.family];
        format!("ip address {verb} {}/{length} dev {}", self.host(number), self.device)
    }

    fn next_hop(&self) -> String {
        format!("via {} dev {}", self.host(254), self.device)
    }
}

impl Layout {
    /// With `has_pods`, a layout may have bridges of veths and routed pods.
    pub fn draw(random: &mut Rng, has_pods: bool) -> Self {
        let mut layout = Self::default();
        for number in 0..random.u8(1..=3) {
            let is_bridge = has_pods && random.u8(..3) == 0;
            layout.add_uplink(random, number, is_bridge);
        }
        if has_pods && random.bool() {
            layout.add_routed_pod();
        }
        for family in 0..2 {
            layout.add_routes(random, family);
            layout.add_changes(random, family);
        }
        // A strict filter on a node with several links drops the replies that come by another one,
        // and which those are depends on the route's source, which netfilter ignores.
        let rp_filter = if layout.cables.len() == 1 { random.u8(..3) } else { 2 * random.u8(..2) };
        layout.sysctls = vec![
            ("net.ipv4.conf.all.rp_filter", rp_filter),
            ("net.ipv4.conf.all.promote_secondaries", random.u8(..2)),
            ("net.ipv4.conf.all.arp_announce", random.u8(..3)),
            ("net.ipv4.conf.all.src_valid_mark", random.u8(..2)),
        ];
        layout.destinations.extend(&layout.neighbours);
        layout
    }

    pub fn removes_an_ipv6_address(&self) -> bool {
        self.changes.iter().any(|line| line.starts_with("ip address del") && line.contains(':'))
    }

    fn add_uplink(&mut self, random: &mut Rng, number: u8, is_bridge: bool) {
        let cable = format!("up{number}");
        let device = if is_bridge { format!("br{number}") } else { cable.clone() };
        if is_bridge {
            self.on_gateway.push(format!("ip link add {device} up type bridge mcast_snooping 0"));
            self.on_gateway.push(format!("ip link set {cable} master {device}"));
        }
        for family in 0..2 {
            for index in 0..random.u8(1..=2) {
                let base = match (family, random.u8(..3)) {
                    (0, _) => format!("10.2{number}.{index}."),
                    (_, 0) => format!("fd00:2{number}:{index}::"),
                    _ => format!("2001:db8:{}{number}{index}::", random.u8(4..=5)),
                };
                let subnet = Subnet { family, device: device.clone(), base };
                // Among equally good IPv6 addresses, the kernel's choice is not specified.
                for host in 1..=random.u8(1..=[2, 1][family]) {
                    self.on_gateway.push(subnet.address("add", host));
                    self.sources.push((family, subnet.host(host)));
                }
                self.on_world
                    .push(Subnet { device: cable.clone(), ..subnet.clone() }.address("add", 254));
                self.neighbours.push(subnet.host(254).parse().unwrap());
                self.subnets.push(subnet);
            }
            if random.bool() {
                self.add_floating(random, family, number, &device);
            }
        }
        self.cables.push(cable);
    }

    /// A host address, before or after the link's others.
    fn add_floating(&mut self, random: &mut Rng, family: usize, number: u8, device: &str) {
        let address =
            [format!("10.99.0.1{number}"), format!("2001:db8:9{number}00::1")][family].clone();
        let own = self
            .on_gateway
            .iter()
            .position(|line| line.starts_with("ip address") && line.ends_with(device));
        let place = own.filter(|_| random.bool()).unwrap_or(self.on_gateway.len());
        self.on_gateway.insert(place, format!("ip address add {address} dev {device}"));
        self.on_world.push(format!("ip route add {address} dev up{number}"));
        self.sources.push((family, address));
    }

    /// The veth has no address, so the node's packets get one of another link.
    fn add_routed_pod(&mut self) {
        self.cables.push("pod".to_owned());
        self.on_gateway.push("ip route add 10.244.0.5 dev pod".to_owned());
        self.on_world.push("ip address add 10.244.0.5 dev pod".to_owned());
        self.on_world.push("ip route add default dev pod".to_owned());
        self.destinations.push([10, 244, 0, 5].into());
    }

    fn add_routes(&mut self, random: &mut Rng, family: usize) {
        let ip = IP[family];
        let mut lines = vec![format!("{ip} route add default {}", self.way(random, family))];
        for block in 0..BLOCKS {
            let (prefix, destination) = block_of(family, block);
            self.destinations.push(destination);
            match random.u8(..5) {
                0 | 1 => {
                    lines.push(format!("{ip} route add {prefix} {}", self.way(random, family)))
                }
                2 => lines.push(format!(
                    "{ip} route add {prefix} table 100 {}",
                    self.way(random, family)
                )),
                _ => {}
            }
        }
        let selector = match random.u8(..6) {
            0 => format!("from {}", POOLS[family]),
            1 => format!("iif {TUNNEL}"),
            2 => format!("to {}", block_of(family, random.u8(..BLOCKS)).0),
            3 => "from all".to_owned(),
            _ => "fwmark 7".to_owned(),
        };
        if selector != "from all" && random.bool() {
            lines.push(format!("{ip} route add default table 100 {}", self.way(random, family)));
            // As wg-quick does it: the main table keeps all but its default route.
            if random.bool() {
                lines
                    .push(format!("{ip} rule add priority 90 lookup main suppress_prefixlength 0"));
            }
        }
        lines.push(format!("{ip} rule add priority 100 {selector} lookup 100"));
        self.on_gateway.extend(lines);
    }

    /// The rest of a route: one next hop or two, and perhaps a source.
    fn way(&self, random: &mut Rng, family: usize) -> String {
        let [one, other] = [(); 2].map(|()| self.subnet(random, family));
        let sources: Vec<_> = self.sources.iter().filter(|source| source.0 == family).collect();
        match random.u8(..6) {
            0 if one.device != other.device => {
                format!("nexthop {} nexthop {}", one.next_hop(), other.next_hop())
            }
            1 | 2 => format!("{} src {}", one.next_hop(), random.choice(sources).unwrap().1),
            _ => one.next_hop(),
        }
    }

    fn subnet(&self, random: &mut Rng, family: usize) -> Subnet {
        let all: Vec<_> = self.subnets.iter().filter(|subnet| subnet.family == family).collect();
        random.choice(all).unwrap().clone()
    }

    fn add_changes(&mut self, random: &mut Rng, family: usize) {
        let (subnet, prefix) =
            (self.subnet(random, family), block_of(family, random.u8(..BLOCKS)).0);
        let reroute = format!("{} route replace {prefix} {}", IP[family], self.way(random, family));
        self.changes.extend(match random.u8(..4) {
            0 => vec![subnet.address("add", 9)],
            1 => vec![subnet.address("add", 9), subnet.address("del", 1)],
            2 => vec![format!("ip address add {} dev {}", subnet.host(77), subnet.device)],
            _ => vec![reroute],
        });
    }
}

/// A routed prefix, and an address in it.
fn block_of(family: usize, block: u8) -> (String, IpAddr) {
    let (prefix, address) = match family {
        0 => (format!("203.0.113.{}/28", 16 * block), format!("203.0.113.{}", 16 * block + 1)),
        _ => (format!("2001:db8:5{block}8::/48"), format!("2001:db8:5{block}8::1:1")),
    };
    (prefix, address.parse().unwrap())
}
