//! The baseline: keepalived at its defaults between two plain WireGuard gateways with one key.

use anyhow::{Context, Result};
use tempfile::TempDir;
use wgnode_lab::client::{Client, key_pair};
use wgnode_lab::cluster::ControlPlane;
use wgnode_lab::cluster::objects::PATIENCE;
use wgnode_lab::cluster::pair::Pair;
use wgnode_lab::process::Daemon;
use wgnode_lab::tools::KEEPALIVED;
use wgnode_lab::wait;

const ADDRESS: &str = "172.30.0.90";
const HOSTS: [u8; 2] = [31, 32];

pub struct Baseline<'a> {
    pub clients: Vec<Client>,
    plane: &'a ControlPlane,
    gateways: Vec<(u8, Daemon, Client)>,
    _folder: TempDir,
}

impl<'a> Baseline<'a> {
    pub fn start(plane: &'a ControlPlane, pair: &Pair<'_>, clients: usize) -> Result<Self> {
        let ((private, public), folder) = (key_pair()?, tempfile::tempdir()?);
        let keys = (2..)
            .take(clients)
            .map(|host: u8| Ok((host, key_pair()?)))
            .collect::<Result<Vec<_>>>()?;
        let mut config = format!(
            "[Interface]\nPrivateKey = {private}\nListenPort = 51820\nAddress = 10.7.0.1\n"
        );
        config.extend(keys.iter().map(|(host, (_, key))| {
            format!("[Peer]\nPublicKey = {key}\nAllowedIPs = 10.7.0.{host}\n")
        }));
        let vrrp = format!(
            "vrrp_instance vpn {{\ninterface eth0\nvirtual_router_id 7\nvirtual_ipaddress {{\n{ADDRESS}\n}}\n}}\n"
        );
        std::fs::write(folder.path().join("vrrp.conf"), vrrp)?;

        let mut baseline =
            Self { clients: Vec::new(), plane, gateways: Vec::new(), _folder: folder };
        for last_octet in HOSTS {
            let (host, folder) =
                (pair.plain_gateway(last_octet)?, baseline._folder.path().display());
            host.run("iptables -t nat -A POSTROUTING -s 10.7.0.0/24 -j MASQUERADE")?;
            let own = KEEPALIVED.command("keepalived")?;
            let mut command = host.command(own.get_program());
            command.envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
            command.args(["--dont-fork", "--log-console", "--vrrp", "--dont-respawn"]).args([
                format!("--use-file={folder}/vrrp.conf"),
                format!("--pid={folder}/{last_octet}.pid"),
                format!("--vrrp_pid={folder}/{last_octet}-vrrp.pid"),
            ]);
            baseline.gateways.push((
                last_octet,
                Daemon::spawn("keepalived", command)?,
                Client::connect(&host, &config)?,
            ));
        }
        baseline.gateways[0].1.wait_until("a master", PATIENCE, || baseline.master().map(Some))?;
        // Both may become master at once, and one gives way with the next advertisement.
        std::thread::sleep(std::time::Duration::from_secs(2));
        wait::until("one master", PATIENCE, || baseline.master().map(Some))?;
        for (host, (key, _)) in keys {
            let config = format!(
                "[Interface]\nPrivateKey = {key}\nAddress = 10.7.0.{host}\n\
                 [Peer]\nPublicKey = {public}\nAllowedIPs = 0.0.0.0/0\nEndpoint = {ADDRESS}:51820\n"
            );
            baseline.clients.push(Client::connect(&pair.office()?, &config)?);
        }
        Ok(baseline)
    }

    /// The last octet of the one gateway that has the address.
    pub fn master(&self) -> Result<u8> {
        let has_it = |device: &Client| {
            device.host().run("ip address").is_ok_and(|all| all.contains(ADDRESS))
        };
        let mut masters = self.gateways.iter().filter(|(_, _, device)| has_it(device));
        masters
            .next()
            .filter(|_| masters.next().is_none())
            .map(|one| one.0)
            .context("there is no one master")
    }
}

impl Drop for Baseline<'_> {
    fn drop(&mut self) {
        for (last_octet, keepalived, _) in &self.gateways {
            keepalived.terminate().and(self.plane.detach_host(*last_octet)).ok();
        }
    }
}
