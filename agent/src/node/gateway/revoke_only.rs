//! Takes access away on the devices of an earlier process, while the inputs are too incomplete to
//! serve from. It only removes peers, so what the inputs lack can open nothing.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use jiff::Timestamp;
use netlink_packet_route::link::InfoKind;
use wgnode_abi::peer::flag;
use wgnode_abi::policy::UNRESTRICTED;
use wgnode_api::ObjectId;
use wgnode_core::assemble::Inputs;
use wgnode_core::desired::{Network, peer_id};
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::PublicKey;

use super::log::log_diff;
use super::state::Gateway;
use crate::node::datapath::CommonEntry;
use crate::node::topology::Topology;
use crate::node::wireguard::KernelDevice;

impl Gateway {
    /// `is_spared` selects the keys of which `inputs` say nothing, since their specs cannot be read.
    pub async fn revoke_only(
        &mut self,
        inputs: &Inputs,
        is_spared: impl Fn(&ObjectId, PublicKey) -> bool,
    ) -> Result<()> {
        let (desired, maps) = (inputs.desired(), self.datapath.peer_maps());
        let (links, entries) = (Topology::read()?.links, maps.entries());
        for link in links.iter().filter(|link| link.kind == Some(InfoKind::Wireguard)) {
            let Some(id) = link.network() else { continue };
            let device = KernelDevice::new(&link.name)?;
            let network = desired.networks.iter().find(|network| network.id == id);
            let mut removed = out_of_date(network, &device.read()?.0, &entries, Timestamp::now());
            removed.retain(|key| !is_spared(&id, *key));
            maps.remove_all(&removed.iter().map(|key| peer_id(&id, *key)).collect())?;
            let diff = DeviceDiff { removed, ..DeviceDiff::default() };
            device.revoke(&diff)?;
            log_diff(&id, &diff);
        }
        Ok(())
    }
}

/// The device's keys that `network` no longer has, or has under another policy or with fewer routes.
fn out_of_date(
    network: Option<&Network>,
    device: &DeviceState,
    entries: &HashMap<u64, CommonEntry>,
    now: Timestamp,
) -> Vec<PublicKey> {
    let Some(network) = network else { return device.peers.keys().copied().collect() };
    let members: BTreeMap<_, _> =
        network.members().map(|member| (member.public_key, member)).collect();
    let (evaluator, mut roots) = (network.evaluator(), HashMap::new());
    let mut is_current = |key: &PublicKey| {
        let Some(member) = members.get(key).copied() else { return false };
        let Some(entry) = entries.get(&network.id_of(member)) else { return false };
        let root = roots.entry(evaluator.profile(member.subject())).or_insert_with_key(|profile| {
            match evaluator.rules(profile) {
                rules if rules.is_unrestricted() => Some(UNRESTRICTED),
                rules => rules.compile().ok().map(|compiled| compiled.root),
            }
        });
        let prefixes: Vec<_> = member.prefixes().collect();
        member.expiry(now).is_none()
            && *root == Some(entry.policy)
            && (entry.flags & flag::ISOLATED != 0 || !network.settings.peer_isolation)
            && device.peers[key].allowed_ips.iter().all(|prefix| prefixes.contains(prefix))
    };
    device.peers.keys().filter(|key| !is_current(key)).copied().collect()
}

#[cfg(test)]
mod tests {
    use wgnode_core::desired::Member;

    use super::*;
    use crate::node::testing::{member, network};

    #[test]
    fn a_peer_stays_only_if_the_node_already_enforces_all_that_its_spec_asks() {
        let office = member("office", &["10.8.0.2", "172.16.5.0/24"]);
        let before = network("", std::slice::from_ref(&office));
        let device = DeviceState::default().serving(&before, before.members());
        let entries = HashMap::from([(before.id_of(&office), CommonEntry::default())]);
        let expired = Member { expires_at: Some(Timestamp::UNIX_EPOCH), ..office.clone() };
        for (spec, members, stays) in [
            ("", vec![office.clone()], true),
            ("", vec![], false),
            ("", vec![expired], false),
            ("", vec![member("office", &["10.8.0.2"])], false),
            ("peerIsolation: true", vec![office.clone()], false),
            ("egressNetworkPolicies: [{action: Reject}]", vec![office.clone()], false),
        ] {
            let removed =
                out_of_date(Some(&network(spec, &members)), &device, &entries, Timestamp::MAX);
            assert_eq!(removed.is_empty(), stays, "{spec} {members:?}");
        }
        assert_eq!(out_of_date(None, &device, &entries, Timestamp::MAX), [office.public_key]);
    }
}
