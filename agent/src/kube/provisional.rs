//! A new peer's provisional record, which lets gateways program the peer before it has a status.
//!
//! The controller must write a new peer's key and address into its spec, and the API server takes the
//! status only in a request of its own. So the record goes with the spec, in an annotation, and one
//! write of the status then both stores the record and says `Ready`.
//!
//! Whoever may edit a peer may edit its annotations. So the record is authenticated with the network's
//! server key, and holds only for one generation of one object, and only until that has a status.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;
use wgnode_api::{PeerRecord, PeerStatus, WireguardPeer};
use wgnode_core::keys::SecretKey;

/// Its value is an HMAC-SHA256 in base64, a space, and the record in JSON.
pub const ANNOTATION: &str = "vpn.wireguard-operator.io/provisional-record";

/// An annotation that is yet to be verified.
#[derive(PartialEq)]
pub struct Provisional {
    message: String,
    tag: Vec<u8>,
}

impl Provisional {
    /// The peer's annotation, and the peer as it would be with that record in its status. Use the
    /// second only if the first [`Self::is_authentic`].
    pub fn of(peer: &WireguardPeer) -> Option<(Self, WireguardPeer)> {
        let (tag, record) = annotation(peer).filter(|_| has_no_status(peer))?.split_once(' ')?;
        let (accepted, tag) = (serde_json::from_str(record).ok()?, STANDARD.decode(tag).ok()?);
        let message = message(peer, peer.metadata.generation?, record)?;
        let status = PeerStatus { accepted: Some(accepted), ..PeerStatus::default() };
        Some((Self { message, tag }, WireguardPeer { status, ..peer.clone() }))
    }

    pub fn is_authentic(&self, server_key: &SecretKey) -> bool {
        hmac::verify(&key(server_key), self.message.as_bytes(), &self.tag).is_ok()
    }
}

/// The annotation's value, for a write that also changes the peer's spec. `None` for a peer that has
/// a status or an annotation already: its record goes into its status.
pub fn issue(peer: &WireguardPeer, record: &PeerRecord, server_key: &SecretKey) -> Option<String> {
    if !has_no_status(peer) || annotation(peer).is_some() {
        return None;
    }
    let record = serde_json::to_string(record).ok()?;
    let message = message(peer, peer.metadata.generation?.checked_add(1)?, &record)?;
    let tag = hmac::sign(&key(server_key), message.as_bytes());
    Some(format!("{} {record}", STANDARD.encode(tag)))
}

/// The CRD gives an object without a status the observed generation -1.
pub fn has_no_status(peer: &WireguardPeer) -> bool {
    let observed_generation = peer.status.observed_generation.filter(|observed| *observed < 0);
    peer.status == PeerStatus { observed_generation, ..PeerStatus::default() }
}

fn annotation(peer: &WireguardPeer) -> Option<&String> {
    peer.metadata.annotations.as_ref()?.get(ANNOTATION)
}

fn message(peer: &WireguardPeer, generation: i64, record: &str) -> Option<String> {
    Some(format!("{ANNOTATION}\n{}\n{generation}\n{record}", peer.metadata.uid.as_ref()?))
}

fn key(server_key: &SecretKey) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &server_key.expose_bytes())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_record_holds_only_unchanged_under_its_key_for_its_generation_and_until_there_is_a_status()
    {
        let key = |byte| SecretKey::from_bytes([byte; 32]);
        let record = PeerRecord { addresses: vec!["10.8.0.2".to_owned()], ..Default::default() };
        let new = from_value(json!({"metadata": {"uid": "a", "generation": 1}})).unwrap();
        let issued = issue(&new, &record, &key(1)).unwrap();
        let read = |change: Value, key: SecretKey| {
            let metadata =
                json!({"uid": "a", "generation": 2, "annotations": {ANNOTATION: issued}});
            let mut peer = json!({"metadata": metadata});
            json_patch::merge(&mut peer, &change);
            let (provisional, peer) = Provisional::of(&from_value(peer).unwrap())?;
            peer.status.accepted.filter(|_| provisional.is_authentic(&key))
        };
        assert_eq!(read(json!({}), key(1)), Some(record));
        assert_eq!(read(json!({}), key(2)), None);

        let annotated = |text: &str| json!({"metadata": {"annotations": {ANNOTATION: text}}});
        for change in [
            annotated(&issued.replace("10.8.0.2", "10.8.0.3")),
            annotated(&issued[issued.find(' ').unwrap()..]),
            annotated("nonsense"),
            json!({"metadata": {"uid": "b"}}),
            json!({"metadata": {"generation": 3}}),
            json!({"status": {"status": "error"}}),
        ] {
            assert_eq!(read(change.clone(), key(1)), None, "{change}");
        }
    }
}
