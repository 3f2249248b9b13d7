//! The compiled tables against a plain interpreter.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use wgnode_abi::policy::{ACCEPT, PolicyKey, REJECT, REPLY_ONLY};
use wgnode_abi::{V4, V6};
use wgnode_core::policy::{self, Compiled};
use wgnode_lab::policy_model::{Model, Packet, Protocol, RESOLVER, SERVICE, addresses};
use wgnode_lab::site::{ENDPOINT, SERVER};

use crate::accepted;

const PEERS: usize = 5;
const PORTS: [u16; 11] = [1, 6, 7, 8, 52, 53, 54, 79, 80, 81, 65_535];

/// Longest-prefix lookups, as the kernel's trie does them.
struct Trie(HashMap<[u8; 8], Vec<Row>>);

/// A prefix length, a key and a value.
type Row = (u32, [u8; 20], u64);

impl Trie {
    fn new(compiled: &Compiled) -> Self {
        let mut tables = HashMap::<_, Vec<_>>::new();
        for (bits, key, value) in compiled.entries.iter().rev() {
            tables.entry(key.table).or_default().push((
                bits - PolicyKey::TABLE_BITS,
                Self::bytes(key),
                *value,
            ));
        }
        Self(tables)
    }

    fn bytes(key: &PolicyKey) -> [u8; 20] {
        let mut bytes = [key.selector; 20];
        bytes[1..].copy_from_slice(&key.data);
        bytes
    }

    fn get(&self, key: PolicyKey) -> u64 {
        let wanted = Self::bytes(&key);
        let longest = self.0.get(&key.table).into_iter().flatten().find(|(bits, own, _)| {
            let (whole, rest) = (*bits as usize / 8, bits % 8);
            own[..whole] == wanted[..whole]
                && u16::from(own[whole] ^ wanted[whole]) >> (8 - rest) == 0
        });
        longest.map_or(REJECT, |(.., value)| *value)
    }

    fn verdict(&self, root: u64, Packet { to, protocol, port }: Packet) -> u64 {
        let number = match protocol {
            Protocol::Tcp => 6,
            Protocol::Udp => 17,
            Protocol::Icmp if to.is_ipv4() => 1,
            Protocol::Icmp => 58,
            Protocol::Other => 47,
        };
        self.get(match to {
            IpAddr::V4(to) => PolicyKey::port::<V4>(
                self.get(PolicyKey::destination(root, V4::new(to))),
                number,
                port.to_be(),
            ),
            IpAddr::V6(to) => PolicyKey::port::<V6>(
                self.get(PolicyKey::destination(root, V6::new(to))),
                number,
                port.to_be(),
            ),
        })
    }
}

fn packets() -> Vec<Packet> {
    let others = ["192.0.2.3", "192.0.3.2", "10.31.0.8", "203.0.113.1", "2001:db8:1::2"]
        .map(|text| text.parse().unwrap());
    let named = [SERVICE, RESOLVER, ENDPOINT].map(IpAddr::from);
    let all = (0..PEERS).flat_map(addresses).chain(SERVER).chain(named).chain(others);
    let with_ports =
        [Protocol::Tcp, Protocol::Udp].into_iter().flat_map(|one| PORTS.map(|port| (one, port)));
    let kinds: Vec<_> = with_ports.chain([(Protocol::Icmp, 0), (Protocol::Other, 0)]).collect();
    all.flat_map(|to| kinds.iter().map(move |&(protocol, port)| Packet { to, protocol, port }))
        .collect()
}

#[test]
fn the_compiled_policy_gives_the_verdicts_of_the_four_steps() {
    let (packets, mut count, mut kinds) = (packets(), 0, BTreeSet::new());
    for seed in 0..420 {
        let model = Model::random(seed, PEERS);
        let network = accepted(&model.manifest()).desired().networks.remove(0);
        let evaluator = network.evaluator();
        for (number, member) in network.members().enumerate() {
            let profile = evaluator.profile(member.subject());
            let rules = evaluator.rules(&profile);
            let compiled = rules.compile().unwrap();
            let trie = Trie::new(&compiled);
            for &packet in &packets {
                let expected = match model.may_open(number, packet) {
                    true => ACCEPT,
                    false if model.may_reply(number, packet) => REPLY_ONLY,
                    false => REJECT,
                };
                let found = if rules.is_unrestricted() {
                    ACCEPT
                } else {
                    trie.verdict(compiled.root, packet)
                };
                assert_eq!(found, expected, "p{number}, {packet:?}:\n{}", model.manifest());
                kinds.insert(found);
                count += 1;
                // The commands name a rule by another way, which must agree.
                if count % 23 == 0 && packet.protocol == Protocol::Tcp {
                    let decision = evaluator.decide(
                        &profile,
                        packet.to,
                        Some(policy::Protocol::Tcp),
                        packet.port,
                    );
                    assert_eq!(decision.accepts, expected == ACCEPT, "{decision:?}");
                }
            }
        }
    }
    assert!(count > 1_000_000 && kinds.len() == 3, "{count} verdicts, of {kinds:?}");
}
