//! The faults that hit the cluster one at a time.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::json;
use wgnode_lab::cluster::objects::{INSTALL, NETWORK, Objects, PEER, text};
use wgnode_lab::manifest::key;

use super::gateways::NODES;
use super::testbed::{FLOATING_NETWORK, NETWORKS, Testbed};

pub struct Fault {
    pub name: &'static str,
    /// The relative frequency of this kind. Kinds that take long have a low weight.
    pub weight: usize,
    pub cause: fn(&mut Testbed, &mut Rng) -> Result<()>,
}

pub const fn fault(
    weight: usize,
    name: &'static str,
    cause: fn(&mut Testbed, &mut Rng) -> Result<()>,
) -> Fault {
    Fault { name, weight, cause }
}

pub const ON_ANY_KERNEL: [Fault; 7] = [
    fault(24, "peers come, change and go", |testbed, rng| churn(testbed.objects(), rng)),
    fault(2, "a controller is killed during churn", kill_controller),
    fault(1, "the API server restarts", |testbed, rng| {
        interrupt_api_server(testbed, rng, |_, _| Ok(()))
    }),
    fault(1, "history is compacted under the watches", compact),
    fault(9, "a key's Secret is lost and restored", lose_key),
    fault(9, "a Secret of configs is deleted", |testbed, rng| {
        testbed
            .objects()
            .delete("Secret", &format!("{}-peer-configs", pick(rng, &NETWORKS)))
            .map(drop)
    }),
    fault(9, "the gateways' copy of the keys is deleted", delete_copy),
];

/// A userspace device ends with its agent, and `wg` cannot tell those of two nodes on one machine apart.
pub const WITH_KERNEL_WIREGUARD: [Fault; 7] = [
    fault(4, "an agent is killed during churn", kill_agent),
    fault(4, "an agent is replaced during churn", replace_agent),
    fault(2, "an agent starts while the API server is down", start_agent_during_outage),
    fault(10, "a device is deleted", |testbed, rng| {
        run_on_device(testbed, rng, "ip link del $device")
    }),
    fault(20, "a device's routes are deleted", |testbed, rng| {
        run_on_device(testbed, rng, "ip route flush dev $device")
    }),
    fault(20, "a device is set down", |testbed, rng| {
        run_on_device(testbed, rng, "ip link set $device down")
    }),
    fault(8, "a peer is replaced by an unknown one with `wg set`", swap_peer),
];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Adds, edits and deletes random peers. It uses only 40 names, so that names and addresses are
/// reused.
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
            // The lab has no garbage collector, for which a new peer of this name would wait.
            (Some(_), 0) => {
                objects.until("Secret", &format!("{name}-peer"), |_| true)?;
                objects.delete(PEER, &name)?;
                objects.delete("Secret", &format!("{name}-peer"))?
            }
            (Some(_), _) => objects.edit(PEER, &name, spec)?,
        };
    }
    Ok(())
}

/// Calls `fault` at a random moment while peers are being changed.
fn during_churn(
    testbed: &Testbed,
    rng: &mut Rng,
    fault: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (objects, delay) = (testbed.objects(), Duration::from_millis(rng.u64(..150)));
    std::thread::scope(|scope| {
        let changes = scope.spawn(|| churn(objects, rng));
        sleep(delay);
        fault().and(changes.join().ok().context("the thread that changes peers panicked")?)
    })
}

fn kill_controller(testbed: &mut Testbed, rng: &mut Rng) -> Result<()> {
    let number = rng.usize(..testbed.controllers.len());
    during_churn(testbed, rng, || testbed.controllers[number].kill())?;
    testbed.controllers[number] = testbed.new_controller()?;
    Ok(())
}

/// Loss is allowed: under emulation the new agent may start so slowly that its networks fail over.
fn kill_agent(testbed: &mut Testbed, rng: &mut Rng) -> Result<()> {
    let (node, _) = pick(rng, &NODES);
    testbed.allow_loss(node, &NETWORKS)?;
    during_churn(testbed, rng, || testbed.gateways.guest()?.stop_agent(node, "KILL"))?;
    testbed.gateways.guest()?.start_agent(node, "ready")
}

