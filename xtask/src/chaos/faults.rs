//! What goes wrong.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use wgnode_lab::cluster::objects::{INSTALL, NETWORK, Objects, PATIENCE, PEER, text};
use wgnode_lab::manifest::key;
use wgnode_lab::wait;

use super::gateways::NODES;
use super::rig::{NETWORKS, Rig, VICTIM};

pub struct Fault {
    pub name: &'static str,
    /// The slow kinds are the rare ones.
    weight: usize,
    pub cause: fn(&mut Rig, &mut Rng) -> Result<()>,
}

const fn fault(
    weight: usize,
    name: &'static str,
    cause: fn(&mut Rig, &mut Rng) -> Result<()>,
) -> Fault {
    Fault { name, weight, cause }
}

pub const ALL: [Fault; 16] = [
    fault(24, "peers come, change and go", |rig, rng| churn(rig.objects(), rng)),
    fault(5, "a peer is revoked", revoke),
    fault(4, "a controller is killed among changes", kill_controller),
    fault(2, "an agent is killed among changes", kill_agent),
    fault(2, "an agent is replaced among changes", replace_agent),
    fault(1, "the API server restarts", |rig, rng| interrupt_api_server(rig, rng, |_, _| Ok(()))),
    fault(1, "an agent starts while the API server is down", start_agent_alone),
    fault(1, "history is compacted under the watches", compact),
    fault(5, "a device is deleted", |rig, rng| meddle(rig, rng, "ip link del $device")),
    fault(10, "a device's routes are deleted", |rig, rng| {
        meddle(rig, rng, "ip route flush dev $device")
    }),
    fault(10, "a device is set down", |rig, rng| meddle(rig, rng, "ip link set $device down")),
    fault(4, "a peer is swapped for a stranger by hand", swap_peer),
    fault(4, "the programs are detached", detach),
    fault(9, "a key's Secret is lost and restored", lose_key),
    fault(9, "a Secret of configs is deleted", |rig, rng| {
        rig.objects().delete("Secret", &format!("{}-peer-configs", pick(rng, &NETWORKS))).map(drop)
    }),
    fault(9, "the gateways' copy of the keys is deleted", delete_copy),
];

/// Each kind once, and then by weight.
pub fn sequence(mut rng: Rng) -> impl Iterator<Item = &'static Fault> {
    let mut first: Vec<_> = ALL.iter().collect();
    rng.shuffle(&mut first);
    let lots: Vec<_> = ALL.iter().flat_map(|fault| vec![fault; fault.weight]).collect();
    first.into_iter().chain(std::iter::repeat_with(move || pick(&mut rng, &lots)))
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// There are few names, so that names and addresses pass from one holder to the next.
fn churn(objects: Objects<'_>, rng: &mut Rng) -> Result<()> {
    for _ in 0..rng.usize(1..8) {
        let (number, action) = (rng.usize(..40), rng.u8(..4));
        let (name, network) = (format!("p{number}"), NETWORKS[number % 2]);
        let spec = json!({
            "wireguardRef": network,
            "disabled": action == 1,
            "routes": if action == 2 { vec![format!("10.99.{number}.0/24")] } else { Vec::new() },
            "egressNetworkPolicies": [{"action": "Accept", "to": {"port": rng.u16(1..)}}],
        });
        match (objects.find(PEER, &name)?, action) {
            (None, _) => objects.add_peer(&name, spec)?,
            (Some(_), 0) => objects.delete(PEER, &name)?,
            (Some(_), _) => objects.edit(PEER, &name, spec)?,
        };
    }
    Ok(())
}

/// Does `blow` at some moment while peers change.
fn among_changes(rig: &Rig, rng: &mut Rng, blow: impl FnOnce() -> Result<()>) -> Result<()> {
    let (objects, delay) = (rig.objects(), Duration::from_millis(rng.u64(..150)));
    std::thread::scope(|scope| {
        let changes = scope.spawn(|| churn(objects, rng));
        sleep(delay);
        blow().and(changes.join().ok().context("the changes panicked")?)
    })
}

fn revoke(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let (objects, victim) = (rig.objects(), &rig.victim);
    victim.reconnect()?;
    let [revocation, pardon] = match rng.bool() {
        true => [true, false].map(|disabled| json!({"disabled": disabled})),
        false => [json!("2020-01-01T00:00:00Z"), Value::Null].map(|at| json!({"expiresAt": at})),
    };
    objects.edit(PEER, VICTIM, revocation)?;
    wait::until("the revoked peer to be out", PATIENCE, || {
        Ok((!victim.client.pings(victim.server)).then_some(()))
    })?;
    victim.client.configure(&victim.config)?;
    ensure!(!victim.client.pings(victim.server), "the revoked peer got in with a new handshake");
    objects.edit(PEER, VICTIM, pardon).map(drop)
}

