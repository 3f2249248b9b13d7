//! Process-wide state for the probes and metrics: readiness, and the duration and errors of reconciles.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntGaugeVec, Opts, Registry, Result};

static IS_READY: AtomicBool = AtomicBool::new(false);
static PASSES: LazyLock<Option<(HistogramVec, IntCounter)>> = LazyLock::new(|| {
    let help = "Time from a change or a drift check until its reconcile has ended.";
    let buckets = prometheus::exponential_buckets(0.000_25, 4.0, 10).ok()?;
    let times = HistogramVec::new(
        HistogramOpts::new("wgnode_reconcile_duration_seconds", help).buckets(buckets),
        &["kind"],
    );
    times.ok().zip(IntCounter::new("wgnode_reconcile_errors_total", "Reconciles that failed.").ok())
});

/// Each network and whether it is ready. Empty unless this process is the leading controller.
static NETWORKS: Mutex<Vec<(String, bool)>> = Mutex::new(Vec::new());

/// The kind of a reconcile pass, which is the `kind` label of its duration.
#[derive(Clone, Copy)]
pub enum Pass {
    /// A gateway applies changes to some peers.
    Peers,
    /// A gateway applies any other change.
    Full,
    /// A gateway compares the kernel with the desired state, and repairs any drift.
    Check,
    /// The controller reconciles a network.
    Network,
    /// The controller chooses a network's gateway, and writes its slices.
    Failover,
}

/// Records a finished pass. `cargo xtask bench` parses the fields of its log line.
pub fn note_pass(pass: Pass, started: Instant, has_succeeded: bool) {
    let kind = match pass {
        Pass::Peers => "peers",
        Pass::Full => "full",
        Pass::Check => "check",
        Pass::Network => "network",
        Pass::Failover => "failover",
    };
    tracing::debug!(kind, microseconds = started.elapsed().as_micros(), "reconciled");
    if let Some((times, errors)) = &*PASSES {
        times.with_label_values(&[kind]).observe(started.elapsed().as_secs_f64());
        errors.inc_by((!has_succeeded).into());
    }
}

/// Replaces the series of `wgnode_network_ready`.
pub fn note_networks(networks: Vec<(String, bool)>) {
    *NETWORKS.lock() = networks;
}

/// Makes `/readyz` succeed from now on.
pub fn set_ready() {
    IS_READY.store(true, Ordering::Relaxed);
}

pub(super) fn is_ready() -> bool {
    IS_READY.load(Ordering::Relaxed)
}

pub(super) fn register(registry: &Registry) -> Result<()> {
    let build = IntGaugeVec::new(
        Opts::new("wgnode_build_info", "Always 1. The label has wgnode's version."),
        &["version"],
    )?;
    build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
    registry.register(Box::new(build))?;
    let help = "1 if the network's status is ready. Only the leading controller exports it.";
    let ready = IntGaugeVec::new(Opts::new("wgnode_network_ready", help), &["network"])?;
    for (network, is_ready) in NETWORKS.lock().iter() {
        ready.with_label_values(&[network]).set((*is_ready).into());
    }
    registry.register(Box::new(ready))?;
    let Some((times, errors)) = PASSES.clone() else { return Ok(()) };
    registry.register(Box::new(times))?;
    registry.register(Box::new(errors))
}
