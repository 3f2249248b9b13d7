use std::time::Duration;

use serde_json::json;
use wgnode_api::WireguardPolicy;
use wgnode_core::desired::Absence;
use wgnode_core::keys::SecretKey;
use wgnode_core::policy::Labels;

use super::*;

const START: u64 = 1_900_000_000;

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(START + seconds)
}

fn member(name: &str, address: &str) -> Member {
    let object = json!({
        "metadata": {"name": name},
        "spec": {"wireguardRef": "vpn", "owner": format!("{name}@example.com")},
        "status": {"accepted": {"wireguardRef": "vpn", "keyFromSecret": true, "addresses": [address],
            "publicKey": PublicKey([name.as_bytes()[0]; 32]).to_string()}},
    });
    Member::clone(&Member::of(&serde_json::from_value(object).unwrap()).unwrap())
}

fn network(members: &[Member]) -> Network {
    let peers = members.iter().map(|one| (one.name.clone(), Ok(Arc::new(one.clone()))));
    let private_key = SecretKey::parse(PublicKey([9; 32]).to_string().as_bytes()).unwrap();
    let keys = Some(Arc::new(GatewayKeys { private_key, preshared_keys: BTreeMap::new() }));
    let record =
        wgnode_api::NetworkRecord { pools: vec!["10.8.0.0/24".into()], ..Default::default() };
    Network::new(ObjectId::new("team", "vpn"), &record, keys, peers.collect(), Arc::default())
        .unwrap()
}

/// A tracker, and all that it has recorded.
#[derive(Default)]
struct Gateway(Tracker, Vec<Record>);

