//! The figures of a run, and whether each target is met.

use serde_json::{Map, Value, json};

const TARGETS: [(&str, Bound, f64); 25] = [
    ("direct_vs_masquerade", Bound::AtLeast, 3.0),
    ("direct_vs_forwarding", Bound::AtLeast, 1.0),
    ("direct_vs_flowtable", Bound::AtLeast, 1.1),
    ("vs_masquerade_100000_flows", Bound::AtLeast, 1.8),
    ("new_flows_vs_masquerade", Bound::AtLeast, 0.85),
    ("mixed_vs_masquerade", Bound::AtLeast, 1.8),
    ("kernel_path_cost_vs_masquerade", Bound::AtMost, 1.2),
    ("bystander_cost", Bound::AtMost, 1.05),
    ("userspace_vs_wireguard_go", Bound::AtLeast, 1.5),
    ("memory_mib_10", Bound::AtMost, 32.0),
    ("agent_peak_rss_mib_10000", Bound::AtMost, 64.0),
    ("writes_per_peer_10000", Bound::AtMost, 3.1),
    ("controller_vs_api_floor", Bound::AtMost, 1.5),
    ("packet_cost_10000_vs_1", Bound::AtMost, 1.15),
    ("change_vs_reload_10000", Bound::AtLeast, 100.0),
    ("change_10000_vs_100", Bound::AtMost, 2.0),
    ("agent_rss_mib_10000", Bound::AtMost, 64.0),
    ("policy_cost_1000_vs_1", Bound::AtMost, 1.15),
    ("policy_change_10000_vs_100", Bound::AtMost, 10.0),
    ("flow_log_cost", Bound::AtMost, 1.1),
    ("dns_vs_dnsmasq", Bound::AtLeast, 1.0),
    ("failover_vs_keepalived", Bound::AtLeast, 15.0),
    ("failover_service_vs_keepalived", Bound::AtLeast, 7.0),
    ("failover_tcp_kept", Bound::AtLeast, 0.99),
    ("failover_false", Bound::AtMost, 0.0),
];

#[derive(Clone, Copy, PartialEq)]
enum Bound {
    AtLeast,
    AtMost,
}

/// The lower quartile, the median and the upper quartile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread(pub [f64; 3]);

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self(
            [1, 2, 3]
                .map(|quarter| values.get(values.len() * quarter / 4).copied().unwrap_or(f64::NAN)),
        )
    }

    /// The spread of the ratios within each round, so that a slow moment of the machine cancels
    /// out.
    pub fn of_ratios(over: &[f64], under: &[f64]) -> Self {
        Self::of(over.iter().zip(under).map(|(over, under)| over / under))
    }

    pub fn median(self) -> f64 {
        self.0[1]
    }
}

impl From<f64> for Spread {
    fn from(value: f64) -> Self {
        Self([value; 3])
    }
}

/// What one path's packets cost, in nanoseconds.
pub struct PathCost {
    pub key: &'static str,
    pub name: &'static str,
    pub from_peer: f64,
    pub reply: f64,
    pub both: Spread,
    /// Both, with the benchmark's own overhead.
    pub gross: f64,
    /// The part of both that the agent and the kernel's threads took.
    pub background: f64,
    /// The lowest share of packets that were delivered, over all rounds.
    pub delivered: f64,
}

struct Figure {
    key: String,
    meaning: String,
    spread: Spread,
}

impl Figure {
    /// The figure's target in words, and whether it is met.
    fn target(&self) -> Option<(String, bool)> {
        let (_, bound, limit) = TARGETS.into_iter().find(|(key, ..)| *key == self.key)?;
        Some(match bound {
            Bound::AtLeast => (format!("at least {limit}"), self.spread.median() >= limit),
            Bound::AtMost => (format!("at most {limit}"), self.spread.median() <= limit),
        })
    }
}

#[derive(Default)]
pub struct Report {
    pub paths: Vec<PathCost>,
    figures: Vec<Figure>,
}

