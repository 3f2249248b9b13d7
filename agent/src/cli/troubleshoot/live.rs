//! `status` and `drops`, which can poll the gateways until they are interrupted.

use std::collections::HashMap;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::common::Common;
use super::tables;
use super::target::{Target, ask_all};
use crate::cli::output::Format;
use crate::inspect::model::{Drops, GatewayStatus};
use crate::inspect::{PeerName, Question};

const STATUS_EVERY: Duration = Duration::from_secs(2);
const DROPS_EVERY: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Each peer's received and sent bytes, by node, device and peer name.
type ByteCounts = HashMap<(String, String, String), [u64; 2]>;

/// Returns false once standard output is closed.
fn emit(text: &str) -> bool {
    std::io::stdout().write_all(text.as_bytes()).is_ok()
}

pub async fn status(
    targets: &[Target],
    peer: Option<PeerName>,
    is_watching: bool,
    common: &Common,
) -> Result<()> {
    let question = Question::Status { peer };
    let (mut counts, mut counted_at) = (ByteCounts::new(), Instant::now());
    loop {
        let mut gateways: Vec<GatewayStatus> = ask_all(targets, &question).await?;
        for gateway in &mut gateways {
            gateway.networks.retain(|network| common.includes(&network.name.namespace));
        }
        if !is_watching {
            return common.show(&json!({"gateways": gateways}), || tables::status(&gateways));
        }
        counts = add_rates(&mut gateways, &counts, counted_at.elapsed());
        counted_at = Instant::now();
        let text = match common.output {
            Format::Json => format!("{}\n", json!({"gateways": gateways})),
            Format::Table if std::io::stdout().is_terminal() => {
                format!("{CLEAR_SCREEN}{}", tables::status(&gateways))
            }
            Format::Table => tables::status(&gateways) + "\n",
        };
        if !emit(&text) {
            return Ok(());
        }
        tokio::time::sleep(STATUS_EVERY).await;
    }
}

/// Fills in each peer's rates since `before`, and returns the counts for the next call. A peer that is
/// new, or whose counters were reset, gets a rate of 0.
fn add_rates(gateways: &mut [GatewayStatus], before: &ByteCounts, elapsed: Duration) -> ByteCounts {
    let mut counts = ByteCounts::new();
    for GatewayStatus { node, networks, .. } in gateways {
        for network in networks {
            for peer in &mut network.peers {
                let key = (node.clone(), network.device.clone(), peer.name.clone());
                let now = [peer.received_bytes, peer.sent_bytes];
                let old = before.get(&key).unwrap_or(&now);
                let rate = |direction: usize| {
                    let bits = 8.0 * now[direction].saturating_sub(old[direction]) as f64;
                    Some((bits / elapsed.as_secs_f64()) as u64)
                };
                (peer.received_bits_per_second, peer.sent_bits_per_second) = (rate(0), rate(1));
                counts.insert(key, now);
            }
        }
    }
    counts
}

/// Each poll prints one line for each peer and reason with new drops, so that a flood stays readable.
pub async fn drops(
    targets: &[Target],
    peer: Option<PeerName>,
    is_once: bool,
    common: &Common,
) -> Result<()> {
    let question = Question::Drops { peer };
    let ask = async || {
        let mut all = ask_all::<Vec<Drops>>(targets, &question).await?.concat();
        all.retain(|drops| {
            common
                .namespace
                .as_ref()
                .is_none_or(|own| drops.peer.as_ref().is_some_and(|peer| peer.namespace == *own))
        });
        anyhow::Ok(all)
    };
    let first = ask().await?;
    if is_once {
        return common.show(&json!({"drops": first}), || tables::drops(&first));
    }
    let key = |drops: &Drops| (drops.node.clone(), drops.peer.clone(), drops.reason.clone());
    let mut counts: HashMap<_, u64> = first.iter().map(|drops| (key(drops), drops.count)).collect();
    eprintln!(
        "following new drops; {} came before, which --once shows",
        counts.values().sum::<u64>()
    );
    loop {
        tokio::time::sleep(DROPS_EVERY).await;
        for drops in ask().await? {
            let count =
                drops.count.saturating_sub(counts.insert(key(&drops), drops.count).unwrap_or(0));
            let new = Drops { count, ..drops };
            let line = if common.output == Format::Json {
                json!(new).to_string()
            } else {
                tables::drop_line(&new)
            };
            if count > 0 && !emit(&(line + "\n")) {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::fixtures::healthy_status;

    #[test]
    fn a_rate_is_the_growth_of_a_counter_and_0_at_first_and_after_a_reset() {
        let mut counts = ByteCounts::new();
        let rates = [(1000, 50), (1500, 60), (10, 60)].map(|bytes| {
            let mut gateways = [healthy_status()];
            let peer = &mut gateways[0].networks[0].peers[0];
            (peer.received_bytes, peer.sent_bytes) = bytes;
            counts = add_rates(&mut gateways, &counts, Duration::from_secs(2));
            let peer = &gateways[0].networks[0].peers[0];
            peer.received_bits_per_second.zip(peer.sent_bits_per_second).unwrap()
        });
        assert_eq!(rates, [(0, 0), (2000, 40), (0, 0)]);
    }
}
