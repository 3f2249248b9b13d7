//! `wgnode up` on the host's kernel, and what hinders it while access is taken away.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wgnode_lab::client::{Client, key_pair};
use wgnode_lab::cluster::objects::text;
use wgnode_lab::disk::{self, SmallDisk};
use wgnode_lab::manifest::{labelled_peer, peer, policy, secret};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::{process, wait};

use super::bystanders::{Bystanders, User};
use super::pairs::{Deployment, Hindrance, REMOVE_PINS, VICTIM, VICTIM_ADDRESS};
use super::victim::Victim;

const NETWORK: &str = "vpn";
const BYSTANDER: &str = "bystander";

pub const HINDRANCES: [Hindrance<Folder>; 5] = [
    Hindrance::new(1, "up: all is well", |_| Ok(()), |_| Ok(())),
    Hindrance::new(
        2,
        "up: the disk is full",
        |folder| folder.run(&disk::fill("state")),
        |folder| folder.run(&disk::make_room("state")),
    ),
    Hindrance::new(2, "up: the pins are removed", |folder| folder.run(REMOVE_PINS), |_| Ok(())),
    Hindrance::new(
        2,
        "up: the state is removed",
        |folder| folder.run("rm state/*.json"),
        |_| Ok(()),
    ),
    Hindrance::new(
        2,
        "up: other files are unreadable",
        |folder| folder.run("echo '{' >manifests/bystander.yaml; ln -s gone manifests/gone.yaml"),
        |folder| {
            folder.run("rm manifests/gone.yaml")?;
            folder.site.wgnode.write("bystander.yaml", &bystander_manifest())
        },
    ),
];

pub struct Folder {
    pub bystanders: Bystanders,
    victim: Victim,
    public_key: String,
    _disk: SmallDisk,
    site: Site,
}

impl Folder {
    pub fn start() -> Result<Self> {
        let (private_key, public_key) = key_pair()?;
        let mut site = Site::new(&site::network(""))?;
        let _disk = SmallDisk::mount(&site.wgnode.state_dir())?;
        let key = secret(&format!("{VICTIM}-peer"), &format!("privateKey: {private_key}"));
        site.wgnode.write("key.yaml", &key)?;
        site.wgnode.write("victim.yaml", &victim_manifest(&public_key, ""))?;
        site.wgnode.write("bystander.yaml", &bystander_manifest())?;
        site.wgnode.start()?;
        let connect = |name| {
            let config = site.wgnode.config(name)?;
            anyhow::Ok(User {
                client: Client::connect(&site.host(name)?, &config)?,
                config,
                server: SERVER[0],
            })
        };
        let mut bystanders = Bystanders::default();
        bystanders.add(NETWORK, connect(BYSTANDER)?);
        bystanders.check()?;
        let victim = Victim { user: connect(VICTIM)?, server: site.server.clone() };
        Ok(Self { bystanders, victim, public_key, _disk, site })
    }

    /// What must hold after every fault: the stored keys are the first ones, and nothing was lost.
    pub fn check(&mut self) -> Result<()> {
        wait::until("the stored configs", Duration::from_secs(30), || {
            let is_same = self.site.wgnode.config(VICTIM)? == self.victim.user.config
                && self.site.wgnode.config(BYSTANDER)? == self.bystanders.user(NETWORK).config;
            ensure!(is_same, "a config has changed");
            Ok(Some(()))
        })?;
        self.bystanders.check()
    }

    pub fn log(&self) -> String {
        self.site.wgnode.daemon().map(process::Daemon::report).unwrap_or_default()
    }

    fn run(&self, script: &str) -> Result<()> {
        let state = self.site.wgnode.state_dir();
        let folder = state.parent().context("the state folder has no parent")?;
        process::run(self.site.gateway.command("sh").args(["-ec", script]).current_dir(folder))
            .map(drop)
    }
}

fn bystander_manifest() -> String {
    peer(BYSTANDER, "egressNetworkPolicies: [{action: Accept}]")
}

fn victim_manifest(public_key: &str, fields: &str) -> String {
    let fields = format!("address: {VICTIM_ADDRESS}, publicKey: '{public_key}', {fields}");
    labelled_peer(VICTIM, &format!("role: {VICTIM}"), &fields)
}

impl Deployment for Folder {
    fn victim(&self) -> &Victim {
        &self.victim
    }

    fn edit_victim(&self, field: &str, value: Value) -> Result<()> {
        let manifest = match field {
            "publicKey" => victim_manifest(text(&value), ""),
            _ => victim_manifest(&self.public_key, &format!("{field}: {value}")),
        };
        self.site.wgnode.write("victim.yaml", &manifest)
    }

    fn delete_victim(&self) -> Result<()> {
        self.run("rm manifests/victim.yaml")
    }

    fn restore_victim(&self) -> Result<()> {
        self.site.wgnode.write("victim.yaml", &victim_manifest(&self.public_key, ""))
    }

    fn put_default_rules(&self, rules: Value) -> Result<()> {
        self.site
            .wgnode
            .write("vpn.yaml", &site::network(&format!("egressNetworkPolicies: {rules}")))
    }

    fn add_rejecting_policy(&self) -> Result<()> {
        let selector = format!("matchLabels: {{role: {VICTIM}}}");
        self.site.wgnode.write("policy.yaml", &policy(VICTIM, &selector, "{action: Reject}"))
    }

    fn delete_policy(&self) -> Result<()> {
        self.run("rm manifests/policy.yaml")
    }

    fn await_round_trip(&self) -> Result<()> {
        self.bystanders.await_round_trip(NETWORK)
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(5)
    }
}
