use std::collections::HashSet;
use std::net::IpAddr;

use wgnode_abi::hosts::{HostEntry, HostKey, LATER_FRAGMENT};
use wgnode_abi::{Address, SECOND, protocol};

use super::OpenedAddresses;
use super::book::{
    Book, Holder, HostMap, Lookup, MOST_OF_A_PEER, Prefix, UNUSED_GRACE, USED_GRACE,
};
use crate::node::datapath::clock::now;
use crate::node::datapath::store::Store;
use crate::node::datapath::store::memory::Memory;
use crate::node::testing::{ip, member, network, set_policy};

type Map = Memory<Prefix, HostEntry>;

impl HostMap for Map {
    fn used_at(&self, key: &Prefix) -> u64 {
        self.entry(key).map_or(0, |entry| entry.used_at)
    }
}

const ALICE: u64 = 11;
const GIT: &str = "{action: Accept, protocol: TCP, to: {host: git.example.test, port: 443}}";

fn holder(owner: u64, fields: &str, rules: &str) -> Holder {
    let alice = member("alice", &["10.8.0.2"]);
    let mut network = network(&format!("peerDomain: vpn.test, {fields}"), &[]);
    set_policy(&mut network, rules);
    let evaluator = network.evaluator();
    let rules = evaluator.rules(&evaluator.profile(alice.subject()));
    Holder { owner, policy: rules.compile().unwrap().root, device: 5, rules: rules.hosts.unwrap() }
}

fn closed_by_default(rules: &str) -> Holder {
    holder(ALICE, "defaultAction: Reject", rules)
}

fn book(rules: &str) -> (Book, Map) {
    let map = Map::new(1 << 14);
    let mut book = Book::adopt(map.clone()).unwrap();
    book.set_holder(ALICE, closed_by_default(rules)).unwrap();
    (book, map)
}

fn open(book: &mut Book, name: &str, address: &str, seconds: u64) {
    book.open(ALICE, ip(address), Lookup { name: name.into(), expires_at: seconds * SECOND }, 0)
        .unwrap();
}

/// Each TCP entry, as `ADDRESS FIRST_PORT/BITS SECONDS`.
fn tcp_entries(map: &Map) -> Vec<String> {
    let tcp = map.entries().into_iter().filter(|((_, key), _)| key.protocol == protocol::TCP);
    let mut all: Vec<_> = tcp
        .map(|((bits, key), entry)| {
            let (address, port) = (key.address.ip().to_canonical(), u16::from_be_bytes(key.port));
            format!(
                "{address} {port}/{} {}",
                bits - HostKey::PROTOCOL_BITS,
                entry.expires_at / SECOND
            )
        })
        .collect();
    all.sort();
    all
}

#[test]
fn a_name_opens_its_own_ports_within_its_prefix_and_nothing_that_is_rejected() {
    let (mut book, map) = book(&format!(
        "{GIT}, {{action: Accept, protocol: TCP, to: {{host: '*.example.test', ip: 10.0.0.0/16, port: 20, endPort: 23}}}}, \
         {{action: Reject, to: {{ip: 10.0.5.0/24}}}}, {{action: Reject, to: {{port: 23}}}}"
    ));
    open(&mut book, "git.example.test", "192.0.2.1", 100);
    open(&mut book, "git.example.test", "10.0.5.1", 100);
    open(&mut book, "wiki.example.test", "10.0.0.1", 200);
    open(&mut book, "wiki.example.test", "192.0.2.2", 200);
    open(&mut book, "example.com", "10.0.0.2", 200);
    assert_eq!(
        tcp_entries(&map),
        ["10.0.0.1 20/15 200", "10.0.0.1 22/16 200", "192.0.2.1 443/16 100"]
    );
    assert_eq!(map.entries().keys().filter(|(_, key)| key.protocol == LATER_FRAGMENT).count(), 2);

    let listed =
        holder(ALICE, "egressNetworkPolicies: [{action: Reject, to: {ip: 192.0.2.1}}]", GIT);
    book.set_holder(ALICE, listed).unwrap();
    assert!(map.entries().is_empty());
}

