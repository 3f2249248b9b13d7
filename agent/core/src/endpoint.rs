//! The endpoint at which a gateway dials a peer.

use std::fmt;
use std::net::IpAddr;

use wgnode_abi::{Address, V4, V6};

use crate::fields::{Host, is_not};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self, String> {
        let parts = text.rsplit_once(':').and_then(|(host, port)| {
            let port = port.parse().ok().filter(|number| *number != 0 && !port.starts_with('+'))?;
            (host.starts_with('[') || !host.contains(':'))
                .then_some((Host::parse(host).ok()?, port))
        });
        let (host, port) =
            parts.ok_or_else(|| is_not(text, "HOST:PORT, with brackets around an IPv6 address"))?;
        match host.address().and_then(|address| always_closed(address, false)) {
            Some(cause) => Err(cause),
            None => Ok(Self { host, port }),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host.with_port(self.port))
    }
}

/// Why no setting lets a peer reach `address`, so that a gateway sends nothing there for a tenant
/// either. As for peers, DNS may go to a link-local address.
pub fn always_closed(address: IpAddr, is_dns: bool) -> Option<String> {
    fn classify(address: impl Address) -> (bool, bool) {
        (address.is_unroutable(), address.is_link_local_or_metadata())
    }
    let kinds = match address.to_canonical() {
        IpAddr::V4(address) => classify(V4::new(address)),
        IpAddr::V6(address) => classify(V6::new(address)),
    };
    match kinds {
        (true, _) => Some(format!("{address} is a loopback, multicast or broadcast address")),
        (_, true) if !is_dns => Some(format!("{address} is a link-local or metadata address")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_has_a_host_and_a_port_and_is_not_closed() {
        for good in ["vpn.example.com:51820", "192.0.2.1:1", "[2001:db8::1]:65535"] {
            assert_eq!(Endpoint::parse(good).unwrap().to_string(), good);
        }
        for (bad, cause) in [
            ("vpn.example.com", "HOST:PORT"),
            ("vpn.example.com:0", "HOST:PORT"),
            ("vpn.example.com:65536", "HOST:PORT"),
            ("2001:db8::1:500", "brackets"),
            ("a b:1", "HOST:PORT"),
            ("2130706433:53", "HOST:PORT"),
            ("127.0.0.1:53", "loopback"),
            ("0.0.0.0:53", "loopback"),
            ("[::ffff:127.0.0.1]:53", "loopback"),
            ("[ff02::1]:53", "multicast"),
            ("169.254.169.254:53", "metadata"),
            ("[fd00:ec2::254]:80", "metadata"),
        ] {
            assert!(Endpoint::parse(bad).unwrap_err().contains(cause), "{bad}");
        }
    }
}
