//! `cargo xtask bench`: measures wgnode and its baselines in the same run. docs/performance.md
//! describes the method.

mod chart;
mod dns;
mod failover;
mod instructions;
mod memory;
mod packets;
mod procfs;
mod report;
mod rules;
mod scale;
mod tunnel;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use wgnode_lab::tools;
use wgnode_lab::vm::Kernel;

use self::report::Report;
use crate::{cargo, privileged};

#[derive(clap::Args)]
pub struct Args {
    /// The parts to run [default: all]
    #[arg(value_name = "PART")]
    parts: Vec<Part>,
    /// How many rounds the `packets` part measures
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The scenarios that the `packets` part measures [default: all]
    #[arg(long, value_name = "SCENARIO", value_delimiter = ',')]
    only: Vec<packets::Scenario>,
    /// How long the `failover` part keeps every core busy while nothing is broken
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(0..=60))]
    busy_minutes: u32,
    /// Draw the cost of a packet into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// The format of the results
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
    /// Run the guest's side of the `instructions` part
    #[arg(long, hide = true)]
    in_guest: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The cost of a packet, without encryption
    Packets,
    /// The memory for 10 peers, and for a million flows
    Memory,
    /// iperf3 through a real tunnel, and the speed limits
    Tunnel,
    /// Cached DNS lookups, beside dnsmasq
    Dns,
    /// Instruction counts with the kernel's WireGuard, beside the nftables flowtable
    Instructions,
    /// 10,000 peers on a real API server: changes, memory and start-up
    Scale,
    /// The gap when a gateway is unplugged, beside keepalived
    Failover,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
}

pub fn run(args: &Args) -> Result<()> {
    if args.in_guest {
        return instructions::in_guest();
    }
    let parts = if args.parts.is_empty() { Part::value_variants() } else { &args.parts };
    let build = || {
        for part in parts {
            match part {
                Part::Packets | Part::Memory => {}
                Part::Tunnel => tools::ensure([&tools::IPERF])?,
                Part::Dns => tools::ensure([&tools::DNSMASQ])?,
                Part::Instructions => tools::ensure(Kernel::V6_12.tools())?,
                Part::Scale => tools::ensure(Kernel::V6_12.tools().chain(tools::CONTROL_PLANE))?,
                Part::Failover => {
                    tools::ensure(tools::CONTROL_PLANE.iter().chain([&tools::KEEPALIVED]))?
                }
            }
        }
        cargo::release_binary()
    };
    privileged::after_build(build, || {
        let mut report = Report::default();
        for part in parts {
            match part {
                Part::Packets => packets::run(&args.only, args.rounds as usize, &mut report)?,
                Part::Memory => memory::run(&mut report)?,
                Part::Tunnel => tunnel::run(&mut report)?,
                Part::Dns => dns::run(&mut report)?,
                Part::Instructions => instructions::run(&mut report)?,
                Part::Scale => scale::run(&mut report)?,
                Part::Failover => failover::run(args.busy_minutes, &mut report)?,
            }
        }
        match args.output {
            Format::Table => print!("{}", report.table()),
            Format::Json => println!("{:#}", report.json()),
        }
        if let Some(file) = &args.chart {
            std::fs::write(file, chart::draw(&report.paths))?;
        }
        ensure!(
            report.value("direct_vs_masquerade").is_none_or(|ratio| ratio > 1.0),
            "the direct path is not cheaper than netfilter's masquerade"
        );
        Ok(())
    })
}
