//! The cluster that the faults hit: two controllers, two gateways, two networks with the same pool, and
//! clients that come in through kube-proxy.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use wgnode_lab::client::Client;
use wgnode_lab::cluster::objects::{INSTALL, NETWORK, Objects, PEER, text};
use wgnode_lab::cluster::{Api, ControlPlane, lan_address};
use wgnode_lab::netns::Netns;
use wgnode_lab::process::Daemon;
use wgnode_lab::traffic::Servers;

use super::bystanders::{Bystanders, User};
use super::gateways::Gateways;

pub const NETWORKS: [&str; 2] = ["east", "west"];
/// The peer that is revoked again and again. It belongs to the first network.
pub const VICTIM: &str = "victim";
/// It has no route to any pool.
const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

pub struct Rig {
    pub bystanders: Bystanders,
    pub victim: User,
    pub gateways: Gateways,
    pub controllers: Vec<Daemon>,
    /// Where kube-proxy runs.
    pub entrance: Netns,
    controller_config: PathBuf,
    _others: (Daemon, Servers, Netns),
    api: Api,
    pub plane: ControlPlane,
}

impl Rig {
    pub fn start() -> Result<Self> {
        let plane = ControlPlane::start()?;
        plane.install()?;
        let api = Api::open(&plane, plane.kubeconfig())?;
        let objects = Objects { api: &api, namespace: "default" };

        plane.register("entrance", 3, false)?;
        let entrance = plane.attach_host("entrance", 3)?;
        let proxy = plane.proxy_on(&entrance, "entrance")?;
        let server = plane.attach_host("server", 4)?;
        server.add_address("lo", &format!("{SERVER}/32"))?;
        let servers = Servers::on(&server, SERVER)?;
        let gateways = Gateways::start(&plane, &format!("{SERVER} via {}", lan_address(4)))?;
        let controller_config = plane.kubeconfig_for(INSTALL, "wgnode-controller")?;
        let controllers =
            vec![controller(&plane, &controller_config)?, controller(&plane, &controller_config)?];

        let connect = |name: &str, network: &str, last_octet| {
            objects.add_peer(name, json!({"wireguardRef": network}))?;
            objects.until_ready(PEER, name)?;
            let config = objects.config(name)?;
            let client = Client::connect(&plane.attach_host(name, last_octet)?, &config)?;
            anyhow::Ok(User { client, config, server: SERVER })
        };
        let mut bystanders = Bystanders::default();
        for (network, last_octet) in NETWORKS.into_iter().zip(5..) {
            let spec = json!({"serviceType": "NodePort", "externalAddress": lan_address(3)});
            objects.add_network(network, spec)?;
            bystanders.add(network, connect(&format!("{network}-user"), network, last_octet)?);
        }
        let victim = connect(VICTIM, NETWORKS[0], 7)?;
        let _others = (proxy, servers, server);
        Ok(Self {
            bystanders,
            victim,
            gateways,
            controllers,
            entrance,
            controller_config,
            _others,
            api,
            plane,
        })
    }

    pub fn objects(&self) -> Objects<'_> {
        Objects { api: &self.api, namespace: "default" }
    }

    pub fn new_controller(&self) -> Result<Daemon> {
        controller(&self.plane, &self.controller_config)
    }

    /// Before a fault on `node`: those of `networks` whose clients are sent there may lose packets.
    pub fn excuse(&mut self, node: &str, networks: &[&str]) -> Result<()> {
        for network in networks {
            if text(&self.objects().get(NETWORK, network)?["status"]["gateway"]) == node {
                self.bystanders.excuse(network)?;
            }
        }
        Ok(())
    }

    pub fn logs(&self) -> String {
        let controllers = self.controllers.iter().map(|controller| controller.report() + "\n");
        controllers.chain([self.gateways.logs()]).collect()
    }
}

fn controller(plane: &ControlPlane, kubeconfig: &std::path::Path) -> Result<Daemon> {
    let mut command = plane.wgnode("controller --metrics-address=off")?;
    command.env("KUBECONFIG", kubeconfig);
    Daemon::spawn("controller", command)
}
