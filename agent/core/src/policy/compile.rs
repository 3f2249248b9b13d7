//! Turns ordered rules into two longest-prefix lookups, whatever their number.
//!
//! The first lookup, by destination, selects a table of ports. The second, by protocol and port, gives
//! the verdict. A table's id is a hash of its content: so equal policies share their entries, a
//! restarted agent finds the same ids, and a peer changes policy with one write.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use sha2::{Digest, Sha256};
use wgnode_abi::policy::{
    ACCEPT, ACCEPTS_SOMETHING, PolicyKey, REJECT, REPLY_ONLY, SELECT_V4, SELECT_V6,
};
use wgnode_abi::protocol;

use super::destinations::{Class, Destination, accepts, classes, destinations};
use super::rules::{Protocol, Rule};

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
    let lists: Vec<&[Rule]> = lists.iter().map(AsRef::as_ref).collect();
    compile_stateful(&lists, None, None)
}

/// A packet that `openings` reject may still be a reply, if each list of `replies` accepts it. `salt`
/// is hashed into the root's id.
pub(super) fn compile_stateful(
    openings: &[&[Rule]],
    replies: Option<&[&[Rule]]>,
    salt: Option<u64>,
) -> Result<Compiled, TooLarge> {
    let (mut entries, mut rows, mut tables) = (BTreeSet::new(), Vec::new(), HashMap::new());
    let lists = [openings, replies.unwrap_or_default()].concat();
    for Destination { prefix, applying, .. } in destinations(&lists) {
        let ports = *tables.entry(applying).or_insert_with_key(|applying| {
            let (for_openings, for_replies) = applying.split_at(openings.len());
            let rows = port_table(&classes(applying), |class| match accepts(for_openings, class) {
                true => ACCEPT,
                false if replies.is_some() && accepts(for_replies, class) => REPLY_ONLY,
                false => REJECT,
            });
            let accepts_something = rows.iter().any(|(.., verdict)| *verdict == ACCEPT);
            add_table(rows, accepts_something, &mut entries)
        });
        let key = match prefix.ip() {
            IpAddr::V4(address) => PolicyKey::new(0, SELECT_V4, address.octets()),
            IpAddr::V6(address) => PolicyKey::new(0, SELECT_V6, address.octets()),
        };
        rows.push((8 + u32::from(prefix.prefix()), key, ports));
        if entries.len() + rows.len() > MAX_ENTRIES {
            return Err(TooLarge);
        }
    }
    // No lookup has the selector 0.
    rows.extend(salt.map(|salt| (8, PolicyKey::new(0, 0, []), salt)));
    Ok(Compiled { root: add_table(rows, true, &mut entries), entries })
}

/// The verdicts at one destination. No rows means "reject everything".
fn port_table(classes: &[Class], verdict: impl Fn(&Class) -> u64) -> Vec<Row> {
    let mut rows = Vec::new();
    let other = verdict(&(None, None));
    if other != REJECT {
        rows.push((0, PolicyKey::new(0, 0, []), other));
    }
    for (protocol, number) in [
        (Protocol::Icmp, protocol::ICMP),
        (Protocol::Tcp, protocol::TCP),
        (Protocol::Udp, protocol::UDP),
    ] {
        let usual = verdict(&(Some(protocol), None));
        if usual != other {
            rows.push((8, PolicyKey::new(0, number, []), usual));
        }
        for class in classes.iter().filter(|(own, _)| *own == Some(protocol)) {
            let here = verdict(class);
            if let Some(ports) = class.1.as_ref().filter(|_| here != usual) {
                let blocks = blocks((*ports.start()).into(), u32::from(*ports.end()) + 1);
                rows.extend(blocks.map(|(port, bits)| {
                    (8 + bits, PolicyKey::new(0, number, port.to_be_bytes()), here)
                }));
            }
        }
    }
    rows
}

/// The aligned blocks that tile the ports from `start` up to `end`, with their prefix lengths.
pub(super) fn blocks(mut start: u32, end: u32) -> impl Iterator<Item = (u16, u32)> {
    std::iter::from_fn(move || {
        let free_bits = start.trailing_zeros().min((end - start).checked_ilog2()?);
        let block = (start as u16, 16 - free_bits);
        start += 1 << free_bits;
        Some(block)
    })
}

/// Adds `rows` to `entries` as one table, and returns the id of that table.
fn add_table(rows: Vec<Row>, accepts_something: bool, entries: &mut BTreeSet<Row>) -> u64 {
    if rows.is_empty() {
        return REJECT;
    }
    let mut hash = Sha256::new();
    for (bits, key, value) in &rows {
        hash.update([*bits as u8, key.selector]);
        hash.update(key.data);
        hash.update(value.to_le_bytes());
    }
    let hash = hash.finalize().iter().take(8).fold(0, |id, byte| id << 8 | u64::from(*byte));
    // One of the two top bits keeps an id distinct from the verdicts and from "no policy".
    let id = match accepts_something {
        true => hash | ACCEPTS_SOMETHING,
        false => hash & !ACCEPTS_SOMETHING | 1 << 62,
    };
    entries.extend(rows.into_iter().map(|(bits, key, value)| {
        (PolicyKey::TABLE_BITS + bits, PolicyKey { table: id.to_ne_bytes(), ..key }, value)
    }));
    id
}

#[cfg(test)]
mod tests {
    use ipnetwork::IpNetwork;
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
