//! Generates private keys from the kernel's random numbers. The core does no I/O, so it cannot.

use anyhow::{Result, anyhow};
use wgnode_core::keys::SecretKey;

pub fn private_key() -> Result<SecretKey> {
    bytes().map(SecretKey::from_entropy)
}

pub fn bytes() -> Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|error| anyhow!("getting random bytes for a key: {error}"))?;
    Ok(bytes)
}
