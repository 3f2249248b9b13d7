//! A worker node that shares no link with the gateways, behind a router that forwards only the nodes'
//! own addresses. Pods reach each other through a VXLAN overlay, laid out as flannel does it.
//!
//! ```text
//! one, two ── LAN ── router ── worker ── pods
//! ```

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::cluster::lan_address;
use wgnode_lab::cluster::pair::{Pair, ROUTE_RANGES};
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::process::Daemon;
use wgnode_lab::traffic::Servers;

use crate::site::*;

pub const WORKER: &str = "172.31.0.2";
const WORKER_NUMBER: u8 = 9;

pub struct Cloud {
    pub router: Netns,
    pub worker: Netns,
    /// A pod on the worker, and one on each gateway.
    pub pods: Vec<Pod>,
}

pub struct Pod {
    pub host: Netns,
    pub address: std::net::IpAddr,
    _servers: Servers,
}

impl Pod {
    /// The node has the address `.1` of `subnet`, and the pod `.2`.
    pub fn on(node: &Netns, link: &str, subnet: &str) -> Result<Self> {
        let host = Netns::new("pod")?;
        netns::link(
            (node, link, &format!("{subnet}.1/24")),
            (&host, "eth0", &format!("{subnet}.2/24")),
        )?;
        host.run(&format!("ip route add default via {subnet}.1"))?;
        Ok(Self { address: format!("{subnet}.2").parse()?, _servers: Servers::start(&host)?, host })
    }
}

impl Cloud {
    pub fn build(site: &Site, pair: &Pair) -> Result<Self> {
        let ((router, number), worker) = (site.host("router")?, Netns::new("worker")?);
        netns::link((&router, "far", "172.31.0.1/24"), (&worker, "eth0", &format!("{WORKER}/24")))?;
        worker.run("ip route add default via 172.31.0.1")?;
        router.sysctl("net.ipv4.ip_forward", "1")?;
        for rule in [
            format!("-A FORWARD -s {WORKER} -d 172.30.0.0/24 -j ACCEPT"),
            format!("-A FORWARD -s 172.30.0.0/24 -d {WORKER} -j ACCEPT"),
            "-A FORWARD -j DROP".to_owned(),
            // The API server has no route to the worker.
            format!("-t nat -A POSTROUTING -d {} -j MASQUERADE", lan_address(1)),
        ] {
            router.run(&format!("iptables {rule}"))?;
        }

        let objects = site.objects("default");
        let status = json!({"addresses": [{"type": "InternalIP", "address": WORKER}]});
        objects.create("Node", "worker", json!({"status": status}))?;
        let mut nodes = vec![("worker", &worker, WORKER_NUMBER, WORKER.to_owned())];
        for gateway in &pair.gateways {
            gateway.host().run(&format!("ip route add default via {}", lan_address(number)))?;
            nodes.push((
                gateway.name,
                gateway.host(),
                gateway.last_octet,
                lan_address(gateway.last_octet).to_string(),
            ));
        }
        let mut pods = Vec::new();
        for (name, host, own, _) in &nodes {
            objects.edit("Node", name, json!({"podCIDRs": [format!("10.244.{own}.0/24")], "podCIDR": format!("10.244.{own}.0/24")}))?;
            host.sysctl("net.ipv4.ip_forward", "1")?;
            host.sysctl("net.ipv4.conf.all.rp_filter", "1")?;
            host.run(&format!("ip link add overlay up address 02:00:00:00:00:{own:02} type vxlan id 1 dev eth0 dstport 8472 nolearning"))?;
            host.add_address("overlay", &format!("10.244.{own}.0/32"))?;
            for (_, _, other, address) in nodes.iter().filter(|node| node.2 != *own) {
                host.run(&format!(
                    "bridge fdb add 02:00:00:00:00:{other:02} dev overlay dst {address}"
                ))?;
                host.run(&format!(
                    "ip neighbour add 10.244.{other}.0 lladdr 02:00:00:00:00:{other:02} dev overlay"
                ))?;
                host.run(&format!(
                    "ip route add 10.244.{other}.0/24 via 10.244.{other}.0 dev overlay onlink"
                ))?;
            }
            pods.push(Pod::on(host, "pod", &format!("10.244.{own}"))?);
        }
        worker.run("iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP")?;
        Ok(Self { router, worker, pods })
    }

    /// Starts the route agent with the arguments, the capabilities and the roles that the chart gives it.
    pub fn start_route_agent(&self, site: &Site) -> Result<Daemon> {
        let control = &site.plane().control;
        control.apply(&control.helm(&format!(
            "template deploy/chart -n {INSTALL} --kube-version 1.34.0 -s templates/route-agent.yaml --set clusterRouteRanges={{{ROUTE_RANGES}}}"
        ))?)?;
        let set = control.get_json(&["-n", INSTALL, "daemonset", "wgnode-route-agent"])?;
        let container = &set["spec"]["template"]["spec"]["containers"][0];
        let words = |list: &Value| -> Vec<String> {
            list.as_array().into_iter().flatten().map(|word| text(word).to_owned()).collect()
        };
        let capabilities = words(&container["securityContext"]["capabilities"]["add"]).join(",+");
        let mut command = self.worker.command("setpriv");
        command
            .arg(format!("--bounding-set=-all,+{}", capabilities.to_lowercase()))
            .arg(wgnode_lab::paths::wgnode()?);
        command
            .args(words(&container["args"]).iter().map(|word| word.replace("$(POD_IP)", WORKER)));
        command.env("KUBECONFIG", control.kubeconfig_for(INSTALL, "wgnode-route-agent")?);
        command.env("NO_PROXY", "*").env("WGNODE_NODE_NAME", "worker");
        let agent = Daemon::spawn("route agent", command)?;
        agent.wait_for("ready: ", PATIENCE).map(|()| agent)
    }
}