fn replace_agent(testbed: &mut Testbed, rng: &mut Rng) -> Result<()> {
    let (node, _) = pick(rng, &NODES);
    during_churn(testbed, rng, || testbed.gateways.guest()?.stop_agent(node, "TERM"))?;
    testbed.gateways.guest()?.start_agent(node, "ready")
}

fn interrupt_api_server(
    testbed: &mut Testbed,
    rng: &mut Rng,
    meanwhile: impl FnOnce(&mut Testbed, &mut Rng) -> Result<()>,
) -> Result<()> {
    churn(testbed.objects(), rng)?;
    testbed.plane.stop_api_server()?;
    sleep(Duration::from_millis(rng.u64(..3000)));
    meanwhile(testbed, rng)?;
    testbed.plane.start_api_server()?;
    testbed.restart_proxy()?;
    churn(testbed.objects(), rng)
}

fn compact(testbed: &mut Testbed, rng: &mut Rng) -> Result<()> {
    interrupt_api_server(testbed, rng, |testbed, _| testbed.plane.compact())
}

fn start_agent_during_outage(testbed: &mut Testbed, rng: &mut Rng) -> Result<()> {
    let (node, _) = pick(rng, &NODES);
    let mut hit = NETWORKS.to_vec();
    let networks = testbed.objects().list(NETWORK)?;
    hit.retain(|name| {
        networks.iter().any(|n| n["metadata"]["name"] == *name && n["status"]["gateway"] == node)
    });
    // Under emulation the new agent may start too slowly to renew the floating addresses.
    testbed.allow_loss(node, &[FLOATING_NETWORK])?;
    interrupt_api_server(testbed, rng, |testbed, _| {
        testbed.gateways.guest()?.stop_agent(node, "KILL")?;
        testbed.gateways.guest()?.start_agent(node, "WARN")?;
        // No client may have lost a packet so far. Once the API server is back, the other agent may
        // renew its Lease first and cause a failover, so loss is allowed from here on.
        testbed.bystanders.check_those_unharmed()?;
        hit.iter().try_for_each(|network| testbed.bystanders.allow_loss(network))
    })?;
    testbed.gateways.guest()?.until_logged(node, "ready")
}

/// Runs `script` on a random gateway, with `$device` set to the device of a random network.
fn run_on_device(testbed: &mut Testbed, rng: &mut Rng, script: &str) -> Result<()> {
    let ((node, _), network) = (pick(rng, &NODES), pick(rng, &NETWORKS));
    testbed.allow_loss(node, &[network])?;
    let port = testbed.objects().get(NETWORK, network)?["status"]["accepted"]["listenPort"].take();
    let find = format!("device=$(wg show all listen-port | grep '{port}$' | cut -f1)");
    testbed.gateways.run_on(node, &format!("{find}\n{script}")).map(drop)
}

fn swap_peer(testbed: &mut Testbed, rng: &mut Rng) -> Result<()> {
    let script = format!(
        "wg set $device peer $(wg show $device peers | tail -n 1) remove \
            peer {} allowed-ips 10.8.0.2/32",
        key(rng.u32(..))
    );
    run_on_device(testbed, rng, &script)
}

fn lose_key(testbed: &mut Testbed, rng: &mut Rng) -> Result<()> {
    let (objects, network) = (testbed.objects(), pick(rng, &NETWORKS));
    let user = format!("{network}-user");
    let (kind, owner, name) = match rng.bool() {
        true => (NETWORK, network, network.to_owned()),
        false => (PEER, user.as_str(), format!("{user}-peer")),
    };
    let keys = json!(objects.secret(&name)?);
    objects.delete("Secret", &name)?;
    objects.until_condition(kind, owner, "Degraded", true)?;
    churn(objects, rng)?;
    ensure!(
        objects.find("Secret", &name)?.is_none(),
        "the Secret {name} was recreated with a new key"
    );
    objects.put_secret(&name, keys)?;
    objects.until_condition(kind, owner, "Degraded", false).map(drop)
}

fn delete_copy(testbed: &mut Testbed, rng: &mut Rng) -> Result<()> {
    let objects = Objects { namespace: INSTALL, ..testbed.objects() };
    let copies = objects.list("Secret")?;
    let name = text(
        &rng.choice(&copies).context("wgnode's namespace has no Secret with copies of the keys")?["metadata"]
            ["name"],
    );
    objects.delete("Secret", name)?;
    objects.until("Secret", name, |_| true).map(drop)
}
