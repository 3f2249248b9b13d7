//! `wgnode up` on a real kernel, with stock WireGuard clients.

mod failures;
mod floating;
mod hosts;
mod import;
mod names;
mod serving;
mod sites;
mod state;

use std::process::Command;

use anyhow::Result;
use wgnode_lab::netns::Netns;
use wgnode_lab::site::Site;

/// Runs a command that must fail with exit code 1, and returns its standard error.
fn error_output(mut command: Command) -> Result<String> {
    let output = command.output()?;
    let said = String::from_utf8(output.stderr)?;
    assert_eq!(output.status.code(), Some(1), "{said}");
    Ok(said)
}

/// The links, routes and tc filters of a host: all that wgnode could have changed.
fn network_state(host: &Netns) -> Result<String> {
    let listings = [
        "ip -brief link",
        "ip -4 route",
        "tc qdisc",
        "tc filter show dev lan ingress",
        "tc filter show dev lan egress",
    ];
    listings.iter().map(|listing| host.run(listing)).collect()
}

/// The findings of `doctor ARGUMENTS` for one check, each as its level and its cause.
fn findings(site: &Site, arguments: &str, check: &str) -> Result<String> {
    let all = site.wgnode.json(&format!("doctor {arguments}"))?["findings"].take();
    let own = all.as_array().into_iter().flatten().filter(|finding| finding["check"] == check);
    Ok(own.map(|one| format!("{} {}\n", one["level"], one["cause"]).replace('"', "")).collect())
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    assert!(
        text.lines().any(|line| parts.iter().all(|part| line.contains(part))),
        "{parts:?} is on no line of:\n{text}"
    );
}
