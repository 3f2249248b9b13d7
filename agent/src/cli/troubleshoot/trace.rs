//! `wgnode trace`: turns the command line into a packet, and prints the gateway's verdict on it.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use wgnode_api::Problem;
use wgnode_core::Host;

use super::common::Common;
use super::tables;
use super::target::{Target, ask_all, find_targets};
use crate::inspect::model::{Trace, Verdict};
use crate::inspect::{PeerName, Question, Transport};

pub async fn run(
    peer: &str,
    to: &str,
    protocol: Option<Transport>,
    common: &Common,
    state_dir: &Path,
) -> Result<ExitCode> {
    let (to, port) = destination(to)?;
    let (transport, port) = transport(protocol, port)?;
    let (targets, peer) = find_targets(common, state_dir, Some(peer)).await?;
    let (to, host) = resolve(to, &targets, peer.clone()).await?;
    let question =
        Question::Trace { peer: peer.context("no peer is named")?, to, port, transport, host };
    let trace: Trace = ask_all(&targets, &question).await?.swap_remove(0);
    common.show(&trace, || tables::trace(&trace))?;
    Ok(if trace.verdict == Verdict::Forwarded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub(super) fn transport(given: Option<Transport>, port: Option<u16>) -> Result<(Transport, u16)> {
    match (given, port) {
        (given, Some(port)) => Ok((given.unwrap_or(Transport::Tcp), port)),
        (None | Some(Transport::Icmp), None) => Ok((Transport::Icmp, 0)),
        (Some(_), None) => anyhow::bail!("TCP and UDP need a port: write HOST:PORT"),
    }
}

/// Parses `HOST` or `HOST:PORT`.
pub(super) fn destination(text: &str) -> Result<(Host, Option<u16>)> {
    if let Ok(address) = text.parse::<SocketAddr>() {
        return Ok((Host::Address(address.ip()), Some(address.port())));
    }
    if let Ok(address) = text.trim_matches(['[', ']']).parse() {
        return Ok((Host::Address(address), None));
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) => {
            let bad_port = || format!("{} is not a port from 0 to 65535", Problem::quote(port));
            (host, Some(port.parse().ok().with_context(bad_port)?))
        }
        None => (text, None),
    };
    Ok((Host::parse(host).map_err(anyhow::Error::msg)?, port))
}

/// The address, an IPv4 one if there is any. If a gateway has resolved a name, that name comes with it.
pub(super) async fn resolve(
    host: Host,
    targets: &[Target],
    peer: Option<PeerName>,
) -> Result<(IpAddr, Option<String>)> {
    let host = match host {
        Host::Address(address) => return Ok((address, None)),
        Host::Name(name) => name,
    };
    let question = Question::Resolve { peer, host: host.clone() };
    for target in targets {
        // An older gateway does not know the question.
        if let Some(address) =
            target.ask::<Vec<IpAddr>>(&question).await.into_iter().flatten().min()
        {
            return Ok((address, Some(host)));
        }
    }
    let addresses = tokio::net::lookup_host((host.as_str(), 0)).await.ok();
    let found =
        addresses.and_then(|all| all.min_by_key(SocketAddr::is_ipv6)).with_context(|| {
            format!("this machine cannot resolve {}: give an IP address", Problem::quote(&host))
        })?;
    Ok((found.ip(), None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_come_with_or_without_a_port_and_brackets() {
        for (text, address, port) in [
            ("192.0.2.2:80", "192.0.2.2", Some(80)),
            ("192.0.2.2", "192.0.2.2", None),
            ("[2001:db8::2]:80", "2001:db8::2", Some(80)),
            ("[2001:db8::2]", "2001:db8::2", None),
            ("2001:db8::2:80", "2001:db8::2:80", None),
        ] {
            assert_eq!(destination(text).unwrap(), (Host::parse(address).unwrap(), port));
        }
        assert!(destination("192.0.2.2:65536").unwrap_err().to_string().contains("a port"));
    }

    #[test]
    fn a_port_means_tcp_and_no_port_means_a_ping() {
        assert!(transport(None, Some(80)).unwrap() == (Transport::Tcp, 80));
        assert!(transport(Some(Transport::Udp), Some(53)).unwrap() == (Transport::Udp, 53));
        assert!(transport(None, None).unwrap() == (Transport::Icmp, 0));
        assert!(transport(Some(Transport::Udp), None).is_err());
    }
}
