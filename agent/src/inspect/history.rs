//! `history`: this gateway's records, with the sessions and the flows that are not written yet.

use std::time::SystemTime;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::inspection::Inspection;
use super::model::{GatewayHistory, HistoryGaps};
use crate::history::{Query, Record, Selection, in_milliseconds};

/// An answer is built in memory.
pub const MOST_RECORDS: usize = 10_000;

pub(super) async fn read(inspection: &Inspection, query: Query) -> Result<GatewayHistory> {
    let Inspection { view, history, flow_log, devices, .. } = inspection;
    for (id, bound) in &view.bound {
        let (read_at, Some(device)) = (SystemTime::now(), devices.get(id)) else { continue };
        if let Ok((_, sessions)) = device.read().await {
            history
                .note_sessions(&bound.admitted.network, read_at, |key| sessions.get(key)?.seen());
        }
    }
    let mut selection = Selection::new(Query { limit: query.limit.min(MOST_RECORDS), ..query });
    // A flow that ends between the two readings is then found twice, and not missed.
    if selection.wants_flows() {
        let now = in_milliseconds(Timestamp::now());
        let offer = |mut record: Record| {
            record.time = if record.open { now } else { record.time };
            selection.offer(record);
        };
        flow_log.for_each_open(offer).context("reading the open flows")?;
    }
    history.read(&mut selection)?;
    let (records, is_cut) = selection.finish();
    let [events_since, flows_since] = history.kept_since();
    let gateway = view.node.clone();
    Ok(GatewayHistory {
        gateway,
        records,
        is_cut,
        events_since,
        flows_since,
        gaps: gaps(inspection),
    })
}

pub(super) fn gaps(Inspection { history, flow_log, .. }: &Inspection) -> HistoryGaps {
    HistoryGaps { dropped_records: history.dropped(), unlogged_packets: flow_log.unlogged() }
}
