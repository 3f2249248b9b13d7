//! Turns ordered rules into two longest-prefix lookups, whatever their number.
//!
//! The first lookup, by destination, selects a table of ports. The second, by protocol and port, gives
//! the verdict. A table's id is a hash of its content: so equal policies share their entries, a
//! restarted agent finds the same ids, and a peer changes policy with one write.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;
use sha2::{Digest, Sha256};
use wgnode_abi::policy::{ACCEPT, PolicyKey, REJECT, SELECT_V4, SELECT_V6};
use wgnode_abi::protocol;

use super::rules::{Protocol, Rule};
use crate::pool::covers;

/// The most map entries that one policy may take.
pub const MAX_ENTRIES: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the rules need more than {MAX_ENTRIES} table entries: use fewer prefixes or ports")]
pub struct TooLarge;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compiled {
    /// The table for the first lookup.
    pub root: u64,
    /// Each entry's prefix length and key, and its value.
    pub entries: BTreeSet<(u32, PolicyKey, u64)>,
}

/// An entry of a table that has no id yet. Its prefix length counts from the selector.
type Row = (u32, PolicyKey, u64);

pub fn compile(rules: &[Rule]) -> Result<Compiled, TooLarge> {
    compile_all(&[rules])
}

/// The policy that accepts a packet only if each of the `lists` does.
pub fn compile_all(lists: &[impl AsRef<[Rule]>]) -> Result<Compiled, TooLarge> {
    let lists = || lists.iter().map(AsRef::as_ref);
    let everything = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
        .into_iter()
        .filter_map(|address: IpAddr| IpNetwork::new(address, 0).ok());
    let prefixes: BTreeSet<IpNetwork> =
        lists().flatten().filter_map(|rule| rule.to).chain(everything).collect();

    let mut entries = BTreeSet::new();
    let mut destinations = Vec::new();
    for prefix in prefixes {
        // Two prefixes either nest or are disjoint, so the longest match decides which rules apply.
        let applies = |rule: &&Rule| rule.to.is_none_or(|to| covers(to, prefix));
        let applying: Vec<Vec<&Rule>> =
            lists().map(|rules| rules.iter().filter(applies).collect()).collect();
        let ports = add_table(port_table(&applying), &mut entries);
        let key = match prefix.ip() {
            IpAddr::V4(address) => PolicyKey::new(0, SELECT_V4, address.octets()),
            IpAddr::V6(address) => PolicyKey::new(0, SELECT_V6, address.octets()),
        };
        destinations.push((8 + u32::from(prefix.prefix()), key, ports));
        if entries.len() + destinations.len() > MAX_ENTRIES {
            return Err(TooLarge);
        }
    }
    Ok(Compiled { root: add_table(destinations, &mut entries), entries })
}

/// The verdicts of rules that all apply to one destination. No rows means "reject everything".
fn port_table(lists: &[Vec<&Rule>]) -> Vec<Row> {
    let verdict = |protocol: Option<Protocol>, port: Option<u16>| {
        let matches = |rule: &&&Rule| {
            (rule.protocol.is_none() || rule.protocol == protocol)
                && rule.ports.as_ref().is_none_or(|ports| port.is_some_and(|p| ports.contains(&p)))
        };
        let accepts = |rules: &Vec<&Rule>| rules.iter().find(matches).is_some_and(|r| r.accept);
        if lists.iter().all(accepts) { ACCEPT } else { REJECT }
    };
    let mut edges = BTreeSet::from([0, 1 << 16]);
    for ports in lists.iter().flatten().filter_map(|rule| rule.ports.as_ref()) {
        edges.extend([u32::from(*ports.start()), u32::from(*ports.end()) + 1]);
    }

    let mut rows = Vec::new();
    let other = verdict(None, None);
    if other == ACCEPT {
        rows.push((0, PolicyKey::new(0, 0, []), other));
    }
    for (protocol, number) in [
        (Protocol::Icmp, protocol::ICMP),
        (Protocol::Tcp, protocol::TCP),
        (Protocol::Udp, protocol::UDP),
    ] {
        let usual = verdict(Some(protocol), None);
        if usual != other {
            rows.push((8, PolicyKey::new(0, number, []), usual));
        }
        if protocol == Protocol::Icmp {
            continue;
        }
        for (&start, &end) in edges.iter().zip(edges.iter().skip(1)) {
            let here = verdict(Some(protocol), Some(start as u16));
            if here != usual {
                rows.extend(blocks(start, end).map(|(port, bits)| {
                    (8 + bits, PolicyKey::new(0, number, port.to_be_bytes()), here)
                }));
            }
        }
    }
    rows
}

