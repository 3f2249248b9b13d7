//! Two gateways on the LAN, with a server, and clients behind a NAT.
//!
//! ```text
//! offices ── NAT ─┬─ one ─┬─ server
//!                 └─ two ─┘
//! ```
//!
//! The agents have only the capabilities that the chart grants, and the nodes' firewalls forward
//! nothing but peers' connections.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::addresses::lan_address;
use super::control_plane::ControlPlane;
use super::objects::{INSTALL, NETWORK, Objects, PATIENCE, PEER, text};
use crate::client::Client;
use crate::netns::{self, Netns};
use crate::process::{self, Daemon};
use crate::traffic::Servers;
use crate::{paths, wait};

pub const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
pub const SERVER_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 2));
/// What the install settings allow as floating addresses: 172.30.0.96 to .111, and their IPv6 twins.
pub const FLOATING_RANGES: &str = "--floating-ranges=172.30.0.96/28,fd00:30::/64";
/// What they allow as cluster routes.
pub const ROUTE_RANGES: &str = "10.8.0.0/16,192.168.10.0/24,fd00:8::/64";
pub const FLOATING: &str = "172.30.0.100";
pub const MASQUERADE: &str = "172.30.0.101";
const GATEWAYS: [(&str, u8); 2] = [("one", 21), ("two", 22)];
const SERVER_HOST: u8 = 23;
const NAT_HOST: u8 = 24;
/// The NAT gives each office an address of its own, from this one up.
const FIRST_OFFICE: u8 = 150;
const CAPABILITIES: &str =
    "--bounding-set=-all,+net_admin,+bpf,+perfmon,+net_raw,+net_bind_service";

pub struct Pair<'a> {
    pub controller: Daemon,
    pub gateways: [Gateway; 2],
    pub server: Netns,
    pub nat: Netns,
    pub objects: Objects<'a>,
    plane: &'a ControlPlane,
    offices: AtomicU8,
    _servers: [Servers; 2],
}

pub struct Gateway {
    pub name: &'static str,
    pub last_octet: u8,
    pub agent: Daemon,
    node: Node,
}

struct Node {
    host: Netns,
    kubeconfig: PathBuf,
    folder: TempDir,
}

impl<'a> Pair<'a> {
    pub fn start(plane: &'a ControlPlane, objects: Objects<'a>) -> Result<Self> {
        Self::with_flags(plane, objects, |_| Vec::new())
    }

    /// `flags` gives an agent's further flags, by the last octet of its node's address.
    pub fn with_flags(
        plane: &'a ControlPlane,
        objects: Objects<'a>,
        flags: impl Fn(u8) -> Vec<String>,
    ) -> Result<Self> {
        let start = |gateway: (_, u8)| Gateway::start(plane, gateway, &flags(gateway.1));
        let (server, nat) = (host(plane, "server", SERVER_HOST)?, host(plane, "nat", NAT_HOST)?);
        [SERVER, SERVER_V6]
            .iter()
            .try_for_each(|own| server.add_address("lo", &own.to_string()))?;
        forward(&nat)?;
        nat.run("ip6tables -t nat -A POSTROUTING -o eth0 -j MASQUERADE")?;
        let mut command =
            plane.wgnode(&format!("controller --metrics-address=off {FLOATING_RANGES} --cluster-route-ranges={ROUTE_RANGES}"))?;
        command.env("KUBECONFIG", plane.kubeconfig_for(INSTALL, "wgnode-controller")?);
        Ok(Self {
            controller: Daemon::spawn("controller", command)?,
            gateways: [start(GATEWAYS[0])?, start(GATEWAYS[1])?],
            _servers: [Servers::on(&server, SERVER)?, Servers::on(&server, SERVER_V6)?],
            server,
            nat,
            objects,
            plane,
            offices: AtomicU8::new(0),
        })
    }

    /// A host that is set up as the gateways are, but runs nothing.
    pub fn plain_gateway(&self, last_octet: u8) -> Result<Netns> {
        gateway_host(self.plane, "plain", last_octet)
    }

