//! Parsers for the text of spec fields. Whatever they accept is safe on a line of a client config.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnetwork::IpNetwork;
use wgnode_api::Problem;

use crate::pool::{Family, canonical, is_unicast};

/// The longest list that goes into a client config, in bytes.
pub(crate) const MAX_LIST: usize = 16 << 10;

const AUTO: &str = "auto";

/// Reads a field that may be empty. `parse` says what was expected when the text is wrong.
pub(crate) fn optional<T>(
    field: &str,
    text: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, Problem> {
    match text.trim() {
        "" => Ok(None),
        text => parse(text).map(Some).map_err(|cause| Problem::new(field, cause)),
    }
}

/// Reads a port. 0 means unset, because Go clients write 0 for a field that they leave out.
pub(crate) fn port(field: &str, number: Option<i32>) -> Result<Option<u16>, Problem> {
    bounded(field, number.filter(|number| *number != 0), 1..=u16::MAX)
}

pub(crate) fn keepalive(seconds: Option<i32>) -> Result<Option<u16>, Problem> {
    bounded("spec.persistentKeepalive", seconds, 0..=u16::MAX)
}

pub(crate) fn bounded(
    field: &str,
    number: Option<i32>,
    range: RangeInclusive<u16>,
) -> Result<Option<u16>, Problem> {
    let check = |number: i32| {
        u16::try_from(number).ok().filter(|number| range.contains(number)).ok_or_else(|| {
            Problem::new(
                field,
                format!("{number} is not from {} to {}", range.start(), range.end()),
            )
        })
    };
    number.map(check).transpose()
}

/// Whether the action is to accept.
pub(crate) fn action(text: &str) -> Result<bool, String> {
    match text {
        "ACCEPT" | "Accept" => Ok(true),
        "REJECT" | "Reject" => Ok(false),
        _ => Err(is_not(text, "Accept or Reject")),
    }
}

pub(crate) fn is_not(text: &str, expected: impl fmt::Display) -> String {
    format!("{} is not {expected}", Problem::quote(text))
}

pub(crate) fn address(text: &str, family: Family) -> Result<IpAddr, String> {
    match text.parse() {
        Ok(address) if Family::of(address) == family && is_unicast(address) => Ok(address),
        Ok(address) if Family::of(address) == family => Err(is_not(text, "a unicast address")),
        _ if text.contains('/') => {
            Err(is_not(text, "a plain address: leave out the prefix length"))
        }
        _ => Err(is_not(text, format_args!("an {family} address"))),
    }
}

/// An address or a prefix. ipnetwork's own parser also takes netmasks, which `wg` does not.
pub fn prefix(text: &str) -> Result<IpNetwork, String> {
    let parsed = match text.split_once('/') {
        None => text.parse::<IpAddr>().ok().map(IpNetwork::from),
        Some((address, length)) => address
            .parse()
            .ok()
            .zip(length.parse().ok().filter(|_| !length.starts_with('+')))
            .and_then(|(address, length)| IpNetwork::new(address, length).ok()),
    };
    parsed.map(canonical).ok_or_else(|| is_not(text, "an address or a prefix"))
}

/// A DNS name, in lower case and without its last dot.
pub(crate) fn domain(text: &str) -> Result<String, String> {
    match Host::parse(text) {
        Ok(Host::Name(name)) if name.split('.').all(|label| label.len() <= 63) => {
            Ok(name.trim_end_matches('.').to_ascii_lowercase())
        }
        _ => Err(is_not(text, "a DNS name")),
    }
}

/// An IP address or a DNS name, such as the endpoint that clients connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, String> {
        let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        let label = |label: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
            !label.is_empty() && !label.starts_with('-') && label.chars().all(allowed)
        };
        // A name that ends in a number is a mistyped address.
        let name = text.strip_suffix('.').unwrap_or(text);
        let numeric = name.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_ok());
        match bare.parse() {
            Ok(address) => Ok(Self::Address(address)),
            Err(_) if text.len() <= 253 && !numeric && name.split('.').all(label) => {
                Ok(Self::Name(text.to_owned()))
            }
            Err(_) => Err(is_not(text, "an IP address or a DNS name")),
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Address(address) => Some(*address),
            Self::Name(_) => None,
        }
    }

    pub fn with_port(&self, port: u16) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            host => format!("{host}:{port}"),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// A list separated by commas, kept as it was spelled so that client configs do not change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List<T> {
    pub text: String,
    pub items: Vec<T>,
}

impl<T> List<T> {
    fn parse(text: &str, item: impl Fn(&str) -> Result<T, String>) -> Result<Self, String> {
        if text.len() > MAX_LIST {
            return Err(format!("longer than the limit of {MAX_LIST} bytes"));
        }
        let parts: Vec<&str> = text.split(',').map(str::trim).collect();
        let items = parts.iter().map(|part| item(part)).collect::<Result<_, _>>()?;
        // A YAML block leaves line breaks after the commas, which must not reach a config.
        let plain = text.chars().all(|c| c == ' ' || c.is_ascii_graphic());
        Ok(Self { text: if plain { text.to_owned() } else { parts.join(", ") }, items })
    }
}

impl List<Host> {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.items.iter().filter_map(Host::address)
    }
}

impl List<IpNetwork> {
    /// Whether it says `auto`, and so has no items of its own.
    pub fn is_auto(&self) -> bool {
        self.text == AUTO
    }
}

pub(crate) fn allowed_ips(text: &str) -> Result<List<IpNetwork>, String> {
    match text.eq_ignore_ascii_case(AUTO) {
        true => Ok(List { text: AUTO.to_owned(), items: Vec::new() }),
        false => prefixes(text),
    }
}

pub(crate) fn hosts(text: &str) -> Result<List<Host>, String> {
    List::parse(text, Host::parse)
}

pub(crate) fn prefixes(text: &str) -> Result<List<IpNetwork>, String> {
    List::parse(text, prefix)
}
