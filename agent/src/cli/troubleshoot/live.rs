//! `status` and `drops`, which can go on until they are interrupted.

use std::collections::HashMap;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::target::{Target, ask_all};
use super::{Common, Format, tables};
use crate::inspect::model::{Drops, GatewayStatus};
use crate::inspect::{PeerName, Question};

const STATUS_EVERY: Duration = Duration::from_secs(2);
const DROPS_EVERY: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Returns false once the reader has gone.
fn emit(text: &str) -> bool {
    std::io::stdout().write_all(text.as_bytes()).is_ok()
}

pub async fn status(
    targets: &[Target],
    peer: Option<PeerName>,
    is_watching: bool,
    common: &Common,
) -> Result<()> {
    let (question, mut last) = (Question::Status { peer }, (Instant::now(), HashMap::new()));
    loop {
        let mut gateways: Vec<GatewayStatus> = ask_all(targets, &question).await?;
        for gateway in &mut gateways {
            gateway.networks.retain(|network| {
                common.namespace.as_ref().is_none_or(|own| network.name.namespace == *own)
            });
        }
        if !is_watching {
            return common.show(&json!({"gateways": gateways}), || tables::status(&gateways));
        }
        let (then, before) = std::mem::replace(&mut last, (Instant::now(), HashMap::new()));
        for GatewayStatus { node, networks, .. } in &mut gateways {
            for (device, peer) in networks
                .iter_mut()
                .flat_map(|network| network.peers.iter_mut().map(|peer| (&network.device, peer)))
            {
                let (key, now) = (
                    (node.clone(), device.clone(), peer.name.clone()),
                    [peer.received_bytes, peer.sent_bytes],
                );
                let old: [u64; 2] = before.get(&key).copied().unwrap_or(now);
                let [received, sent] = [0, 1].map(|way| {
                    (8.0 * now[way].saturating_sub(old[way]) as f64 / then.elapsed().as_secs_f64())
                        as u64
                });
                (peer.received_bits_per_second, peer.sent_bits_per_second) =
                    (Some(received), Some(sent));
                last.1.insert(key, now);
            }
        }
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

/// A line for each peer and reason with new drops, so that a flood stays readable.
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
