//! Generates private keys from the kernel's random numbers. The core does no I/O, so it cannot.

use anyhow::{Result, anyhow};
use wgnode_core::keys::SecretKey;

pub fn private_key() -> Result<SecretKey> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|error| anyhow!("getting random bytes for a key: {error}"))?;
    Ok(SecretKey::from_entropy(bytes))
}
