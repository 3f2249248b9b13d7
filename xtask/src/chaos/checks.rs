//! What must hold after every fault. The kernel is read with `wg` and `ip`, not through wgnode.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wgnode_lab::cluster::lan_address;
use wgnode_lab::cluster::objects::{NETWORK, PEER, entries, is_ready, text};
use wgnode_lab::cluster::pair::{FLOATING, MASQUERADE};
use wgnode_lab::wait;

use super::gateways::NODES;
use super::testbed::{FLOATING_NETWORK, Testbed};

const TIMEOUT: Duration = Duration::from_secs(90);

/// Maps each device's public key to its peers, and each peer's public key to its allowed IPs.
type Devices = BTreeMap<String, BTreeMap<String, BTreeSet<String>>>;

/// Checks the cluster after each fault, and remembers what must never change between checks.
pub struct Checker {
    /// The keys and the address that each object was first seen with, by its uid.
    assigned: BTreeMap<String, Vec<String>>,
    /// How many programs a gateway has attached.
    programs: Option<usize>,
}

struct Resources {
    networks: Vec<Value>,
    peers: Vec<Value>,
    secrets: BTreeMap<String, BTreeMap<String, String>>,
}

impl Checker {
    pub fn open(testbed: &mut Testbed) -> Result<Self> {
        let mut checker = Self { assigned: BTreeMap::new(), programs: None };
        checker.check(testbed).map(|()| checker)
    }

    pub fn check(&mut self, testbed: &mut Testbed) -> Result<()> {
        let resources = wait::until("the resources to settle", TIMEOUT, || {
            Resources::settled(testbed).map(Some)
        })?;
        self.check_assignments(&resources)?;
        for (node, _) in NODES {
            wait::until(&format!("the kernel of {node}"), TIMEOUT, || {
                self.compare(testbed, node, &resources).map(Some)
            })?;
        }
        wait::until("kube-proxy", TIMEOUT, || check_proxy_rules(testbed).map(Some))?;
        testbed.controllers.iter().try_for_each(|controller| controller.ensure_running())?;
        testbed.bystanders.check()
    }

    fn check_assignments(&mut self, resources: &Resources) -> Result<()> {
        let mut held = BTreeSet::new();
        for object in resources.networks.iter().chain(&resources.peers) {
            let (name, spec) = (name(object), &object["spec"]);
            let now = match spec["wireguardRef"].as_str() {
                None => vec![resources.private_key(name)?, server_key(object).to_owned()],
                Some(network) => vec![
                    resources.private_key(&format!("{name}-peer"))?,
                    text(&spec["publicKey"]).to_owned(),
                    format!("{} in {network}", text(&spec["address"])),
                ],
            };
            ensure!(
                now.iter().all(|part| held.insert(part.clone())),
                "{name} has the key or the address of another object"
            );
            let uid = text(&object["metadata"]["uid"]).to_owned();
            let first = self.assigned.entry(uid).or_insert_with(|| now.clone());
            ensure!(*first == now, "the key or the address of {name} has changed");
        }
        Ok(())
    }

    fn compare(&mut self, testbed: &Testbed, node: &str, resources: &Resources) -> Result<()> {
        testbed.gateways.ensure_running(node)?;
        // Userspace devices of one name share a socket for `wg`, so only traffic shows their peers.
        let is_in_kernel = testbed.gateways.guest().is_ok();
        let dump = if is_in_kernel { "wg show all dump" } else { ":" };
        let script = format!(
            "{dump}; echo --; ip route; echo --; ls bpf/links; echo --; ip address show eth0"
        );
        let shown = testbed.gateways.run_on(node, &script)?;
        let [dump, routes, links, addresses] = shown.split("--\n").collect::<Vec<_>>()[..] else {
            anyhow::bail!("the node printed {shown:?}");
        };
        let (found, wanted) = (devices(dump), resources.devices());
        ensure!(
            !is_in_kernel || found == wanted,
            "the kernel has {found:#?}, and the resources say {wanted:#?}"
        );

        // Expect one route for each pool or its alias, and one for each prefix behind a peer.
        let sites = wanted.values().flat_map(|peers| peers.values()).map(|all| all.len() - 1);
        let count = wanted.len() + sites.sum::<usize>();
        ensure!(
            routes.matches(" dev wgn").count() == count,
            "expected {count} routes to wgnode's devices, and found:\n{routes}"
        );
        let is_holder = |network: &Value| {
            name(network) == FLOATING_NETWORK && network["status"]["gateway"] == node
        };
        let floating = [FLOATING, MASQUERADE].map(|address| addresses.contains(address));
        ensure!(
            floating == [resources.networks.iter().any(is_holder); 2],
            "the floating addresses are not where the status says:\n{addresses}"
        );
        let attached = links.split_whitespace().count();
        ensure!(
            attached == *self.programs.get_or_insert(attached),
            "the number of attached programs has changed: {links}"
        );
        Ok(())
    }
}

