use jiff::SignedDuration;

use super::*;
use crate::portal::config::tests::entitlement;
use crate::portal::cookies::tests::session;

const KEY: PublicKey = PublicKey([7; 32]);

fn network() -> ObjectId {
    ObjectId::new("default", "vpn")
}

/// Ada's device, added as a member of `staff` and `ops`, with `change` merged into it.
fn laptop(change: Value) -> Value {
    let entitled = entitlement("", &["staff", "ops"]);
    let mut peer = add(&session("ada"), &entitled, &network(), " Laptop ", KEY).unwrap().patch;
    json_patch::merge(&mut peer, &change);
    peer
}

/// The peer after a sign-in on the second day, or null if that leaves it alone.
fn after_sign_in(mut peer: Value, subject: &str, groups: &[&str]) -> Value {
    let now = Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24);
    let session = Session { signed_in_at: now, ..session(subject) };
    let stored = serde_json::from_value(peer.clone()).unwrap();
    let Some(edit) = renew(&stored, &session, &entitlement("", groups), now) else {
        return Value::Null;
    };
    json_patch::merge(&mut peer, &edit.patch);
    peer
}

#[test]
fn a_new_device_has_only_what_the_settings_and_the_provider_give_it() {
    let spec = json!({"wireguardRef": "vpn", "owner": "ada@example.com", "publicKey": KEY.to_string(), "expiresAt": "1970-01-08T00:00:00Z"});
    assert_eq!(laptop(json!({}))["spec"], spec);
    let try_adding =
        |groups, name| add(&session("ada"), &entitlement("", groups), &network(), name, KEY);
    assert_eq!(try_adding(&["ops"], "Laptop"), Err(not_entitled()));
    for name in [" ", "a\nb", "gnp.\u{202e}exe", &"x".repeat(41)] {
        assert!(try_adding(&["staff"], name).is_err(), "{name}");
    }
}

#[test]
fn a_sign_in_renews_a_device_with_todays_labels_and_keeps_an_administrators_label() {
    let quarantined = laptop(json!({"metadata": {"labels": {"quarantine": "yes"}}}));
    let renewed = after_sign_in(quarantined, "ada", &["staff"]);
    assert_eq!(renewed["spec"]["expiresAt"], "1970-01-09T00:00:00Z");
    assert_eq!(
        renewed["metadata"]["labels"],
        json!({ENROLLED_BY: "portal", "quarantine": "yes", "staff": "true"})
    );
}

#[test]
fn a_sign_in_without_the_networks_group_ends_the_device_at_once() {
    let ended = after_sign_in(laptop(json!({})), "ada", &["ops"]);
    assert_eq!(ended["spec"]["expiresAt"], "1970-01-02T00:00:00Z");
    assert!(after_sign_in(ended, "ada", &["ops"]).is_null());
}

#[test]
fn a_sign_in_renews_no_device_that_is_revoked_or_another_accounts_or_adopted_by_gitops() {
    for (change, subject) in [
        (json!({"spec": {"disabled": true}}), "ada"),
        (json!({"spec": {"owner": "bo@example.com"}}), "bo"),
        (json!({"metadata": {"annotations": {ISSUER: "https://other.example.com"}}}), "ada"),
        (json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "vpn"}}}), "ada"),
    ] {
        assert!(after_sign_in(laptop(change), subject, &["staff"]).is_null());
    }
}

#[test]
fn no_set_of_requests_gets_a_person_past_the_limit_even_after_it_was_lowered() {
    let account = session("ada").account;
    let all = slots(&account, &network(), 5, [].iter());
    let device = |id: &ObjectId| {
        Device::of(serde_json::from_value(laptop(json!({"metadata": {"name": id.name}}))).unwrap())
    };
    for (limit, held) in (1..=5).flat_map(|limit| (0..32).map(move |held| (limit, held))) {
        let held: Vec<Device> =
            (0..5).filter(|bit| held & 1 << bit != 0).map(|bit| device(&all[bit])).collect();
        let offered = slots(&account, &network(), limit, held.iter());
        let is_free = |id: &&ObjectId| held.iter().all(|device| device.id != **id);
        let free = offered.iter().take_while(is_free).count();
        assert_eq!(free, offered.iter().filter(is_free).count());
        assert_eq!(free, (limit as usize).saturating_sub(held.len()));
    }
    assert_ne!(slots(&session("bo").account, &network(), 1, [].iter()), all[..1]);
}
