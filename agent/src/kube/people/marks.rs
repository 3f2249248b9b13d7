//! The labels and annotations that say who has made a peer, whose it is, and who has last changed it.

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};
use wgnode_api::{Account, Problem};

/// What wgnode's own labels and annotations start with.
pub const PREFIX: &str = "vpn.wireguard-operator.io/";
/// A label: `portal` or `command`.
pub const ENROLLED_BY: &str = "vpn.wireguard-operator.io/enrolled-by";
pub const ISSUER: &str = "vpn.wireguard-operator.io/issuer";
pub const SUBJECT: &str = "vpn.wireguard-operator.io/subject";
/// A [`LastChange`], as JSON.
pub const LAST_CHANGE: &str = "vpn.wireguard-operator.io/last-change";

/// The labels and annotations that Argo CD, Flux and Helm put on what they manage.
const GITOPS: [&str; 6] = [
    "app.kubernetes.io/instance",
    "argocd.argoproj.io/instance",
    "argocd.argoproj.io/tracking-id",
    "helm.toolkit.fluxcd.io/name",
    "kustomize.toolkit.fluxcd.io/name",
    "meta.helm.sh/release-name",
];
const LONGEST_NOTE: usize = 1024;
const LONGEST_TTL: SignedDuration = SignedDuration::from_hours(24 * 3650);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Portal,
    /// `wgnode peer add`.
    Command,
    /// Someone's manifest, which a GitOps tool may apply again.
    Manifest,
}

impl Origin {
    pub fn of(metadata: &ObjectMeta) -> Self {
        let label = |key: &str| Some(metadata.labels.as_ref()?.get(key)?.as_str());
        match label(ENROLLED_BY) {
            _ if GITOPS.iter().any(|key| label(key).or(annotation(metadata, key)).is_some()) => {
                Self::Manifest
            }
            Some("portal") => Self::Portal,
            Some("command") => Self::Command,
            _ => Self::Manifest,
        }
    }
}

pub fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

/// The account that has enrolled the peer in the portal.
pub fn account(metadata: &ObjectMeta) -> Option<Account> {
    let text = |key| annotation(metadata, key).map(str::to_owned);
    Some(Account { issuer: text(ISSUER)?, subject: text(SUBJECT)? })
}

/// Gateways copy it into the history.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LastChange {
    pub what: String,
    pub by: String,
    pub at: Timestamp,
    /// It announces a deletion, and counts only once that has happened.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deletes: bool,
}

impl LastChange {
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        let text = annotation(metadata, LAST_CHANGE).filter(|text| text.len() <= LONGEST_NOTE)?;
        serde_json::from_str(text).ok()
    }
}

/// Parses how long a device is valid.
pub fn parse_ttl(text: &str) -> Result<SignedDuration, String> {
    let span = text.parse::<Span>().ok();
    let ttl = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    ttl.filter(|ttl| (SignedDuration::from_secs(1)..=LONGEST_TTL).contains(ttl)).ok_or_else(|| {
        format!("{} is not a time such as 12h or 30d, up to 3650d", Problem::quote(text))
    })
}

/// The value of `spec.expiresAt`.
pub fn expiry(from: Timestamp, ttl: SignedDuration) -> String {
    from.checked_add(ttl).unwrap_or(from).strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_peer_that_a_gitops_tool_has_adopted_is_a_manifest_whoever_enrolled_it() {
        let origin = |metadata| Origin::of(&serde_json::from_value(metadata).unwrap());
        assert_eq!(origin(json!({})), Origin::Manifest);
        assert_eq!(origin(json!({"labels": {ENROLLED_BY: "command"}})), Origin::Command);
        assert_eq!(origin(json!({"labels": {ENROLLED_BY: "portal"}})), Origin::Portal);
        let flux = json!({"labels": {ENROLLED_BY: "portal", GITOPS[4]: "vpn"}});
        let argo = json!({"labels": {ENROLLED_BY: "portal"}, "annotations": {GITOPS[2]: "vpn"}});
        assert_eq!([flux, argo].map(origin), [Origin::Manifest; 2]);
    }

    #[test]
    fn a_ttl_is_a_positive_time_with_a_unit_of_fixed_length() {
        let end = |text| parse_ttl(text).map(|ttl| expiry(Timestamp::UNIX_EPOCH, ttl));
        assert_eq!(end("30d").unwrap(), "1970-01-31T00:00:00Z");
        assert_eq!(end("1w 90m").unwrap(), "1970-01-08T01:30:00Z");
        for bad in ["", "30", "0d", "-1d", "1mo", "3651d", "forever"] {
            assert!(end(bad).is_err(), "{bad}");
        }
    }
}
