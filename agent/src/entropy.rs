//! The one source of new keys.

use anyhow::{Result, anyhow};
use wgnode_core::keys::SecretKey;

pub fn private_key() -> Result<SecretKey> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|error| anyhow!("getting random bytes for a key: {error}"))?;
    Ok(SecretKey::from_entropy(bytes))
}
