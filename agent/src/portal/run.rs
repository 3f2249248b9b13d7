//! Starts the portal: its watches, its server, and the loop that enforces blocks.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Extension;
use futures::StreamExt;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use quick_cache::sync::Cache;
use tokio::net::TcpListener;
use tower::Layer;
use wgnode_api::WireguardPeer;

use super::cache;
use super::config::Config;
use super::cookies::Cookies;
use super::gateways::Gateways;
use super::limits::Limits;
use super::oidc::Provider;
use super::routes;
use super::state::Portal;
use crate::kube::client::{self, Requests};
use crate::kube::people::Edit;
use crate::signals::Stop;
use crate::{connections, telemetry};

const MOST_CONNECTIONS: usize = 1000;
/// It also ends an idle connection, and is longer than the time for which proxies keep one.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
const LONGEST_HEADER: usize = 64 << 10;
const UPKEEP_EVERY: Duration = Duration::from_secs(3);
/// An Ingress goes on sending requests for a moment after a pod is told to stop.
const DRAIN: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[group(id = "portal")]
pub struct Options {
    /// The settings: the provider, and which groups may use which network
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// A file with the OIDC client's secret; without it the portal is a public client
    #[arg(long, value_name = "FILE")]
    client_secret_file: Option<PathBuf>,
    /// A file with 32 random bytes or more, which sign the cookies; all replicas need the same
    #[arg(long, value_name = "FILE")]
    cookie_key_file: PathBuf,
    /// A file with a service account token for the audience wgnode-agent; without it there is no live data
    #[arg(long, value_name = "FILE")]
    agent_token_file: Option<PathBuf>,
    /// The address on which to serve the page, as plain HTTP for a proxy that ends TLS
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8080")]
    listen: telemetry::Listen,
}

pub async fn run(options: Options, install: String) -> Result<()> {
    let config = load(&options.config, Config::parse)?;
    let is_https = config.url.scheme() == "https";
    let cookies = load(&options.cookie_key_file, |key| Cookies::new(key.trim_ascii(), is_https))?;
    let text = |bytes: &[u8]| Ok(wgnode_api::manifest::decode(bytes)?.trim().to_owned());
    let secret = options.client_secret_file.map(|path| load(&path, text)).transpose()?;
    let address = options.listen.0.context("--listen needs an address")?;
    let portal = Arc::new(Portal {
        provider: Provider::new(&config, secret)?,
        requests: Requests(client::connect().await?),
        cache: <_>::default(),
        gateways: Gateways::new(options.agent_token_file),
        limits: Limits::new(),
        details: Cache::new(1024),
        config,
        install,
        cookies,
    });
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("listening on {address}"))?;
    let mut stop = Stop::listen()?;
    let stopped = async {
        stop.requested().await;
        tokio::time::sleep(DRAIN).await
    };
    tokio::select! {
        () = stopped => {}
        () = follow_cluster(&portal) => {}
        () = upkeep(&portal) => {}
        () = serve(listener, &portal) => {}
    }
    Ok(())
}

fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let read = || parse(&std::fs::read(path)?);
    read().with_context(|| path.display().to_string())
}

async fn serve(listener: TcpListener, portal: &Arc<Portal>) {
    let router = routes::router(portal);
    let serve = |stream, client: SocketAddr| {
        let service = TowerToHyperService::new(Extension(client).layer(router.clone()));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(LONGEST_HEADER)
            .serve_connection(TokioIo::new(stream), service);
        async { _ = connection.await }
    };
    connections::accept(listener, MOST_CONNECTIONS, serve).await
}

async fn follow_cluster(portal: &Portal) {
    let mut changes = cache::changes(&portal.requests, &portal.install);
    while let Some(change) = changes.next().await {
        let mut cache = portal.cache.write();
        let had_listed = cache.has_listed();
        cache.apply(change);
        if cache.has_listed() && !had_listed {
            tracing::info!("ready: serving {}", portal.config.url);
            telemetry::set_ready();
        }
    }
}

/// Revokes the devices of a person whose block was applied by hand, or whose revocation was cut short.
async fn upkeep(portal: &Portal) {
    let (editor, mut waiting) = (portal.editor("block"), Vec::new());
    loop {
        tokio::time::sleep(UPKEEP_EVERY).await;
        portal.limits.prune();
        let blocked = |cache: &cache::PortalCache| -> Vec<_> {
            cache
                .blocked_devices(&portal.config)
                .map(|device| (device.id.clone(), device.owner.clone()))
                .collect()
        };
        let blocked = blocked(&portal.cache.read());
        // A device waits one round, so that whoever made the block revokes it under their own name.
        let before = std::mem::replace(&mut waiting, blocked.clone());
        for (id, owner) in blocked.into_iter().filter(|device| before.contains(device)) {
            let revoke = |peer: &WireguardPeer| {
                Ok(Edit::revoke(peer, "revoked, since its owner is blocked")
                    .filter(|_| peer.spec.owner == owner))
            };
            if let Err(error) = editor.edit(&id, revoke).await {
                tracing::warn!("cannot revoke a blocked person's device: {error:#}");
            }
        }
    }
}
