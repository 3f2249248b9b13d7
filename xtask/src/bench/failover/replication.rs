//! What replication costs for each new flow.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use wgnode_lab::client::Client;
use wgnode_lab::cluster::pair::{Gateway, Pair, SERVER};
use wgnode_lab::traffic::{self, ECHO};

use crate::bench::report::{Report, Spread};

/// All rounds together stay within one peer's ports towards a destination.
const ROUNDS: usize = 5;
const FLOWS: u32 = 1000;

/// The first client's network has a masquerade address, so its flows are replicated. The second's has none.
pub fn measure(pair: &Pair<'_>, clients: [&Client; 2], report: &mut Report) -> Result<()> {
    eprintln!("==> Opening flows with and without replication");
    let gateways = [pair.until_ready_to_fail("floating")?, pair.until_ready_to_fail("service")?];
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        with.push(microseconds(clients[0], gateways[0])?);
        without.push(microseconds(clients[1], gateways[1])?);
    }
    let rounds = || with.iter().zip(&without);
    for (side, name) in ["holder", "standby"].into_iter().enumerate() {
        let extra = Spread::of(rounds().map(|(with, without)| with[side] - without[side]));
        report.add(
            format!("replication_{name}_us"),
            format!("The {name}'s extra CPU time for a new flow, in microseconds"),
            extra,
        );
    }
    let ratio = Spread::of(rounds().map(|(with, without)| with[0] / without[0]));
    report.add(
        "replication_cost",
        "The active agent's CPU time for a new flow with replication over that without",
        ratio,
    );
    Ok(())
}

/// Each agent's CPU time for a flow of one datagram and its answer.
fn microseconds(client: &Client, gateways: [&Gateway; 2]) -> Result<[f64; 2]> {
    let read = || {
        let time = |gateway: &Gateway| {
            anyhow::Ok(Duration::from(
                clock_getcpuclockid(Pid::from_raw(gateway.agent.pid().try_into()?))?.now()?,
            ))
        };
        anyhow::Ok([time(gateways[0])?, time(gateways[1])?])
    };
    let before = read()?;
    for _ in 0..FLOWS {
        traffic::exchange(&traffic::udp(client.host(), 0, (SERVER, ECHO))?, b"new")?;
    }
    sleep(Duration::from_millis(100));
    let after = read()?;
    Ok([0, 1].map(|side| ((after[side] - before[side]) / FLOWS).as_secs_f64() * 1e6))
}
