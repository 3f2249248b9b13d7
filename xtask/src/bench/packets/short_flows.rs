//! The figures of flows that open and close.

use std::cell::RefCell;

use anyhow::Result;

use super::gateway::{Gateway, Path};
use super::measure::Schedule;
use super::replay::Replay;
use super::results::Results;
use super::rig::{PEERS, Rig};
use super::script::{self, CONNECTION_TURNS, Packets};
use super::tables;
use crate::bench::report::{Report, Spread};

/// A turn's requests must fit the uplink's queue. All turns together fill under half of the flow table.
const NEW_FLOWS_IN_TURN: usize = 400;
const NEW_FLOWS: Schedule = Schedule { warm_up: 10, rounds: 15, turns_in_round: 10 };
const MIXED: Schedule =
    Schedule { warm_up: CONNECTION_TURNS, rounds: 15, turns_in_round: CONNECTION_TURNS / 15 };

pub fn new_flows(rig: &Rig, report: &mut Report) -> Result<()> {
    eprintln!("==> New flows");
    let script = |turn| script::new_flows(turn, NEW_FLOWS_IN_TURN, PEERS, 9004);
    let [iptables, nftables, ours] = replay(rig, &rig.compared(), &script, NEW_FLOWS)?.costs();
    let rates = Spread::of(ours.net.iter().map(|cost| 1e9 / cost));
    report.add("new_flows_per_second", "New flows a second on one core", rates);
    let meaning =
        "The faster masquerade's cost over ours, for a new flow, its reply and its removal";
    iptables.faster(&nftables).report_over(&ours, "new_flows_vs_masquerade", meaning, report);
    ours.report_beside(iptables.faster(&nftables), "new_flows", report);

    let with_rules = &Gateway::build(Path::WgnodeWithRules, 1000)?;
    let script = |turn| script::new_flows(turn, NEW_FLOWS_IN_TURN, with_rules.peers, 9005);
    let [three, hundred] = replay(rig, &[&rig.wgnode, with_rules], &script, NEW_FLOWS)?.costs();
    let meaning = "A new flow's cost with 100 rules for each of 1,000 peers, over that with three";
    hundred.report_over(&three, "packet_cost_100_rules_vs_3", meaning, report);
    Ok(())
}

pub fn mixed(rig: &Rig, report: &mut Report) -> Result<()> {
    eprintln!("==> A mix of TCP connections and DNS queries");
    let measure = || replay(rig, &rig.compared(), &|turn| script::mixed(turn, PEERS), MIXED);
    let (results, direct_percent) = tables::direct_percent(&rig.wgnode, measure)?;
    let [iptables, nftables, ours] = results.costs();
    let meaning = "The faster masquerade's cost over ours, for a campus's mix of TCP and DNS flows";
    iptables.faster(&nftables).report_over(&ours, "mixed_vs_masquerade", meaning, report);
    ours.report_beside(iptables.faster(&nftables), "mixed", report);
    report.add(
        "mixed_direct_percent",
        "The share of the mix's packets that went direct",
        direct_percent,
    );
    Ok(())
}

/// No two flows in a row share a destination, so the cache of verdicts never has one.
pub fn policies(rig: &Rig, report: &mut Report) -> Result<()> {
    eprintln!("==> New flows under 1,000 policies");
    let build = |path| Gateway::build(path, 1000);
    let (one, teams) = (build(Path::WgnodeWithTeams(1))?, build(Path::WgnodeWithTeams(1000))?);
    let shared = build(Path::WgnodeWithPolicies(1000))?;
    let script = |turn| script::new_flows(turn, NEW_FLOWS_IN_TURN, one.peers, 9006);
    let [one, teams, shared] = replay(rig, &[&one, &teams, &shared], &script, NEW_FLOWS)?.costs();
    let [teams, shared] = [teams, shared].map(|costs| Spread::of_ratios(&costs.net, &one.net));
    report.add(
        "policy_cost_teams",
        "A new flow's cost with a policy for each of 1,000 peers, over that with one for all",
        teams,
    );
    report.add(
        "policy_cost_shared",
        "The same, where each of 1,000 policies selects every peer",
        shared,
    );
    let worse = if teams.median() > shared.median() { teams } else { shared };
    report.add("policy_cost_1000_vs_1", "The worse of those two", worse);
    Ok(())
}

pub fn flow_log(rig: &Rig, report: &mut Report) -> Result<()> {
    eprintln!("==> The mix with flowLog");
    // Both gateways are new, so that their tables have grown alike.
    let (plain, logging) =
        (Gateway::build(Path::Wgnode, PEERS)?, Gateway::build(Path::WgnodeWithFlowLog, PEERS)?);
    let [without, with] =
        replay(rig, &[&plain, &logging], &|turn| script::mixed(turn, PEERS), MIXED)?.costs();
    with.report_over(
        &without,
        "flow_log_cost",
        "The mix's cost with flowLog over that without, with every record written",
        report,
    );
    let more = Spread::of(with.net.iter().zip(&without.net).map(|(with, without)| with - without));
    report.add("flow_log_ns", "What flowLog adds to two packets", more);
    let meaning = "The part of that which the agent and the kernel's threads took";
    report.add("flow_log_background_ns", meaning, with.background - without.background);
    Ok(())
}

/// Measures the script on empty tables. The costs include the removal of its flows.
fn replay(
    rig: &Rig,
    gateways: &[&Gateway],
    script: &dyn Fn(usize) -> Packets,
    schedule: Schedule,
) -> Result<Results> {
    // The gateways take the same turn one after another, so its packets are worked out once.
    let last = RefCell::new((usize::MAX, Packets::default()));
    let script = &|turn| {
        let mut last = last.borrow_mut();
        if last.0 != turn {
            *last = (turn, script(turn));
        }
        last.1.clone()
    };
    let mut replays = vec![Replay::new(&rig.forwarding, script)?];
    for gateway in gateways {
        tables::remove_flows(gateway)?;
        replays.push(Replay::new(gateway, script)?);
    }
    let mut results = Results::of(&mut replays, schedule)?;
    for ((gateway, replay), samples) in gateways.iter().zip(&replays[1..]).zip(&mut results.0[1..])
    {
        let removal =
            tables::write_logged_flows(gateway, replay.flows())? + tables::remove_flows(gateway)?;
        let removal = removal.as_nanos() as f64 / (replay.packets as f64 / 2.0);
        samples.iter_mut().for_each(|sample| sample.background += removal);
    }
    Ok(results)
}
