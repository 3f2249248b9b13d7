//! How long an edit of a policy that selects every peer takes to reach them all.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{HashMap, Map, MapData};
use serde_json::{Value, json};
use wgnode_abi::policy::{ACCEPT, PolicyKey, REJECT};
use wgnode_abi::{PeerEntry, V4, protocol};
use wgnode_lab::cluster::ControlPlane;
use wgnode_lab::cluster::objects::{Objects, PEER, POLICY, text};
use wgnode_lab::site::SERVER;

use super::native::Node;
use super::peers::{self, TIMEOUT};
use crate::bench::report::{Report, Spread};

const ROUNDS: u16 = 11;
const POLL: Duration = Duration::from_micros(250);

/// The agent's maps, read as the programs read them for a packet.
struct Verdicts {
    peers: HashMap<MapData, V4, PeerEntry<V4>>,
    policy: LpmTrie<MapData, PolicyKey, u64>,
}

impl Verdicts {
    fn accepts(&self, peer: &PeerEntry<V4>, port: u16) -> bool {
        let lookup = |key| self.policy.get(&Key::new(PolicyKey::BITS, key), 0).unwrap_or(REJECT);
        let server = wgnode_abi::Address::from_ip(SERVER[0]).unwrap_or_default();
        let ports = lookup(PolicyKey::destination::<V4>(peer.policy, server));
        lookup(PolicyKey::port::<V4>(ports, protocol::UDP, port.to_be())) == ACCEPT
    }

    fn count_accepting(&self, port: u16) -> usize {
        self.peers.iter().flatten().filter(|(_, peer)| self.accepts(peer, port)).count()
    }
}

/// For each round, the seconds from sending the edit until the peer that is written last obeys it. The
/// agent runs on this machine's own kernel, and is the network's only gateway.
pub fn time_changes(
    plane: &ControlPlane,
    objects: Objects<'_>,
    last_octet: u8,
    count: u32,
    report: &mut Report,
) -> Result<Vec<f64>> {
    eprintln!("==> Editing a policy of {count} peers");
    let node = Node::register(plane, last_octet)?;
    let agent = node.start_agent()?;
    agent.wait_for("ready", TIMEOUT)?;
    let rules = |port: u16| -> Value { json!([{"action": "Reject", "to": {"port": port}}]) };
    objects.add_policy("all", rules(9000))?;
    objects.until_reason(POLICY, "all", "Enforced")?;
    peers::until_ready(objects, count)?;
    let verdicts = Verdicts {
        peers: Map::HashMap(node.pinned_map("peers4_1")?).try_into()?,
        policy: Map::LpmTrie(node.pinned_map("policy_1")?).try_into()?,
    };
    let last =
        V4::new(text(&objects.get(PEER, &peers::name(count - 1))?["spec"]["address"]).parse()?);
    let mut times = Vec::new();
    for port in 9001..=9000 + ROUNDS {
        ensure!(
            verdicts.accepts(&verdicts.peers.get(&last, 0)?, port),
            "the edit would change nothing"
        );
        // The last round's writes of the status are over by now.
        std::thread::sleep(Duration::from_millis(1300));
        let started = Instant::now();
        objects.edit(POLICY, "all", json!({"rules": rules(port)}))?;
        while verdicts.accepts(&verdicts.peers.get(&last, 0)?, port) {
            ensure!(started.elapsed() < TIMEOUT, "the edit was not applied");
            std::thread::sleep(POLL);
        }
        times.push(started.elapsed().as_secs_f64());
        ensure!(verdicts.count_accepting(port) == 0, "some peer did not obey before the last");
        objects.until_reason(POLICY, "all", "Enforced")?;
    }
    let milliseconds = Spread::of(times.iter().map(|seconds| 1000.0 * seconds));
    report.add(
        format!("policy_change_ms_{count}"),
        "From an edit of a policy until every peer obeys it",
        milliseconds,
    );
    objects.delete(POLICY, "all")?;
    node.remove(plane, agent).map(|()| times)
}