fn kill_controller(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let number = rng.usize(..rig.controllers.len());
    among_changes(rig, rng, || rig.controllers[number].kill())?;
    rig.controllers[number] = rig.new_controller()?;
    Ok(())
}

/// In the emulated kernel the next agent may take so long to start that its networks fail over.
fn kill_agent(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let (node, _) = pick(rng, &NODES);
    rig.excuse(node, &NETWORKS)?;
    among_changes(rig, rng, || rig.gateways.stop_agent(node, "KILL"))?;
    rig.gateways.start_agent(node, "ready")
}

fn replace_agent(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let (node, _) = pick(rng, &NODES);
    among_changes(rig, rng, || rig.gateways.stop_agent(node, "TERM"))?;
    rig.gateways.start_agent(node, "ready")
}

fn interrupt_api_server(
    rig: &mut Rig,
    rng: &mut Rng,
    meanwhile: impl FnOnce(&mut Rig, &mut Rng) -> Result<()>,
) -> Result<()> {
    churn(rig.objects(), rng)?;
    rig.plane.stop_api_server()?;
    sleep(Duration::from_millis(rng.u64(..3000)));
    meanwhile(rig, rng)?;
    rig.plane.start_api_server()?;
    churn(rig.objects(), rng)
}

fn compact(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    interrupt_api_server(rig, rng, |rig, _| rig.plane.compact())
}

fn start_agent_alone(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let (node, _) = pick(rng, &NODES);
    let mut hit = NETWORKS.to_vec();
    let networks = rig.objects().list(NETWORK)?;
    hit.retain(|name| {
        networks.iter().any(|n| n["metadata"]["name"] == *name && n["status"]["gateway"] == node)
    });
    interrupt_api_server(rig, rng, |rig, _| {
        rig.gateways.stop_agent(node, "KILL")?;
        rig.gateways.start_agent(node, "WARN")?;
        // Until now nobody may have lost anything. From here on the other agent may be back first.
        rig.bystanders.check()?;
        hit.iter().try_for_each(|network| rig.bystanders.excuse(network))
    })?;
    rig.gateways.until_logged(node, "ready")
}

/// Runs `script` on some gateway, with `$device` as that of some network.
fn meddle(rig: &mut Rig, rng: &mut Rng, script: &str) -> Result<()> {
    let ((node, _), network) = (pick(rng, &NODES), pick(rng, &NETWORKS));
    rig.excuse(node, &[network])?;
    let port = rig.objects().get(NETWORK, network)?["status"]["accepted"]["listenPort"].take();
    let find = format!("device=$(wg show all listen-port | grep '{port}$' | cut -f1)");
    rig.gateways.run_on(node, &format!("{find}\n{script}")).map(drop)
}

fn swap_peer(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let script = format!(
        "wg set $device peer $(wg show $device peers | tail -n 1) remove \
            peer {} allowed-ips 10.8.0.2/32",
        key(rng.u32(..))
    );
    meddle(rig, rng, &script)
}

fn detach(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let (node, _) = pick(rng, &NODES);
    rig.excuse(node, &NETWORKS)?;
    rig.gateways.run_on(node, "rm bpf/links/*").map(drop)
}

fn lose_key(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let (objects, network) = (rig.objects(), pick(rng, &NETWORKS));
    let user = format!("{network}-user");
    let (kind, owner, name) = match rng.bool() {
        true => (NETWORK, network, network.to_owned()),
        false => (PEER, user.as_str(), format!("{user}-peer")),
    };
    let keys = json!(objects.secret(&name)?);
    objects.delete("Secret", &name)?;
    objects.until_condition(kind, owner, "Degraded", true)?;
    churn(objects, rng)?;
    ensure!(objects.find("Secret", &name)?.is_none(), "the Secret {name} was made anew");
    objects.put_secret(&name, keys)?;
    objects.until_condition(kind, owner, "Degraded", false).map(drop)
}

fn delete_copy(rig: &mut Rig, rng: &mut Rng) -> Result<()> {
    let objects = Objects { namespace: INSTALL, ..rig.objects() };
    let copies = objects.list("Secret")?;
    let name = text(&rng.choice(&copies).context("there is no copy")?["metadata"]["name"]);
    objects.delete("Secret", name)?;
    objects.until("Secret", name, |_| true).map(drop)
}
