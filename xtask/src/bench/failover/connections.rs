//! How many open connections outlive a failover.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::client::Client;
use wgnode_lab::cluster::pair::{Pair, SERVER};
use wgnode_lab::traffic::Connections;

use crate::bench::report::Report;

/// Of each kind: idle, and a second old.
const EACH: usize = 500;
const IDLE: Duration = Duration::from_secs(15);
const LIMIT: Duration = Duration::from_secs(20);

pub fn measure(pair: &Pair<'_>, client: &Client, report: &mut Report) -> Result<()> {
    eprintln!("==> Unplugging the active gateway under {} connections", 2 * EACH);
    let open = || Connections::open(client.host(), (&pair.server, SERVER), EACH);
    let mut connections = open()?;
    sleep(IDLE);
    let [holder, _] = pair.until_ready_to_fail("floating")?;
    connections.extend(open()?);
    sleep(Duration::from_secs(1));
    pair.plug(holder, false)?;
    let kept = connections.count_working(LIMIT) as f64 / (2 * EACH) as f64;
    report.add(
        "failover_tcp_kept",
        "The share of 1,000 open connections that go on both ways",
        kept,
    );
    pair.plug(holder, true)
}