/// The aligned blocks that tile the ports from `start` up to `end`, with their prefix lengths.
fn blocks(mut start: u32, end: u32) -> impl Iterator<Item = (u16, u32)> {
    std::iter::from_fn(move || {
        let free_bits = start.trailing_zeros().min((end - start).checked_ilog2()?);
        let block = (start as u16, 16 - free_bits);
        start += 1 << free_bits;
        Some(block)
    })
}

/// Adds `rows` to `entries` as one table, and returns the id of that table.
fn add_table(rows: Vec<Row>, entries: &mut BTreeSet<Row>) -> u64 {
    if rows.is_empty() {
        return REJECT;
    }
    let mut hash = Sha256::new();
    for (bits, key, value) in &rows {
        hash.update([*bits as u8, key.selector]);
        hash.update(key.data);
        hash.update(value.to_le_bytes());
    }
    // Setting the top bit keeps an id distinct from the verdicts and from "no policy".
    let id =
        hash.finalize().iter().take(8).fold(0, |id, byte| id << 8 | u64::from(*byte)) | 1 << 63;
    entries.extend(rows.into_iter().map(|(bits, key, value)| {
        (PolicyKey::TABLE_BITS + bits, PolicyKey { table: id.to_ne_bytes(), ..key }, value)
    }));
    id
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::pool::canonical;

    /// A longest-prefix lookup as the kernel does it.
    fn lookup(compiled: &Compiled, key: PolicyKey) -> u64 {
        let bytes = |key: &PolicyKey| [&key.table[..], &[key.selector], &key.data].concat();
        let bit = |bytes: &[u8], place: u32| bytes[place as usize / 8] >> (7 - place % 8) & 1;
        let wanted = bytes(&key);
        let matching = compiled.entries.iter().filter(|(bits, entry, _)| {
            let entry = bytes(entry);
            (0..*bits).all(|place| bit(&entry, place) == bit(&wanted, place))
        });
        matching.max_by_key(|(bits, ..)| *bits).map_or(REJECT, |(.., value)| *value)
    }

    /// Few addresses and ports, so that rules overlap and packets fall on their edges.
    fn addresses() -> impl Strategy<Value = IpAddr> {
        prop_oneof![
            (0..16u8).prop_map(|n| IpAddr::from([10, 0, n / 4, n % 4])),
            (0..4u16).prop_map(|n| IpAddr::from([0x0a00, 0, 0, 0, 0, 0, 0, n])),
        ]
    }

    fn ports() -> impl Strategy<Value = u16> {
        prop_oneof![0..20u16, 65_530..=u16::MAX]
    }

    fn rules() -> impl Strategy<Value = Rule> {
        let prefixes = (addresses(), prop::sample::select(&[0, 1, 2, 9, 24, 32][..])).prop_map(
            |(address, free)| {
                canonical(
                    IpNetwork::new(address, IpNetwork::from(address).prefix() - free).unwrap(),
                )
            },
        );
        let protocols = prop::sample::select(&[Protocol::Tcp, Protocol::Udp, Protocol::Icmp][..]);
        let ranges = (ports(), ports()).prop_map(|(a, b)| a.min(b)..=a.max(b));
        (
            any::<bool>(),
            prop::option::of(prefixes),
            prop::option::of(protocols),
            prop::option::of(ranges),
        )
            .prop_map(|(accept, to, protocol, ports)| Rule { accept, to, protocol, ports })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_compiled_policy_equals_a_first_match_loop_over_each_list(
            lists in prop::collection::vec(prop::collection::vec(rules(), 0..8), 1..3),
            packets in prop::collection::vec((addresses(), prop::sample::select(&[1u8, 6, 17, 47][..]), ports()), 40),
        ) {
            let compiled = compile_all(&lists).unwrap();
            for (address, number, port) in packets {
                let protocol = [(1, Protocol::Icmp), (6, Protocol::Tcp), (17, Protocol::Udp)].into_iter().find(|(n, _)| *n == number).map(|(_, p)| p);
                let mut first = lists.iter().map(|rules| rules.iter().find(|rule| {
                    rule.to.is_none_or(|to| to.contains(address))
                        && rule.protocol.is_none_or(|wanted| Some(wanted) == protocol)
                        && rule.ports.as_ref().is_none_or(|ports| matches!(number, 6 | 17) && ports.contains(&port))
                }));
                let table = lookup(&compiled, match address {
                    IpAddr::V4(v4) => PolicyKey::new(compiled.root, SELECT_V4, v4.octets()),
                    IpAddr::V6(v6) => PolicyKey::new(compiled.root, SELECT_V6, v6.octets()),
                });
                let accepted = lookup(&compiled, PolicyKey::new(table, number, port.to_be_bytes())) == ACCEPT;
                prop_assert_eq!(accepted, first.all(|rule| rule.is_some_and(|rule| rule.accept)), "{} {} {}", address, number, port);
            }
        }
    }
}
