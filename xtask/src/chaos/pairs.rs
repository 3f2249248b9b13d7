//! Faults in pairs: while one hinders wgnode, the other takes a peer's access away.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use wgnode_lab::manifest::key;

use super::victim::Victim;

/// The peer whose access is taken away. Its key is in a Secret of the user's, and its address is
/// fixed, so that its config works again when it returns.
pub const VICTIM: &str = "victim";
pub const VICTIM_ADDRESS: &str = "10.8.0.200";
/// A script for a gateway. The kernel keeps the two `.debug` files in every BPF file system. The
/// agent may restore a pin while its folder is being removed, and then it takes another try.
pub const REMOVE_PINS: &str = "remove() { find bpf -mindepth 1 -maxdepth 1 ! -name '*.debug' -exec rm -rf {} +; }; remove || remove";

/// A cluster, or a folder under `wgnode up`.
pub trait Deployment {
    fn victim(&self) -> &Victim;
    fn edit_victim(&self, field: &str, value: Value) -> Result<()>;
    fn delete_victim(&self) -> Result<()>;
    fn restore_victim(&self) -> Result<()>;
    /// Sets the default rules of the victim's network. Its bystander has rules of its own.
    fn put_default_rules(&self, rules: Value) -> Result<()>;
    /// Adds a policy that selects only the victim, and rejects all.
    fn add_rejecting_policy(&self) -> Result<()>;
    fn delete_policy(&self) -> Result<()>;
    /// Returns when a bystander's datagram has crossed the victim's gateway there and back.
    fn await_round_trip(&self) -> Result<()>;
    /// The longest that a revocation may take, if no hindrance allows for more.
    fn patience(&self) -> Duration;
}

pub struct Hindrance<D> {
    pub name: &'static str,
    /// The relative frequency of this kind.
    pub weight: usize,
    /// How much longer a revocation may take, as docs/security.md states it.
    pub delay: Duration,
    pub start: fn(&mut D) -> Result<()>,
    pub end: fn(&mut D) -> Result<()>,
}

impl<D> Hindrance<D> {
    pub const fn new(
        weight: usize,
        name: &'static str,
        start: fn(&mut D) -> Result<()>,
        end: fn(&mut D) -> Result<()>,
    ) -> Self {
        Self { name, weight, delay: Duration::ZERO, start, end }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Revocation {
    Delete,
    Disable,
    Expire,
    RejectByOwnRule,
    RejectByDefaultRule,
    RejectByPolicy,
    ReplaceKey,
}

impl Revocation {
    pub const ALL: [Self; 7] = [
        Self::Delete,
        Self::Disable,
        Self::Expire,
        Self::RejectByOwnRule,
        Self::RejectByDefaultRule,
        Self::RejectByPolicy,
        Self::ReplaceKey,
    ];

    fn apply(self, deployment: &impl Deployment) -> Result<()> {
        let reject = json!([{"action": "Reject"}]);
        match self {
            Self::Delete => deployment.delete_victim(),
            Self::Disable => deployment.edit_victim("disabled", json!(true)),
            Self::Expire => deployment.edit_victim("expiresAt", json!("2020-01-01T00:00:00Z")),
            Self::RejectByOwnRule => deployment.edit_victim("egressNetworkPolicies", reject),
            Self::RejectByDefaultRule => deployment.put_default_rules(reject),
            Self::RejectByPolicy => deployment.add_rejecting_policy(),
            Self::ReplaceKey => deployment.edit_victim("publicKey", json!(key("another device"))),
        }
    }

    fn undo(self, deployment: &impl Deployment) -> Result<()> {
        match self {
            Self::RejectByDefaultRule => deployment.put_default_rules(json!([])),
            Self::RejectByPolicy => deployment.delete_policy(),
            _ => deployment.restore_victim(),
        }
    }
}

/// Returns how long the victim kept its access after the revocation was written.
pub fn cause<D: Deployment>(
    deployment: &mut D,
    hindrance: &Hindrance<D>,
    revocation: Revocation,
) -> Result<Duration> {
    let flow = deployment.victim().open_flow(&|| deployment.await_round_trip())?;
    (hindrance.start)(deployment).context("starting the hindrance")?;
    let started = Instant::now();
    revocation.apply(deployment)?;
    let (victim, barrier) = (deployment.victim(), || deployment.await_round_trip());
    victim.until_cut_off(&flow, &barrier, deployment.patience() + hindrance.delay)?;
    let taken = started.elapsed();
    victim.ensure_cut_off_after_handshake(&flow, &barrier)?;
    (hindrance.end)(deployment).context("ending the hindrance")?;
    revocation.undo(deployment)?;
    Ok(taken)
}