impl Resources {
    fn settled(testbed: &Testbed) -> Result<Self> {
        let objects = testbed.objects();
        let (networks, peers) = (objects.list(NETWORK)?, objects.list(PEER)?);
        let secrets = objects.list("Secret")?;
        let secrets: BTreeMap<_, _> =
            secrets.iter().map(|secret| (name(secret).to_owned(), entries(secret))).collect();
        for object in networks.iter().chain(&peers) {
            let (name, status) = (name(object), &object["status"]);
            let is_seen = status["observedGeneration"] == object["metadata"]["generation"];
            ensure!(
                is_seen && is_ready(object) != is_disabled(object),
                "{name} has the status {status}"
            );
        }
        let is_filled_in = |peer: &Value| !text(&peer["spec"]["publicKey"]).is_empty();
        ensure!(peers.iter().all(is_filled_in), "a peer's spec is yet to be filled in");
        for peer in peers.iter().filter(|peer| !is_disabled(peer)) {
            let configs = secrets.get(text(&peer["status"]["configSecret"]));
            let config = configs.and_then(|configs| configs.get(name(peer)));
            let key = secrets.get(&format!("{}-peer", name(peer))).map(|keys| &keys["privateKey"]);
            ensure!(
                config.zip(key).is_some_and(|(config, key)| config.contains(key)),
                "{} has no config with its key",
                name(peer)
            );
        }
        Ok(Self { networks, peers, secrets })
    }

    fn private_key(&self, secret: &str) -> Result<String> {
        let key = self.secrets.get(secret).and_then(|entries| entries.get("privateKey"));
        key.cloned().with_context(|| format!("the Secret {secret} has no key"))
    }

    fn devices(&self) -> Devices {
        let device = |network: &Value| {
            let peers = self.peers.iter().filter(|peer| !is_disabled(peer));
            let specs = peers.map(|peer| &peer["spec"]);
            let peers = specs.filter(|spec| spec["wireguardRef"] == name(network)).map(|spec| {
                let routes = spec["routes"].as_array().into_iter().flatten();
                let prefixes = routes.map(|route| text(route).to_owned());
                let own = format!("{}/32", text(&spec["address"]));
                (text(&spec["publicKey"]).to_owned(), prefixes.chain([own]).collect())
            });
            (server_key(network).to_owned(), peers.collect())
        };
        self.networks.iter().map(device).collect()
    }
}

/// Checks that kube-proxy sends each network's traffic to its gateway.
fn check_proxy_rules(testbed: &Testbed) -> Result<()> {
    let rules = testbed.proxy_host.run("iptables -t nat -S")?;
    for network in testbed.objects().list(NETWORK)? {
        let status = &network["status"];
        let node = NODES.iter().find(|(node, _)| status["gateway"] == *node);
        let address = lan_address(node.with_context(|| format!("no gateway in {status}"))?.1);
        let target = format!("--to-destination {address}:{}", status["accepted"]["listenPort"]);
        ensure!(rules.contains(&target), "kube-proxy has no rule with {target}");
    }
    Ok(())
}

/// Parses `wg show all dump`, in which each device's line is followed by those of its peers.
fn devices(dump: &str) -> Devices {
    let (mut devices, mut current) = (Devices::new(), "");
    for line in dump.lines() {
        match line.split('\t').collect::<Vec<_>>()[..] {
            [_, _, key, _, _] => current = key,
            [_, key, _, _, prefixes, ..] => {
                let prefixes = prefixes.split(',').map(str::to_owned).collect();
                devices.entry(current.to_owned()).or_default().insert(key.to_owned(), prefixes);
            }
            _ => {}
        }
    }
    devices
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn server_key(network: &Value) -> &str {
    text(&network["status"]["accepted"]["publicKey"])
}

fn is_disabled(object: &Value) -> bool {
    object["spec"]["disabled"] == true
}
