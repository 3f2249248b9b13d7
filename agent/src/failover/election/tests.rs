//! The election on the gateway `two`, while `one` holds the network at first.

use super::super::liveness::Liveness;
use super::super::wire::Heartbeat;
use super::*;

const NETWORK: u64 = 7;
const STEP: u64 = 10;

/// The world as `two` meets it. Times are milliseconds.
struct Scene {
    start: Instant,
    time: u64,
    election: Election,
    lease: Term,
    one: Member,
    /// Whether the heartbeats of `one` arrive, and whether its kernel answers probes.
    is_heard: bool,
    answers: bool,
    has_api: bool,
    is_cordoned: bool,
    has_addresses: bool,
    probe: Option<u64>,
}

fn term(number: i64, holder: &str) -> Term {
    Term { number, holder: holder.to_owned() }
}

impl Scene {
    fn new() -> Self {
        let (mut liveness, start) = (Liveness::new(Duration::from_millis(400)), Instant::now());
        liveness.note_connection();
        let heartbeat = Heartbeat { held: [(NETWORK, 5)].into(), ..Heartbeat::default() };
        let one = Member { liveness, heartbeat, is_renewing: true, is_cordoned: false };
        let (election, lease) = (Election::default(), term(5, "one"));
        let mut scene = Self {
            start,
            time: 0,
            election,
            lease,
            one,
            is_heard: true,
            answers: true,
            has_api: true,
            is_cordoned: false,
            has_addresses: false,
            probe: None,
        };
        assert_eq!(scene.until(1000, |scene| scene.has_addresses), None);
        scene
    }

    /// `two` has been given the network, and `one` has let go.
    fn holding() -> Self {
        let mut scene = Self::new();
        (scene.lease, scene.one.heartbeat) = (term(6, "two"), Heartbeat::default());
        assert_eq!(scene.until(1000, |scene| scene.has_addresses), Some(STEP));
        scene.until(5000, |_| false);
        scene
    }

    /// How long it takes until `test` holds, if no longer than `limit`.
    fn until(&mut self, limit: u64, test: impl Fn(&Self) -> bool) -> Option<u64> {
        (STEP..=limit).step_by(STEP as usize).find(|_| {
            self.step();
            test(self)
        })
    }

    fn step(&mut self) {
        self.time += STEP;
        let (start, liveness) = (self.start, &mut self.one.liveness);
        let at = |time| start + Duration::from_millis(time);
        let now = at(self.time);
        if self.is_heard {
            liveness.note_heartbeat(now);
        }
        if let Some(began) = self.probe.take_if(|began| self.answers || self.time >= *began + 100) {
            liveness.note_result(at(began), self.answers, now);
        }
        if liveness.probe_at().is_some_and(|due| due <= now) {
            liveness.note_probe(at(*self.probe.insert(self.time)));
        }
        let (members, lease) = ([("one".to_owned(), self.one.clone())].into(), self.lease.clone());
        let facts = Facts {
            now,
            node: "two",
            network: NETWORK,
            lease: Some(&lease),
            members: &members,
            is_fit: true,
            is_cordoned: self.is_cordoned,
            is_leaving: false,
            is_steady: self.has_api,
            lacks_addresses: !self.has_addresses,
        };
        self.election.observe(&facts);
        self.has_addresses = self.election.is_holder(&facts)
            && (self.has_addresses || self.election.may_take(&facts));
        if let Some(request) = self.election.next_request(&facts, Timestamp::UNIX_EPOCH) {
            self.election.note_answer(self.has_api, now);
            if let (Request::Swap(term), true) = (request, self.has_api) {
                self.lease = term;
            }
        }
    }
}

fn is_claimed(scene: &Scene) -> bool {
    scene.lease.holder == "two"
}

