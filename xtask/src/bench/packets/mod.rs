//! What packets cost a gateway, without encryption.

mod background;
mod devices;
pub mod flowtable;
mod frames;
mod gateway;
mod load;
mod measure;
pub mod million;
mod open_flows;
mod profile;
mod replay;
mod results;
mod rig;
mod script;
mod short_flows;
mod tables;

use anyhow::Result;
use clap::ValueEnum;

use self::rig::Rig;
use super::report::Report;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// 64 busy flows, on every path
    Busy,
    /// The same for IPv6, large packets, a ClusterIP and two cores
    Variants,
    /// New flows, with three rules and with 100
    New,
    /// A mix of TCP connections and DNS queries
    Mixed,
    /// New flows under 1,000 policies
    Policy,
    /// The mix with `flowLog`
    FlowLog,
    /// 100,000 flows, and a pod beside them
    Many,
}

pub fn run(scenarios: &[Scenario], rounds: usize, report: &mut Report) -> Result<()> {
    eprintln!("==> Building the gateways");
    let rig = Rig::build()?;
    let is_chosen = |scenario: &&Scenario| scenarios.is_empty() || scenarios.contains(scenario);
    Scenario::value_variants().iter().filter(is_chosen).try_for_each(|scenario| match scenario {
        Scenario::Busy => open_flows::main_figures(&rig, rounds, report),
        Scenario::Variants => open_flows::variants(&rig, rounds, report),
        Scenario::New => short_flows::new_flows(&rig, report),
        Scenario::Mixed => short_flows::mixed(&rig, report),
        Scenario::Policy => short_flows::policies(&rig, report),
        Scenario::FlowLog => short_flows::flow_log(&rig, report),
        Scenario::Many => open_flows::many_flows(&rig, rounds, report),
    })
}
