//! `wgnode history`: asks every gateway, since any of them may have had the peer's session.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use serde_json::json;

use super::common::Common;
use super::tables::{endpoint, or_dash, scaled, table};
use super::target::{ask_each, find_targets};
use crate::history::{Event, Query, Record, merge};
use crate::inspect::model::{GatewayHistory, HistoryGaps};
use crate::inspect::{MOST_RECORDS, Question};

#[derive(clap::Args)]
pub struct Options {
    /// Only this peer, as NAME or NAMESPACE/NAME; it need not exist any more
    peer: Option<String>,
    /// How far back, as 90m, 24h or 7d, or from an RFC 3339 time [default: 24h; with --source, all]
    #[arg(long, value_name = "TIME", value_parser = time, conflicts_with = "at")]
    since: Option<Timestamp>,
    /// Find whose this address was: a peer's own, or with flowLog a masqueraded one
    #[arg(long, value_name = "IP[:PORT]", value_parser = source)]
    source: Option<(IpAddr, Option<u16>)>,
    /// When the source was seen, as an RFC 3339 time or as a time ago
    #[arg(long, value_name = "TIME", value_parser = time, requires = "source")]
    at: Option<Timestamp>,
    /// Only these events
    #[arg(long, value_name = "EVENT,...", value_enum, value_delimiter = ',')]
    event: Vec<Event>,
    /// Show the newest records, this many
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=MOST_RECORDS as i64))]
    limit: u32,
    #[command(flatten)]
    common: Common,
}

pub async fn run(options: Options, state_dir: &Path) -> Result<()> {
    let Options { peer, since, source, at, event, limit, common } = options;
    let peer = common.peer(peer.as_deref())?;
    let day = time("24h").ok().filter(|_| source.is_none());
    let query = Query {
        namespace: peer.as_ref().map_or(common.namespace.clone(), |peer| peer.namespace.clone()),
        peer: peer.map(|peer| peer.name),
        events: event,
        since: since.or(day).unwrap_or_default(),
        source,
        at,
        limit: limit as usize,
    };
    let (targets, _) = find_targets(&common, state_dir, None).await?;
    let question = Question::History { query: query.clone() };
    let (mut gateways, unanswered) = ask_each::<GatewayHistory>(&targets, &question).await?;
    let mut records =
        merge(gateways.iter_mut().flat_map(|one| std::mem::take(&mut one.records)).collect());
    let left_out = records.drain(..records.len().saturating_sub(query.limit)).count();
    let is_cut = left_out > 0 || gateways.iter().any(|one| one.is_cut);
    if is_cut {
        eprintln!("note: older records are left out; narrow the question, or raise --limit");
    }
    gateways.iter().flat_map(|one| notes(one, &query)).for_each(|note| eprintln!("note: {note}"));
    let answer = json!({"records": records, "isCut": is_cut, "gateways": gateways, "unanswered": unanswered});
    common.show(&answer, || match &records[..] {
        [] if source.is_some() => {
            "no records; a masqueraded address is known only with flowLog\n".to_owned()
        }
        [] => "no records\n".to_owned(),
        _ => table(
            ["TIME", "EVENT", "PEER", "OWNER", "ADDRESS", "ENDPOINT", "GATEWAY", "DETAILS"],
            records.iter().map(row),
            "",
        ),
    })
}

/// Why the answer of one gateway may be incomplete.
fn notes(answer: &GatewayHistory, query: &Query) -> Vec<String> {
    let (gateway, earliest) = (&answer.gateway, query.at.unwrap_or(query.since));
    let removed =
        [("events", answer.events_since), ("flows", answer.flows_since)].map(|(what, since)| {
            let since = since.filter(|since| *since > earliest)?;
            Some(format!("{gateway} has kept {what} only since {}", seconds(since)))
        });
    let HistoryGaps { dropped_records: records, unlogged_packets: packets } = answer.gaps;
    let lost = (records + packets > 0).then(|| {
        format!("{gateway} has dropped {records} records, and not logged {packets} packets")
    });
    removed.into_iter().chain([lost]).flatten().collect()
}

fn row(record: &Record) -> [String; 8] {
    let peer = record
        .network
        .as_ref()
        .zip(record.peer.as_ref())
        .map(|(network, name)| network.sibling(name));
    [
        seconds(record.time),
        json!(record.event).as_str().unwrap_or_default().to_owned(),
        or_dash(peer),
        or_dash(record.owner.as_ref()),
        or_dash(record.address),
        or_dash(record.endpoint),
        record.gateway.clone(),
        details(record).replace(char::is_control, " "),
    ]
}

fn details(record: &Record) -> String {
    let protocol = record.protocol.as_deref().unwrap_or_default();
    let end = |address| endpoint(address, protocol);
    let bytes = |count| scaled(count, 1024.0, ["B", "KiB", "MiB", "GiB", "TiB"]);
    let is_flow = record.event == Event::Flow;
    let ends_interval = is_flow
        || record.event == Event::Disconnected
        || record.event == Event::Revoked && record.policy.is_none();
    let parts = [
        record
            .source
            .zip(record.destination)
            .map(|(from, to)| format!("{protocol} {} > {}", end(from), end(to))),
        record.host.clone(),
        record.service.as_ref().map(|service| format!("Service {service}")),
        record.translated.map(|source| format!("as {}", end(source))),
        (record.bytes_from_peer.zip(record.bytes_to_peer).filter(|_| is_flow))
            .map(|(up, down)| format!("{} up, {} down", bytes(up), bytes(down))),
        record.reason.clone(),
        record.actor.as_ref().map(|actor| format!("by {actor}")),
        record.since.filter(|_| ends_interval).map(|since| format!("since {}", seconds(since))),
        record.open.then(|| "open".to_owned()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn seconds(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

fn time(text: &str) -> Result<Timestamp, String> {
    let ago = || {
        let span: Span = text.parse().ok()?;
        Some(Timestamp::now().to_zoned(TimeZone::UTC).checked_sub(span.abs()).ok()?.timestamp())
    };
    let expected = "expected a time ago, such as 90m or 7d, or a time with its zone, such as 2030-01-31T17:00:00Z";
    let time: Timestamp = text.parse().ok().or_else(ago).ok_or(expected)?;
    Ok(time.max(Timestamp::UNIX_EPOCH))
}

fn source(text: &str) -> Result<(IpAddr, Option<u16>), String> {
    let with_port = text.parse().map(|both: SocketAddr| (both.ip(), Some(both.port())));
    let parsed =
        with_port.or_else(|_| text.trim_matches(['[', ']']).parse().map(|alone| (alone, None)));
    // A dual-stack server logs an IPv4 client as an IPv4-mapped address.
    parsed
        .map(|(address, port)| (address.to_canonical(), port))
        .map_err(|_| "expected IP or IP:PORT".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sources_are_read_as_logs_write_them() {
        assert_eq!(time("2030-01-31 18:00:00+01:00"), Ok("2030-01-31T17:00:00Z".parse().unwrap()));
        assert_eq!(time("1w").unwrap().duration_until(Timestamp::now()).as_hours(), 7 * 24);
        assert!(time("2030-01-31T17:00:00").unwrap_err().contains("with its zone"));
        let address = "192.0.2.1".parse().unwrap();
        assert_eq!(source("[::ffff:192.0.2.1]:14000"), Ok((address, Some(14000))));
        assert_eq!(source("192.0.2.1"), Ok((address, None)));
        assert!(source("db:5432").is_err());
    }
}