#[test]
fn each_port_stays_open_for_its_latest_name_and_a_name_that_adds_nothing_is_forgotten() {
    let (mut book, map) = book(&format!(
        "{GIT}, {{action: Accept, protocol: TCP, to: {{host: '*.cdn.test', port: 442, endPort: 443}}}}"
    ));
    open(&mut book, "a.cdn.test", "192.0.2.1", 100);
    open(&mut book, "git.example.test", "192.0.2.1", 300);
    open(&mut book, "b.cdn.test", "192.0.2.1", 200);
    open(&mut book, "git.example.test", "192.0.2.1", 150);
    assert_eq!(tcp_entries(&map), ["192.0.2.1 442/16 200", "192.0.2.1 443/16 300"]);
    let names: Vec<_> = book.lookups(ALICE, ip("192.0.2.1")).iter().map(|one| &*one.name).collect();
    assert_eq!(names, ["git.example.test", "b.cdn.test"]);
}

#[test]
fn the_next_process_adopts_the_names_and_applies_its_own_rules_to_them() {
    let (mut book, map) = book(GIT);
    open(&mut book, "git.example.test", "192.0.2.1", 100);
    let mut next = Book::adopt(map.clone()).unwrap();
    next.set_holder(ALICE, closed_by_default(&GIT.replace("443", "22"))).unwrap();
    assert_eq!(tcp_entries(&map), ["192.0.2.1 22/16 100"]);
    Book::adopt(map.clone()).unwrap().prune(&HashSet::new(), 0).unwrap();
    assert!(map.entries().is_empty());
}

#[test]
fn an_expired_address_stays_only_while_a_connection_may_need_it() {
    let (mut book, mut map) = book(GIT);
    open(&mut book, "git.example.test", "192.0.2.1", 100);
    for (key, entry) in map.entries() {
        map.write(key, HostEntry { used_at: 90 * SECOND, ..entry }).unwrap();
    }
    open(&mut book, "git.example.test", "192.0.2.2", 100);
    let mut left_at = |now| {
        book.prune(&[ALICE].into(), now).unwrap();
        tcp_entries(&map).len()
    };
    let (unused, used) = (100 * SECOND + UNUSED_GRACE, 90 * SECOND + USED_GRACE);
    assert_eq!([unused - 1, unused, used - 1, used].map(&mut left_at), [2, 1, 1, 0]);
}

#[test]
fn a_peer_with_too_many_addresses_loses_its_oldest() {
    let (mut book, map) = book(GIT);
    for number in 0..=MOST_OF_A_PEER as u64 {
        open(
            &mut book,
            "git.example.test",
            &format!("10.0.{}.{}", number >> 8, number & 255),
            100 + number,
        );
    }
    let entries = tcp_entries(&map);
    assert_eq!((entries.len(), &*entries[0]), (MOST_OF_A_PEER, "10.0.0.1 443/16 101"));
}

#[test]
fn an_answer_opens_an_address_for_a_minute_at_least_and_a_standby_gets_the_same() {
    let [(holder, map), (standby, copy)] = [(); 2].map(|()| {
        let map = Map::new(4);
        let opened = OpenedAddresses::adopt(map.clone()).unwrap();
        opened.set_holder(ALICE, closed_by_default(GIT)).unwrap();
        (opened, map)
    });
    let answer = |address: &str, ttl| -> std::array::IntoIter<(IpAddr, u32), 1> {
        [(ip(address), ttl)].into_iter()
    };
    let started = now() / SECOND;
    holder.note_answer(ALICE, "git.example.test", answer("192.0.2.1", 5)).unwrap();
    holder.note_answer(ALICE, "git.example.test", answer("192.0.2.2", 600)).unwrap();
    holder.note_answer(ALICE + 2, "git.example.test", answer("192.0.2.3", 5)).unwrap();
    assert!(holder.note_answer(ALICE, "git.example.test", answer("192.0.2.4", 5)).is_err());
    holder.on_device(5).for_each(|opening| standby.replicate(6, opening).unwrap());
    assert!(copy.entries().is_empty());
    holder.on_device(5).for_each(|opening| standby.replicate(5, opening).unwrap());

    let slack = now() / SECOND - started + 2;
    for map in [map, copy] {
        let left =
            |entry: &String| entry.rsplit(' ').next().unwrap().parse::<u64>().unwrap() - started;
        let [short, long] = tcp_entries(&map).iter().map(left).collect::<Vec<_>>()[..] else {
            panic!()
        };
        assert!((60..=60 + slack).contains(&short) && (600..=600 + slack).contains(&long));
    }
}
