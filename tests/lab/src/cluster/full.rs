//! A control plane with its controllers, and one node that runs pods.

use std::net::Ipv4Addr;
use std::ops::Deref;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};

use super::addresses::{API_SERVICE_ADDRESS, NODE_ADDRESS, NODE_NAME, POD_RANGE};
use super::control_plane::ControlPlane;
use super::node::Node;
use crate::process::tail;
use crate::{tools, wait};

const READY_TIMEOUT: Duration = Duration::from_secs(300);
/// Keeps [`Cluster::diagnostics`] from hanging when the API server does.
const DIAGNOSIS_LIMIT: &str = "--request-timeout=20s";

/// A cluster with one node. It has every method of [`ControlPlane`] too.
///
/// The node has [`crate::image::BUSYBOX`] and can pull nothing. There is no cluster DNS.
#[derive(Debug)]
pub struct Cluster {
    node: Node,
    plane: ControlPlane,
}

impl Cluster {
    /// Starts the cluster, loads the image archives, and waits until pods and Services can work.
    pub fn start(images: &[&Path]) -> Result<Self> {
        tools::ensure([tools::CONTROL_PLANE, tools::VM, tools::NODE].into_iter().flatten())?;
        let mut plane = ControlPlane::start()?;
        let kubeconfig = plane.kubeconfig().file_name().unwrap_or_default().display();
        let common = format!("--kubeconfig {kubeconfig} --leader-elect=false --secure-port 0");
        plane.spawn("kube-scheduler", &common)?;
        // An emulated node on a busy machine can be late with its heartbeat, and is not dead.
        plane.spawn(
            "kube-controller-manager",
            &format!(
                "{common} --root-ca-file ca.crt --service-account-private-key-file accounts.key
                 --allocate-node-cidrs --cluster-cidr {POD_RANGE} --node-monitor-grace-period 10m"
            ),
        )?;
        let cluster = Self { node: Node::start(&plane, images)?, plane };
        match cluster.wait_until_ready() {
            Ok(()) => Ok(cluster),
            Err(error) => bail!("{error:#}\n{}", cluster.diagnostics()),
        }
    }

    /// The name of the Node object.
    pub fn node_name(&self) -> &'static str {
        NODE_NAME
    }

    /// The node's address on the LAN.
    pub fn node_address(&self) -> Ipv4Addr {
        NODE_ADDRESS
    }

    /// Runs a shell script as root on the node, for two minutes at most, and returns its standard
    /// output. The host's programs are there.
    pub fn node_run(&self, script: &str) -> Result<String> {
        self.node.run(script)
    }

    /// Restarts kube-proxy in nftables mode, and waits until its iptables rules have gone.
    pub fn use_nftables(&self) -> Result<()> {
        self.restart_proxy("nftables")?;
        self.wait_for("kube-proxy's new rules", || {
            let rules = self.node_run("nft list table ip kube-proxy; iptables-save -t nat")?;
            Ok(rules.contains(&API_SERVICE_ADDRESS.to_string()) && !rules.contains("KUBE-SERVICES"))
        })
    }

    /// Restarts kube-proxy in IPVS mode, and waits until that serves the API server's Service.
    pub fn use_ipvs(&self) -> Result<()> {
        self.node_run("modprobe --all ip_vs ip_vs_rr dummy")?;
        self.restart_proxy("ipvs")?;
        self.wait_for("kube-proxy's virtual servers", || {
            let state = self.node_run("ip address show kube-ipvs0; nft list tables")?;
            Ok(state.contains(&API_SERVICE_ADDRESS.to_string()) && !state.contains("kube-proxy"))
        })
    }

    fn restart_proxy(&self, mode: &str) -> Result<()> {
        let script = format!(
            r#"cd /run/node; pid=$(cat kube-proxy.pid); kill -9 $pid
            while kill -0 $pid 2>/dev/null; do sleep 0.1; done
            [ -e restarted ] || until [ -s exits ]; do sleep 0.1; done; : >exits; : >restarted
            sed -i 's/"mode":"[a-z]*"/"mode":"{mode}"/' kube-proxy.json
            kube-proxy --config kube-proxy.json >/var/log/kube-proxy.log 2>&1 &
            echo $! >kube-proxy.pid"#
        );
        self.node_run(&script).map(drop)
    }

    /// The pods, the events, and the end of every log on the node.
    pub fn diagnostics(&self) -> String {
        let get = |args: &[&str]| self.kubectl(&[&["get", "-A", DIAGNOSIS_LIMIT], args].concat());
        let events = get(&["events", "--sort-by=.lastTimestamp"]).map(|events| tail(&events, 40));
        [
            ("nodes and pods", get(&["nodes,pods", "-o", "wide"])),
            ("events", events),
            ("logs on the node", self.node.logs()),
        ]
        .map(|(title, text)| {
            format!("--- {title} ---\n{}\n", text.unwrap_or_else(|error| format!("{error:#}")))
        })
        .concat()
    }

    fn wait_until_ready(&self) -> Result<()> {
        self.wait_for("the node to be ready", || {
            let node = self.get_json(&["node", NODE_NAME])?;
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            let ready = conditions.any(|c| c["type"] == "Ready" && c["status"] == "True");
            Ok(ready && node["spec"]["taints"].is_null())
        })?;
        self.wait_for("kube-proxy's rules", || {
            let rules = self.node_run("iptables -t nat -S KUBE-SERVICES")?;
            Ok(rules.contains(&format!("{API_SERVICE_ADDRESS}/32")))
        })?;
        self.wait_for("the default service account", || {
            self.kubectl(&["get", "serviceaccount/default", "configmap/kube-root-ca.crt"])?;
            Ok(true)
        })
    }

    fn wait_for(&self, what: &str, holds: impl Fn() -> Result<bool>) -> Result<()> {
        let alive = || self.plane.ensure_running().and_then(|()| self.node.ensure_running());
        wait::while_alive(what, READY_TIMEOUT, alive, || Ok(holds()?.then_some(())))
    }
}

impl Deref for Cluster {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.plane
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.diagnostics());
        }
    }
}