#[test]
fn an_unplugged_holder_is_replaced_at_the_limit() {
    let mut scene = Scene { is_heard: false, answers: false, ..Scene::new() };
    assert_eq!(scene.until(1000, is_claimed), Some(400));
    assert_eq!(scene.until(1000, |scene| scene.has_addresses), Some(STEP));
}

#[test]
fn a_silent_agent_whose_node_answers_is_waited_for_until_its_lease_and_its_addresses_expire() {
    let mut scene = Scene { is_heard: false, ..Scene::new() };
    assert_eq!(scene.until(100_000, is_claimed), None, "as during an upgrade");
    let mut scene = Scene { is_heard: false, ..Scene::new() };
    scene.one.is_renewing = false;
    assert_eq!(scene.until(10_000, is_claimed), Some(7000));
    assert_eq!(scene.until(10_000, |scene| scene.has_addresses), Some(800));
}

#[test]
fn without_the_api_server_nobody_takes_over_and_a_standby_that_was_unplugged_does_not_either() {
    let mut scene = Scene { is_heard: false, answers: false, has_api: false, ..Scene::new() };
    assert_eq!(scene.until(20_000, |scene| scene.has_addresses), None);
    scene.has_api = true;
    assert_eq!(scene.until(2000, is_claimed), None, "it finds the other gateway only later");
    assert!(scene.until(2000, is_claimed).is_some());
}

#[test]
fn a_holder_that_was_not_heard_in_its_term_is_left_to_the_controller() {
    let mut scene =
        Scene { is_heard: false, answers: false, lease: term(9, "one"), ..Scene::new() };
    assert_eq!(scene.until(20_000, is_claimed), None);
}

#[test]
fn a_new_holder_takes_the_addresses_when_the_old_one_has_let_go_or_will_not() {
    let mut scene = Scene { lease: term(6, "two"), ..Scene::new() };
    assert_eq!(scene.until(10_000, |scene| scene.has_addresses), Some(7810));
}

#[test]
fn a_higher_term_in_a_heartbeat_ends_the_hold_and_a_lower_one_in_the_lease_is_mended() {
    let mut scene = Scene { lease: term(5, "one"), ..Scene::holding() };
    assert_eq!(scene.until(1000, is_claimed), Some(STEP));
    assert!(scene.has_addresses && scene.lease.number == 6);
    (scene.has_api, scene.one.heartbeat.held) = (false, [(NETWORK, 7)].into());
    assert_eq!(scene.until(1000, |scene| !scene.has_addresses), Some(STEP));
}

#[test]
fn a_lapsed_address_is_taken_again_only_after_asking_or_waiting_for_news() {
    for (has_api, wait) in [(true, 2 * STEP), (false, 3000 + STEP)] {
        let mut scene = Scene { has_addresses: false, has_api, ..Scene::holding() };
        assert_eq!(scene.until(5000, |scene| scene.has_addresses), Some(wait));
    }
}

#[test]
fn a_notice_ends_the_hold_only_without_the_api_server_and_only_while_notices_come() {
    for (has_api, yields_after) in [(true, None), (false, Some(2000))] {
        let mut scene = Scene { has_api, ..Scene::holding() };
        scene.election.note_notice(99, scene.start + Duration::from_millis(scene.time));
        assert_eq!(scene.until(5000, |scene| !scene.has_addresses), yields_after);
        assert!(scene.until(10_000, |scene| scene.has_addresses).is_some());
    }
}

#[test]
fn a_cordoned_holder_hands_over_to_a_standby_that_is_ready_and_not_cordoned() {
    for (is_ready, is_cordoned, hands_over) in
        [(true, false, true), (false, false, false), (true, true, false)]
    {
        let mut scene = Scene { is_cordoned: true, ..Scene::holding() };
        scene.one.heartbeat.ready.extend(is_ready.then_some(NETWORK));
        scene.one.is_cordoned = is_cordoned;
        assert_eq!(scene.until(1000, |scene| !is_claimed(scene)).is_some(), hands_over);
    }
}
