//! Gateway nodes with the kernel's WireGuard: network namespaces in one emulated kernel.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::cluster::objects::INSTALL;
use wgnode_lab::cluster::pair::FLOATING_RANGES;
use wgnode_lab::cluster::{ControlPlane, lan_address};
use wgnode_lab::paths;
use wgnode_lab::vm::Vm;

const TIMEOUT: Duration = Duration::from_secs(180);

pub struct GuestGateways {
    guest: Vm,
    kubeconfig: PathBuf,
}

impl GuestGateways {
    pub fn start(plane: &ControlPlane, nodes: &[(&str, u8)], route: &str) -> Result<Self> {
        let kubeconfig = plane.kubeconfig_for(INSTALL, "wgnode-agent")?;
        let gateways = Self { guest: plane.attach_guest()?, kubeconfig };
        gateways.run("ip link add lan up type bridge; ip link set eth0 master lan up")?;
        for &(node, last_octet) in nodes {
            plane.register(node, last_octet, true)?;
            gateways.run(&format!(
                "ip netns add {node}; mkdir -p /run/{node}/bpf; mount -t bpf bpf /run/{node}/bpf
                 mkdir /run/{node}/state; mount -t tmpfs -o size=1m state /run/{node}/state
                 ip link add {node} up master lan type veth peer name eth0 netns {node}"
            ))?;
            let address = lan_address(last_octet);
            gateways.run_on(
                node,
                &format!(
                    "ip link set lo up; ip link set eth0 up; ip address add {address}/24 dev eth0
                     ip route add {route}"
                ),
            )?;
            gateways.start_agent(node, "ready")?;
        }
        Ok(gateways)
    }

    fn run(&self, script: &str) -> Result<String> {
        self.guest.run(&format!("set -e\n{script}"), TIMEOUT)
    }

    /// The script's folder also holds the agent's `log` and `pid`.
    pub fn run_on(&self, node: &str, script: &str) -> Result<String> {
        self.run(&format!(
            "cd /run/{node}; exec nsenter --net=/run/netns/{node} sh -e <<'END'\n{script}\nEND"
        ))
    }

    /// Starts the node's agent, and waits until it has logged `text`.
    pub fn start_agent(&self, node: &str, text: &str) -> Result<()> {
        let (kubeconfig, wgnode) = (self.kubeconfig.display(), paths::wgnode()?);
        let script = format!(
            "touch log; cat log >>older; : >log
             KUBECONFIG='{kubeconfig}' '{}' --state-dir=state --bpf-dir=bpf agent --node-name {node} {FLOATING_RANGES} \
                >>log 2>&1 </dev/null &
             echo $! >pid",
            wgnode.display()
        );
        self.run_on(node, &script)?;
        self.until_logged(node, text)
    }

    pub fn until_logged(&self, node: &str, text: &str) -> Result<()> {
        let script = format!("until grep -q '{text}' log; do kill -0 $(cat pid); sleep 0.5; done");
        self.run_on(node, &script).map(drop)
    }

    pub fn stop_agent(&self, node: &str, signal: &str) -> Result<()> {
        let script = format!(
            "pid=$(cat pid); kill -{signal} $pid; while [ -e /proc/$pid ]; do sleep 0.1; done"
        );
        self.run_on(node, &script).map(drop)
    }

    pub fn log(&self, node: &str) -> String {
        let log = self.run_on(node, "cat older log | tail -n 40");
        format!("--- agent {node} ---\n{}", log.unwrap_or_else(|error| error.to_string()))
    }
}
