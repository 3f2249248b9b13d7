//! `cargo xtask demo`: a gateway, a stock client and a web server, in namespaces that vanish again.

use std::time::Duration;

use anyhow::{Result, ensure};
use wgnode_lab::manifest::{self, peer};
use wgnode_lab::site::{ENDPOINT, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{Probe, Transfer};
use wgnode_lab::wait;

use super::output::{indented, step};

const GUESTS: usize = 100;
const MIN_TRANSFER_TIME: Duration = Duration::from_secs(3);

pub fn show() -> Result<()> {
    let (server, manifest) = (
        SERVER[0],
        manifest::network("vpn", &format!("externalAddress: {ENDPOINT}, dns: {}", SERVER[0]))
            + &peer("laptop", ""),
    );
    step("Making three hosts in network namespaces, with no route out");
    let mut site = Site::new(&manifest)?;
    site.watch_forwarding()?;
    indented(&format!(
        "laptop ---- {ENDPOINT} gateway {} ---- {server} server (no route to the VPN)",
        GATEWAY[0]
    ));

    step("Running `wgnode up` on the gateway, with this manifest");
    indented(&manifest);
    site.wgnode.start()?;
    let log = || Ok::<_, anyhow::Error>(site.wgnode.daemon()?.output());
    let last_line = || log().map(|log| indented(log.lines().last().unwrap_or_default()));
    println!();
    last_line()?;

    step("Connecting a stock client with `wgnode config laptop`");
    let config = site.wgnode.config("laptop")?;
    for line in config.lines() {
        println!(
            "    {}",
            if line.starts_with("PrivateKey") { "PrivateKey = (hidden)" } else { line }
        );
    }
    let laptop = site.connect("laptop")?;

    step(&format!("Fetching http://{server}/ from {}", laptop.addresses()[0]));
    let url = format!("http://{server}/");
    let page = wgnode_lab::traffic::fetch(laptop.host(), &url)?;
    indented(&page);
    ensure!(page.contains(&GATEWAY[0].to_string()), "the server did not see the gateway's address");
    let nat_rules = site
        .gateway
        .run("iptables -t nat -S")?
        .lines()
        .filter(|line| line.starts_with("-A"))
        .count();
    indented(&format!("The gateway has {nat_rules} netfilter NAT rules: eBPF translated it."));

    step(&format!("Adding and removing {GUESTS} peers during a transfer"));
    let (handshake, started) = (laptop.last_handshake()?, std::time::Instant::now());
    let transfer = Transfer::start(laptop.host(), server)?;
    let guests: String = (0..GUESTS).map(|number| peer(&format!("guest-{number}"), "")).collect();
    for guests in [guests.as_str(), "# They have left."] {
        site.wgnode.reload("guests.yaml", guests)?;
        last_line()?;
        transfer.advance(4 << 20)?;
    }
    std::thread::sleep(MIN_TRANSFER_TIME.saturating_sub(started.elapsed()));
    let megabytes = transfer.finish()? / 1_000_000;
    ensure!(laptop.last_handshake()? == handshake, "the laptop had to make a new handshake");
    indented(&format!("{megabytes} MB went there and back intact, with no new handshake."));

    step("Counting what netfilter sees of a steady flow");
    let before = site.seen_by_netfilter()?;
    let probe = Probe::start(laptop.host(), server)?;
    probe.advance(1000)?;
    let tally = probe.finish()?;
    let (packets, seen) = (2 * tally.answered, site.seen_by_netfilter()? - before);
    indented(&format!(
        "{seen} of {packets} packets; the others took the direct path. {} were lost.",
        tally.lost
    ));

    step("Running `wgnode status`");
    indented(&site.wgnode.run("status")?);

    step("Dropping forwarded packets as Docker does, and running `wgnode doctor --peer laptop`");
    site.gateway.run("iptables -P FORWARD DROP")?;
    let findings = wait::until("the finding", Duration::from_secs(20), || {
        let output = site.wgnode.command("doctor --peer laptop").output()?;
        Ok((!output.status.success()).then_some(output.stdout))
    })?;
    indented(&String::from_utf8(findings)?);

    step("Stopping wgnode, which ends a userspace device, and running `wgnode down`");
    site.wgnode.daemon()?.terminate()?;
    indented(&site.wgnode.run("down")?);
    drop((laptop, site));
    indented(
        "The namespaces and the demo's keys are gone. This machine's own network was not touched.",
    );
    Ok(())
}
