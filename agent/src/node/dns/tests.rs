use std::sync::Arc;
use std::time::{Duration, Instant};

use hickory_proto::op::{Message, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use wgnode_core::alias::Alias;

use super::cache::{Answers, Question};
use super::resolver::{Outcome, Resolver, SOCKETS_OF_A_PEER};
use super::service::upstream_servers;
use super::zone::Zone;
use crate::node::closed::ClosedDestinations;
use crate::node::datapath::OpenedAddresses;
use crate::node::testing::{bound, ip, member, pool};

const ALICE: &str = "10.8.0.2";

fn resolver(fields: &str, alias: Option<Alias>) -> Arc<Resolver> {
    let members =
        [member("alice", &[ALICE, "fd00::2"]), member("office", &["10.8.0.3", "192.168.1.0/24"])];
    let mut bound =
        bound(5, &format!("peerDomain: VPN.test., peerCIDRv6: 'fd00::/64', {fields}"), &members);
    bound.admitted.alias = alias;
    let resolver = Resolver::new(Arc::new(OpenedAddresses::in_memory()));
    *resolver.zone.write() = Zone::of(&bound.admitted);
    Arc::new(resolver)
}

fn query(name: &str, kind: RecordType) -> Message {
    let mut message = Message::query();
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    message
}

/// The answer's records, or else its code.
fn ask(resolver: &Resolver, source: &str, name: &str, kind: RecordType) -> String {
    let query = query(name, kind);
    let reply = match resolver.receive(&query.to_vec().unwrap(), ip(source), false) {
        Outcome::Ignore => return "ignored".to_owned(),
        Outcome::Forward(_) => return "forwarded".to_owned(),
        Outcome::Reply(reply) => Message::from_vec(&reply).unwrap(),
    };
    assert_eq!((reply.metadata.id, &reply.queries), (query.metadata.id, &query.queries));
    match &reply.answers[..] {
        [] => format!("{:?}", reply.metadata.response_code),
        all => all.iter().map(|record| record.data.to_string()).collect::<Vec<_>>().join(" "),
    }
}

#[test]
fn the_zone_has_the_peers_and_their_reverse_names_and_the_rest_is_forwarded() {
    use RecordType::{A, AAAA, AXFR, MX, PTR};
    let resolver = resolver("gatewayAddress: 10.8.0.254", None);
    let six = Name::from(ip("fd00::2")).to_ascii();
    for (source, name, kind, expected) in [
        (ALICE, "Office.vpn.TEST.", A, "10.8.0.3"),
        ("192.168.1.77", "alice.vpn.test.", AAAA, "fd00::2"),
        (ALICE, "vpn.test.", A, "10.8.0.254"),
        (ALICE, "office.vpn.test.", MX, "NoError"),
        (ALICE, "nobody.vpn.test.", A, "NXDomain"),
        (ALICE, "3.0.8.10.in-addr.arpa.", PTR, "office.vpn.test."),
        (ALICE, &six, PTR, "alice.vpn.test."),
        (ALICE, "254.0.8.10.in-addr.arpa.", PTR, "vpn.test."),
        (ALICE, "9.0.8.10.in-addr.arpa.", PTR, "NXDomain"),
        (ALICE, "7.1.168.192.in-addr.arpa.", PTR, "forwarded"),
        (ALICE, "myvpn.test.", A, "forwarded"),
        (ALICE, "vpn.test.", AXFR, "Refused"),
        ("10.8.0.9", "alice.vpn.test.", A, "ignored"),
    ] {
        assert_eq!(ask(&resolver, source, name, kind), expected, "{name}");
    }
}

#[test]
fn an_isolated_peer_cannot_tell_another_from_a_name_that_does_not_exist() {
    let alias = Alias { pool: pool("10.8.0.0/24"), range: pool("250.0.0.0/24") };
    let resolver = resolver("peerIsolation: true", Some(alias));
    let ask = |name, kind| ask(&resolver, "250.0.0.2", name, kind);
    assert_eq!(ask("alice.vpn.test.", RecordType::A), ALICE);
    for kind in [RecordType::A, RecordType::MX, RecordType::ANY] {
        assert_eq!(ask("office.vpn.test.", kind), "NXDomain");
    }
    assert_eq!(ask("3.0.8.10.in-addr.arpa.", RecordType::PTR), "NXDomain");
}

#[test]
fn one_peers_sockets_are_limited_and_come_back() {
    let resolver = resolver("", None);
    let mut held: Vec<_> = std::iter::from_fn(|| resolver.permit(ip(ALICE))).take(999).collect();
    assert_eq!(held.len(), SOCKETS_OF_A_PEER);
    assert!(resolver.permit(ip("fd00::2")).is_none() && resolver.permit(ip("10.8.0.3")).is_some());
    held.pop();
    assert!(resolver.permit(ip(ALICE)).is_some());
}

#[test]
fn no_damaged_query_makes_the_resolver_panic_or_answer_with_garbage() {
    let (resolver, mut random, mut replies) = (resolver("", None), fastrand::Rng::with_seed(1), 0);
    for round in 0..4000 {
        let name = ["alice.vpn.test.", "2.0.8.10.in-addr.arpa."][round % 2];
        let mut bytes = query(name, RecordType::A).to_vec().unwrap();
        for _ in 0..random.usize(1..4) {
            let place = random.usize(..bytes.len());
            bytes[place] = random.u8(..);
        }
        if let Outcome::Reply(reply) = resolver.receive(&bytes, ip(ALICE), false) {
            assert!(Message::from_vec(&reply).is_ok(), "{bytes:?}");
            replies += 1;
        }
    }
    assert!(replies > 100);
}

#[test]
fn an_answer_is_kept_for_its_shortest_ttl_and_a_negative_one_only_with_an_soa() {
    let name = Name::from_ascii("example.test.").unwrap();
    let question = Question {
        name: "example.test".into(),
        kind: RecordType::A,
        dnssec_ok: false,
        checking_disabled: false,
    };
    let address = |ttl| Record::from_rdata(name.clone(), ttl, ip("192.0.2.1").into());
    let soa = Record::from_rdata(
        name.clone(),
        300,
        RData::SOA(SOA::new(name.clone(), name.clone(), 1, 1, 1, 1, 20)),
    );
    let ttls_after = |code, answers: &[Record], authorities: &[Record], seconds| {
        let (mut cache, mut answer, now) =
            (Answers::default(), Message::error_msg(0, OpCode::Query, code), Instant::now());
        (answer.answers, answer.authorities) = (answers.to_vec(), authorities.to_vec());
        cache.insert(question.clone(), &mut answer, now);
        let found = cache.get(&question, now + Duration::from_secs(seconds))?;
        Some(found.all_sections().map(|record| record.ttl).collect::<Vec<_>>())
    };
    let both = [address(30), address(999_999)];
    assert_eq!(ttls_after(ResponseCode::NoError, &both, &[], 29), Some(vec![1, 3571]));
    assert_eq!(ttls_after(ResponseCode::NoError, &both, &[], 30), None);
    assert_eq!(ttls_after(ResponseCode::ServFail, &both, &[], 0), None);
    let soa = [soa];
    assert!(ttls_after(ResponseCode::NXDomain, &[], &soa, 19).is_some());
    assert_eq!(ttls_after(ResponseCode::NXDomain, &[], &soa, 20), None);
    assert_eq!(ttls_after(ResponseCode::NXDomain, &[], &[], 0), None);
}

#[test]
fn the_gateway_asks_neither_itself_nor_a_closed_server() {
    let closed = ClosedDestinations { has_tenants: true, ..ClosedDestinations::default() };
    let bound = bound(5, "peerDomain: vpn.test, dns: '10.8.0.1, 127.0.0.1, 192.0.2.53'", &[]);
    let (servers, left_out) = upstream_servers(&bound.admitted, &closed);
    assert_eq!(
        (servers, left_out.unwrap()),
        (vec![ip("192.0.2.53")], "10.8.0.1 is the gateway itself".into())
    );
}
