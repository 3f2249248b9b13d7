//! An agent in the emulated kernel, and its baseline: wireguard-operator's reload of all peers.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use wgnode_lab::cluster::objects::{INSTALL, Objects, PEER, is_ready};
use wgnode_lab::cluster::{Audit, ControlPlane, lan_address};
use wgnode_lab::manifest::key;
use wgnode_lab::vm::Vm;
use wgnode_lab::{paths, wait};

use super::peers::{self, TIMEOUT};
use crate::bench::procfs::{mebibytes, resident_mib};
use crate::bench::report::Spread;
use crate::bench::rules::{peer_address, pod_tables};

const CHANGE_ROUNDS: usize = 11;
const RELOAD_ROUNDS: usize = 3;
const LOG: &str = "/run/agent.log";
/// Longer than a watch of peers lasts, with its grace. An agent that was paused for so long relists.
const PAUSE: Duration = Duration::from_secs(17);

pub struct Guest {
    vm: Vm,
    /// The start of a shell command that runs wgnode with the agent's rights.
    wgnode: String,
}

impl Guest {
    pub fn start(plane: &ControlPlane) -> Result<Self> {
        let (kubeconfig, wgnode) =
            (plane.kubeconfig_for(INSTALL, "wgnode-agent")?, paths::wgnode()?);
        let wgnode = format!("KUBECONFIG='{}' '{}'", kubeconfig.display(), wgnode.display());
        plane.register("guest", 2, true)?;
        let guest = Self { vm: plane.guest_machine()?.boot_for_benchmark()?, wgnode };
        let address = lan_address(2);
        guest.run(&format!("ip address add {address}/24 dev eth0 && ip link set eth0 up"))?;
        guest.start_agent()?;
        Ok(guest)
    }

    fn start_agent(&self) -> Result<()> {
        let script = format!(
            ": >{LOG}; WGNODE_LOG=wgnode=debug {} agent --node-name guest >>{LOG} 2>&1 &
             echo $! >/run/agent.pid
             until grep -q ready {LOG}; do kill -0 $! || exit; sleep 1; done",
            self.wgnode
        );
        self.run(&script).map(drop)
    }

    /// Replaces the agent by one that must write every peer to the kernel.
    pub fn restart_on_empty_node(&self) -> Result<()> {
        self.run(&format!(
            "pid=$(cat /run/agent.pid); kill -9 $pid
             while [ -e /proc/$pid/exe ]; do sleep 0.2; done; sleep 1; {} down",
            self.wgnode
        ))?;
        self.start_agent()
    }

    /// Makes the agent list the peers again, and waits until it has applied that listing.
    pub fn relist(&self, plane: &ControlPlane, objects: Objects<'_>) -> Result<()> {
        self.run("kill -STOP $(cat /run/agent.pid)")?;
        std::thread::sleep(PAUSE);
        // The agent's watch has ended by now, so only a listing can show it this change.
        objects.edit(PEER, &peers::name(0), json!({"uploadSpeed": {"config": 99_999}}))?;
        let audit = Audit::from_now(plane);
        self.run("kill -CONT $(cat /run/agent.pid)")?;
        wait::until("the listing", TIMEOUT, || {
            Ok(is_ready(&objects.get(PEER, &peers::name(0))?).then_some(()))
        })?;
        let mut pages = audit.requests()?;
        pages.retain(|page| {
            [&*page.account, &page.verb, &page.resource]
                == ["wgnode-agent", "list", "wireguardpeers"]
        });
        ensure!(pages.len() >= 10, "the agent has not listed the peers again");
        Ok(())
    }

    fn run(&self, script: &str) -> Result<String> {
        self.vm.run(&format!("PATH=$PATH:/usr/sbin:/sbin\n{script}"), TIMEOUT)
    }

