//! A stock WireGuard client: the kernel's where there is one, and else wireguard-go.

use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use crate::netns::Netns;
use crate::process::{self, Daemon};

/// A host with a tunnel up. The tunnel ends when this is dropped.
pub struct Client {
    host: Netns,
    device: String,
    addresses: Vec<IpAddr>,
    userspace: Option<Daemon>,
}

impl Client {
    /// Does what wg-quick does with `config`, except for DNS. `host` must have a route to the
    /// endpoint that is more specific than the config's AllowedIPs.
    pub fn connect(host: &Netns, config: &str) -> Result<Self> {
        Self::connect_with(host, config, None)
    }

    /// Like [`Self::connect`]. A given `wireguard_go` is run even if the kernel has WireGuard.
    pub fn connect_with(host: &Netns, config: &str, wireguard_go: Option<&Path>) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // Device names must be unique on the machine: wireguard-go names its control socket after
        // the device, in one folder for all network namespaces.
        let device = format!("c{}x{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let mut client =
            Self { host: host.clone(), device, addresses: Vec::new(), userspace: None };
        let device = &client.device;
        if wireguard_go.is_some()
            || host.run(&format!("ip link add {device} type wireguard")).is_err()
        {
            let mut command = host.command(wireguard_go.unwrap_or("wireguard-go".as_ref()));
            command.args(["--foreground", device]);
            let daemon = Daemon::spawn("wireguard-go", command)?;
            daemon.wait_until("wireguard-go's socket", Duration::from_secs(20), || {
                Ok(client.socket().exists().then_some(()))
            })?;
            client.userspace = Some(daemon);
        }
        client.configure(config)?;

        let mtu = setting(config, "MTU").next().unwrap_or("1420");
        host.run(&format!("ip link set {device} mtu {mtu} up"))?;
        for address in setting(config, "Address") {
            host.add_address(device, address)?;
            client.addresses.push(address.split('/').next().unwrap_or_default().parse()?);
        }
        for prefix in setting(config, "AllowedIPs") {
            host.run(&format!("ip route replace {prefix} dev {device}"))?;
        }
        for line in config.lines().filter_map(|line| line.strip_prefix("PostUp = ")) {
            process::run(host.command("bash").args(["-c", line]))?;
        }
        Ok(client)
    }

    /// Gives the device the keys and the endpoint of `config`, through wg-quick's own parser.
    pub fn configure(&self, config: &str) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join(format!("{}.conf", self.device));
        std::fs::write(&file, config)?;
        let stripped = process::run(self.host.command("wg-quick").arg("strip").arg(&file))?;
        std::fs::write(&file, stripped)?;
        process::run(self.host.command("wg").args(["setconf", &self.device]).arg(&file)).map(drop)
    }

    pub fn host(&self) -> &Netns {
        &self.host
    }

    pub fn device(&self) -> &str {
        &self.device
    }

    /// The id of the wireguard-go process, unless the device is the kernel's.
    pub fn pid(&self) -> Option<u32> {
        self.userspace.as_ref().map(Daemon::pid)
    }

    /// The client's addresses in the tunnel, IPv4 first.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// When the client last completed a handshake, in seconds since 1970, or 0 if never.
    pub fn last_handshake(&self) -> Result<u64> {
        let shown = self.host.run(&format!("wg show {} latest-handshakes", self.device))?;
        Ok(shown.split_whitespace().nth(1).context("the client has no peer")?.parse()?)
    }

    /// Where the client sends its packets.
    pub fn endpoint(&self) -> Result<String> {
        let shown = self.host.run(&format!("wg show {} endpoints", self.device))?;
        Ok(shown.split_whitespace().nth(1).context("the client has no peer")?.to_owned())
    }

    /// Drops the client's own initiations or lets them out again. Meanwhile it gets a session only if
    /// a gateway starts the handshake.
    pub fn hold_initiations(&self, are_held: bool) -> Result<()> {
        let action = if are_held { "-A" } else { "-D" };
        // An initiation has 148 bytes, after the IP and UDP headers.
        [("iptables", 176), ("ip6tables", 196)].iter().try_for_each(|(program, length)| {
            self.host
                .run(&format!(
                    "{program} {action} OUTPUT -p udp -m length --length {length} -j DROP"
                ))
                .map(drop)
        })
    }

    /// Like [`Self::last_handshake`] but exact, which only wireguard-go's own socket is.
    pub fn last_handshake_at(&self) -> Result<SystemTime> {
        let mut socket = UnixStream::connect(self.socket())?;
        socket.write_all(b"get=1\n\n")?;
        let lines = BufReader::new(socket).lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let number = |unit: &str| {
            let prefix = format!("last_handshake_time_{unit}=");
            lines
                .iter()
                .find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
                .context("the client has no peer")
        };
        Ok(UNIX_EPOCH + Duration::from_secs(number("sec")?) + Duration::from_nanos(number("nsec")?))
    }

    /// Sends one echo request, and says whether it was answered within a second.
    pub fn pings(&self, address: impl std::fmt::Display) -> bool {
        let seconds = crate::wait::scaled(Duration::from_secs(1)).as_secs();
        self.host.run(&format!("ping -n -c 1 -W {seconds} {address}")).is_ok()
    }

    fn socket(&self) -> PathBuf {
        format!("/var/run/wireguard/{}.sock", self.device).into()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.host.run(&format!("ip link del {}", self.device)).ok();
        if self.userspace.take().is_some() {
            std::fs::remove_file(self.socket()).ok();
        }
    }
}

/// A private key and its public key, from `wg`.
pub fn key_pair() -> Result<(String, String)> {
    let private = process::run(Command::new("wg").arg("genkey"))?;
    let public = process::run_with_input(Command::new("wg").arg("pubkey"), &private)?;
    Ok((private.trim().to_owned(), public.trim().to_owned()))
}

/// The values of a setting in a client config.
pub fn setting<'a>(config: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = config.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix(" = "));
    lines.flat_map(|values| values.split(',')).map(str::trim)
}
