//! A key that was replaced returns only if a user writes it again.

use serde_json::json;
use wgnode_core::keys::PRIVATE_KEY;

use crate::{Store, key_of};

/// A peer that has the key `laptop-peer`, which wgnode made.
fn store() -> Store {
    let mut store = Store::new(json!({"address": "192.0.2.1"}));
    store.add("laptop", 0, json!({}));
    store.converge();
    store
}

/// The name of the key that is served, or the reason why none is.
fn served(store: &mut Store) -> Result<&'static str, String> {
    let outcome = store.converge().peers.remove(0).outcome;
    outcome.verdict.problem().map_or(Ok(()), |problem| Err(problem.to_string()))?;
    let key = outcome.record.unwrap().public_key;
    let names = ["laptop-peer", "new", "newer"];
    Ok(names.into_iter().find(|name| key_of(name).public_key().to_string() == key).unwrap())
}

fn set_public_key(store: &mut Store, name: Option<&str>) {
    let key = name.map(|name| key_of(name).public_key().to_string());
    store.peers[0].spec.public_key = key.unwrap_or_default();
}

#[test]
fn clearing_the_public_key_does_not_bring_back_the_key_that_it_replaced() {
    let mut store = store();
    for name in ["new", "newer"] {
        set_public_key(&mut store, Some(name));
        assert_eq!(served(&mut store), Ok(name));
    }
    set_public_key(&mut store, None);
    assert!(served(&mut store).unwrap_err().contains("holds a key that was replaced"));

    for name in [Some("laptop-peer"), None] {
        set_public_key(&mut store, name);
        assert_eq!(served(&mut store), Ok("laptop-peer"), "a user has written it again");
    }
}

#[test]
fn a_secret_that_was_missing_for_a_while_does_not_bring_back_a_replaced_key() {
    let mut store = store();
    store.peers[0].spec.private_key_ref.secret_key_ref.name = "laptop-peer".to_owned();
    set_public_key(&mut store, Some("new"));
    assert_eq!(served(&mut store), Ok("new"));
    store.secrets.remove("laptop-peer");
    assert_eq!(served(&mut store), Ok("new"));
    store.put("laptop-peer", PRIVATE_KEY, key_of("laptop-peer"));
    set_public_key(&mut store, None);
    assert!(served(&mut store).unwrap_err().contains("holds a key that was replaced"));
}

#[test]
fn dropping_the_reference_to_a_secret_does_not_bring_back_the_key_that_it_replaced() {
    let mut store = store();
    store.put("own", PRIVATE_KEY, key_of("new"));
    store.peers[0].spec.private_key_ref.secret_key_ref.name = "own".to_owned();
    assert_eq!(served(&mut store), Ok("new"));
    store.peers[0].spec.private_key_ref = Default::default();
    assert!(served(&mut store).is_err());

    store.put("laptop-peer", PRIVATE_KEY, key_of("newer"));
    assert_eq!(served(&mut store), Ok("newer"));
}

#[test]
fn a_secret_can_be_rotated_back_to_an_earlier_key() {
    let mut store = store();
    for name in ["new", "laptop-peer"] {
        store.put("laptop-peer", PRIVATE_KEY, key_of(name));
        assert_eq!(served(&mut store), Ok(name));
    }
}
