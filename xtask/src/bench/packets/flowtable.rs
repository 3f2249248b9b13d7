//! Compares the direct path with the nftables flowtable, for a kernel whose clock counts instructions.

use anyhow::{Result, ensure};

use super::gateway::{Gateway, Path};
use super::load::Traffic;
use super::results::Results;
use super::tables;

const ROUNDS: usize = 5;

/// The cost of a round trip in each round, through the flowtable and through wgnode.
pub fn costs() -> Result<[Vec<f64>; 2]> {
    let (traffic, build) = (Traffic::DEFAULT, |path| Gateway::build(path, Traffic::DEFAULT.flows));
    let (forwarding, flowtable, ours) =
        (build(Path::Forwarding)?, build(Path::Flowtable)?, build(Path::Wgnode)?);
    let measure = || Results::of_traffic(&forwarding, &[&flowtable, &ours], traffic, ROUNDS);
    let (results, direct_percent) = tables::direct_percent(&ours, measure)?;
    let offloaded = flowtable.node.run("conntrack --dump")?.matches("[OFFLOAD]").count();
    ensure!(offloaded == traffic.flows as usize, "the flowtable has {offloaded} flows");
    ensure!(direct_percent > 80.0, "only {direct_percent:.0}% of wgnode's packets went direct");
    Ok(results.costs().map(|costs| costs.net))
}
