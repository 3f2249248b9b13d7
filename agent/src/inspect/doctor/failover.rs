//! Checks whether a failover to this gateway would be quick.

use super::checks::Checks;
use crate::failover::status::{FailoverStatus, Heartbeats, OtherGateway};

const SLOW: &str = "so a failover waits 7 s for the controller and loses connections";

pub fn check(status: &FailoverStatus, checks: &mut Checks) {
    if status.gateways.is_empty() && status.error.is_none() {
        return checks.ok("failover", "there is no other gateway");
    }
    if let Some(error) = &status.error {
        let fix =
            "install the chart's roles, and give --failover-port a port that is free on the node";
        return checks.warning("failover", format!("{error}, {SLOW}"), fix);
    }
    if !status.has_raw_sockets {
        let cause =
            "the agent can neither announce a floating address nor wake clients behind a Service";
        checks.warning("failover", cause, "grant it CAP_NET_RAW, as the chart does");
    }
    let port = status.address.map_or(0, |address| address.port());
    let open_port = || format!("allow UDP and TCP port {port} between the gateways");
    for OtherGateway { node, heartbeats, .. } in &status.gateways {
        let (cause, fix) = match heartbeats {
            Heartbeats::Arriving => continue,
            Heartbeats::Never => {
                (format!("no heartbeat of {node} has ever arrived, {SLOW}"), open_port())
            }
            Heartbeats::Stopped => (
                format!("the heartbeats of {node} have stopped"),
                format!("see whether {node} and its agent run"),
            ),
            Heartbeats::Off => (
                format!("{node} sends no heartbeats, {SLOW}"),
                format!("upgrade its agent, or run doctor on {node}"),
            ),
        };
        checks.warning("failover", cause, fix);
    }
    for network in &status.networks {
        let is_heard = |other: &OtherGateway| {
            Some(&other.node) == network.holder.as_ref() && other.heartbeats == Heartbeats::Arriving
        };
        if let Some(error) = network.error.as_ref().filter(|_| status.gateways.iter().any(is_heard))
        {
            let fix = if network.replicated { "raise --max-flows".to_owned() } else { open_port() };
            checks.warning("failover", format!("Wireguard {}: {error}", network.name), fix);
        }
    }
    checks.otherwise_ok("failover", "every other gateway's heartbeats arrive");
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn each_cause_of_a_slow_failover_is_named_with_its_fix() {
        let other = |state: &str| json!({"gateways": [{"node": "two", "heartbeats": state}]});
        let blocked = json!({"name": "a/vpn", "holder": "two", "addresses": [], "replicated": false, "error": "no state"});
        for (change, cause, fix) in [
            (json!({}), "heartbeats arrive", None),
            (other("never"), "no heartbeat of two has ever arrived", Some("UDP and TCP port 9587")),
            (other("off"), "two sends no heartbeats", Some("upgrade")),
            (json!({"hasRawSockets": false}), "announce", Some("CAP_NET_RAW")),
            (json!({"error": "cannot listen"}), "cannot listen", Some("--failover-port")),
            (json!({"networks": [blocked]}), "Wireguard a/vpn: no state", Some("TCP port 9587")),
        ] {
            let (mut status, mut checks): (Value, _) = (other("arriving"), Checks::default());
            json_patch::merge(
                &mut status,
                &json!({"address": "192.0.2.1:9587", "hasRawSockets": true}),
            );
            json_patch::merge(&mut status, &change);
            check(&from_value(status).unwrap(), &mut checks);
            let [found] = &checks.findings[..] else { panic!("{:?}", checks.findings) };
            assert!(found.cause.contains(cause), "{found:?}");
            assert_eq!(
                found.fix.as_ref().map(|text| text.contains(fix.unwrap())),
                fix.map(|_| true)
            );
        }
    }
}
