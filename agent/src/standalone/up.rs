//! `wgnode up`: serves the manifests in the foreground, and follows their changes.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use wgnode_core::assemble::NetworkInput;
use wgnode_core::bounds::Bounds;
use wgnode_core::desired::device_name;

use super::files::Files;
use super::source::Source;
use crate::inspect::{self, Paths};
use crate::node::{self, Gateway};
use crate::signals::Stop;
use crate::telemetry::{self, Pass};

/// How often the files are checked. A change is read once two checks in a row agree, so that a file
/// is not read while it is being written.
const POLL_INTERVAL: Duration = Duration::from_millis(150);

pub async fn up(manifests: Vec<PathBuf>, paths: &Paths, options: node::Options) -> Result<()> {
    let mut stop = Stop::listen()?;
    let files = Files::read(manifests)?;
    if files.manifests().values().all(|manifest| manifest.wireguards.is_empty()) {
        bail!("the manifests hold no Wireguard; to remove what is running, use `wgnode down`");
    }
    node::require_privileges()?;

    let bounds = Bounds::from(&options.bounds);
    let mut gateway = Gateway::open(&paths.bpf_dir, options)?;
    let source = match start(files, paths, bounds, &mut gateway).await {
        Ok(started) => started,
        Err(error) => {
            // Devices from an earlier run keep serving. If there are none, a failed start also
            // removes the programs and maps that it loaded.
            if gateway.has_devices().await? {
                gateway.close().await
            } else {
                gateway.down().await?
            }
            return Err(error);
        }
    };
    let name = nix::sys::utsname::uname()?.nodename().to_string_lossy().into_owned();
    let _inspector = inspect::serve(paths, gateway.snapshots(), &name);
    telemetry::set_ready();
    announce("ready", &gateway);
    tokio::select! {
        () = stop.requested() => {}
        () = follow(source, &mut gateway) => {}
    }
    gateway.close().await;
    Ok(())
}

async fn start(
    files: Files,
    paths: &Paths,
    bounds: Bounds,
    gateway: &mut Gateway,
) -> Result<Source> {
    let mut source = Source::open(files, &paths.state_dir, bounds)?;
    resolve(&mut source, gateway).await?;
    gateway.apply().await?;
    if gateway.report().values().all(|network| network.implementation.is_none()) {
        bail!("no network could be served");
    }
    Ok(source)
}

async fn follow(mut source: Source, gateway: &mut Gateway) {
    let mut seen = source.files.snapshot();
    let mut polls = tokio::time::interval(POLL_INTERVAL);
    polls.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut is_stale, mut last_error) = (false, String::new());
    loop {
        tokio::select! {
            () = gateway.needs_resync() => {}
            _ = polls.tick() => {
                let before = std::mem::replace(&mut seen, source.files.snapshot());
                if before != seen || source.files.is_loaded(&seen) {
                    continue;
                }
                for error in source.files.load(seen.clone()) {
                    tracing::error!("{error}; what was last read from there stays in force");
                }
                is_stale = true;
            }
        }
        // If the state cannot be written, as on a full disk, the gateway keeps its last inputs, and
        // each later pass tries again.
        let (was_stale, started) = (is_stale, Instant::now());
        let mut resolve_error = None;
        if is_stale {
            resolve_error = resolve(&mut source, gateway).await.err();
            is_stale = resolve_error.is_some();
        }
        let applied = gateway.apply().await;
        let pass = if was_stale { Pass::Full } else { Pass::Check };
        telemetry::note_pass(pass, started, applied.is_ok() && !is_stale);
        if was_stale && !is_stale && applied.is_ok() {
            announce("reloaded", gateway);
        }
        let error =
            resolve_error.or(applied.err()).map(|error| format!("{error:#}")).unwrap_or_default();
        if !error.is_empty() && error != last_error {
            tracing::error!("{error}");
        }
        last_error = error;
    }
}

/// Resolves the files, and gives the result to the gateway for its next pass.
async fn resolve(source: &mut Source, gateway: &mut Gateway) -> Result<()> {
    gateway.set(source.resolve(node::main_address().await?)?);
    Ok(())
}

/// Prints the served networks on one line of standard output. Scripts wait for its first word.
fn announce(word: &str, gateway: &Gateway) {
    let networks: Vec<String> = (gateway.inputs().iter().flat_map(|inputs| &inputs.networks))
        .filter_map(|NetworkInput { wireguard, .. }| {
            let (id, port) = (wireguard.id(), wireguard.status.accepted.as_ref()?.listen_port);
            let (served, device) = (gateway.report().get(&id)?, device_name(&id));
            let (implementation, peers) =
                (served.implementation?, crate::text::count(served.peers, "peer"));
            Some(format!("{id} on {device} ({implementation} WireGuard), UDP port {port}, {peers}"))
        })
        .collect();
    let networks = if networks.is_empty() { "no network".to_owned() } else { networks.join("; ") };
    // A closed standard output must not stop the gateway.
    writeln!(std::io::stdout(), "{word}: {networks}").ok();
}