    /// A host behind the NAT, which lets in only answers from the very address and port that were asked.
    pub fn office(&self) -> Result<Netns> {
        let (office, number) = (Netns::new("office")?, self.offices.fetch_add(1, Relaxed));
        let (link, public) = (format!("office{number}"), lan_address(FIRST_OFFICE + number));
        let (v4, v6) = (format!("192.168.{number}"), format!("fd00:50:{number}:"));
        netns::link(
            (&self.nat, &link, &format!("{v4}.1/24")),
            (&office, "eth0", &format!("{v4}.2/24")),
        )?;
        self.nat.add_address(&link, &format!("{v6}:1/64"))?;
        office.add_address("eth0", &format!("{v6}:2/64"))?;
        office.run(&format!("ip route add {}/24 via {v4}.1", lan_address(0)))?;
        office.run(&format!("ip route add fd00:30::/64 via {v6}:1"))?;
        self.nat.add_address("eth0", &format!("{public}/24"))?;
        self.nat.run(&format!(
            "iptables -t nat -A POSTROUTING -s {v4}.0/24 -j SNAT --to-source {public}"
        ))?;
        Ok(office)
    }

    /// Adds a peer, and returns its client, in a new office, once that has reached the server.
    pub fn connect(&self, network: &str, peer: &str) -> Result<Client> {
        self.objects.until_ready(NETWORK, network)?;
        self.objects.add_peer(peer, json!({"wireguardRef": network}))?;
        self.objects.until_ready(PEER, peer)?;
        let client = Client::connect(&self.office()?, &self.objects.config(peer)?)?;
        wait::until("the server's answer", PATIENCE, || Ok(client.pings(SERVER).then_some(())))?;
        Ok(client)
    }

    /// The network's Lease.
    pub fn lease(&self, network: &str) -> Result<Value> {
        let id = format!("{}/{network}", self.objects.namespace);
        let all = Objects { namespace: INSTALL, ..self.objects }.list("Lease")?;
        let is_its = |lease: &Value| {
            lease["metadata"]["annotations"]["vpn.wireguard-operator.io/network"] == id
        };
        all.into_iter().find(is_its).with_context(|| format!("{network} has no Lease"))
    }

    pub fn holder(&self, network: &str) -> Result<String> {
        Ok(text(&self.lease(network)?["spec"]["holderIdentity"]).to_owned())
    }

    /// Waits until the standby hears the holder and has its state. Returns the holder and the standby.
    pub fn until_ready_to_fail(&self, network: &str) -> Result<[&Gateway; 2]> {
        wait::until("the standby to be ready", PATIENCE, || {
            let (mut both, holder) = (self.gateways.each_ref(), self.holder(network)?);
            both.sort_by_key(|gateway| gateway.name != holder);
            let status = both[1].json("status")?["gateways"][0]["failover"].take();
            ensure!(is_ready_standby(&status, network, &holder), "it has {status}");
            Ok(Some(both))
        })
    }

    pub fn until_held_by(&self, network: &str, gateway: &Gateway) -> Result<()> {
        wait::until(&format!("{} to hold {network}", gateway.name), PATIENCE, || {
            Ok((self.holder(network)? == gateway.name).then_some(()))
        })
    }

    pub fn plug(&self, gateway: &Gateway, is_plugged: bool) -> Result<()> {
        self.plane.plug(gateway.last_octet, is_plugged)
    }
}

impl Drop for Pair<'_> {
    fn drop(&mut self) {
        let hosts =
            GATEWAYS.iter().map(|(_, last_octet)| *last_octet).chain([SERVER_HOST, NAT_HOST]);
        hosts.for_each(|last_octet| _ = self.plane.detach_host(last_octet));
    }
}

/// `status` is the `failover` of a gateway's `wgnode status`.
pub fn is_ready_standby(status: &Value, network: &str, holder: &str) -> bool {
    status["gateways"][0]["heartbeats"] == "arriving"
        && network_in(status, network)
            .is_some_and(|one| one["holder"] == holder && one["replicated"] == true)
}

