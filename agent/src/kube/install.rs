//! The install settings. The leading controller publishes them on its Lease, so that `plan` reaches
//! the same verdicts.

use std::borrow::Cow;

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};
use wgnode_api::{Problem, Wireguard};
use wgnode_core::bounds::Bounds;

pub const CONTROLLER_LEASE: &str = "wgnode-controller";
pub const ANNOTATION: &str = "vpn.wireguard-operator.io/install-settings";
pub const OUTDATED_CRD: &str = "its CRD is wireguard-operator's or an older release's; replace it with: \
                                wgnode crds | kubectl apply --server-side --force-conflicts -f -";
pub const NO_TUNNELS: &str = "spec.tunnel: the install settings allow no tunnels";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InstallSettings {
    pub namespace: String,
    pub bounds: Bounds,
    pub allows_tunnels: bool,
}

impl InstallSettings {
    pub fn of(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.metadata.annotations.as_ref()?.get(ANNOTATION)?).ok()
    }
}

/// Gateways can read every Secret in the install namespace, so no peer's key may be made there.
pub fn refuse_install_namespace<'a>(wireguard: &'a Wireguard, install: &str) -> Cow<'a, Wireguard> {
    let mut wireguard = Cow::Borrowed(wireguard);
    if wireguard.id().namespace == install {
        let cause = "gateways can read the Secrets of wgnode's own namespace; use another";
        wireguard.to_mut().fault = Some(Problem::new("metadata.namespace", cause));
    }
    wireguard
}
