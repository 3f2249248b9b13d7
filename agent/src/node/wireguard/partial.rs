//! Plans a change to some of a device's peers, at a cost that does not depend on the number of others.

use std::sync::Arc;

use wgnode_core::desired::{Member, Network};
use wgnode_core::diff::{DeviceDiff, DeviceState};

/// The state after the peers `old` are replaced by `new`, and the diff that leads there. `None` if
/// another peer has one of the new keys, or the device's own key or port must change too.
pub fn plan(
    mut state: DeviceState,
    network: &Network,
    old: &[Arc<Member>],
    new: &[Arc<Member>],
) -> Option<(DeviceState, DeviceDiff)> {
    let before = DeviceState {
        private_key: state.private_key.clone(),
        listen_port: state.listen_port,
        peers: old
            .iter()
            .filter_map(|member| state.peers.remove_entry(&member.public_key))
            .collect(),
    };
    let after = before.serving(network, new.iter());
    let diff = DeviceDiff::between(&before, &after);
    let is_unique =
        after.peers.into_iter().all(|(key, peer)| state.peers.insert(key, peer).is_none());
    (is_unique && diff.private_key.is_none() && diff.listen_port.is_none()).then_some((state, diff))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{member, network};

    fn state_of(members: &[Member]) -> DeviceState {
        let network = network("", members);
        DeviceState::default().serving(&network, network.members())
    }

    #[test]
    fn a_partial_plan_equals_the_full_one() {
        let [alice, bob, moved, carol] = [
            ("alice", "10.8.0.2"),
            ("bob", "10.8.0.3"),
            ("bob", "10.8.0.4"),
            ("carol", "10.8.0.3"),
        ]
        .map(|(name, address)| member(name, &[address]));
        let before = state_of(&[alice.clone(), bob.clone()]);
        let after = state_of(&[alice, moved.clone(), carol.clone()]);
        let planned =
            plan(before.clone(), &network("", &[]), &[bob.into()], &[moved.into(), carol.into()]);
        assert_eq!(planned, Some((after.clone(), DeviceDiff::between(&before, &after))));
    }

    #[test]
    fn another_peers_key_or_a_new_port_needs_a_full_plan() {
        let state = state_of(&[member("alice", &["10.8.0.2"])]);
        let same_key = Arc::new(member("alice", &["10.8.0.9"]));
        assert_eq!(plan(state.clone(), &network("", &[]), &[], &[same_key]), None);
        assert_eq!(plan(state, &network("agentListenPort: 4000", &[]), &[], &[]), None);
    }
}
