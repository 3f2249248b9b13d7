//! The requests of the control socket. A command may be of another release than the gateway that it
//! asks, so their JSON form must stay compatible.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use wgnode_abi::protocol;
use wgnode_api::{ObjectId, Problem};
use wgnode_core::policy::Protocol;

use crate::history::Query;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "ask")]
pub enum Question {
    Status {
        peer: Option<PeerName>,
    },
    Doctor {
        peer: Option<PeerName>,
    },
    Trace {
        peer: PeerName,
        to: IpAddr,
        port: u16,
        transport: Transport,
        /// The name for which `Resolve` has given that address.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        host: Option<String>,
    },
    /// The addresses that the peer, or any peer, would get for a name.
    Resolve {
        peer: Option<PeerName>,
        host: String,
    },
    Flows {
        peer: Option<PeerName>,
    },
    Drops {
        peer: Option<PeerName>,
    },
    History {
        query: Query,
    },
    WhoCan {
        to: IpAddr,
        port: u16,
        transport: Transport,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        host: Option<String>,
    },
    /// `Status` with only the peers that have had a handshake, and without drift.
    Sessions,
    /// What one peer may reach, in words.
    Reach {
        peer: PeerName,
    },
    /// Every peer's resolved rules, from which `plan` finds who gains and who loses what.
    Access,
    /// The gateway's desired state, which `plan` compares with the manifests.
    Outline,
    /// The node's addresses, routes and install settings, against which `plan` checks manifests.
    NodeFacts,
    /// The files that `bundle` collects from the node, by file name.
    System,
}

/// A peer as it is named on the command line, where the namespace is optional.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerName {
    pub namespace: Option<String>,
    pub name: String,
}

impl PeerName {
    /// Parses `NAME` or `NAMESPACE/NAME`. The second form overrides `namespace`.
    pub fn parse(text: &str, namespace: Option<&str>) -> Result<Self> {
        let (namespace, name) = text
            .split_once('/')
            .map_or((namespace, text), |(namespace, name)| (Some(namespace), name));
        Problem::unless_name("the peer", name)?;
        if let Some(namespace) = namespace {
            Problem::unless_name("the namespace", namespace)?;
        }
        Ok(Self { namespace: namespace.map(str::to_owned), name: name.to_owned() })
    }

    /// Returns the only candidate that has this name. `place` ends the error "there is no peer
    /// NAME", as in "on node-1".
    pub fn pick<T>(
        &self,
        candidates: impl Iterator<Item = (ObjectId, T)>,
        place: &str,
    ) -> Result<(ObjectId, T)> {
        let matches = |id: &ObjectId| {
            id.name == self.name
                && self.namespace.as_ref().is_none_or(|given| id.namespace == *given)
        };
        let mut found: Vec<_> = candidates.filter(|(id, _)| matches(id)).collect();
        if found.len() > 1 {
            let names: Vec<String> = found.iter().map(|(id, _)| id.to_string()).collect();
            bail!("several peers have that name; give one of {}", names.join(", "));
        }
        found
            .pop()
            .with_context(|| format!("there is no peer {} {place}", Problem::quote(&self.name)))
    }
}

/// The protocol of the packet that `trace` follows.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
    Icmp,
}

impl Transport {
    pub(super) fn protocol(self) -> Protocol {
        match self {
            Self::Tcp => Protocol::Tcp,
            Self::Udp => Protocol::Udp,
            Self::Icmp => Protocol::Icmp,
        }
    }

    /// The IP protocol number, which for ICMP depends on the destination's family.
    pub(super) fn number(self, to: IpAddr) -> u32 {
        u32::from(match self {
            Self::Tcp => protocol::TCP,
            Self::Udp => protocol::UDP,
            Self::Icmp if to.is_ipv4() => protocol::ICMP,
            Self::Icmp => protocol::ICMPV6,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pick(text: &str, namespace: Option<&str>) -> Result<String, String> {
        let ids = [("a", "laptop"), ("b", "laptop"), ("b", "phone")];
        let candidates = ids.into_iter().map(|(space, name)| (ObjectId::new(space, name), ()));
        let picked = PeerName::parse(text, namespace).and_then(|p| p.pick(candidates, "here"));
        picked.map(|(id, ())| id.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_name_needs_a_namespace_only_when_it_is_ambiguous() {
        assert_eq!(pick("phone", None).unwrap(), "b/phone");
        assert_eq!(pick("laptop", Some("a")).unwrap(), "a/laptop");
        assert_eq!(pick("b/laptop", Some("a")).unwrap(), "b/laptop");
        assert!(pick("laptop", None).unwrap_err().ends_with("one of a/laptop, b/laptop"));
        assert_eq!(pick("phone", Some("a")).unwrap_err(), "there is no peer \"phone\" here");
    }

    #[test]
    fn a_name_that_kubernetes_would_refuse_is_an_error() {
        for text in ["", "a/b/c", "/laptop", "Lap top"] {
            assert!(PeerName::parse(text, None).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_question_keeps_the_json_that_released_gateways_read() {
        let (peer, to) = (PeerName::parse("a/laptop", None).unwrap(), [192, 0, 2, 2].into());
        assert_eq!(
            json!(Question::Trace { peer, to, port: 53, transport: Transport::Udp, host: None }),
            json!({
                "ask": "trace", "peer": {"namespace": "a", "name": "laptop"},
                "to": "192.0.2.2", "port": 53, "transport": "udp",
            })
        );
    }
}
