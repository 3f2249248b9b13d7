//! The install settings: flags of `agent` and `up` that no resource can override.

use ipnetwork::IpNetwork;
use wgnode_abi::maps;
use wgnode_core::bounds::Bounds;
use wgnode_core::{alias, parse_prefix};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct Options {
    /// How many flows the NAT table holds, for each address family
    #[arg(long, env = "WGNODE_MAX_FLOWS", value_name = "N", default_value_t = maps::FLOWS,
        value_parser = clap::value_parser!(u32).range(64..=1 << 24))]
    pub max_flows: u32,
    /// The most flows that one peer may have
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = clap::value_parser!(u32).range(1..))]
    pub flows_per_peer: u32,
    /// The most packets a second that one peer may send to the DNS server of a peerDomain
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(10..=10_000_000))]
    pub dns_queries_per_peer: u32,
    /// The IPv4 block that stands in, on this node, for a pool that another network already uses
    #[arg(long, value_name = "PREFIX", default_value = alias::DEFAULT_BLOCK, value_parser = ipv4_prefix)]
    pub alias_range: IpNetwork,
    /// Destinations that no peer may reach
    #[arg(long, value_name = "PREFIX,...", value_delimiter = ',', value_parser = parse_prefix)]
    pub closed_ranges: Vec<IpNetwork>,
    /// Block peers from this node's addresses, and in a cluster from those of every node
    #[arg(long)]
    pub close_nodes: bool,
    /// The most that the history takes in the state folder; with 0, its records are only printed
    #[arg(long, value_name = "MIB", default_value_t = 256)]
    pub history_mib: u32,
    #[command(flatten)]
    pub bounds: BoundsOptions,
    /// `None` without a cluster.
    #[arg(skip)]
    pub cluster: Option<ClusterOptions>,
}

/// The settings that only an agent has.
#[derive(Clone)]
pub struct ClusterOptions {
    pub floating_ranges: Vec<IpNetwork>,
    /// 0 if gateways exchange no heartbeats.
    pub failover_port: u16,
    pub routes: ClusterRouteOptions,
}

impl Options {
    /// The UDP port between the nodes, if the install settings allow cluster routes.
    pub fn transit_port(&self) -> Option<u16> {
        let routes = &self.cluster.as_ref()?.routes;
        (!routes.ranges.cluster_route_ranges.is_empty()).then_some(routes.cluster_route_port)
    }

    pub fn bounds(&self) -> Bounds {
        let floating = self.cluster.as_ref().map(|cluster| cluster.floating_ranges.clone());
        Bounds { floating, ..Bounds::from(&self.bounds) }
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct FloatingOptions {
    /// Allow floating addresses within these prefixes [default: none]
    #[arg(long, value_name = "PREFIX,...", value_delimiter = ',', value_parser = parse_prefix)]
    pub floating_ranges: Vec<IpNetwork>,
}

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Cluster routes")]
pub struct ClusterRouteRanges {
    /// Allow networks with clusterRoutes to attract these prefixes [default: none]
    #[arg(long, value_name = "PREFIX,...", value_delimiter = ',', value_parser = parse_prefix)]
    pub cluster_route_ranges: Vec<IpNetwork>,
}

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Cluster routes")]
pub struct ClusterRouteOptions {
    #[command(flatten)]
    pub ranges: ClusterRouteRanges,
    /// The UDP port on which nodes send each other the packets for those prefixes
    #[arg(long, value_name = "PORT", default_value_t = 9588, value_parser = clap::value_parser!(u16).range(1..))]
    pub cluster_route_port: u16,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct BoundsOptions {
    /// Serve only networks in these namespaces
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    allowed_namespaces: Vec<String>,
    /// Serve only pools within these prefixes
    #[arg(long, value_name = "PREFIX,...", value_delimiter = ',', value_parser = parse_prefix)]
    allowed_pools: Vec<IpNetwork>,
    /// Serve only peers whose routes, and addresses outside their pool, are within these prefixes
    #[arg(long, value_name = "PREFIX,...", value_delimiter = ',', value_parser = parse_prefix)]
    allowed_routes: Vec<IpNetwork>,
}

impl From<&BoundsOptions> for Bounds {
    fn from(options: &BoundsOptions) -> Self {
        let BoundsOptions { allowed_namespaces, allowed_pools, allowed_routes } = options.clone();
        Self {
            namespaces: allowed_namespaces,
            pools: allowed_pools,
            routes: allowed_routes,
            floating: None,
        }
    }
}

fn ipv4_prefix(text: &str) -> Result<IpNetwork, String> {
    let prefix =
        Some(parse_prefix(text)?).filter(|prefix| prefix.is_ipv4() && prefix.prefix() >= 4);
    prefix.ok_or_else(|| "not an IPv4 prefix of /4 or longer".to_owned())
}
