//! Takeovers on a machine that is only busy.

use std::num::NonZero;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use wgnode_lab::client::Client;
use wgnode_lab::cluster::pair::{Pair, SERVER};
use wgnode_lab::traffic::GapProbe;

use crate::bench::report::Report;

const THREADS_PER_CORE: usize = 2;

pub fn measure(pair: &Pair<'_>, client: &Client, minutes: u32, report: &mut Report) -> Result<()> {
    eprintln!("==> Keeping every core busy for {minutes} minutes");
    let (is_done, cores) =
        (AtomicBool::new(false), thread::available_parallelism().map_or(2, NonZero::get));
    thread::scope(|scope| {
        for _ in 0..THREADS_PER_CORE * cores {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let result = while_busy(pair, client, minutes, report);
        is_done.store(true, Relaxed);
        result
    })
}

fn while_busy(pair: &Pair<'_>, client: &Client, minutes: u32, report: &mut Report) -> Result<()> {
    let transitions = || -> Result<u64> {
        let of = |network| {
            pair.lease(network)?["spec"]["leaseTransitions"]
                .as_u64()
                .context("the Lease has no count")
        };
        Ok(of("floating")? + of("service")?)
    };
    pair.until_ready_to_fail("floating").and(pair.until_ready_to_fail("service"))?;
    let before = transitions()?;
    thread::sleep(Duration::from_secs(60) * minutes);
    let meaning = format!("Takeovers in {minutes} minutes with every core busy and nothing broken");
    report.add("failover_false", meaning, (transitions()? - before) as f64);

    let ([holder, standby], probe) =
        (pair.until_ready_to_fail("floating")?, GapProbe::start(client.host(), SERVER)?);
    let takeovers =
        || anyhow::Ok(standby.json("status")?["gateways"][0]["failover"]["takeovers"].as_u64());
    let before = takeovers()?;
    pair.plug(holder, false)?;
    let gap = probe.finish()?;
    ensure!(takeovers()? > before, "the standby has not caught a real failure on a busy machine");
    report.add(
        "failover_busy_gap_seconds",
        "The UDP gap of a real failure after that",
        gap.as_secs_f64(),
    );
    pair.plug(holder, true)
}