    /// For each round, the mean time of three changes, in seconds: a peer is disabled, enabled, and
    /// given other rules. The agent logs the time from each watch event until the kernel is
    /// updated.
    pub fn time_changes(&self, objects: Objects<'_>) -> Result<Vec<f64>> {
        self.run(&format!(": >{LOG}"))?;
        for round in 0..CHANGE_ROUNDS {
            let (name, rules) = (
                peers::name(round as u32),
                json!([{"action": "Accept", "to": {"port": fastrand::u16(1..)}}]),
            );
            for (place, change, reason) in [
                (1, json!({"disabled": true}), "Disabled"),
                (2, json!({"disabled": false}), "Programmed"),
                (3, json!({"egressNetworkPolicies": rules}), "Programmed"),
            ] {
                objects.edit(PEER, &name, change)?;
                objects.until_reason(PEER, &name, reason)?;
                // Wait for the agent, or it could apply this change and the next in one pass.
                wait::until("the agent", TIMEOUT, || {
                    Ok((self.passes()?.len() >= 3 * round + place).then_some(()))
                })?;
            }
        }
        let passes = self.passes()?;
        ensure!(
            passes.len() == 3 * CHANGE_ROUNDS,
            "{} changes took {} passes",
            3 * CHANGE_ROUNDS,
            passes.len()
        );
        Ok(passes.chunks(3).map(|round| round.iter().sum::<f64>() / 3.0).collect())
    }

    fn passes(&self) -> Result<Vec<f64>> {
        let log = self.run(&format!("cat {LOG}"))?;
        let times = log.lines().filter_map(|line| line.split_once(r#"kind="peers" microseconds="#));
        times.map(|(_, time)| Ok(time.trim().parse::<f64>()? / 1e6)).collect()
    }

    /// The agent's resident memory after a metrics scrape, `status` and the next drift check, and
    /// its peak so far, in MiB.
    pub fn memory(&self) -> Result<(f64, f64)> {
        let series =
            self.run("curl -fsS --noproxy '*' 127.0.0.1:9586/metrics | grep -c ^wireguard_sent")?;
        ensure!(series.trim() == "10000", "the agent exports {series} peers");
        let shown = self.run(&format!("{} status -o json | grep -c publicKey", self.wgnode))?;
        ensure!(shown.trim() == "10000", "`status` shows {shown} peers");
        std::thread::sleep(Duration::from_secs(5));
        let status = self.run("cat /proc/$(cat /run/agent.pid)/status")?;
        Ok((resident_mib(&status)?, mebibytes(&status, "VmHWM:")?))
    }

    /// Stops the agent, and times full reloads in seconds. Each reload changes one peer.
    pub fn time_reloads(&self, peers: u32) -> Result<Spread> {
        let folder = tempfile::tempdir()?;
        for (name, peers) in [("0", peers), ("1", peers - 1)] {
            let entries: String = (0..peers)
                .map(|n| {
                    format!("[Peer]\nPublicKey = {}\nAllowedIPs = {}/32\n", key(n), peer_address(n))
                })
                .collect();
            std::fs::write(
                folder.path().join(format!("{name}.conf")),
                format!("[Interface]\nPrivateKey = {}\n{entries}", key("server")),
            )?;
            std::fs::write(folder.path().join(format!("{name}.rules")), pod_tables(peers))?;
        }
        let script = format!(
            "kill -9 $(cat /run/agent.pid); cp -r '{}' /run/reload; cd /run/reload
             unshare --net sh -ec 'ip link add wg0 up type wireguard
                for round in $(seq 0 {RELOAD_ROUNDS}); do
                    start=$(date +%s%N)
                    wg syncconf wg0 $((round % 2)).conf; iptables-restore $((round % 2)).rules
                    echo $(($(date +%s%N) - start))
                done'",
            folder.path().display()
        );
        // The first round fills an empty device.
        let times = self
            .run(&script)?
            .lines()
            .skip(1)
            .map(|time| Ok(time.parse::<f64>()? / 1e9))
            .collect::<Result<Vec<_>>>()?;
        Ok(Spread::of(times))
    }
}
