//! The longest gap in clients' UDP traffic, with wgnode and with keepalived.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::client::Client;
use wgnode_lab::cluster::ControlPlane;
use wgnode_lab::cluster::pair::{Pair, SERVER};
use wgnode_lab::process;
use wgnode_lab::traffic::GapProbe;

use super::keepalived::Baseline;
use crate::bench::report::{Report, Spread};

const ROUNDS: usize = 3;

/// `clients` are those of the networks `floating` and `service`.
pub fn measure(
    plane: &ControlPlane,
    pair: &Pair<'_>,
    clients: [&[Client]; 2],
    report: &mut Report,
) -> Result<()> {
    let mut gaps: [Vec<f64>; 3] = Default::default();
    for round in 1..=ROUNDS {
        eprintln!("==> Unplugging the active gateways, round {round} of {ROUNDS}");
        let [holder, _] = pair.until_ready_to_fail("floating")?;
        process::run(&mut plane.wgnode(&format!("failover service --to {}", holder.name))?)?;
        let baseline = Baseline::start(plane, pair, clients[0].len())?;
        let probes = [start(clients[0])?, start(clients[1])?, start(&baseline.clients)?];
        pair.until_ready_to_fail("service")?;
        // The moment is random within keepalived's period, and so within ours.
        sleep(Duration::from_millis(fastrand::u64(2000..3000)));
        let master = baseline.master()?;
        pair.plug(holder, false).and(plane.plug(master, false))?;
        for (probes, gaps) in probes.into_iter().zip(&mut gaps) {
            gaps.push(longest(probes)?);
        }
        pair.plug(holder, true)?;
    }
    let [floating, service, baseline] = gaps;
    let meaning = "keepalived's longest UDP gap over ours";
    report.add(
        "failover_vs_keepalived",
        format!("{meaning}, with floating addresses"),
        Spread::of_ratios(&baseline, &floating),
    );
    report.add(
        "failover_service_vs_keepalived",
        format!("{meaning}, behind a Service"),
        Spread::of_ratios(&baseline, &service),
    );
    for (key, way, gaps) in [
        ("failover_gap_seconds", "with floating addresses", floating),
        ("failover_service_gap_seconds", "behind a Service", service),
        ("keepalived_gap_seconds", "with keepalived", baseline),
    ] {
        report.add(key, format!("The worst client's longest UDP gap, {way}"), Spread::of(gaps));
    }
    Ok(())
}

/// kube-proxy writes its rules at most once a second, so a slice that moves together with another may
/// wait that long. This measures a cluster whose only network is `service`.
pub fn measure_alone(pair: &Pair<'_>, clients: &[Client], report: &mut Report) -> Result<()> {
    eprintln!("==> Unplugging the gateway of the only network");
    let round = |_| {
        let ([holder, _], probes) = (pair.until_ready_to_fail("service")?, start(clients)?);
        sleep(Duration::from_millis(fastrand::u64(2000..3000)));
        pair.plug(holder, false)?;
        let gap = longest(probes);
        pair.plug(holder, true).and(gap)
    };
    let gaps = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let meaning = "The worst client's longest UDP gap, behind the only Service that moves";
    report.add("failover_one_service_gap_seconds", meaning, Spread::of(gaps));
    Ok(())
}

fn start(clients: &[Client]) -> Result<Vec<GapProbe>> {
    clients.iter().map(|client| GapProbe::start(client.host(), SERVER)).collect()
}

/// In seconds.
fn longest(probes: Vec<GapProbe>) -> Result<f64> {
    probes
        .into_iter()
        .try_fold(0f64, |longest, probe| Ok(longest.max(probe.finish()?.as_secs_f64())))
}
