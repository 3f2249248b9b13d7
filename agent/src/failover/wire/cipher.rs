//! Derives the keys between two gateways, and encrypts messages with ChaCha20-Poly1305.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use wgnode_core::keys::{PublicKey, SecretKey};

use super::drops::Refusal;

/// A change of any message's form needs another label, and another field in the report beside `contact`.
const LABEL: &[u8] = b"wgnode failover 1";

#[derive(Clone)]
pub struct Pairing {
    pub own: PublicKey,
    pub other: PublicKey,
    secret: SecretKey,
}

impl Pairing {
    pub fn new(own: &SecretKey, other: PublicKey) -> Option<Self> {
        let secret = own.shared_with(other).filter(|_| other != own.public_key())?;
        Some(Self { own: own.public_key(), other, secret })
    }

    /// Each salt and each direction has a key of its own.
    pub(super) fn cipher(&self, salt: &[u8]) -> Option<Cipher> {
        let secret = Salt::new(HKDF_SHA256, salt).extract(&self.secret.expose_bytes());
        let key = |from: PublicKey, to: PublicKey| {
            let info = [LABEL, &from.0, &to.0];
            Some(LessSafeKey::new(UnboundKey::from(secret.expand(&info, &CHACHA20_POLY1305).ok()?)))
        };
        Some(Cipher { sending: key(self.own, self.other)?, receiving: key(self.other, self.own)? })
    }
}

pub(super) struct Cipher {
    sending: LessSafeKey,
    receiving: LessSafeKey,
}

impl Cipher {
    /// No `counter` may be used twice.
    pub fn seal(&self, counter: u64, message: &impl Serialize) -> Option<Vec<u8>> {
        let mut bytes = postcard::to_allocvec(message).ok()?;
        self.sending.seal_in_place_append_tag(nonce(counter), Aad::empty(), &mut bytes).ok()?;
        Some(bytes)
    }

    pub fn open<T: DeserializeOwned>(&self, counter: u64, sealed: &mut [u8]) -> Result<T, Refusal> {
        let opened = self.receiving.open_in_place(nonce(counter), Aad::empty(), sealed);
        decode(opened.map_err(|_| Refusal::Forged)?)
    }
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    match postcard::take_from_bytes(bytes) {
        Ok((message, [])) => Ok(message),
        _ => Err(Refusal::Malformed),
    }
}

fn nonce(counter: u64) -> Nonce {
    let mut bytes = [0; NONCE_LEN];
    bytes[..8].copy_from_slice(&counter.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}
