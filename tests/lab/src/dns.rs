//! dnsmasq as a DNS server on a lab host, and dig as a client.

use std::fmt::Display;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use tempfile::NamedTempFile;

use crate::netns::Netns;
use crate::process::{self, Daemon};
use crate::tools::{DIG, DNSMASQ};
use crate::wait::scaled;

const START: Duration = Duration::from_secs(20);

pub struct Dnsmasq {
    pub daemon: Daemon,
    hosts: NamedTempFile,
}

impl Dnsmasq {
    /// Serves `hosts`, in the format of /etc/hosts, on `address`. It asks no server but those in `flags`.
    pub fn start(host: &Netns, address: impl Display, hosts: &str, flags: &str) -> Result<Self> {
        let file = NamedTempFile::new()?;
        std::fs::write(&file, hosts)?;
        let mut command = DNSMASQ.command("dnsmasq")?;
        // --no-daemon would serve TCP connections one at a time.
        let own = "--keep-in-foreground --log-facility=- --conf-file= --pid-file= --user=root --group=root \
                   --no-resolv --no-hosts --bind-interfaces";
        command.args(own.split_whitespace().chain(flags.split_whitespace()));
        command.arg(format!("--listen-address={address}"));
        command.arg(format!("--addn-hosts={}", file.path().display()));
        let daemon = host.enter(|| Daemon::spawn("dnsmasq", command))?;
        daemon.wait_for(": read ", START)?;
        Ok(Self { daemon, hosts: file })
    }

    pub fn set_hosts(&self, hosts: &str) -> Result<()> {
        let readings = || self.daemon.output().matches(": read ").count();
        let before = readings();
        std::fs::write(&self.hosts, hosts)?;
        self.daemon.signal(Signal::SIGHUP)?;
        self.daemon.wait_until("the new hosts", START, || Ok((readings() > before).then_some(())))
    }
}

/// The records that `dig +short ARGUMENTS` prints, joined by spaces. It fails if no answer comes.
pub fn dig(host: &Netns, server: impl Display, arguments: &str) -> Result<String> {
    let (mut command, seconds) = (DIG.command("dig")?, scaled(Duration::from_secs(3)).as_secs());
    command.args(
        format!("-r @{server} +short +tries=1 +time={seconds} {arguments}").split_whitespace(),
    );
    let printed = host.enter(|| process::run(&mut command))?;
    Ok(printed.lines().filter(|line| !line.starts_with(';')).collect::<Vec<_>>().join(" "))
}

/// A query for the IPv4 addresses of `name`, for senders that dig is too slow for.
pub fn query(id: u16, name: &str) -> Vec<u8> {
    let mut message = [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    [message, vec![0, 0, 1, 0, 1]].concat()
}
