//! Reads a config as wg-quick and `wg setconf` do: in any letter case, with `#` comments, and ignoring
//! all white space. A list's key may be repeated, and of any other the last counts.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnetwork::IpNetwork;
use wgnode_core::Host;
use wgnode_core::endpoint::Endpoint;
use wgnode_core::keys::{KeyError, PublicKey, SecretKey};

use super::names::in_comments;
use super::server::{MOST_PEERS, Peer, Server, address};

/// PiVPN puts this before each line of a peer that it has turned off.
const DISABLED: &str = "#[disabled]";
/// The settings of the server's own machine, each with what to do about it.
const NOT_CARRIED: [(&str, &str); 7] = [
    ("PreUp", COMMANDS),
    ("PostUp", COMMANDS),
    ("PreDown", COMMANDS),
    ("PostDown", COMMANDS),
    ("DNS", "it is the server's own; spec.dns names the servers for new clients"),
    ("Table", "the gateway routes the peers in the main table"),
    ("FwMark", "wgnode marks no packets"),
];
const COMMANDS: &str = "wgnode runs no commands. It forwards and masquerades by itself; \
                        write any filter as a WireguardPolicy";

#[derive(Default)]
struct Interface {
    private_key: Option<SecretKey>,
    addresses: Vec<IpNetwork>,
    port: Option<u16>,
    mtu: Option<u16>,
    host: Option<Host>,
    saves_config: bool,
    masquerades: bool,
}

#[derive(Default)]
struct Section<'a> {
    line: usize,
    comments: Vec<&'a str>,
    public_key: Option<PublicKey>,
    preshared_key: Option<SecretKey>,
    allowed_ips: Vec<IpNetwork>,
    /// With its line. An error is why it cannot be dialled.
    endpoint: Option<(usize, Result<Endpoint, String>)>,
    keepalive_line: Option<usize>,
    is_disabled: bool,
}

#[derive(Default)]
struct Reader<'a> {
    interface: Interface,
    sections: Vec<Section<'a>>,
    /// `None` before the first section.
    is_in_peer: Option<bool>,
    /// The comments since the last setting, and whether a setting was right before them.
    comments: Vec<&'a str>,
    follows_a_setting: bool,
    /// Where the comments since the last empty line begin.
    block_start: usize,
    notes: Vec<String>,
}

pub fn read(text: &str, notes: &mut Vec<String>) -> Result<Server> {
    let mut reader = Reader::default();
    for (line, number) in text.lines().zip(1..) {
        reader.read_line(line, number).with_context(|| format!("line {number}"))?;
    }
    reader.read_line("", 0)?;
    notes.append(&mut reader.notes);
    let Interface { private_key, addresses, port, mtu, host, saves_config, masquerades } =
        reader.interface;
    let private_key = private_key.context("there is no PrivateKey in an [Interface] section")?;
    if !masquerades {
        let advice = "set spec.masquerade.enabled to false if hosts should go on seeing the peers' addresses";
        notes.push(format!("no command here masquerades, and wgnode does: {advice}"));
    }
    let peers = peers(reader.sections, saves_config, notes)?;
    Ok(Server { private_key, addresses, port, mtu, host, peers })
}

impl<'a> Reader<'a> {
    fn read_line(&mut self, line: &'a str, number: usize) -> Result<()> {
        let disabled = line.trim_start().strip_prefix(DISABLED);
        let line = disabled.unwrap_or(line);
        let (written, comment) =
            line.split_once('#').map_or((line, None), |(one, other)| (one, Some(other)));
        let setting: String = written.split_whitespace().collect();
        // Nyr/wireguard-install notes the server's public address at the top.
        if let Some(host) = comment.and_then(|text| text.trim().strip_prefix("ENDPOINT ")) {
            self.interface.host = Host::parse(host.trim()).ok();
        }
        match (setting.to_ascii_lowercase().as_str(), comment) {
            ("", Some(comment)) => {
                self.comments.push(comment);
                return Ok(());
            }
            // A block of its own is about the next peer, unless it is a peer that is commented out.
            ("", None) if !self.follows_a_setting => {
                let last_block = &self.comments[self.block_start.min(self.comments.len())..];
                if last_block.iter().any(|text| text.contains('[')) {
                    self.comments.clear();
                }
                self.block_start = self.comments.len();
                return Ok(());
            }
            ("", None) => {}
            ("[interface]", _) => self.is_in_peer = Some(false),
            ("[peer]", _) => {
                ensure!(
                    self.sections.len() < MOST_PEERS,
                    "more than the limit of {MOST_PEERS} peers"
                );
                self.sections.push(Section {
                    line: number,
                    is_disabled: disabled.is_some(),
                    ..<_>::default()
                });
                self.comments.extend(comment);
                self.is_in_peer = Some(true);
            }
            _ => {
                let (key, value) =
                    setting.split_once('=').context("neither a section nor KEY = VALUE")?;
                let key = key.to_ascii_lowercase();
                match (self.is_in_peer, self.sections.last_mut()) {
                    (None, _) => bail!("a setting before the first section"),
                    (Some(true), Some(section)) => section.set(&key, value, number)?,
                    _ => self.set(&key, value, number)?,
                }
            }
        }
        match self.sections.last_mut().filter(|_| self.is_in_peer == Some(true)) {
            Some(section) => section.comments.append(&mut self.comments),
            None => self.comments.clear(),
        }
        (self.follows_a_setting, self.block_start) = (!setting.is_empty(), 0);
        Ok(())
    }

