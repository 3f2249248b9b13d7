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
pub const REVOKED_PEER: &str = "revoked";
/// The server has no route to any pool, so it answers only masqueraded packets.
const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

pub struct Testbed {
    pub bystanders: Bystanders,
    pub revoked: User,
    pub gateways: Gateways,
    pub controllers: Vec<Daemon>,
    /// The host on which kube-proxy runs, and to which the clients connect.
    pub proxy_host: Netns,
    controller_config: PathBuf,
    _others: (Daemon, Servers, Netns),
    api: Api,
    pub plane: ControlPlane,
}

impl Testbed {
    pub fn start() -> Result<Self> {
        let plane = ControlPlane::start()?;
        plane.install()?;
        let api = Api::open(&plane, plane.kubeconfig())?;
        let objects = Objects { api: &api, namespace: "default" };

        plane.register("entrance", 3, false)?;
        let proxy_host = plane.attach_host("entrance", 3)?;
        let proxy = plane.proxy_on(&proxy_host, "entrance")?;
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
        let revoked = connect(REVOKED_PEER, NETWORKS[0], 7)?;
        let _others = (proxy, servers, server);
        Ok(Self {
            bystanders,
            revoked,
            gateways,
            controllers,
            proxy_host,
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

    /// Call before a fault on `node`: allows packet loss for those of `networks` that it serves.
    pub fn allow_loss(&mut self, node: &str, networks: &[&str]) -> Result<()> {
        for network in networks {
            if text(&self.objects().get(NETWORK, network)?["status"]["gateway"]) == node {
                self.bystanders.allow_loss(network)?;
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
