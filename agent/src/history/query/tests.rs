use wgnode_api::ObjectId;

use super::*;

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_900_000_000 + seconds).unwrap()
}

fn record(event: Event, peer: &str, since: i64, time: i64) -> Record {
    Record {
        event,
        since: Some(at(since)),
        time: at(time),
        network: Some(ObjectId::new("team", "vpn")),
        peer: Some(peer.to_owned()),
        address: Some([10, 8, 0, 2].into()),
        gateway: "one".to_owned(),
        ..Record::default()
    }
}

fn flow(peer: &str, port: u16, since: i64, time: i64) -> Record {
    let (source, translated) =
        (Some(([10, 8, 0, 9], 4000).into()), Some(([192, 0, 2, 1], port).into()));
    Record { source, translated, ..record(Event::Flow, peer, since, time) }
}

fn peers(query: Query, stored: &[Record], current: &[Record]) -> Vec<String> {
    let mut selection = Selection::new(query);
    stored.iter().for_each(|one| selection.offer_line(&serde_json::to_string(one).unwrap()));
    current.iter().for_each(|one| selection.offer_current(one.clone()));
    selection.finish().0.into_iter().map(|record| record.peer.unwrap()).collect()
}

#[test]
fn an_address_is_that_of_whoever_held_it_at_the_time() {
    let of_policy =
        Record { policy: Some("db".to_owned()), ..record(Event::Revoked, "carol", 0, 900) };
    let stored = [record(Event::Revoked, "alice", 0, 100), of_policy];
    let site = Record {
        prefixes: vec!["172.16.0.0/16".parse().unwrap()],
        ..record(Event::Granted, "bob", 200, 200)
    };
    let holders = |address: [u8; 4], time: Option<i64>| {
        let query = Query {
            source: Some((address.into(), Some(5))),
            at: time.map(at),
            limit: 9,
            ..Query::default()
        };
        peers(query, &stored, std::slice::from_ref(&site)).join(" ")
    };
    let times = [Some(-1), Some(50), Some(150), Some(250), None];
    assert_eq!(
        times.map(|time| holders([10, 8, 0, 2], time)),
        ["", "alice", "", "bob", "alice bob"]
    );
    assert_eq!([holders([172, 16, 3, 4], Some(250)), holders([10, 8, 0, 20], None)], ["bob", ""]);
}

#[test]
fn a_masqueraded_port_is_that_of_the_flow_which_was_open_then() {
    let stored = [
        flow("alice", 12_000, 0, 100),
        flow("bob", 12_000, 200, 300),
        flow("carol", 12_001, 0, 300),
    ];
    let owners = |port, time| {
        let query = Query {
            source: Some(([192, 0, 2, 1].into(), port)),
            at: Some(at(time)),
            limit: 9,
            ..Query::default()
        };
        peers(query, &stored, &[]).join(" ")
    };
    assert_eq!(
        [50, 104, 150, 196].map(|time| owners(Some(12_000), time)),
        ["alice", "alice", "", "bob"]
    );
    assert_eq!(owners(None, 50), "alice carol");
}

#[test]
fn the_newest_records_of_just_that_peer_are_given() {
    let stored = [("al", 1), ("alice", 2), ("al", 3), ("al", 4)]
        .map(|(peer, time)| record(Event::Roamed, peer, 0, time));
    let query = Query { peer: Some("al".to_owned()), limit: 2, ..Query::default() };
    let mut selection = Selection::new(query.clone());
    stored.iter().rev().for_each(|one| selection.offer(one.clone()));
    assert_eq!(selection.finish(), (stored[2..].to_vec(), true));
    assert_eq!(peers(Query { since: at(4), ..query.clone() }, &stored, &[]), ["al"]);
    assert_eq!(
        peers(Query { namespace: Some("other".to_owned()), ..query }, &stored, &[]),
        [""; 0]
    );
}

#[test]
fn two_gateways_records_of_one_change_are_one_and_a_flow_is_given_once() {
    let on_two = |record| Record { gateway: "two".to_owned(), ..record };
    let (granted, again) =
        (record(Event::Granted, "alice", 0, 0), record(Event::Granted, "alice", 9, 9));
    let (progress, ended) =
        (Record { open: true, ..flow("alice", 12_000, 20, 620) }, flow("alice", 12_000, 20, 700));
    let connected = record(Event::Connected, "alice", 10, 10);
    let kept = [
        granted.clone(),
        again.clone(),
        connected.clone(),
        on_two(connected),
        ended,
        flow("alice", 12_000, 800, 801),
    ];
    assert_eq!(merge([&kept[..], &[on_two(granted), on_two(again), progress]].concat()), kept);
}