    fn set(&mut self, key: &str, value: &str, number: usize) -> Result<()> {
        let interface = &mut self.interface;
        match key {
            "privatekey" => interface.private_key = secret(value).context("PrivateKey")?,
            "address" => interface.addresses.extend(addresses(value).context("Address")?),
            "listenport" => {
                let port: u16 =
                    value.parse().ok().context("ListenPort: not a number up to 65535")?;
                interface.port = Some(port).filter(|port| *port != 0);
            }
            "mtu" if value.is_empty() => interface.mtu = None,
            "mtu" => {
                interface.mtu = Some(value.parse().ok().context("MTU: not a number up to 65535")?)
            }
            "saveconfig" => {
                let is_set = value.to_ascii_lowercase().parse().ok();
                interface.saves_config = is_set.context("SaveConfig: neither true nor false")?;
            }
            _ => {
                let known = NOT_CARRIED.iter().find(|(name, _)| name.eq_ignore_ascii_case(key));
                let (name, advice) = known.context("not a setting of [Interface]")?;
                let value = value.to_ascii_lowercase();
                interface.masquerades |=
                    ["masquerade", "snat"].iter().any(|word| value.contains(word));
                self.notes.push(format!("line {number}: {name} is not carried over: {advice}"));
            }
        }
        Ok(())
    }
}

impl Section<'_> {
    fn set(&mut self, key: &str, value: &str, number: usize) -> Result<()> {
        match key {
            "publickey" => self.public_key = Some(value.parse::<PublicKey>().context("PublicKey")?),
            "presharedkey" => self.preshared_key = secret(value).context("PresharedKey")?,
            "allowedips" => self.allowed_ips.extend(addresses(value).context("AllowedIPs")?),
            "endpoint" => {
                let has_port =
                    value.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
                ensure!(has_port, "Endpoint: not HOST:PORT");
                self.endpoint = Some((number, Endpoint::parse(value)));
            }
            "persistentkeepalive" => {
                let seconds =
                    if value.eq_ignore_ascii_case("off") { Ok(0) } else { value.parse::<u16>() };
                let seconds = seconds
                    .ok()
                    .context("PersistentKeepalive: neither off nor a number up to 65535")?;
                self.keepalive_line = (seconds > 0).then_some(number);
            }
            _ => bail!("not a setting of [Peer]"),
        }
        Ok(())
    }
}

/// A key of zeros is how WireGuard says that there is none.
fn secret(text: &str) -> Result<Option<SecretKey>, KeyError> {
    match SecretKey::parse(text.as_bytes()) {
        Err(KeyError::Zero) => Ok(None),
        result => result.map(Some),
    }
}

fn addresses(list: &str) -> Result<Vec<IpNetwork>> {
    let parse = |(text, number)| {
        address(text).ok_or(anyhow!("entry {number} is not an address or a prefix"))
    };
    list.split(',').zip(1..).filter(|(text, _)| !text.is_empty()).map(parse).collect()
}

/// Of two sections with one key, the later replaces the earlier's allowed IPs and whatever else it sets.
fn peers(
    sections: Vec<Section<'_>>,
    saves_config: bool,
    notes: &mut Vec<String>,
) -> Result<Vec<Peer>> {
    let (mut peers, mut indexes) = (Vec::<Option<Peer>>::new(), HashMap::new());
    for section in sections {
        let place = format!("line {}", section.line);
        let key =
            section.public_key.with_context(|| format!("{place}: this [Peer] has no PublicKey"))?;
        if section.is_disabled && indexes.contains_key(&key) {
            continue;
        }
        let earlier = indexes.insert(key, peers.len()).and_then(|index| peers[index].take());
        notes.extend(earlier.iter().map(|one| {
            format!("{place}: it replaces the peer at {}, which has the same key", one.place)
        }));
        let mut peer = earlier.unwrap_or_else(|| Peer::new(String::new(), key));
        match section.endpoint {
            Some((line, _)) if saves_config => notes.push(format!(
                "line {line}: Endpoint is not carried over: with SaveConfig it is only where the peer last was"
            )),
            Some((line, Err(_))) => notes.push(format!("line {line}: Endpoint is not carried over: a gateway cannot dial that")),
            Some((_, Ok(endpoint))) => peer.endpoint = Some(endpoint),
            None => {}
        }
        notes.extend(section.keepalive_line.filter(|_| peer.endpoint.is_none()).map(|line| {
            format!("line {line}: PersistentKeepalive is not carried over: a gateway sends it only to a peer that it dials")
        }));
        peers.push(Some(Peer {
            place,
            name: in_comments(&section.comments).or(peer.name),
            preshared_key: section.preshared_key.or(peer.preshared_key),
            allowed_ips: section.allowed_ips,
            is_disabled: section.is_disabled,
            ..peer
        }));
    }
    Ok(peers.into_iter().flatten().collect())
}
