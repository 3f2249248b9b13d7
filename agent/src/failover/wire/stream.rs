//! The encrypted stream from a holder to a standby.
//!
//! The standby sends its public key and a random salt, and the holder answers with a salt of its own.
//! The keys depend on both, so no frame of an earlier stream fits. A frame is a length and a sealed
//! message, whose nonce is its position.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use wgnode_core::keys::PublicKey;

use super::cipher::{Cipher, Pairing};
use super::drops::Refusal;
use crate::entropy;

/// The deadline of each frame.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub struct Stream<S> {
    socket: S,
    cipher: Cipher,
    sent: u64,
    received: u64,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream<S> {
    pub async fn connect(mut socket: S, pairing: &Pairing) -> Result<Self> {
        let mut salts = [entropy::bytes()?, [0; 32]];
        socket.write_all([pairing.own.0, salts[0]].as_flattened()).await?;
        socket.read_exact(&mut salts[1]).await.context("it does not know this gateway yet")?;
        Self::new(socket, pairing, salts)
    }

    /// The other end is authenticated only by its first message.
    pub async fn accept(
        mut socket: S,
        pairing_with: impl FnOnce(PublicKey) -> Option<Pairing>,
    ) -> Result<Self> {
        let mut hello = [[0; 32]; 2];
        let (first, rest) = hello.as_flattened_mut().split_at_mut(1);
        // A probe sends nothing, and is not malformed.
        socket.read_exact(first).await?;
        socket.read_exact(rest).await.map_err(|_| Refusal::Malformed)?;
        let pairing = pairing_with(PublicKey(hello[0])).ok_or(Refusal::UnknownSender)?;
        let salts = [hello[1], entropy::bytes()?];
        socket.write_all(&salts[1]).await?;
        Self::new(socket, &pairing, salts)
    }

    fn new(socket: S, pairing: &Pairing, salts: [[u8; 32]; 2]) -> Result<Self> {
        let cipher = pairing.cipher(salts.as_flattened()).context("deriving keys")?;
        Ok(Self { socket, cipher, sent: 0, received: 0 })
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.sent += 1;
        let sealed = self.cipher.seal(self.sent, message).context("encrypting a message")?;
        let frame = [&u16::try_from(sealed.len())?.to_be_bytes()[..], &sealed].concat();
        Ok(timeout(PATIENCE, self.socket.write_all(&frame)).await.context("it reads nothing")??)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let frame = async {
            let mut sealed = vec![0; self.socket.read_u16().await?.into()];
            self.socket.read_exact(&mut sealed).await.map(|_| sealed)
        };
        let mut sealed = timeout(PATIENCE, frame).await.context("it has fallen silent")??;
        self.received += 1;
        Ok(self.cipher.open(self.received, &mut sealed)?)
    }
}
