//! WireGuard keys, and the Secrets that hold them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};
use zeroize::{Zeroize, Zeroizing};

/// The entries of a key Secret, as wireguard-operator and its forks name them.
pub const PRIVATE_KEY: &str = "privateKey";
pub const PUBLIC_KEY: &str = "publicKey";
pub const PRESHARED_KEY: &str = "presharedKey";

/// The error never quotes the text, because a malformed key is often a real key with a typo.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("not a WireGuard key, which is 44 characters of base64 that end in '='")]
    Malformed,
    #[error("not a usable WireGuard key: it is all zeros")]
    Zero,
}

fn decode(text: &[u8]) -> Result<[u8; 32], KeyError> {
    // `wg genkey > file` leaves a newline, and it travels into Secrets.
    let bytes = STANDARD.decode(text.trim_ascii()).map_err(|_| KeyError::Malformed)?;
    match <[u8; 32]>::try_from(Zeroizing::new(bytes).as_slice()) {
        Err(_) => Err(KeyError::Malformed),
        // The kernel reads a key of zeros as "no key".
        Ok(key) if key == [0; 32] => Err(KeyError::Zero),
        Ok(key) => Ok(key),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PublicKey(pub [u8; 32]);

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        decode(text.as_bytes()).map(Self)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&STANDARD.encode(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A private or a preshared key. It has no `Display`, and `Debug` hides it.
#[derive(Clone)]
pub struct SecretKey(Box<Secret>);

/// It is boxed because most peers have no preshared key, and an absent one should take no room.
#[derive(Clone)]
struct Secret {
    bytes: [u8; 32],
    /// The public key, cached: deriving it for 10,000 peers would dominate each resolve.
    public: OnceLock<PublicKey>,
}

impl SecretKey {
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(Box::new(Secret { bytes, public: OnceLock::new() }))
    }

    /// A private key from random bytes, clamped as `wg genkey` does.
    pub fn from_entropy(mut bytes: [u8; 32]) -> Self {
        bytes[0] &= 248;
        bytes[31] = (bytes[31] & 127) | 64;
        Self::from_bytes(bytes)
    }

    pub fn parse(text: &[u8]) -> Result<Self, KeyError> {
        decode(text).map(Self::from_bytes)
    }

    pub fn public_key(&self) -> PublicKey {
        *self.0.public.get_or_init(|| {
            let secret = x25519_dalek::StaticSecret::from(self.0.bytes);
            PublicKey(x25519_dalek::PublicKey::from(&secret).to_bytes())
        })
    }

    /// The X25519 secret that this key shares with `other`. `None` if `other` has low order, so that
    /// anyone could compute it.
    pub fn shared_with(&self, other: PublicKey) -> Option<Self> {
        let shared = x25519_dalek::StaticSecret::from(self.0.bytes).diffie_hellman(&other.0.into());
        shared.was_contributory().then(|| Self::from_bytes(shared.to_bytes()))
    }

    pub fn expose_bytes(&self) -> [u8; 32] {
        self.0.bytes
    }

    pub fn expose_base64(&self) -> String {
        STANDARD.encode(self.0.bytes)
    }
}

impl PartialEq for SecretKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.bytes == other.0.bytes
    }
}

impl Eq for SecretKey {}

impl Drop for SecretKey {
    fn drop(&mut self) {
        self.0.bytes.zeroize();
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretKey(hidden)")
    }
}

impl Serialize for SecretKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.expose_base64())
    }
}

impl<'de> Deserialize<'de> for SecretKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Zeroizing::new(String::deserialize(deserializer)?);
        Self::parse(text.as_bytes()).map_err(serde::de::Error::custom)
    }
}

/// A Secret with each entry read as a key. Whatever else it held is not kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeySecret(BTreeMap<String, Result<SecretKey, KeyError>>);

impl KeySecret {
    pub fn parse<'a>(entries: impl IntoIterator<Item = (&'a String, &'a Vec<u8>)>) -> Self {
        let parse = |(name, text): (&String, &Vec<u8>)| (name.clone(), SecretKey::parse(text));
        Self(entries.into_iter().map(parse).collect())
    }

    pub fn get(&self, entry: &str) -> Option<Result<&SecretKey, KeyError>> {
        self.0.get(entry).map(|key| key.as_ref().map_err(|error| *error))
    }

    pub fn insert(&mut self, entry: &str, key: SecretKey) {
        self.0.insert(entry.to_owned(), Ok(key));
    }
}

/// A digest that changes when any key in a client's config changes, and reveals none of them.
pub fn fingerprint(server: PublicKey, peer: PublicKey, preshared: Option<&SecretKey>) -> String {
    let preshared = preshared.map_or([0; 32], SecretKey::expose_bytes);
    digest(&[server.0, peer.0, preshared].concat())
}

/// The first 64 bits of the SHA-256 of `parts`: too many for anyone to match a given value.
pub fn number(parts: &[&[u8]]) -> u64 {
    let hash = parts.iter().fold(Sha256::new(), Digest::chain_update).finalize();
    hash.iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// Twelve lower-case letters and digits: 60 bits of a hash, too many to collide with on purpose.
pub fn digest(bytes: &[u8]) -> String {
    let digit = |byte: &u8| char::from_digit(u32::from(byte & 31), 32);
    Sha256::digest(bytes).iter().take(12).filter_map(digit).collect()
}

/// The secrets that a gateway needs for a network. They include no peer's private key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GatewayKeys {
    pub private_key: SecretKey,
    /// By the peer's name.
    pub preshared_keys: BTreeMap<String, SecretKey>,
}

#[cfg(test)]
mod tests {
    use super::*;

    // Alice's key pair in RFC 7748, section 6.1.
    const PRIVATE: &str = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=";
    const PUBLIC: &str = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=";

    #[test]
    fn a_key_with_a_line_ending_derives_the_public_key_of_the_rfc() {
        let key = SecretKey::parse(format!("{PRIVATE}\r\n").as_bytes()).unwrap();
        assert_eq!(key.public_key().to_string(), PUBLIC);
        assert_eq!(key.expose_base64(), PRIVATE);
    }

    #[test]
    fn debug_output_hides_a_secret_key() {
        let key = SecretKey::parse(PRIVATE.as_bytes()).unwrap();
        assert_eq!(format!("{key:?}"), "SecretKey(hidden)");
    }

    #[test]
    fn text_that_is_no_key_is_refused() {
        for text in ["", "key", &PUBLIC[..43], &PUBLIC[4..], &format!("AAAA{PUBLIC}")] {
            assert_eq!(text.parse::<PublicKey>(), Err(KeyError::Malformed), "{text}");
        }
        assert_eq!(STANDARD.encode([0; 32]).parse::<PublicKey>(), Err(KeyError::Zero));
    }
}
