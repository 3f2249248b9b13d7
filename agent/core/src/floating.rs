//! Floating addresses: those that move with a network's active gateway.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use wgnode_api::{Problem, Wireguard};

use crate::fields::{self, is_not, optional};
use crate::guard::{ReservedKind, ReservedPrefix, conflict};
use crate::pool::Family;

const FOR_CLIENTS: &str = "spec.floatingAddress";
const FOR_MASQUERADE: &str = "spec.masquerade.address";

/// Addresses that no network may take, each with the end of the sentence "it is ...".
pub type TakenAddresses = BTreeMap<IpAddr, String>;

/// Each list has at most one address of each family, IPv4 first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FloatingAddresses {
    /// What clients connect to.
    pub clients: Vec<IpAddr>,
    /// The source of masqueraded flows.
    pub masquerade: Vec<IpAddr>,
}

impl FloatingAddresses {
    pub fn parse(clients: &str, masquerade: &str) -> Result<Self, Problem> {
        let field =
            |name, text| optional(name, text, one_per_family).map(Option::unwrap_or_default);
        Ok(Self {
            clients: field(FOR_CLIENTS, clients)?,
            masquerade: field(FOR_MASQUERADE, masquerade)?,
        })
    }

    /// Those in the network's record.
    pub fn recorded(wireguard: &Wireguard) -> Self {
        let record = wireguard.status.accepted.as_ref();
        let parsed = record.map(|r| Self::parse(&r.floating_address, &r.masquerade.address));
        parsed.and_then(Result::ok).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.clients.is_empty() && self.masquerade.is_empty()
    }

    /// Every address, with the field that names it.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, IpAddr)> {
        let clients = self.clients.iter().map(|address| (FOR_CLIENTS, *address));
        clients.chain(self.masquerade.iter().map(|address| (FOR_MASQUERADE, *address)))
    }

    /// Fails for the first address for which `refusal` gives a cause.
    pub fn check(&self, refusal: impl Fn(IpAddr) -> Option<String>) -> Result<(), Problem> {
        self.iter().try_for_each(|(field, address)| {
            refusal(address).map_or(Ok(()), |cause| Err(Problem::new(field, cause)))
        })
    }
}

fn one_per_family(text: &str) -> Result<Vec<IpAddr>, String> {
    let address = |part: &str| {
        let family = if part.contains(':') { Family::V6 } else { Family::V4 };
        match fields::address(part, family)? {
            IpAddr::V6(v6) if v6.is_unicast_link_local() || v6.to_ipv4_mapped().is_some() => {
                Err(is_not(part, "a global or unique local address"))
            }
            address => conflict(address.into(), &[]).map_or(Ok(address), Err),
        }
    };
    let mut all = text.splitn(3, ',').map(str::trim).map(address).collect::<Result<Vec<_>, _>>()?;
    all.sort();
    match all[..] {
        [_] | [IpAddr::V4(_), IpAddr::V6(_)] => Ok(all),
        _ => Err(is_not(text, "one address, or one of each family")),
    }
}

/// The addresses that other networks have, and those that older ones ask for. The second keeps two
/// networks that are resolved at once from getting one address.
pub fn taken_by_others<'a>(
    wireguard: &Wireguard,
    all: impl IntoIterator<Item = &'a Wireguard>,
) -> TakenAddresses {
    let age = |one: &Wireguard| {
        let created = one.metadata.creation_timestamp.clone();
        (created.is_none(), created, one.id())
    };
    let (own, mut taken) = (FloatingAddresses::recorded(wireguard), TakenAddresses::new());
    let is_own = |address: IpAddr| own.iter().any(|(_, own)| own == address);
    for other in all.into_iter().filter(|other| other.id() != wireguard.id()) {
        let (spec, is_older) = (&other.spec, age(other) < age(wireguard));
        let asked = FloatingAddresses::parse(&spec.floating_address, &spec.masquerade.address);
        let (asked, recorded) = (asked.unwrap_or_default(), FloatingAddresses::recorded(other));
        let asked = asked.iter().filter(|(_, address)| is_older && !is_own(*address));
        let recorded = recorded.iter().filter(|(_, address)| is_older || !is_own(*address));
        let owner = || format!("an address of Wireguard {}", other.id());
        taken.extend(asked.chain(recorded).map(|(_, address)| (address, owner())));
    }
    taken
}

/// Why a node that uses `reserved` cannot hold `address`, if there is a reason.
pub(crate) fn conflict_on_node(address: IpAddr, reserved: &[ReservedPrefix]) -> Option<String> {
    let is_no_host = |subnet: IpNetwork| {
        subnet.prefix() + 1 < Family::of(address).bits()
            && (address == subnet.network() || address.is_ipv4() && address == subnet.broadcast())
    };
    reserved.iter().filter(|other| other.prefix.contains(address)).find_map(|other| {
        let ReservedPrefix { prefix, kind, description } = other;
        match kind {
            ReservedKind::Vital | ReservedKind::Network => {
                Some(format!("{address} overlaps {prefix}, {description}"))
            }
            ReservedKind::OnLink if is_no_host(*prefix) => {
                Some(format!("{address} is no host's address in {prefix}"))
            }
            ReservedKind::OnLink | ReservedKind::Route => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_field_holds_one_address_or_one_of_each_family_in_any_order() {
        let parse = |text| FloatingAddresses::parse(text, "").map(|all| json!(all.clients));
        assert_eq!(parse(" fd00::7 ,\n192.0.2.7"), Ok(json!(["192.0.2.7", "fd00::7"])));
        for (text, cause) in [
            ("192.0.2.7, 192.0.2.8", "one of each family"),
            ("192.0.2.7/24", "leave out the prefix length"),
            ("vpn.example.com", "an IPv4 address"),
            ("192.0.2.7,", "an IPv4 address"),
            ("224.0.0.1", "a unicast address"),
            ("fe80::1", "address"),
            ("168.63.129.16", "credentials"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.starts_with(FOR_CLIENTS) && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn an_address_stays_with_the_network_that_has_it_and_else_goes_to_the_older() {
        let network = |name: &str, has_it: bool| -> Wireguard {
            let record = json!({"floatingAddress": if has_it { "192.0.2.7" } else { "" }});
            let spec = json!({"masquerade": {"address": "192.0.2.7"}});
            from_value(
                json!({"metadata": {"name": name}, "spec": spec, "status": {"accepted": record}}),
            )
            .unwrap()
        };
        for (recorded, gets_it) in [
            ([false, false], [true, false]),
            ([true, false], [true, false]),
            ([false, true], [false, true]),
            ([true, true], [true, false]),
        ] {
            let both = [network("a", recorded[0]), network("b", recorded[1])];
            let is_free = both.each_ref().map(|one| taken_by_others(one, &both).is_empty());
            assert_eq!(is_free, gets_it, "{recorded:?}");
        }
    }
}
