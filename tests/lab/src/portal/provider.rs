//! An OIDC provider with sample accounts: the npm package `oidc-provider`.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::cluster::objects::PATIENCE;
use crate::netns::Netns;
use crate::process::Daemon;
use crate::tools::{NODE_JS, NPM_PACKAGES};

pub const CLIENT_SECRET: &str = "the-secret-of-the-lab";
/// Each account's subject, which is also the start of its address at example.com, and its groups.
pub const ACCOUNTS: [(&str, &[&str]); 4] = [
    ("developer", &["staff", "engineering"]),
    ("contractor", &["contractors"]),
    ("admin", &["staff", "vpn-admins"]),
    ("visitor", &[]),
];

pub struct Provider {
    _daemon: Daemon,
    folder: TempDir,
}

impl Provider {
    pub fn start(host: &Netns, issuer: &str, portal: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let account = |(subject, groups): (&str, &[&str])| {
            let email = format!("{subject}@example.com");
            (subject.to_owned(), json!({"email": email, "email_verified": true, "groups": groups}))
        };
        fs::write(
            folder.path().join("accounts.json"),
            json!(Map::from_iter(ACCOUNTS.map(account))).to_string(),
        )?;
        fs::write(folder.path().join("provider.mjs"), include_str!("provider.mjs"))?;
        symlink(NPM_PACKAGES.folder()?.join("node_modules"), folder.path().join("node_modules"))?;
        let mut command = host.command(NODE_JS.program("node")?);
        command.args(["provider.mjs", issuer, portal, CLIENT_SECRET]).current_dir(&folder);
        let daemon = Daemon::spawn("provider", command)?;
        daemon.wait_for("listening", PATIENCE).map(|()| Self { _daemon: daemon, folder })
    }

    /// It holds from the account's next sign-in.
    pub fn set_claim(&self, subject: &str, claim: &str, value: Value) -> Result<()> {
        let path = self.folder.path().join("accounts.json");
        let mut accounts: Value = serde_json::from_slice(&fs::read(&path)?)?;
        accounts[subject][claim] = value;
        Ok(fs::write(path, accounts.to_string())?)
    }
}
