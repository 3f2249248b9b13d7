//! Which keys a peer has. A key is made only for a peer that never had one.

use wgnode_api::{Problem, WireguardPeer};

use super::model::{Input, KeyRef, MANAGER, OLD_MANAGER, Verdict};
use crate::keys::{PRESHARED_KEY, PRIVATE_KEY, PUBLIC_KEY, PublicKey, SecretKey};

impl KeyRef {
    /// Where the peer's private key is, and whether `spec.privateKeyRef` names that entry.
    fn of(peer: &WireguardPeer) -> (Self, bool) {
        let given = &peer.spec.private_key_ref.secret_key_ref;
        let explicit = !given.name.is_empty();
        let secret = if explicit { given.name.clone() } else { peer_secret_name(peer.name()) };
        let entry = if explicit && !given.key.is_empty() { &given.key } else { PRIVATE_KEY };
        (Self { secret, entry: entry.to_owned() }, explicit)
    }

    fn problem(&self, cause: impl std::fmt::Display) -> Problem {
        let Self { secret, entry } = self;
        Problem::new(
            format!("Secret {}, entry {}", secret.escape_debug(), entry.escape_debug()),
            cause,
        )
    }
}

pub fn peer_secret_name(peer: &str) -> String {
    format!("{peer}-peer")
}

/// The names of the Secrets that resolving this peer may read.
pub fn secrets_of(peer: &WireguardPeer) -> [String; 2] {
    [KeyRef::of(peer).0.secret, peer_secret_name(peer.name())]
}

/// Whether only wgnode or wireguard-operator has set `spec.publicKey`. After a migration or a
/// restore from a backup there is no record, and only this tells a generated key from a user's.
fn key_was_written_back(peer: &WireguardPeer) -> bool {
    let mut writers = (peer.metadata.managed_fields.iter().flatten())
        .filter(|entry| {
            let fields = entry.fields_v1.as_ref();
            fields.is_some_and(|fields| fields.0.pointer("/f:spec/f:publicKey").is_some())
        })
        .peekable();
    writers.peek().is_some()
        && writers.all(|entry| matches!(entry.manager.as_deref(), Some(MANAGER | OLD_MANAGER)))
}

pub(super) struct Identity<'a> {
    pub public_key: PublicKey,
    pub from_secret: bool,
    pub private_key: Option<(KeyRef, &'a SecretKey)>,
    pub preshared_key: Option<&'a SecretKey>,
    pub replaced_keys: Vec<String>,
    pub degraded: Option<Problem>,
}

pub(super) fn identify<'a>(
    input: &Input<'a>,
    peer: &WireguardPeer,
    in_spec: Option<PublicKey>,
) -> Result<Identity<'a>, Verdict> {
    let mut identity = key_pair(input, peer, in_spec)?;

    let key_ref = KeyRef { secret: peer_secret_name(peer.name()), entry: PRESHARED_KEY.to_owned() };
    let secret = (input.secrets)(&key_ref.secret);
    let had_one = peer.status.accepted.as_ref().is_some_and(|record| record.preshared);
    let copy = input.gateway_keys.and_then(|keys| keys.preshared_keys.get(peer.name()));
    let problem = match secret.and_then(|secret| secret.get(PRESHARED_KEY)) {
        Some(Ok(key)) => return Ok(Identity { preshared_key: Some(key), ..identity }),
        Some(Err(error)) => key_ref.problem(error),
        None if secret.is_none() && had_one => key_ref.problem("missing; restore the Secret"),
        None => return Ok(identity),
    };
    // Serving the peer without its preshared key would silently weaken the tunnel, so use the
    // gateways' copy, or refuse the peer.
    identity.preshared_key = copy.filter(|_| had_one);
    if identity.preshared_key.is_none() {
        return Err(Verdict::Refused(problem));
    }
    identity.degraded.get_or_insert(problem);
    Ok(identity)
}