impl Report {
    pub fn add(&mut self, key: impl ToString, meaning: impl ToString, spread: impl Into<Spread>) {
        let figure =
            Figure { key: key.to_string(), meaning: meaning.to_string(), spread: spread.into() };
        eprintln!("    {} = {:.2}", figure.key, figure.spread.median());
        self.figures.push(figure);
    }

    pub fn value(&self, key: &str) -> Option<f64> {
        self.figures.iter().find(|figure| figure.key == key).map(|figure| figure.spread.median())
    }

    pub fn table(&self) -> String {
        let mut text = String::new();
        if !self.paths.is_empty() {
            text += "CPU time for one 64-byte packet, in ns, with no encryption\n\n";
            text += &format!(
                "{:44} {:>9} {:>6} {:>6} {:>15} {:>6} {:>10} {:>10}\n",
                "", "From peer", "Reply", "Both", "Quartiles", "Gross", "Background", "Delivered"
            );
        }
        for PathCost {
            name,
            from_peer,
            reply,
            both: Spread([low, both, high]),
            gross,
            background,
            delivered,
            ..
        } in &self.paths
        {
            let (quartiles, delivered) = (format!("{low:.0} to {high:.0}"), 100.0 * delivered);
            text += &format!(
                "{name:44} {from_peer:9.0} {reply:6.0} {both:6.0} {quartiles:>15} {gross:6.0} {background:10.0} {delivered:9.1}%\n"
            );
        }
        for figure in &self.figures {
            let Figure { key, meaning, spread: Spread([low, median, high]) } = figure;
            let spread =
                if low == high { String::new() } else { format!(" ({low:.2} to {high:.2})") };
            let target = figure.target().map(|(words, is_met)| {
                format!("; target {words}: {}", if is_met { "met" } else { "MISSED" })
            });
            text += &format!(
                "\n{key} = {median:.2}{spread}{}\n  {meaning}\n",
                target.unwrap_or_default()
            );
        }
        text
    }

    pub fn json(&self) -> Value {
        let each = |value: &dyn Fn(&Figure) -> Option<Value>| -> Map<String, Value> {
            self.figures
                .iter()
                .filter_map(|figure| Some((figure.key.clone(), value(figure)?)))
                .collect()
        };
        let paths = self.paths.iter().map(|PathCost { key, from_peer, reply, both: Spread([low, both, high]), gross, background, delivered, .. }| {
            let figures = json!({"from_peer_ns": from_peer, "reply_ns": reply, "both_ns": both, "both_quartiles_ns": [low, high], "gross_ns": gross, "background_ns": background, "delivered": delivered});
            ((*key).to_owned(), figures)
        });
        json!({
            "paths": paths.collect::<Map<_, _>>(),
            "summary": each(&|figure| Some(json!(figure.spread.median()))),
            "meanings": each(&|figure| Some(json!(figure.meaning))),
            "quartiles": each(&|Figure { spread: Spread([low, _, high]), .. }| (low != high).then(|| json!([low, high]))),
            "targets": each(&|figure| figure.target().map(|(words, is_met)| json!({"target": words, "met": is_met}))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missed_target_is_reported_as_missed_and_so_is_a_figure_that_is_no_number() {
        let mut report = Report::default();
        report.add(
            "direct_vs_masquerade",
            "",
            Spread::of_ratios(&[6.0, 9.0, 40.0], &[3.0, 3.0, 10.0]),
        );
        report.add("kernel_path_cost_vs_masquerade", "", 1.21);
        report.add("change_10000_vs_100", "", Spread::of([]));
        let json = report.json();
        assert_eq!(json["summary"]["direct_vs_masquerade"], 3.0);
        let met =
            json["targets"].as_object().unwrap().iter().filter(|(_, target)| target["met"] == true);
        assert!(met.map(|(key, _)| key).eq(["direct_vs_masquerade"]));
        assert_eq!(report.table().matches("MISSED").count(), 2);
    }
}