/// The network's part of such a `status`.
pub fn network_in<'a>(status: &'a Value, network: &str) -> Option<&'a Value> {
    let is_named = |one: &&Value| text(&one["name"]).ends_with(&format!("/{network}"));
    status["networks"].as_array()?.iter().find(is_named)
}

impl Gateway {
    fn start(
        plane: &ControlPlane,
        (name, last_octet): (&'static str, u8),
        flags: &[String],
    ) -> Result<Self> {
        plane.register(name, last_octet, true)?;
        let node = Node {
            host: gateway_host(plane, name, last_octet)?,
            kubeconfig: plane.kubeconfig_for(INSTALL, "wgnode-agent")?,
            folder: tempfile::tempdir()?,
        };
        process::run(node.wgnode(&[])?.args(["prepare", "--ipv6"]))?;
        Ok(Self { name, last_octet, agent: node.agent(name, flags)?, node })
    }

    pub fn host(&self) -> &Netns {
        &self.node.host
    }

    /// Runs a troubleshooting command on the node.
    pub fn json(&self, arguments: &str) -> Result<Value> {
        process::json(self.node.wgnode(&[])?.args(arguments.split(' ')).args(["-o", "json"]))
    }

    pub fn has_address(&self, address: &str) -> Result<bool> {
        Ok(self.node.host.run("ip address show eth0")?.contains(&format!(" {address}/")))
    }

    pub fn restart_with(&mut self, flags: &[&str]) -> Result<()> {
        self.agent.terminate()?;
        self.agent = self.node.agent(self.name, flags)?;
        Ok(())
    }
}

impl Node {
    fn wgnode(&self, setpriv: &[&str]) -> Result<Command> {
        let mut command = self.host.command("setpriv");
        command
            .args(setpriv)
            .arg(paths::wgnode()?)
            .env("KUBECONFIG", &self.kubeconfig)
            .env("NO_PROXY", "*");
        command.args(["--bpf-dir=bpf", "--state-dir=state"]).current_dir(self.folder.path());
        Ok(command)
    }

    fn agent(&self, name: &str, flags: &[impl AsRef<OsStr>]) -> Result<Daemon> {
        let mut command = self.wgnode(&[CAPABILITIES])?;
        command.args(["agent", "--node-name", name, FLOATING_RANGES]).args(flags);
        command.args(["--cluster-route-ranges", ROUTE_RANGES]);
        let agent = Daemon::spawn(name, command)?;
        agent.wait_for("ready: ", PATIENCE).map(|()| agent)
    }
}

impl Drop for Node {
    /// Unmounts the BPF file system. The agent has been dropped by now.
    fn drop(&mut self) {
        if let Err(error) =
            self.wgnode(&[]).and_then(|mut command| process::run(command.arg("down")))
        {
            eprintln!("{error:#}");
        }
    }
}

fn host(plane: &ControlPlane, label: &str, last_octet: u8) -> Result<Netns> {
    let host = plane.attach_host(label, last_octet)?;
    host.add_address("eth0", &format!("fd00:30::{last_octet}/64")).map(|()| host)
}

fn forward(host: &Netns) -> Result<()> {
    host.sysctl("net.ipv4.ip_forward", "1").and(host.sysctl("net.ipv6.conf.all.forwarding", "1"))
}

fn gateway_host(plane: &ControlPlane, label: &str, last_octet: u8) -> Result<Netns> {
    let host = host(plane, label, last_octet)?;
    forward(&host)?;
    host.run(&format!("ip route add {SERVER} via {}", lan_address(SERVER_HOST)))?;
    host.run(&format!("ip route add {SERVER_V6} via fd00:30::{SERVER_HOST}"))?;
    for program in ["iptables", "ip6tables"] {
        host.run(&format!(
            "{program} -A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT"
        ))?;
        host.run(&format!("{program} -A FORWARD -m conntrack --ctstate INVALID -j DROP"))?;
        host.run(&format!("{program} -A FORWARD -i eth0 -j DROP"))?;
    }
    Ok(host)
}
