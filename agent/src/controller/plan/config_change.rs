//! The condition `ConfigChanged`. A gateway cannot see a client's routes or DNS, so the status keeps
//! checksums of the config that the client is taken to hold, until a user says that it has another.

use wgnode_api::{CONFIG_CHANGED, CONFIG_DELIVERED, WireguardPeer};

use crate::kube::conditions::{Conditions, holds};
use crate::kube::config_checksums::{DIGITS, LINES, of_config, of_lines};

/// Updates the condition, and returns the checksums for the status. `config` is the present one.
pub fn judge(peer: &WireguardPeer, config: &str, conditions: &mut Conditions<'_>) -> String {
    let sums = of_lines(config);
    let (held, present) = (&peer.status.config_checksums, sums.concat());
    let hash = of_config(config);
    let delivered = peer.metadata.annotations.as_ref().and_then(|all| all.get(CONFIG_DELIVERED));
    let changed = (LINES.iter().zip(&sums).zip(held.as_bytes().chunks(DIGITS)))
        .filter(|((_, now), before)| now.as_bytes() != *before)
        .map(|((name, _), _)| *name);
    let changed: Vec<_> = changed.collect();
    if changed.is_empty() || delivered.is_some_and(|delivered| delivered.trim() == hash) {
        if holds(conditions.list, CONFIG_CHANGED) {
            conditions.set(CONFIG_CHANGED, false, "Delivered", "the client has the present config");
        }
        return present;
    }
    let message = format!(
        "the config has changed in {}; once the client has it, annotate the peer with {CONFIG_DELIVERED}={hash}",
        changed.join(", ")
    );
    conditions.set(CONFIG_CHANGED, true, "SettingsChanged", &message);
    held.clone()
}
