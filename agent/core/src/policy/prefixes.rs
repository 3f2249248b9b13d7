//! Sets of addresses, as prefixes.

use ipnet::IpNet;
use ipnetwork::IpNetwork;

use crate::pool::{covers, overlaps};

/// The fewest prefixes that hold just these addresses, in order.
pub fn aggregate(prefixes: impl IntoIterator<Item = IpNetwork>) -> Vec<IpNetwork> {
    let all: Vec<IpNet> = prefixes.into_iter().filter_map(to_ipnet).collect();
    IpNet::aggregate(&all).into_iter().filter_map(from_ipnet).collect()
}

/// The addresses of `prefix` that are in none of the `holes`.
pub fn subtract(prefix: IpNetwork, holes: &[IpNetwork]) -> Vec<IpNetwork> {
    let holes: Vec<_> = holes.iter().copied().filter(|hole| overlaps(*hole, prefix)).collect();
    if holes.is_empty() {
        return vec![prefix];
    }
    let is_covered = holes.iter().any(|hole| covers(*hole, prefix));
    let whole = to_ipnet(prefix).filter(|_| !is_covered);
    let halves = whole.and_then(|whole| whole.subnets(whole.prefix_len() + 1).ok());
    halves
        .into_iter()
        .flatten()
        .filter_map(from_ipnet)
        .flat_map(|half| subtract(half, &holes))
        .collect()
}

fn to_ipnet(prefix: IpNetwork) -> Option<IpNet> {
    IpNet::new(prefix.ip(), prefix.prefix()).ok()
}

fn from_ipnet(prefix: IpNet) -> Option<IpNetwork> {
    IpNetwork::new(prefix.network(), prefix.prefix_len()).ok()
}
