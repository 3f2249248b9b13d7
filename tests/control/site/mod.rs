//! A cluster that one test has to itself, and the processes and hosts around it.

mod gateway;
mod plane;
mod tap;

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
pub use wgnode_lab::client::key_pair;
use wgnode_lab::client::{Client, setting};
use wgnode_lab::cluster::pair::Pair;
use wgnode_lab::cluster::{Audit, Request, lan_address};
use wgnode_lab::netns::Netns;
use wgnode_lab::process::{self, Daemon};
use wgnode_lab::wait;

pub use self::gateway::{Gateway, SERVER, SERVER_V6, wgnode};
use self::plane::Plane;
pub use self::tap::Tap;
pub use wgnode_lab::cluster::objects::*;

/// Longer than a Lease's renewal, which is the only thing that a settled system does.
const QUIET: Duration = Duration::from_millis(2500);

pub struct Site {
    plane: Option<Plane>,
    /// The hosts on the LAN, numbered from 3.
    hosts: Mutex<Vec<Netns>>,
}

impl Site {
    pub fn new() -> Result<Self> {
        Ok(Self { plane: Some(Plane::take()?), hosts: Mutex::default() })
    }

    /// With a controller, the gateway `one`, and the network `vpn` in `default`, reached directly.
    pub fn serve(&self, mut spec: Value) -> Result<(Objects<'_>, Daemon, Gateway)> {
        let (objects, controller) = (self.objects("default"), self.controller()?);
        let gateway = self.gateway("one")?;
        spec["externalAddress"] = json!(gateway.address);
        objects.add_network("vpn", spec)?;
        Ok((objects, controller, gateway))
    }

    /// A controller and two gateways of their own, on hosts from 21 up.
    pub fn pair(&self) -> Result<Pair<'_>> {
        Pair::start(&self.plane().control, self.objects("default"))
    }

    pub fn plane(&self) -> &Plane {
        self.plane.as_ref().expect("it is there until the site is dropped")
    }

    pub fn objects<'a>(&'a self, namespace: &'a str) -> Objects<'a> {
        Objects { api: &self.plane().api, namespace }
    }

    pub fn kubectl(&self, line: &str) -> Result<String> {
        self.plane().control.kubectl(&line.split(' ').collect::<Vec<_>>())
    }

    /// Runs wgnode as the administrator.
    pub fn wgnode(&self, line: &str) -> Result<String> {
        process::run(&mut self.wgnode_command(line)?)
    }

    pub fn wgnode_command(&self, line: &str) -> Result<Command> {
        self.plane().control.wgnode(line)
    }

    pub fn controller(&self) -> Result<Daemon> {
        self.controller_with(&self.plane().controller_config)
    }

    pub fn controller_with(&self, kubeconfig: &Path) -> Result<Daemon> {
        let mut command = wgnode(self.plane().control.netns(), kubeconfig)?;
        command.args(["controller", "--metrics-address=off", "--image=wgnode:dev"]);
        Daemon::spawn("controller", command)
    }

    /// The first host of a test, which is usually a gateway, is at 172.30.0.3.
    pub fn gateway(&self, name: &str) -> Result<Gateway> {
        let (host, number) = self.host(name)?;
        let address = lan_address(number);
        self.plane().control.register(name, number, true)?;
        Gateway::start(name, host, address, self.plane().agent_config.clone())
    }

    /// A node that runs only kube-proxy, and the spec of a network that clients reach through it.
    pub fn entrance(&self) -> Result<(Daemon, Value)> {
        let (host, number) = self.host("entrance")?;
        self.plane().control.register("entrance", number, false)?;
        let spec = json!({"serviceType": "NodePort", "externalAddress": lan_address(number)});
        Ok((self.plane().control.proxy_on(&host, "entrance")?, spec))
    }

    /// A stock client on a host of its own.
    pub fn client(&self, config: &str) -> Result<Client> {
        Client::connect(&self.host("client")?.0, config)
    }

    /// Adds a peer to `vpn`, and returns its client once that has reached the server.
    pub fn connect(&self, peer: &str, spec: Value) -> Result<Client> {
        let objects = self.objects("default");
        objects.add_peer(peer, spec)?;
        objects.until_ready(PEER, peer)?;
        let client = self.client(&objects.config(peer)?)?;
        until_pings(&client, if client.addresses()[0].is_ipv4() { SERVER } else { SERVER_V6 })?;
        Ok(client)
    }

    /// A client whose packets go where kube-proxy would send those for the network's Service.
    pub fn client_of(&self, objects: Objects, network: &str, config: &str) -> Result<Client> {
        let slice = objects.get("EndpointSlice", &format!("{network}-svc-ipv4"))?;
        let (address, port) = (&slice["endpoints"][0]["addresses"][0], &slice["ports"][0]["port"]);
        let endpoint = setting(config, "Endpoint").next().context("the config has no endpoint")?;
        self.client(&config.replace(endpoint, &format!("{}:{port}", text(address))))
    }

    pub fn audit(&self) -> Audit {
        Audit::from_now(&self.plane().control)
    }

    /// Waits until wgnode has written nothing but Leases for a while.
    pub fn settle(&self) -> Result<()> {
        wait::until("the writes to end", PATIENCE, || {
            let writes = writes_after_a_pause(&self.audit())?;
            ensure!(
                writes.is_empty(),
                "{} writes, from {:?}",
                writes.len(),
                &writes[..writes.len().min(6)]
            );
            Ok(Some(()))
        })
    }

    pub fn host(&self, label: &str) -> Result<(Netns, u8)> {
        let mut hosts = self.hosts.lock().unwrap();
        let number = u8::try_from(hosts.len() + 3)?;
        let host = self.plane().control.attach_host(label, number)?;
        hosts.push(host.clone());
        Ok((host, number))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let (Some(plane), Ok(hosts)) = (self.plane.take(), self.hosts.get_mut()) else { return };
        let detached = (3..).take(hosts.len()).try_for_each(|n| plane.control.detach_host(n));
        if let Err(error) = detached.and_then(|()| plane.give_back()) {
            eprintln!("this control plane is not used again: {error:#}");
        }
    }
}

/// The writes to anything but Leases, after time enough for any that is on its way.
pub fn writes_after_a_pause(audit: &Audit) -> Result<Vec<Request>> {
    std::thread::sleep(QUIET);
    let mut requests = audit.requests()?;
    requests.retain(|request| request.is_write() && request.resource != "leases");
    Ok(requests)
}

pub fn until_pings(client: &Client, address: &str) -> Result<()> {
    wait::until(&format!("an answer from {address}"), PATIENCE, || {
        Ok(client.pings(address).then_some(()))
    })
}

pub fn until_silent(client: &Client, address: &str) -> Result<()> {
    wait::until(&format!("silence from {address}"), PATIENCE, || {
        Ok((!client.pings(address)).then_some(()))
    })
}

/// What a test returns. `?` panics on the spot, which names the line and, since the daemons are
/// then dropped by a panic, shows their logs.
pub type Outcome = Result<(), Failure>;

#[derive(Debug)]
pub enum Failure {}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    #[track_caller]
    fn from(error: E) -> Self {
        panic!("{:#}", error.into())
    }
}
