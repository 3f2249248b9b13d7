//! Waits until the gateways have applied changes to peers.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::{Instant, sleep};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};
use wgnode_core::config::without_private_key;

use crate::kube::client::{Requests, version};
use crate::kube::clock::Now;
use crate::kube::conditions::Phase;
use crate::kube::leases::Leases;

const POLL: Duration = Duration::from_millis(200);

/// Returns a new peer's config, without its private key, once a gateway serves the peer.
pub async fn until_configured(
    requests: &Requests,
    id: &ObjectId,
    limit: Duration,
) -> Result<String> {
    let deadline = Instant::now() + limit;
    loop {
        let peer: WireguardPeer =
            requests.get(id).await?.with_context(|| format!("WireguardPeer {id} was deleted"))?;
        let (phase, mut cause) = (&peer.status.status, peer.status.message.as_str());
        if [Phase::Error, Phase::Disabled, Phase::Expired].iter().any(|end| end.name() == phase) {
            bail!("WireguardPeer {id} is not served: {cause}");
        } else if phase == Phase::Ready.name() {
            let network = requests.get::<Wireguard>(&peer.network()).await?;
            let record = network.and_then(|network| network.status.accepted);
            match record.and_then(|record| without_private_key(&record, &peer, None)) {
                Some((config, _)) => return Ok(config),
                None => cause = "its Wireguard has no address for clients yet",
            }
        } else if cause.is_empty() {
            cause = "the controller has not answered";
        }
        if Instant::now() >= deadline {
            bail!("WireguardPeer {id} is not ready after {} s: {cause}", limit.as_secs());
        }
        sleep(POLL).await;
    }
}

/// Returns once every gateway of these peers has applied them. `install` is wgnode's namespace.
pub async fn until_applied(
    requests: &Requests,
    install: &str,
    peers: &[WireguardPeer],
    limit: Duration,
) -> Result<()> {
    let deadline = Instant::now() + limit;
    let networks: BTreeSet<ObjectId> = peers.iter().map(WireguardPeer::network).collect();
    let Some(wanted) = peers.iter().map(version).max() else { return Ok(()) };
    loop {
        let (all, now) = (requests.list::<Lease>(install).await?, Now::read());
        let (leases, mut late) = (Leases::listed(install, all, now), BTreeSet::new());
        for id in &networks {
            let active = requests.get::<Wireguard>(id).await?.map(|one| one.status.gateway);
            late.extend(late_gateways(&leases, id, &active.unwrap_or_default(), wanted, now));
        }
        if late.is_empty() {
            return Ok(());
        } else if Instant::now() >= deadline {
            let nodes = Vec::from_iter(late).join(", ");
            bail!("{nodes} has not confirmed it within {} s; see `wgnode doctor`", limit.as_secs());
        }
        sleep(POLL).await;
    }
}

/// The `active` gateway counts even if it is silent, since its kernel may serve on without an agent.
fn late_gateways(
    leases: &Leases,
    network: &ObjectId,
    active: &str,
    wanted: u64,
    now: Now,
) -> Vec<String> {
    let gateways = || leases.gateways.all();
    let live = gateways().filter(|one| one.serves(network) && one.is_alive(now.instant));
    let nodes =
        live.map(|one| one.node.as_str()).chain(Some(active).filter(|node| !node.is_empty()));
    let has_applied =
        |node: &str| gateways().any(|one| one.node == node && one.report.peers_version >= wanted);
    nodes.filter(|node| !has_applied(node)).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
    use serde_json::json;

    use super::*;
    use crate::kube::report::ANNOTATION;

    #[test]
    fn a_change_waits_for_the_live_gateways_of_its_network_and_for_a_silent_active_one() {
        let (now, network) = (Now::read(), ObjectId::new("default", "vpn"));
        let lease = |(node, served, version, age): (&str, &str, u64, u64)| {
            let report = json!({"peersVersion": version, "networks": {served: {"implementation": "kernel"}}});
            let renewed = MicroTime(now.time - Duration::from_secs(age));
            serde_json::from_value(json!({
                "metadata": {"name": node, "annotations": {ANNOTATION: report.to_string()}},
                "spec": {"holderIdentity": node, "leaseDurationSeconds": 10, "renewTime": renewed},
            }))
            .unwrap()
        };
        let all = [
            ("applied", "default/vpn", 7, 0),
            ("behind", "default/vpn", 6, 0),
            ("elsewhere", "default/other", 6, 0),
            ("silent", "default/vpn", 6, 600),
        ];
        let leases = Leases::listed("default", all.map(lease).into(), now);
        let late = |active| late_gateways(&leases, &network, active, 7, now);
        assert_eq!(late("applied"), ["behind"]);
        assert_eq!(late("silent"), ["behind", "silent"]);
        assert_eq!(late("unknown"), ["behind", "unknown"]);
    }
}
