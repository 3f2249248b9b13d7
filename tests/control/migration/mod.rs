//! `wgnode migrate`, starting from the objects that wireguard-operator creates.

mod checks;
mod old;
mod rollback;
mod takeover;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use self::old::Old;
use crate::site::*;

const STAGE: &str = "vpn.wireguard-operator.io/migration";

fn office(site: &Site) -> Result<Old<'_>> {
    let spec = json!({"peerCIDR": "10.8.0.0/24", "mtu": "1380"});
    Old::create(site.objects("default"), "office", spec, &["ann", "bob"])
}

/// Every object that a migration could touch.
fn everything(objects: Objects) -> Result<Vec<Value>> {
    let kinds = [
        NETWORK,
        PEER,
        "Secret",
        "Service",
        "Endpoints",
        "EndpointSlice",
        "ConfigMap",
        "Deployment",
    ];
    Ok(kinds.map(|kind| objects.list(kind)).into_iter().collect::<Result<Vec<_>>>()?.concat())
}

fn slices(old: &Old) -> Result<Vec<String>> {
    let all = old.objects.list("EndpointSlice")?;
    let names = all.iter().map(|slice| text(&slice["metadata"]["name"]).to_owned());
    Ok(names.filter(|name| name.starts_with(old.name)).collect())
}

/// Checks that the configs and the Service's address are unchanged, that nothing leads to the old pod,
/// and that each old config connects.
fn check_migrated(site: &Site, old: &Old) -> Result<()> {
    let Old { objects, name, configs, .. } = old;
    let network = objects.until_ready(NETWORK, name)?;
    ensure!(network["metadata"]["annotations"][STAGE].is_null(), "the stage is still set");
    ensure!(objects.secret(&format!("{name}-peer-configs"))? == *configs, "a config has changed");
    let mut service = objects.get("Service", &format!("{name}-svc"))?;
    ensure!(service["spec"]["selector"].is_null(), "the Service has a selector");
    service["spec"]["selector"] = old.service["spec"]["selector"].clone();
    for part in ["/metadata/uid", "/spec", "/status"] {
        ensure!(service.pointer(part) == old.service.pointer(part), "the Service's {part} changed");
    }
    ensure!(slices(old)? == [format!("{name}-svc-ipv4")], "the slices are {:?}", slices(old));
    for (kind, suffix) in [("Endpoints", "svc"), ("Deployment", "dep")] {
        ensure!(objects.find(kind, &format!("{name}-{suffix}"))?.is_none(), "the {kind} is there");
    }
    let secret = objects.get("Secret", name)?;
    ensure!(secret["metadata"]["ownerReferences"].is_null(), "the server key has an owner");
    for (peer, config) in configs {
        let peer = objects.until_ready(PEER, peer)?;
        ensure!(
            peer["metadata"]["ownerReferences"].is_null() && !holds(&peer, "ConfigOutdated"),
            "{peer}"
        );
        ensure!(site.client_of(*objects, name, config)?.pings(SERVER), "an old config fails");
    }
    Ok(())
}
