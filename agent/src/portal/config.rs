//! The administrator's settings, and what they entitle a person to.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::SignedDuration;
use openidconnect::url::{Host, Url};
use serde::{Deserialize, Deserializer};
use wgnode_api::manifest::{decode, documents};
use wgnode_api::{ObjectId, Problem};
use wgnode_core::policy::Labels;

use crate::kube::people::marks::{PREFIX, parse_ttl};

/// An enrolment tries a person's slots one after another.
const MOST_DEVICES: u32 = 50;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Config {
    /// Where people open the page.
    pub url: Url,
    pub oidc: Oidc,
    #[serde(default)]
    admin_groups: Vec<String>,
    #[serde(default)]
    networks: Vec<Offer>,
    /// The labels that each group's devices get.
    #[serde(default)]
    labels: BTreeMap<String, BTreeMap<String, String>>,
    /// Groups that are defined here, by their members' email addresses.
    #[serde(default)]
    local_groups: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Oidc {
    pub issuer: String,
    pub client_id: String,
    /// Besides `openid`.
    pub scopes: Vec<String>,
    pub groups_claim: String,
    pub email_verified_claim: String,
    /// PEM certificates to trust, besides the public roots.
    pub ca_certificates: String,
}

impl Default for Oidc {
    fn default() -> Self {
        Self {
            issuer: String::new(),
            client_id: String::new(),
            scopes: vec!["email".to_owned(), "profile".to_owned()],
            groups_claim: "groups".to_owned(),
            email_verified_claim: "email_verified".to_owned(),
            ca_certificates: String::new(),
        }
    }
}

/// A network that some groups may use.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Offer {
    namespace: String,
    name: String,
    groups: Vec<String>,
    devices: u32,
    #[serde(deserialize_with = "ttl")]
    ttl: SignedDuration,
}

#[derive(Debug, Default, PartialEq)]
pub struct Entitlement {
    pub is_admin: bool,
    pub networks: BTreeMap<ObjectId, Allowance>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Allowance {
    pub devices: u32,
    pub ttl: SignedDuration,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let only = <[Self; 1]>::try_from(documents(&decode(bytes)?)?).ok();
        let [config] = only.context("expected one YAML document")?;
        config.check().map(|()| config)
    }

    fn check(&self) -> Result<()> {
        ensure_secure(&self.url).context("url")?;
        ensure!(
            self.url.as_str() == self.origin() + "/",
            "url: the portal needs a host of its own, with no path"
        );
        ensure_secure(&self.oidc.issuer.parse().context("oidc.issuer")?).context("oidc.issuer")?;
        ensure!(!self.oidc.client_id.is_empty(), "oidc.clientId: missing");
        for (index, offer) in self.networks.iter().enumerate() {
            Problem::unless_name(&format!("networks[{index}].namespace"), &offer.namespace)?;
            Problem::unless_name(&format!("networks[{index}].name"), &offer.name)?;
            ensure!(
                (1..=MOST_DEVICES).contains(&offer.devices),
                "networks[{index}].devices: use 1 to {MOST_DEVICES}"
            );
        }
        let mut values = BTreeMap::new();
        for (group, labels) in &self.labels {
            let field = format!("labels.{}", group.escape_debug());
            for (key, value) in labels {
                Labels::check(key, value).map_err(|cause| anyhow!("{field}: {cause}"))?;
                ensure!(
                    !key.starts_with(PREFIX),
                    "{field}: labels under {PREFIX} are wgnode's own"
                );
                // Choosing one of two values could let someone in both groups escape a Reject.
                if values.insert(key, value).is_some_and(|other| other != value) {
                    bail!(
                        "{field}: another group gives {key} another value, and a person may be in both; give each group a key of its own, such as {key}-{value}"
                    );
                }
            }
        }
        Ok(())
    }

    pub fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// The namespaces in which the portal writes, and whose blocks it obeys.
    pub fn namespaces(&self) -> BTreeSet<&str> {
        self.networks.iter().map(|offer| offer.namespace.as_str()).collect()
    }

    /// Whether the settings name this group of the provider. A session keeps only those.
    pub fn uses(&self, group: &String) -> bool {
        self.admin_groups.contains(group)
            || self.labels.contains_key(group)
            || self.networks.iter().any(|offer| offer.groups.contains(group))
    }

