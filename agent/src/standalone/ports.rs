//! Which network has which listen port, while the networks are resolved one after another.

use std::collections::{BTreeSet, HashMap};

use wgnode_api::{ObjectId, Wireguard};
use wgnode_core::settings::NetworkSettings;

pub struct ListenPorts(HashMap<i32, ObjectId>);

impl ListenPorts {
    /// A port in a record stays with its network. A port in a spec is then set aside for the first
    /// valid network that names it, so that an earlier network is not allocated that port.
    pub fn new<'a>(wireguards: impl Iterator<Item = &'a Wireguard> + Clone) -> Self {
        let held = (wireguards.clone())
            .filter_map(|network| Some((network.status.accepted.as_ref()?.listen_port, network)));
        let asked = wireguards
            .filter(|network| {
                network.fault.is_none() && NetworkSettings::parse(&network.spec).is_ok()
            })
            .filter_map(|network| Some((network.spec.agent_listen_port?, network)));
        let mut holders = HashMap::new();
        for (port, network) in held.chain(asked) {
            holders.entry(port).or_insert_with(|| network.id());
        }
        Self(holders)
    }

    pub fn taken_by_others(&self, network: &ObjectId) -> BTreeSet<u16> {
        let others = self.0.iter().filter(|(_, holder)| *holder != network);
        others.filter_map(|(port, _)| u16::try_from(*port).ok()).collect()
    }

    /// Records the port that `network` was given, and frees any other that was set aside for it.
    pub fn assign(&mut self, network: &ObjectId, port: i32) {
        self.0.retain(|_, holder| holder != network);
        self.0.insert(port, network.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::*;
    use super::super::state::State;

    fn ports<const N: usize>(state: &State, names: [&str; N]) -> [Option<i32>; N] {
        names.map(|name| Some(state.networks.get(&id(name))?.accepted.listen_port))
    }

    #[test]
    fn an_allocated_port_avoids_the_one_that_a_later_network_asks_for() {
        let mut state = State::default();
        let text = network("a", "") + &network("b", "agentListenPort: 51820") + &network("c", "");
        assert!(resolve(&text, &mut state).findings.is_empty());
        assert_eq!(ports(&state, ["a", "b", "c"]), [Some(51821), Some(51820), Some(51822)]);
    }

    #[test]
    fn a_port_stays_with_its_holder_until_that_moves_to_another() {
        let (mut state, new) = (State::default(), network("new", "agentListenPort: 51820"));
        resolve(&network("old", ""), &mut state);
        let findings = resolve(&(new.clone() + &network("old", "")), &mut state).findings;
        assert!(lines(&findings)[0].ends_with("another Wireguard has port 51820"));
        assert_eq!(ports(&state, ["old", "new"]), [Some(51820), None]);

        resolve(&(network("old", "agentListenPort: 51900") + &new), &mut state);
        assert_eq!(ports(&state, ["old", "new"]), [Some(51900), Some(51820)]);
    }
}
