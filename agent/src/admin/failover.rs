//! `wgnode failover`: a planned move. It only gives the network's Lease to a standby, and waits.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::{sleep, timeout};
use wgnode_api::{ObjectId, Problem, Wireguard};

use crate::kube::client::{self, Requests};
use crate::kube::clock::Now;
use crate::kube::gateways::GatewayHealth;
use crate::kube::leases::Leases;
use crate::kube::names::install_namespace;
use crate::kube::network_lease::Term;
use crate::kube::report::Floating;

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// The name of the Wireguard resource
    network: String,
    /// The Wireguard's namespace [default: that of the kubeconfig's context]
    #[arg(short, long)]
    namespace: Option<String>,
    /// The gateway to move it to [default: the standby with the fewest networks]
    #[arg(long, value_name = "NODE")]
    to: Option<String>,
}

/// Returns the line to print.
pub async fn run(options: Options) -> Result<String> {
    let requests = Requests(client::connect().await?);
    let namespace = options.namespace.as_deref().unwrap_or(requests.0.default_namespace());
    Problem::unless_name("the namespace", namespace)?;
    Problem::unless_name("the Wireguard", &options.network)?;
    let id = ObjectId::new(namespace, &options.network);
    let record = network(&requests, &id).await?.status.accepted;
    ensure!(
        !record.is_some_and(|record| record.active_active),
        "Wireguard {id} is ActiveActive, so every gateway has it"
    );

    let (leases, now) = read_leases(&requests).await?;
    let lease = leases.of_network(&id).with_context(|| {
        format!("Wireguard {id} has no Lease in {}: it has no gateway yet, or the controller is older than this command", install_namespace())
    })?;
    let from = &lease.term.holder;
    if options.to.as_ref() == Some(from) {
        return Ok(format!("Wireguard {id} is on {from} already\n"));
    }
    let to = choose(&leases, &id, from, options.to.as_deref(), now)
        .with_context(|| format!("cannot move Wireguard {id}"))?;
    let term = Term::after(Some(&lease.term), to, now.time);
    requests.merge::<Lease>(&leases.id_for(&id), lease.swap_to(&term)).await?;
    timeout(TIMEOUT, until_served(&requests, &id, to)).await.ok().with_context(|| {
        format!("Wireguard {id} is given to {to}, but that or the controller has not followed; see `wgnode doctor`")
    })??;
    Ok(format!("Wireguard {id} has moved from {from} to {to}\n"))
}

async fn network(requests: &Requests, id: &ObjectId) -> Result<Wireguard> {
    requests
        .get(id)
        .await?
        .with_context(|| format!("there is no Wireguard {id}; name its namespace with -n"))
}

async fn read_leases(requests: &Requests) -> Result<(Leases, Now)> {
    let (all, now) = (requests.list::<Lease>(&install_namespace()).await?, Now::read());
    Ok((Leases::listed(&install_namespace(), all, now), now))
}

fn choose<'a>(
    leases: &'a Leases,
    network: &ObjectId,
    holder: &str,
    wanted: Option<&str>,
    now: Now,
) -> Result<&'a str> {
    let objection = |gateway: &GatewayHealth| match gateway {
        _ if !gateway.is_alive(now.instant) => Some("its agent has stopped reporting"),
        _ if !gateway.serves(network) => Some("it does not serve the network"),
        _ if !leases
            .gateways
            .eligible(network, now.instant)
            .any(|one| one.node == gateway.node) =>
        {
            Some("it cannot hold the floating addresses")
        }
        _ if gateway.report.is_cordoned => Some("it is cordoned"),
        _ => None,
    };
    let load = |gateway: &&GatewayHealth| {
        gateway.report.networks.values().filter(|one| one.has_clients).count()
    };
    let standbys = || {
        leases.gateways.all().filter(|one| {
            one.node != holder
                && !one.report.networks.is_empty()
                && wanted.is_none_or(|node| node == one.node)
        })
    };
    if let Some(chosen) = standbys().filter(|gateway| objection(gateway).is_none()).min_by_key(load)
    {
        return Ok(&chosen.node);
    }
    match (standbys().find_map(|gateway| Some((&gateway.node, objection(gateway)?))), wanted) {
        (Some((node, cause)), _) => bail!("{node} cannot take it: {cause}"),
        (None, Some(node)) => bail!("{} is no gateway that serves it", Problem::quote(node)),
        (None, None) => bail!("{holder} is its only gateway"),
    }
}

async fn until_served(requests: &Requests, id: &ObjectId, node: &str) -> Result<()> {
    loop {
        let (leases, _) = read_leases(requests).await?;
        let holder = leases.of_network(id).map_or("", |lease| &lease.term.holder);
        ensure!(holder == node, "Wireguard {id} has gone on from {node} to {holder}");
        let served =
            leases.gateways.all().find(|one| one.node == node).and_then(|one| one.network(id));
        if served
            .is_some_and(|served| served.has_clients && served.floating != Some(Floating::Able))
            && network(requests, id).await?.status.gateway == node
        {
            return Ok(());
        }
        sleep(POLL).await;
    }
}
