//! `wgnode up`: serves the manifests in the foreground, and follows their changes.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use wgnode_core::assemble::NetworkInput;
use wgnode_core::bounds::Bounds;
use wgnode_core::desired::device_name;

use super::files::Files;
use super::origins::Origins;
use super::source::Source;
use super::state::State;
use crate::history::History;
use crate::inspect::{self, Paths};
use crate::node::{self, Gateway};
use crate::signals::Stop;
use crate::telemetry::{self, Pass, Watchdog};

/// How often the files are checked.
const POLL_INTERVAL: Duration = Duration::from_millis(150);

pub async fn up(manifests: Vec<PathBuf>, paths: &Paths, options: node::Options) -> Result<()> {
    let mut stop = Stop::listen()?;
    let (files, mut errors) = Files::open(manifests);
    errors.extend(Origins::open(&paths.state_dir).value.emptied_secrets(&files));
    if errors.is_empty()
        && files.manifests().values().all(|manifest| manifest.wireguards.is_empty())
    {
        errors.push(
            "the manifests hold no Wireguard; to remove what is running, use `wgnode down`"
                .to_owned(),
        );
    }
    if !errors.is_empty() {
        if let Err(error) = revoke_before_exit(files, paths, options).await {
            tracing::warn!("{error:#}; the tunnels of an earlier run stay as they are");
        }
        bail!(errors.join("\n"));
    }
    node::require_privileges()?;

    let bounds = Bounds::from(&options.bounds);
    let mut gateway = open(paths, options)?;
    let source = match start(files, paths, bounds, &mut gateway).await {
        Ok(started) => started,
        Err(error) => {
            // Devices from an earlier run keep serving. If there are none, a failed start also
            // removes the programs and maps that it loaded.
            if !node::device_names()?.is_empty() {
                gateway.close().await
            } else {
                gateway.down().await?
            }
            return Err(error);
        }
    };
    let _inspector = inspect::serve(paths, gateway.snapshots(), &host_name()?, None, None);
    telemetry::set_ready();
    announce("ready", &gateway);
    gateway.history().start_printing();
    tokio::select! {
        () = stop.requested() => {}
        () = follow(source, &mut gateway) => {}
    }
    gateway.close().await;
    Ok(())
}

fn open(paths: &Paths, options: node::Options) -> Result<Gateway> {
    let history = History::open(&paths.state_dir, &host_name()?, options.history_mib)?;
    Gateway::open(&paths.bpf_dir, options, history)
}

fn host_name() -> Result<String> {
    Ok(nix::sys::utsname::uname()?.nodename().to_string_lossy().into_owned())
}

/// The kernel may still serve an earlier run's peers. What the readable files take away must not wait
/// until the others are mended.
async fn revoke_before_exit(files: Files, paths: &Paths, options: node::Options) -> Result<()> {
    if !State::exists(&paths.state_dir)
        || node::require_privileges().is_err()
        || node::device_names()?.is_empty()
    {
        return Ok(());
    }
    let source = Source::open(files, &paths.state_dir, Bounds::from(&options.bounds))?;
    let ((inputs, spared), mut gateway) = (source.partial_inputs(), open(paths, options)?);
    let revoked =
        gateway.revoke_only(&inputs, |network, key| spared.contains(&(network.clone(), key))).await;
    gateway.close().await;
    revoked
}

async fn start(
    files: Files,
    paths: &Paths,
    bounds: Bounds,
    gateway: &mut Gateway,
) -> Result<Source> {
    let mut source = Source::open(files, &paths.state_dir, bounds)?;
    let resolved = source.resolve(node::main_address()?)?;
    let devices = node::device_names()?;
    for network in
        source.networks_with_first_keys().filter(|_| gateway.was_running() || !devices.is_empty())
    {
        let (device, folder) = (device_name(network), paths.state_dir.display());
        let lost =
            format!("Wireguard {network}: {folder} has no state, though wgnode has run here");
        ensure!(
            !devices.contains(&device),
            "{lost}, and {device} still has the server key: restore state.json, or run `wgnode down` \
             to start with new keys"
        );
        tracing::warn!("{lost}; its keys are new, so every client needs a new config");
    }
    let stored = source.store();
    gateway.set(source.servable(resolved));
    gateway.apply().await?;
    if gateway.report().values().all(|network| network.implementation.is_none()) {
        stored?;
        bail!("no network could be served");
    }
    source.remember();
    Ok(source)
}

async fn follow(mut source: Source, gateway: &mut Gateway) {
    let mut polls = tokio::time::interval(POLL_INTERVAL);
    polls.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut is_stale, mut last_error) = (!source.is_stored(), String::new());
    let (watchdog, mut has_applied) = (Watchdog::for_passes(), true);
    loop {
        let is_poll = tokio::select! {
            () = gateway.needs_resync() => false,
            _ = polls.tick() => true,
        };
        watchdog.start();
        if is_poll {
            let Some(errors) = source.files.poll() else {
                watchdog.finish(has_applied);
                continue;
            };
            for error in errors {
                tracing::error!("{error}; what was last read from there stays in force");
            }
            is_stale = true;
        }
        // While the state cannot be written, as on a full disk, each pass tries again.
        let (was_stale, started) = (is_stale, Instant::now());
        let stored = if is_stale { reload(&mut source, gateway).await } else { source.store() };
        is_stale &= stored.is_err();
        let applied = gateway.apply().await;
        has_applied = applied.is_ok();
        watchdog.finish(has_applied);
        source.remember();
        let pass = if was_stale { Pass::Full } else { Pass::Check };
        telemetry::note_pass(pass, started, applied.is_ok() && stored.is_ok());
        if was_stale && !is_stale && applied.is_ok() {
            announce("reloaded", gateway);
        }
        let error = stored.and(applied).err().map(|error| format!("{error:#}")).unwrap_or_default();
        if !error.is_empty() && error != last_error {
            tracing::error!("{error}");
        }
        last_error = error;
    }
}

/// Resolves the files, and gives the result to the gateway for its next pass.
async fn reload(source: &mut Source, gateway: &mut Gateway) -> Result<()> {
    let resolved = source.resolve(node::main_address()?)?;
    let stored = source.store();
    gateway.set(source.servable(resolved));
    stored.map_err(|error| anyhow!("{error:#}; access is taken away, and new access waits"))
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
