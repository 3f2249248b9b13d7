//! `wgnode up`: serves the manifests in the foreground, and follows their changes.

use std::collections::HashSet;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use wgnode_core::Host;
use wgnode_core::bounds::Bounds;
use wgnode_core::desired::device_name;
use wgnode_core::resolve::Environment;

use super::files::Files;
use super::resolver::{Finding, resolve_all};
use super::state::{State, StateDir};
use crate::inspect::{self, Paths};
use crate::node::{self, Desired, Gateway};
use crate::signals::Stop;
use crate::telemetry::{self, Pass};

/// A change is read once the files have been still for this long, so not while they are written.
const LOOK_EVERY: Duration = Duration::from_millis(150);

/// The files and the state folder, which together say what is desired.
struct Source {
    files: Files,
    dir: StateDir,
    state: State,
    bounds: Bounds,
    reported: HashSet<Finding>,
}

pub async fn up(paths: Vec<PathBuf>, places: &Paths, options: node::Options) -> Result<()> {
    let mut stop = Stop::listen()?;
    let files = Files::read(paths)?;
    if files.manifests().values().all(|manifest| manifest.wireguards.is_empty()) {
        bail!("the manifests hold no Wireguard; to remove what is running, use `wgnode down`");
    }
    node::require_privileges()?;

    let bounds = Bounds::from(&options.bounds);
    let mut gateway = Gateway::open(&places.bpf_dir, options)?;
    let source = match start(files, places, bounds, &mut gateway).await {
        Ok(started) => started,
        Err(error) => {
            // What an earlier run left goes on serving. Else nothing is left behind.
            if gateway.has_devices().await? {
                gateway.close().await
            } else {
                gateway.down().await?
            }
            return Err(error);
        }
    };
    let name = nix::sys::utsname::uname()?.nodename().to_string_lossy().into_owned();
    let _inspector = inspect::serve(places, gateway.snapshots(), &name);
    telemetry::set_ready();
    announce("ready", &gateway);
    tokio::select! {
        () = stop.asked() => {}
        () = follow(source, &mut gateway) => {}
    }
    gateway.close().await;
    Ok(())
}

async fn start(
    files: Files,
    places: &Paths,
    bounds: Bounds,
    gateway: &mut Gateway,
) -> Result<Source> {
    let dir = StateDir::open(&places.state_dir)?;
    let state = State::read(&places.state_dir)?.unwrap_or_default();
    let mut source = Source { files, dir, state, bounds, reported: HashSet::new() };
    gateway.set(source.resolve().await?);
    gateway.apply().await?;
    if gateway.report().values().all(|network| network.implementation.is_none()) {
        bail!("no network could be served");
    }
    Ok(source)
}

async fn follow(mut source: Source, gateway: &mut Gateway) {
    let mut seen = source.files.snapshot();
    let mut looks = tokio::time::interval(LOOK_EVERY);
    looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut is_stale, mut last_error) = (false, String::new());
    loop {
        tokio::select! {
            () = gateway.needs_resync() => {}
            _ = looks.tick() => {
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
        // If the state cannot be stored, as on a full disk, the old stays in force until it can.
        let (was_stale, started) = (is_stale, Instant::now());
        let mut resolve_error = None;
        if is_stale {
            resolve_error = source.resolve().await.map(|desired| gateway.set(desired)).err();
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

impl Source {
    /// No key reaches a device or a config before it is on the disk.
    async fn resolve(&mut self) -> Result<Desired> {
        let mut state = self.state.clone();
        let endpoint_host = node::main_address().await?.map(Host::Address);
        let around =
            Environment { endpoint_host, bounds: self.bounds.clone(), ..Environment::default() };
        let resolved = resolve_all(self.files.manifests(), &mut state, &around)?;
        if state != self.state {
            self.dir.write(&mut state)?;
        }
        self.state = state;
        for finding in resolved.findings.iter().filter(|finding| !self.reported.contains(finding)) {
            match finding.is_error {
                true => tracing::error!("{finding}"),
                false => tracing::warn!("{finding}"),
            }
        }
        self.reported = resolved.findings.into_iter().collect();
        Ok(resolved.desired)
    }
}

/// One line on standard output, for people and for scripts that wait for it.
fn announce(word: &str, gateway: &Gateway) {
    let networks: Vec<String> = (gateway.desired().iter().flat_map(|desired| &desired.networks))
        .filter_map(|network| {
            let served = gateway.report().get(&network.id)?;
            let (id, device, port) = (&network.id, device_name(&network.id), network.listen_port());
            let (implementation, peers) =
                (served.implementation?, crate::text::count(served.peers, "peer"));
            Some(format!("{id} on {device} ({implementation} WireGuard), UDP port {port}, {peers}"))
        })
        .collect();
    let networks = if networks.is_empty() { "no network".to_owned() } else { networks.join("; ") };
    // A reader that has gone away is no reason to stop serving.
    writeln!(std::io::stdout(), "{word}: {networks}").ok();
}
