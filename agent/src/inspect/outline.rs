//! The desired state as fields of text, which `plan` compares and prints. It holds no secret: a
//! preshared key appears only as a digest.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use wgnode_core::desired::{Entry, Network};
use wgnode_core::keys::{PublicKey, fingerprint};
use wgnode_core::policy::Policy;

use crate::node::Desired;

type Fields = BTreeMap<String, String>;

/// The fields of each object, under its kind and name, as in `WireguardPeer default/alice`.
#[derive(Default, Serialize, Deserialize)]
pub struct Outline(BTreeMap<String, Fields>);

#[derive(Serialize)]
pub struct Change {
    /// `add`, `remove` or `change`.
    pub action: &'static str,
    pub object: String,
    pub fields: BTreeMap<String, FieldChange>,
}

#[derive(Serialize)]
pub struct FieldChange {
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Outline {
    pub fn of(desired: &Desired) -> Self {
        let mut objects = BTreeMap::new();
        for network in &desired.networks {
            objects.insert(format!("Wireguard {}", network.id), network_fields(network));
            for policy in network.settings.policies.all() {
                let name = format!("WireguardPolicy {}", network.id.sibling(&policy.name));
                objects.insert(name, policy_fields(policy));
            }
            for (name, entry) in &network.peers {
                objects.insert(
                    format!("WireguardPeer {}", network.id.sibling(name)),
                    peer_fields(network, entry),
                );
            }
        }
        Self(objects)
    }

    pub fn changes_to(&self, new: &Self) -> Vec<Change> {
        let objects: BTreeSet<&String> = self.0.keys().chain(new.0.keys()).collect();
        let change = |object: &String| {
            let (before, after) = (self.0.get(object), new.0.get(object));
            let names: BTreeSet<&String> =
                before.into_iter().chain(after).flat_map(Fields::keys).collect();
            let field = |name: &String| {
                let [from, to] = [before, after].map(|fields| fields?.get(name).cloned());
                // A new object's key is generated only when it is applied, so any key here is a stand-in.
                let is_shown = after.is_some()
                    && (before.is_some()
                        || !["publicKey", "presharedKey"].contains(&name.as_str()));
                (from != to && is_shown).then(|| (name.clone(), FieldChange { from, to }))
            };
            let action = match (before, after) {
                (None, _) => "add",
                (_, None) => "remove",
                _ => "change",
            };
            (before != after).then(|| Change {
                action,
                object: object.clone(),
                fields: names.into_iter().filter_map(field).collect(),
            })
        };
        objects.into_iter().filter_map(change).collect()
    }
}

fn network_fields(network: &Network) -> Fields {
    let key = network.keys.as_ref().map(|keys| keys.private_key.public_key());
    let record = serde_json::json!(network.settings.record(key.unwrap_or(PublicKey([0; 32]))));
    let fields = record
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| key.is_some() || *name != "publicKey");
    let texts = fields.map(|(name, value)| {
        (name.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    });
    texts.filter(|(_, text)| !["", "null", "[]", "{}", "false"].contains(&text.as_str())).collect()
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn policy_fields(Policy { network, selector, rules, .. }: &Policy) -> Fields {
    let selected =
        if selector.selects_all() { "every peer".to_owned() } else { selector.to_string() };
    let fields = [
        ("network", network.name.clone()),
        ("peerSelector", selected),
        ("rules", format!("[{}]", list(rules))),
    ];
    fields.map(|(name, text)| (name.to_owned(), text)).into()
}

fn peer_fields(network: &Network, entry: &Entry) -> Fields {
    let fields = match entry {
        Err(absence) => vec![("served", format!("no: {absence}"))],
        Ok(member) => {
            let preshared =
                network.keys.as_ref().and_then(|keys| keys.preshared_keys.get(&member.name));
            let digest = preshared.map(|key| {
                format!("digest {}", fingerprint(member.public_key, member.public_key, Some(key)))
            });
            let rules = member.rules.as_ref().map(|rules| format!("[{}]", list(rules)));
            let [upload, download] = [member.upload, member.download]
                .map(|speed| list(speed.map(|bits| format!("{} kb/s", bits.get() / 1000))));
            // Labels have no effect without a policy, and an older gateway does not show them.
            let labels =
                member.labels.iter().filter(|_| !network.settings.policies.all().is_empty());
            vec![
                ("publicKey", member.public_key.to_string()),
                ("presharedKey", list(digest)),
                ("owner", member.owner.to_string()),
                (
                    "labels",
                    list(
                        labels.map(|(key, value)| {
                            format!("{key}={value}").escape_debug().to_string()
                        }),
                    ),
                ),
                ("addresses", list(&member.addresses)),
                ("routes", list(&member.routes)),
                ("endpoint", list(&member.endpoint)),
                ("allowedIPs", list(member.allowed_ips.iter().flatten())),
                ("dns", list(member.dns.iter().flatten())),
                ("expiresAt", list(member.expires_at)),
                ("rules", list(rules)),
                ("uploadSpeed", upload),
                ("downloadSpeed", download),
            ]
        }
    };
    let all = fields.into_iter().chain([("network", network.id.name.clone())]);
    all.filter(|(_, text)| !text.is_empty()).map(|(name, text)| (name.to_owned(), text)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::inspect::fixtures;

    fn outline(network_spec: Value, peer_spec: Value) -> Outline {
        Outline::of(fixtures::view(network_spec, peer_spec).desired().unwrap())
    }

    #[test]
    fn only_the_objects_and_fields_that_differ_are_changes() {
        let before = outline(json!({}), json!({}));
        assert!(before.changes_to(&before).is_empty());
        let after = outline(json!({}), json!({"uploadSpeed": {"config": 2}}));
        assert_eq!(
            json!(before.changes_to(&after)),
            json!([{
                "action": "change", "object": "WireguardPeer default/alice",
                "fields": {"uploadSpeed": {"from": null, "to": "2000 kb/s"}},
            }])
        );
    }

    #[test]
    fn a_new_peer_is_shown_without_its_key_and_a_removed_one_without_fields() {
        let (empty, full) = (Outline::default(), outline(json!({}), json!({})));
        let added = empty.changes_to(&full).pop().unwrap();
        assert!(added.action == "add" && added.fields.keys().eq(["addresses", "network"]));
        let removed = full.changes_to(&empty).pop().unwrap();
        assert!(removed.action == "remove" && removed.fields.is_empty());
    }
}
