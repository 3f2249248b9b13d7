//! iperf3 through real tunnels, where encryption is most of the work.

use std::time::Duration;

use anyhow::{Context, Result};
use wgnode_lab::client::Client;
use wgnode_lab::manifest::peer;
use wgnode_lab::plain::PlainTunnel;
use wgnode_lab::process::{self, Daemon};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::tools::IPERF;

use super::report::{Report, Spread};
use super::rules::{self, LIMITS, POLICY};

const ROUNDS: usize = 5;
const SPEEDS: [u32; 4] = [1, 10, 50, 200];

pub fn run(report: &mut Report) -> Result<()> {
    eprintln!("==> iperf3 through wgnode and through the pod");
    let manifest = |limits: &str| {
        site::network("") + &peer("alice", &format!("{limits}, egressNetworkPolicies: [{POLICY}]"))
    };
    let (ours, theirs) = (Site::start(&manifest(LIMITS))?, Site::new("")?);
    for site in [&ours, &theirs] {
        rules::kube_proxy(&site.gateway)?;
        site.gateway.run("ethtool -K lan tx on")?;
        site.server.run("ethtool -K eth0 rx on")?;
    }
    let pod = rules::pod_on(&theirs.gateway, "lan", 1)?;
    theirs
        .gateway
        .run("iptables -t nat -A PREROUTING -i wan -p udp --dport 51820 -j DNAT --to 10.244.0.2")?;
    let (alice, plain) = (ours.connect("alice")?, PlainTunnel::connect(&theirs, &pod)?);

    for (direction, is_download) in [("upload", false), ("download", true)] {
        let (mut own, mut other) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            own.push(megabits(&ours, &alice, is_download, 2)?);
            other.push(megabits(&theirs, &plain.client, is_download, 2)?);
        }
        report.add(
            format!("tunnel_{direction}_mbps"),
            format!("One TCP stream's {direction} through wgnode, in Mb/s"),
            Spread::of(own.clone()),
        );
        report.add(
            format!("tunnel_{direction}_vs_pod"),
            "wgnode's throughput over the pod's, with one peer",
            Spread::of_ratios(&own, &other),
        );
    }

    eprintln!("==> Speed limits");
    for speed in SPEEDS {
        ours.wgnode.reload("vpn.yaml", &manifest(&LIMITS.replace("100000", &speed.to_string())))?;
        for (direction, is_download) in [("upload", false), ("download", true)] {
            let share = megabits(&ours, &alice, is_download, 6)? / f64::from(speed);
            report.add(
                format!("limit_{direction}_{speed}_mbps_percent"),
                format!("What one TCP stream gets of a {speed} Mb/s {direction} limit"),
                100.0 * share,
            );
        }
    }
    Ok(())
}

/// Runs iperf3 through the tunnel, and returns the receiver's throughput in Mb/s.
fn megabits(site: &Site, client: &Client, is_download: bool, seconds: u32) -> Result<f64> {
    let iperf = |arguments: &str| {
        let mut command = IPERF.command("iperf3")?;
        command.args(arguments.split_whitespace());
        anyhow::Ok(command)
    };
    let server =
        site.server.enter(|| Daemon::spawn("iperf3", iperf("--server --one-off --forceflush")?))?;
    server.wait_for("listening", Duration::from_secs(10))?;
    // With blocks over 16 KiB, iperf3 would count too coarsely for the lowest speed limit.
    let arguments = format!(
        "--client {} --json --time {seconds} --length 16K {}",
        SERVER[0],
        if is_download { "--reverse" } else { "" }
    );
    let result = client.host().enter(|| process::json(&mut iperf(&arguments)?))?;
    let bits = result["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(bits.with_context(|| format!("iperf3: {}", result["error"]))? / 1e6)
}
