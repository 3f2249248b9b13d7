//! Writes the results of resolving peers to the state, as the controller writes them to the cluster.

use std::collections::HashSet;

use wgnode_api::{NetworkRecord, ObjectId, Problem, WireguardPeer};
use wgnode_core::config::without_private_key;
use wgnode_core::keys::GatewayKeys;
use wgnode_core::resolve::{Config, PeerOutcome};

use super::state::State;

/// Stores a peer's record and configs, and updates the object's status to match. `network` and
/// `keys` are needed for the config of a peer whose private key only the client has.
pub fn store_peer(
    state: &mut State,
    peer: &mut WireguardPeer,
    resolved: PeerOutcome,
    network: Option<&NetworkRecord>,
    keys: Option<&GatewayKeys>,
) {
    let PeerOutcome { outcome, config, tunnel_config, .. } = resolved;
    let stored = state.peers.entry(peer.id()).or_default();
    stored.problem = outcome.verdict.problem().map(Problem::to_string);
    stored.accepted.clone_from(&outcome.record);
    peer.status.accepted = outcome.record;
    peer.status.message = stored.problem.clone().unwrap_or_default();

    if let (Config::None, Some(network)) = (&config, network) {
        let preshared_key = keys.and_then(|keys| keys.preshared_keys.get(peer.name()));
        let (plain, tunnel) = without_private_key(network, peer, preshared_key).unzip();
        (stored.config, stored.tunnel_config) = (plain, tunnel.flatten());
        return;
    }
    for (new, text) in [(config, &mut stored.config), (tunnel_config, &mut stored.tunnel_config)] {
        match new {
            Config::Text(new) => *text = Some(new),
            Config::None => *text = None,
            Config::Keep => {}
        }
    }
}

/// Marks the stored peers of `network` that are not in `present` as removed. They keep their
/// addresses for when they return, except those that a present peer now has.
pub fn mark_removed_peers(state: &mut State, network: &ObjectId, present: &[&WireguardPeer]) {
    let names: HashSet<&str> = present.iter().map(|peer| peer.name()).collect();
    let records = present.iter().filter_map(|peer| peer.status.accepted.as_ref());
    let in_use: HashSet<&String> = records.flat_map(|record| &record.addresses).collect();
    for (id, stored) in &mut state.peers {
        if let Some(record) = &mut stored.accepted
            && (&id.namespace, &record.wireguard_ref) == (&network.namespace, &network.name)
            && !names.contains(id.name.as_str())
        {
            record.addresses.retain(|address| !in_use.contains(address));
            stored.problem = Some("it is no longer in the manifests".to_owned());
        }
    }
}

#[cfg(test)]
mod tests {
    use wgnode_core::config::PLACEHOLDER;

    use super::super::fixtures::*;
    use super::*;

    fn config(state: &State, name: &str) -> String {
        state.peers[&id(name)].config.clone().unwrap()
    }

    #[test]
    fn a_peer_that_returns_has_its_key_again_and_its_address_if_no_other_has_taken_it() {
        let (vpn, mut state) = (network("vpn", ""), State::default());
        resolve(&(vpn.clone() + &peer("alice", "") + &peer("bob", "")), &mut state);
        let before = config(&state, "bob");
        resolve(&vpn, &mut state);
        assert!(state.peers[&id("bob")].problem.is_some());
        resolve(&(vpn.clone() + &peer("bob", "")), &mut state);
        assert_eq!(
            (config(&state, "bob"), &state.peers[&id("bob")].problem),
            (before.clone(), &None)
        );

        let carl = peer("carl", "address: 10.8.0.3");
        resolve(&(vpn.clone() + &carl), &mut state);
        assert!(resolve(&(vpn + &peer("bob", "") + &carl), &mut state).findings.is_empty());
        assert_eq!(config(&state, "bob"), before.replace("10.8.0.3", "10.8.0.2"));
    }

    #[test]
    fn a_refused_peer_keeps_its_stored_config() {
        let (vpn, mut state) = (network("vpn", ""), State::default());
        resolve(&(vpn.clone() + &peer("alice", "")), &mut state);
        let before = config(&state, "alice");
        resolve(&(vpn + &peer("alice", "address: nowhere")), &mut state);
        assert!(state.peers[&id("alice")].problem.as_ref().unwrap().starts_with("spec.address"));
        assert_eq!(config(&state, "alice"), before);
    }

    #[test]
    fn a_peer_with_only_a_public_key_gets_both_configs_with_a_placeholder() {
        let vpn = network("vpn", "tunnel: {enabled: true, dualMode: true}");
        let (own, mut state) = (format!("publicKey: '{}'", key(1).public_key()), State::default());
        resolve(&(vpn + &peer("own", &own)), &mut state);
        assert!(config(&state, "own").contains(PLACEHOLDER));
        let tunnel = state.peers[&id("own")].tunnel_config.as_ref().unwrap();
        assert!(tunnel.contains(PLACEHOLDER) && tunnel.contains("wstunnel"));
        assert!(state.keys.keys().eq([&id("vpn")]));
    }
}
