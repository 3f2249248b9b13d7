//! Compares wgnode with the fastest baseline, the nftables flowtable. Only the emulated kernel has
//! both that and WireGuard. Time under emulation is meaningless, so the guest's clock is set to
//! count instructions.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use wgnode_lab::manifest::peer;
use wgnode_lab::paths;
use wgnode_lab::plain::PlainTunnel;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{ECHO, udp};
use wgnode_lab::vm::{Kernel, Machine};

use super::packets::flowtable;
use super::report::{Report, Spread};
use super::rules::{self, LIMITS, POLICY};
use crate::privileged;

const ROUNDS: usize = 9;
const EXCHANGES: u32 = 200;

pub fn run(report: &mut Report) -> Result<()> {
    eprintln!("==> Counting instructions in an emulated kernel");
    let vm = Machine { cpus: 1, counts_instructions: true, ..Machine::new(Kernel::V6_12) }
        .boot_for_benchmark()?;
    let script = format!(
        "PATH=$PATH:/usr/sbin:/sbin WGNODE_BIN='{}' '{}' bench --in-guest",
        paths::wgnode()?.display(),
        privileged::executable()?.display()
    );
    let printed = vm.run(&script, Duration::from_secs(900))?;
    let [masquerade, flowtable, ours, flowtable_alone, direct]: [Vec<f64>; 5] =
        serde_json::from_str(&printed).context("cannot parse the guest's instruction counts")?;
    let meaning = "Instructions for a 64-byte datagram and its echo through wgnode: client, gateway and server, with encryption";
    report.add("instructions_round_trip", meaning, Spread::of(ours.clone()));
    report.add(
        "instructions_masquerade_vs_ours",
        "nftables masquerade's count over ours",
        Spread::of_ratios(&masquerade, &ours),
    );
    report.add(
        "instructions_flowtable_vs_ours",
        "The flowtable's count over ours",
        Spread::of_ratios(&flowtable, &ours),
    );
    let meaning = "The direct path's instructions for a packet and its reply, without encryption";
    report.add("instructions_direct", meaning, Spread::of(direct.clone()));
    report.add(
        "direct_vs_flowtable",
        "The flowtable's instructions for a packet over the direct path's, without encryption",
        Spread::of_ratios(&flowtable_alone, &direct),
    );
    Ok(())
}

pub fn in_guest() -> Result<()> {
    let mut counts = whole_tunnels()?;
    counts.extend(flowtable::costs()?);
    println!("{}", serde_json::json!(counts));
    Ok(())
}

fn whole_tunnels() -> Result<Vec<Vec<f64>>> {
    let ours = Site::start(
        &(site::network("")
            + &peer("alice", &format!("{LIMITS}, egressNetworkPolicies: [{POLICY}]"))),
    )?;
    rules::kube_proxy(&ours.gateway)?;
    let (alice, mut baselines) = (ours.connect("alice")?, Vec::new());
    for has_flowtable in [false, true] {
        let site = Site::new("")?;
        rules::kube_proxy(&site.gateway)?;
        rules::nftables_masquerade(&site.gateway, "lan")?;
        let tunnel = PlainTunnel::connect(&site, &site.gateway)?;
        if has_flowtable {
            rules::flowtable(&site.gateway, [tunnel.server.device(), "lan"])?;
        }
        baselines.push((tunnel, site));
    }
    let clients = baselines.iter().map(|(tunnel, _)| &tunnel.client).chain([&alice]);
    let sockets = clients
        .map(|client| udp(client.host(), 0, (SERVER[0], ECHO)))
        .collect::<Result<Vec<_>>>()?;
    let mut counts = vec![Vec::new(); sockets.len()];
    for round in 0..=ROUNDS {
        for (socket, counts) in sockets.iter().zip(&mut counts) {
            let (started, mut answer) = (Instant::now(), [0; 36]);
            for _ in 0..EXCHANGES {
                socket.send(&answer)?;
                socket.recv(&mut answer)?;
            }
            counts.extend(
                (round > 0).then(|| started.elapsed().as_nanos() as f64 / f64::from(EXCHANGES)),
            );
        }
        // After the warm-up round, give the agent time to offload the flow.
        std::thread::sleep(Duration::from_millis(if round == 0 { 200 } else { 0 }));
    }
    anyhow::ensure!(
        ours.wgnode.goes_direct(sockets[2].local_addr()?.port())?,
        "the flow did not go direct"
    );
    Ok(counts)
}