impl Gateway {
    fn step(&mut self, step: impl FnOnce(&mut Tracker, Sink<'_>)) -> Vec<String> {
        let before = self.1.len();
        step(&mut self.0, &mut |record| self.1.push(record));
        let line = |record: &Record| {
            let policy =
                record.policy.as_ref().map(|name| format!(" by {name}")).unwrap_or_default();
            format!("{:?} {}{policy}", record.event, record.peer.as_ref().unwrap())
        };
        self.1[before..].iter().map(line).collect()
    }

    fn serve(&mut self, network: &Network, seconds: u64) -> Vec<String> {
        let now = at(seconds).try_into().unwrap();
        self.step(|tracker, sink| tracker.compare_all(network, &BTreeMap::new(), now, sink))
    }

    /// Every peer has this session: a port, and the time of its handshake.
    fn read(
        &mut self,
        network: &Network,
        seconds: u64,
        session: Option<(u16, u64)>,
    ) -> Vec<String> {
        let seen = session.map(|(port, handshake)| Seen {
            endpoint: ([198, 51, 100, 7], port).into(),
            handshake: at(handshake),
            ends: at(handshake + 180),
        });
        self.step(|tracker, sink| tracker.compare_sessions(network, at(seconds), |_| seen, sink))
    }

    fn last_times(&self) -> [Option<u64>; 2] {
        let last = self.1.last().unwrap();
        [last.since, Some(last.time)].map(|time| Some(time?.as_second() as u64 - START))
    }
}

const NOTHING: [&str; 0] = [];

#[test]
fn a_peer_is_recorded_when_its_access_its_keys_or_its_address_change_and_not_otherwise() {
    let (mut gateway, alice) = (Gateway::default(), member("alice", "10.8.0.2"));
    assert_eq!(gateway.serve(&network(std::slice::from_ref(&alice)), 0), ["Granted alice"]);
    let limited = Member { upload: 1000.try_into().ok(), ..alice.clone() };
    assert_eq!(gateway.serve(&network(std::slice::from_ref(&limited)), 5), NOTHING);
    assert_eq!(gateway.serve(&Network { keys: None, ..network(&[limited]) }, 6), NOTHING);
    let rotated = Member { public_key: PublicKey([7; 32]), ..alice };
    assert_eq!(gateway.serve(&network(&[rotated]), 10), ["KeyChanged alice"]);
    assert_eq!(
        gateway.serve(&network(&[member("alice", "10.8.0.3")]), 20),
        ["Revoked alice", "Granted alice"]
    );

    let mut disabled = network(&[]);
    disabled.peers.insert("alice".to_owned(), Err(Absence::Disabled));
    assert_eq!(gateway.serve(&disabled, 30), ["Revoked alice"]);
    assert_eq!(gateway.last_times(), [Some(20), Some(30)]);
    assert_eq!(gateway.1.last().unwrap().reason.as_deref(), Some("it is disabled"));
    assert_eq!(gateway.serve(&network(&[]), 40), NOTHING);
}

#[test]
fn a_session_is_recorded_from_its_handshake_until_it_can_no_longer_be_used() {
    let (mut gateway, network) = (Gateway::default(), network(&[member("alice", "10.8.0.2")]));
    gateway.serve(&network, 0);
    assert_eq!(gateway.read(&network, 4, None), NOTHING);
    assert_eq!(gateway.read(&network, 8, Some((1000, 6))), ["Connected alice"]);
    assert_eq!(gateway.last_times(), [None, Some(6)]);
    assert_eq!(gateway.read(&network, 130, Some((1000, 126))), NOTHING);
    assert_eq!(gateway.read(&network, 134, Some((2000, 126))), ["Roamed alice"]);
    assert_eq!(gateway.read(&network, 310, Some((2000, 126))), ["Disconnected alice"]);
    assert_eq!(gateway.last_times(), [Some(6), Some(306)]);
    assert_eq!(gateway.read(&network, 314, Some((2000, 126))), NOTHING);

    gateway.read(&network, 400, Some((2000, 399)));
    assert_eq!(gateway.serve(&self::network(&[]), 410), ["Revoked alice", "Disconnected alice"]);
}

#[test]
fn a_policy_that_begins_or_ceases_to_select_a_peer_is_a_grant_or_a_revocation() {
    let policy = |name: &str, action: &str| -> WireguardPolicy {
        let selector = json!({"matchLabels": {"team": name}});
        let spec =
            json!({"wireguardRef": "vpn", "peerSelector": selector, "rules": [{"action": action}]});
        serde_json::from_value(
            json!({"metadata": {"namespace": "team", "name": name}, "spec": spec}),
        )
        .unwrap()
    };
    let in_team = |team: &str| {
        let labels = Labels::new(Some(&[("team".to_owned(), team.to_owned())].into()));
        let mut network = network(&[Member { labels, ..member("alice", "10.8.0.2") }]);
        let policies = [policy("db", "Accept"), policy("guests", "Reject")];
        network.settings.policies = Arc::new(Policies::of(&network.id, &policies));
        network
    };
    let mut gateway = Gateway::default();
    gateway.serve(&in_team("none"), 0);
    assert_eq!(gateway.serve(&in_team("db"), 1), ["Granted alice by db"]);
    assert_eq!(
        gateway.serve(&in_team("guests"), 2),
        ["Revoked alice by db", "Revoked alice by guests"]
    );
    assert_eq!(gateway.serve(&in_team("none"), 3), ["Granted alice by guests"]);
}

#[test]
fn a_new_process_records_only_what_has_changed_since_the_last() {
    let [alice, bob] =
        [("alice", "10.8.0.2"), ("bob", "10.8.0.3")].map(|(name, ip)| member(name, ip));
    let (mut first, before) = (Gateway::default(), network(&[alice.clone(), bob]));
    first.serve(&before, 0);
    first.read(&before, 8, Some((1000, 6)));
    let state: Vec<Record> = first.0.state().collect();
    // The files give the same tracker as the stored state does, alone or with the files after it.
    for records in [first.1.clone(), state.clone(), [state, first.1].concat()] {
        let (mut second, after) = (Gateway::default(), network(std::slice::from_ref(&alice)));
        for record in records {
            second.0.apply(&serde_json::from_value(json!(record)).unwrap());
        }
        assert_eq!(second.serve(&after, 20), ["Revoked bob", "Disconnected bob"]);
        assert_eq!(second.last_times(), [Some(6), Some(20)]);
        assert_eq!(second.read(&after, 24, Some((1000, 6))), NOTHING);
    }
}
