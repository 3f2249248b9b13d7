//! The cluster that the faults hit: two controllers, two gateways, two networks with the same pool, and
//! their clients.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::client::{Client, key_pair};
use wgnode_lab::cluster::objects::{INSTALL, NETWORK, Objects, PEER, POLICY, text};
use wgnode_lab::cluster::pair::{FLOATING, FLOATING_RANGES, MASQUERADE};
use wgnode_lab::cluster::{Api, ControlPlane, lan_address};
use wgnode_lab::netns::Netns;
use wgnode_lab::process::Daemon;
use wgnode_lab::traffic::Servers;

use super::bystanders::{Bystanders, User};
use super::gateways::{GatewayKernel, Gateways};
use super::pairs::{Deployment, VICTIM, VICTIM_ADDRESS};
use super::victim::Victim;

/// The victim belongs to the first.
pub const NETWORKS: [&str; 2] = ["east", "west"];
/// The one that has floating addresses. Clients of the other come in through kube-proxy.
pub const FLOATING_NETWORK: &str = NETWORKS[1];
/// The server has no route to any pool, so it answers only masqueraded packets.
pub const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

pub struct Testbed {
    pub bystanders: Bystanders,
    victim: Victim,
    victim_key: String,
    pub gateways: Gateways,
    pub controllers: Vec<Daemon>,
    /// The host on which kube-proxy runs, and to which the clients connect.
    pub proxy_host: Netns,
    controller_config: PathBuf,
    /// Makes requests with the controller's rights.
    pub controller_api: Api,
    proxy: Daemon,
    _servers: Servers,
    api: Api,
    pub plane: ControlPlane,
}

impl Testbed {
    pub fn start(kernel: GatewayKernel) -> Result<Self> {
        let plane = ControlPlane::start()?;
        plane.install()?;
        let api = Api::open(&plane, plane.kubeconfig())?;
        let objects = Objects { api: &api, namespace: "default" };

        plane.register("entrance", 3, false)?;
        let proxy_host = plane.attach_host("entrance", 3)?;
        let proxy = plane.proxy_on(&proxy_host, "entrance")?;
        let server = plane.attach_host("server", 4)?;
        server.add_address("lo", &format!("{SERVER}/32"))?;
        let _servers = Servers::on(&server, SERVER)?;
        let gateways =
            Gateways::start(kernel, &plane, &format!("{SERVER} via {}", lan_address(4)))?;
        let controller_config = plane.kubeconfig_for(INSTALL, "wgnode-controller")?;
        let controllers =
            vec![controller(&plane, &controller_config)?, controller(&plane, &controller_config)?];

        let connect = |name: &str, spec: Value, last_octet| {
            objects.add_peer(name, spec)?;
            objects.until_ready(PEER, name)?;
            let config = objects.config(name)?;
            let client = Client::connect(&plane.attach_host(name, last_octet)?, &config)?;
            anyhow::Ok(User { client, config, server: SERVER })
        };
        let mut bystanders = Bystanders::default();
        for (network, last_octet) in NETWORKS.into_iter().zip(5..) {
            let spec = match network {
                FLOATING_NETWORK => {
                    json!({"floatingAddress": FLOATING, "masquerade": {"address": MASQUERADE}})
                }
                _ => json!({"serviceType": "NodePort", "externalAddress": lan_address(3)}),
            };
            objects.add_network(network, spec)?;
            let spec =
                json!({"wireguardRef": network, "egressNetworkPolicies": [{"action": "Accept"}]});
            bystanders.add(network, connect(&format!("{network}-user"), spec, last_octet)?);
        }
        let (private_key, victim_key) = key_pair()?;
        objects.put_secret(&format!("{VICTIM}-peer"), json!({"privateKey": private_key}))?;
        let victim = Victim { user: connect(VICTIM, victim_spec(&victim_key), 7)?, server };
        let controller_api = Api::open(&plane, &controller_config)?;
        Ok(Self {
            bystanders,
            victim,
            victim_key,
            gateways,
            controllers,
            proxy_host,
            controller_config,
            controller_api,
            proxy,
            _servers,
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

    /// After an outage kube-proxy backs off for up to a minute, and it resumes its watches at versions
    /// that a restored etcd has yet to reach.
    pub fn restart_proxy(&mut self) -> Result<()> {
        self.proxy.kill()?;
        self.proxy = self.plane.proxy_on(&self.proxy_host, "entrance")?;
        Ok(())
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

    pub fn reconnect_victim(&self) -> Result<()> {
        self.victim.user.reconnect()
    }

    pub fn logs(&self) -> String {
        let daemons = self.controllers.iter().chain([&self.proxy]);
        let reports: String = daemons.map(|daemon| daemon.report() + "\n").collect();
        // These entries say to which gateway a client's packets really go.
        let flows = self.proxy_host.run("conntrack -L -p udp");
        let flows = flows.unwrap_or_else(|error| error.to_string());
        format!("{reports}{}--- kube-proxy's flows ---\n{flows}", self.gateways.logs())
    }
}

impl Deployment for Testbed {
    fn victim(&self) -> &Victim {
        &self.victim
    }

    fn edit_victim(&self, field: &str, value: Value) -> Result<()> {
        self.objects().edit(PEER, VICTIM, json!({field: value})).map(drop)
    }

    fn delete_victim(&self) -> Result<()> {
        self.objects().delete(PEER, VICTIM).map(drop)
    }

    fn restore_victim(&self) -> Result<()> {
        let (objects, spec) = (self.objects(), victim_spec(&self.victim_key));
        match objects.find(PEER, VICTIM)? {
            Some(_) => objects.edit(PEER, VICTIM, spec).map(drop),
            None => objects.add_peer(VICTIM, spec).map(drop),
        }
    }

    fn put_default_rules(&self, rules: Value) -> Result<()> {
        self.objects().edit(NETWORK, NETWORKS[0], json!({"egressNetworkPolicies": rules})).map(drop)
    }

    fn add_rejecting_policy(&self) -> Result<()> {
        let (objects, labels) = (self.objects(), json!({"role": VICTIM}));
        objects.patch(PEER, VICTIM, json!({"metadata": {"labels": labels}}))?;
        let spec = json!({
            "wireguardRef": NETWORKS[0], "peerSelector": {"matchLabels": labels},
            "rules": [{"action": "Reject"}],
        });
        objects.create(POLICY, VICTIM, json!({"spec": spec})).map(drop)
    }

    fn delete_policy(&self) -> Result<()> {
        self.objects().delete(POLICY, VICTIM).map(drop)
    }

    fn await_round_trip(&self) -> Result<()> {
        self.bystanders.await_round_trip(NETWORKS[0])
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(if self.gateways.guest().is_ok() { 25 } else { 5 })
    }
}

/// As a merge patch, it also undoes each revocation.
fn victim_spec(public_key: &str) -> Value {
    json!({
        "wireguardRef": NETWORKS[0], "publicKey": public_key, "address": VICTIM_ADDRESS,
        "disabled": null, "expiresAt": null, "egressNetworkPolicies": null,
    })
}

fn controller(plane: &ControlPlane, kubeconfig: &std::path::Path) -> Result<Daemon> {
    let mut command =
        plane.wgnode(&format!("controller --metrics-address=off {FLOATING_RANGES}"))?;
    command.env("KUBECONFIG", kubeconfig);
    Daemon::spawn("controller", command)
}