    /// Of several offers of one network, a person gets the most devices and the longest time.
    pub fn entitlement(&self, email: &str, groups: &[String]) -> Entitlement {
        // Whoever can make a group at the provider must not be able to join a local one by its name.
        let is_in = |group: &String| match self.local_groups.get(group) {
            Some(members) => members.iter().any(|member| member.to_lowercase() == email),
            None => groups.contains(group),
        };
        let mut networks = BTreeMap::<_, Allowance>::new();
        for offer in self.networks.iter().filter(|offer| offer.groups.iter().any(is_in)) {
            let best = networks.entry(ObjectId::new(&offer.namespace, &offer.name)).or_default();
            *best = Allowance {
                devices: best.devices.max(offer.devices),
                ttl: best.ttl.max(offer.ttl),
            };
        }
        let labels = self.labels.iter().filter(|(group, _)| is_in(group));
        let labels = labels.flat_map(|(_, labels)| labels.clone()).collect();
        Entitlement { is_admin: self.admin_groups.iter().any(is_in), networks, labels }
    }
}

/// Cookies, codes and tokens may travel unencrypted only within one machine.
pub fn ensure_secure(url: &Url) -> Result<()> {
    let is_loopback = match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    ensure!(
        url.scheme() == "https" || url.scheme() == "http" && is_loopback,
        "it must start with https://"
    );
    Ok(())
}

fn ttl<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SignedDuration, D::Error> {
    parse_ttl(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const EXAMPLE: &str = "\
url: https://vpn.example.com
oidc: {issuer: 'https://id.example.com', clientId: wgnode}
adminGroups: [admins]
localGroups: {admins: [Root@example.com]}
networks:
  - {namespace: default, name: vpn, groups: [staff], devices: 3, ttl: 7d}
  - {namespace: default, name: vpn, groups: [contractors], devices: 1, ttl: 30d}
labels:
  staff: {staff: true}
  ops: {team-ops: yes, floor: 3}
";

    pub fn entitlement(email: &str, groups: &[&str]) -> Entitlement {
        let groups: Vec<String> = groups.iter().map(ToString::to_string).collect();
        Config::parse(EXAMPLE.as_bytes()).unwrap().entitlement(email, &groups)
    }

    #[test]
    fn nobody_gets_anything_but_through_a_group_that_the_settings_name() {
        assert_eq!(
            entitlement("ada@example.com", &["admins", "Staff", ""]),
            Entitlement::default()
        );
        assert!(entitlement("root@example.com", &[]).is_admin);
        let both = entitlement("ada@example.com", &["staff", "contractors", "ops"]);
        let best = Allowance { devices: 3, ttl: SignedDuration::from_hours(720) };
        assert_eq!(Vec::from_iter(both.networks), [(ObjectId::new("default", "vpn"), best)]);
        assert_eq!(
            serde_json::json!(both.labels),
            serde_json::json!({"floor": "3", "staff": "true", "team-ops": "yes"})
        );
    }

    #[test]
    fn a_mistake_in_the_settings_is_refused_with_its_place_and_a_windows_file_is_not() {
        for (right, wrong, cause) in [
            ("https://vpn", "http://vpn", "url: it must start with https://"),
            ("vpn.example.com", "example.com/vpn", "url: the portal needs a host of its own"),
            ("https://id", "http://id", "oidc.issuer: it must start with https://"),
            (", clientId: wgnode", "", "oidc.clientId: missing"),
            ("adminGroups", "adminGroup", "unknown field `adminGroup`"),
            ("devices: 1", "devices: 0", "networks[1].devices: use 1 to 50"),
            ("7d", "7", "\"7\" is not a time"),
            ("floor: 3", "staff: no", "another group gives staff another value"),
            (
                "floor: 3",
                "floor: third floor",
                "labels.ops: \"third floor\" is not a label's value",
            ),
            ("floor", "vpn.wireguard-operator.io/enrolled-by", "wgnode's own"),
        ] {
            let error = Config::parse(EXAMPLE.replace(right, wrong).as_bytes()).err().unwrap();
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
        Config::parse(format!("\u{feff}---\r\n{}", EXAMPLE.replace('\n', "\r\n")).as_bytes())
            .unwrap();
    }
}