fn key_pair<'a>(
    input: &Input<'a>,
    peer: &WireguardPeer,
    in_spec: Option<PublicKey>,
) -> Result<Identity<'a>, Verdict> {
    let (key_ref, explicit) = KeyRef::of(peer);
    let secret = (input.secrets)(&key_ref.secret);
    let stored = secret.and_then(|secret| secret.get(&key_ref.entry));
    let written_back = match &peer.status.accepted {
        Some(record) => record.public_key.parse().ok().filter(|_| record.key_from_secret),
        None => in_spec.filter(|_| explicit && key_was_written_back(peer)),
    };
    // A `spec.publicKey` that wgnode wrote changes with its Secret. One that the user wrote wins.
    let user_key = in_spec.filter(|key| Some(*key) != written_back);
    let identity = |public_key, private_key, degraded| {
        let from_secret = user_key.is_none();
        let (preshared_key, replaced_keys) = (None, earlier_keys(input, peer, public_key));
        Ok(Identity {
            public_key,
            from_secret,
            private_key,
            preshared_key,
            replaced_keys,
            degraded,
        })
    };
    let is_replaced = |key: &SecretKey| {
        let record = peer.status.accepted.as_ref();
        record.is_some_and(|record| record.replaced_keys.contains(&key.public_key().to_string()))
    };

    match (stored, user_key.or(written_back)) {
        (Some(Ok(key)), _) if user_key.is_none() && is_replaced(key) => {
            Err(Verdict::Refused(key_ref.problem(replaced(key))))
        }
        (Some(Ok(key)), _) if user_key.is_none_or(|user_key| user_key == key.public_key()) => {
            identity(key.public_key(), Some((key_ref, key)), None)
        }
        (_, Some(public_key)) if user_key.is_some() && !explicit => {
            identity(public_key, None, None)
        }
        (Some(Ok(key)), Some(public_key))
            if earlier_keys(input, peer, public_key).contains(&key.public_key().to_string()) =>
        {
            identity(public_key, None, Some(key_ref.problem(replaced(key))))
        }
        (Some(Ok(_)), Some(public_key)) => {
            let cause = "does not belong to spec.publicKey, which is the key in use; \
                         clear spec.publicKey to use the Secret's";
            identity(public_key, None, Some(key_ref.problem(cause)))
        }
        (stored, Some(public_key)) => {
            let state =
                stored.and_then(Result::err).map_or("missing".to_owned(), |e| e.to_string());
            let cause = format!("{state}; the tunnel goes on, but restore it to get new configs");
            identity(public_key, None, Some(key_ref.problem(cause)))
        }
        (Some(Err(error)), None) => Err(Verdict::Refused(key_ref.problem(error))),
        (_, None) if explicit => Err(Verdict::Waiting(key_ref.problem("does not exist yet"))),
        (_, None) if secret.is_some_and(|secret| secret.get(PUBLIC_KEY).is_some()) => {
            let cause =
                "missing, though the Secret has a publicKey; restore it, or set spec.publicKey";
            Err(Verdict::Waiting(key_ref.problem(cause)))
        }
        (_, None) => Err(Verdict::NeedsKey(key_ref.secret)),
    }
}

/// The peer's keys from before `current` that still lie in one of its Secrets. Clearing
/// `spec.publicKey` or `spec.privateKeyRef` would fall back on such a key, which may be a lost
/// device's. A key that has left the Secrets can come back only by a user's write.
fn earlier_keys(input: &Input<'_>, peer: &WireguardPeer, current: PublicKey) -> Vec<String> {
    let Some(record) = &peer.status.accepted else { return Vec::new() };
    let default = KeyRef { secret: peer_secret_name(peer.name()), entry: PRIVATE_KEY.into() };
    let places = [KeyRef::of(peer), (default, false)];
    // A named Secret that is missing may come back as it was.
    let is_missing = places[0].1 && (input.secrets)(&places[0].0.secret).is_none();
    let is_stored = |key: PublicKey| {
        is_missing
            || places.iter().any(|(KeyRef { secret, entry }, _)| {
                let stored = (input.secrets)(secret).and_then(|secret| secret.get(entry)?.ok());
                stored.is_some_and(|stored| stored.public_key() == key)
            })
    };
    let earlier = record.replaced_keys.iter().chain([&record.public_key]);
    earlier
        .filter(|text| text.parse().is_ok_and(|key| key != current && is_stored(key)))
        .cloned()
        .collect()
}

fn replaced(key: &SecretKey) -> String {
    let public_key = key.public_key();
    format!(
        "holds a key that was replaced; put a new one there, or set spec.publicKey to {public_key} to use it again"
    )
}
