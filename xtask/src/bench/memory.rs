//! The memory of a small gateway, and of one that holds a million flows.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, Transfer};

use super::packets::million;
use super::procfs::{maps_mib, resident_mib};
use super::report::Report;
use super::rules::{self, LIMITS, POLICY};

const PEERS: usize = 10;
const CONNECTIONS: usize = 100;
const BYTES: u64 = 20 << 20;

pub fn run(report: &mut Report) -> Result<()> {
    small_gateway(report)?;
    million::run(report)
}

fn small_gateway(report: &mut Report) -> Result<()> {
    eprintln!("==> A gateway with {PEERS} peers");
    let names = || (0..PEERS).map(|number| format!("p{number}"));
    let spec = format!("{LIMITS}, egressNetworkPolicies: [{POLICY}]");
    let site = Site::start(
        &(site::network("") + &names().map(|name| peer(&name, &spec)).collect::<String>()),
    )?;
    rules::kube_proxy(&site.gateway)?;
    for name in names() {
        let client = site.connect(&name)?;
        for server in SERVER {
            (0..CONNECTIONS)
                .try_for_each(|_| traffic::seen_over_tcp(client.host(), server).map(drop))?;
        }
        let transfer = Transfer::start(client.host(), SERVER[0])?;
        transfer.advance(BYTES)?;
        transfer.finish()?;
    }
    // Let the agent's periodic work run once.
    std::thread::sleep(Duration::from_secs(6));
    let agent = site.wgnode.daemon()?.pid();
    let (resident, maps) =
        (resident_mib(&fs::read_to_string(format!("/proc/{agent}/status"))?)?, maps_mib(agent)?);
    let meaning = "The agent's resident memory and all its maps, at 10 peers, after traffic";
    report.add("memory_mib_10", meaning, resident + maps);
    report.add("maps_mib_10", "The maps' part of that", maps);
    Ok(())
}
