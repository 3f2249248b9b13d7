//! Logs what a pass has changed. A problem is logged when it appears, not on every pass.

use wgnode_api::ObjectId;
use wgnode_core::desired::device_name;
use wgnode_core::diff::DeviceDiff;

use crate::node::model::{NetworkReport, Report};

#[derive(Debug, PartialEq, Eq)]
enum Line {
    Info(String),
    Warning(String),
    Error(String),
}

pub fn log_diff(network: &ObjectId, diff: &DeviceDiff) {
    if !diff.is_empty() {
        tracing::info!(%network, device = device_name(network), "{diff}");
    }
}

pub fn log_changes(before: &Report, after: &Report) {
    for line in changes(before, after) {
        match line {
            Line::Info(text) => tracing::info!("{text}"),
            Line::Warning(text) => tracing::warn!("{text}"),
            Line::Error(text) => tracing::error!("{text}"),
        }
    }
}

fn changes(before: &Report, after: &Report) -> Vec<Line> {
    let gone = before.keys().filter(|id| !after.contains_key(id));
    let mut lines: Vec<Line> =
        gone.map(|id| Line::Info(format!("Wireguard {id} is no longer served here"))).collect();
    let nothing = NetworkReport::default();
    for (id, now) in after {
        let then = before.get(id).unwrap_or(&nothing);
        if let Some(error) = now.error.as_ref().filter(|_| now.error != then.error) {
            lines.push(Line::Error(format!("Wireguard {id}: {error}")));
        }
        if let Some(warning) = now.warning.as_ref().filter(|_| now.warning != then.warning) {
            lines.push(Line::Warning(format!("Wireguard {id}: {warning}")));
        }
        for (peer, cause) in &now.refused {
            if then.refused.get(peer) != Some(cause) {
                lines.push(Line::Error(format!("WireguardPeer {}: {cause}", id.sibling(peer))));
            }
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id() -> ObjectId {
        ObjectId::new("team", "vpn")
    }

    fn report(peers_cause: &str) -> Report {
        let report = NetworkReport {
            error: Some("no port".to_owned()),
            warning: Some("a firewall".to_owned()),
            refused: [("alice".to_owned(), peers_cause.to_owned())].into(),
            ..NetworkReport::default()
        };
        Report::from([(id(), report)])
    }

    #[test]
    fn a_problem_is_logged_when_it_appears_or_changes_and_not_while_it_lasts() {
        let lines = |before, after| changes(&before, &after);
        assert_eq!(lines(Report::new(), report("no key")).len(), 3);
        assert_eq!(lines(report("no key"), report("no key")), []);
        let expected = format!("WireguardPeer {}: no room", id().sibling("alice"));
        assert_eq!(lines(report("no key"), report("no room")), [Line::Error(expected)]);
    }
}
