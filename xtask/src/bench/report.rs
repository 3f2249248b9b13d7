//! From samples to figures. Costs are net of the harness, and ratios are taken within a round.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::rig::{FLOWS, PACKETS, PEERS, Path, Sample};

/// Each path's key in JSON, and its name in the table.
const ROWS: [(Path, &str, &str); 6] = [
    (Path::Forwarding, "forwarding", "Plain forwarding, no netfilter"),
    (Path::Iptables, "iptables", "iptables MASQUERADE"),
    (Path::Nftables, "nftables", "nftables masquerade"),
    (Path::Direct, "direct", "wgnode, direct path"),
    (Path::DirectWithPolicy, "direct_with_policy", "wgnode, direct path, with a policy"),
    (Path::Kernel, "kernel_path", "wgnode, kernel's path"),
];

#[derive(Default)]
pub struct Report(BTreeMap<Path, Vec<Sample>>);

/// The lower quartile, the median and the upper quartile.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spread([f64; 3]);

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        Self(
            [1, 2, 3]
                .map(|quarter| values.get(values.len() * quarter / 4).copied().unwrap_or(f64::NAN)),
        )
    }

    fn median(self) -> f64 {
        self.0[1]
    }
}

impl Report {
    pub fn add(&mut self, path: Path, sample: Sample) {
        self.0.entry(path).or_default().push(sample);
    }

    fn samples(&self, path: Path) -> &[Sample] {
        self.0.get(&path).map_or(&[], Vec::as_slice)
    }

    /// For each round, the cost of a delivered packet in each direction. A path that drops packets
    /// pays for them too.
    fn costs(&self, path: Path) -> impl Iterator<Item = [f64; 2]> {
        self.samples(path).iter().zip(self.samples(Path::Harness)).map(|(sample, harness)| {
            [0, 1].map(|way| {
                (sample.nanoseconds[way] - harness.nanoseconds[way])
                    / sample.delivered[way].min(1.0)
            })
        })
    }

    fn sums(&self, path: Path) -> impl Iterator<Item = f64> {
        self.costs(path).map(|[out, back]| out + back)
    }

    fn delivered(&self, path: Path) -> f64 {
        self.samples(path).iter().flat_map(|sample| sample.delivered).fold(1.0, f64::min)
    }

    fn ratios(&self) -> [(&'static str, &'static str, Spread); 5] {
        let is_faster = |a: &Path, b: &Path| {
            Spread::of(self.sums(*a)).median().total_cmp(&Spread::of(self.sums(*b)).median())
        };
        let masquerade = std::cmp::min_by(Path::Iptables, Path::Nftables, is_faster);
        let ratio = |over, under| {
            Spread::of(self.sums(over).zip(self.sums(under)).map(|(over, under)| over / under))
        };
        [
            (
                "direct_vs_masquerade",
                "The faster masquerade over the direct path",
                ratio(masquerade, Path::Direct),
            ),
            (
                "direct_vs_iptables",
                "iptables MASQUERADE over the direct path",
                ratio(Path::Iptables, Path::Direct),
            ),
            (
                "direct_with_policy_vs_masquerade",
                "The faster masquerade over it with a policy",
                ratio(masquerade, Path::DirectWithPolicy),
            ),
            (
                "direct_vs_forwarding",
                "Plain forwarding over the direct path",
                ratio(Path::Forwarding, Path::Direct),
            ),
            (
                "kernel_path_cost_vs_masquerade",
                "The kernel's path over iptables MASQUERADE",
                ratio(Path::Kernel, Path::Iptables),
            ),
        ]
    }

    pub fn ensure_direct_path_is_cheaper(&self) -> Result<()> {
        let [(_, _, ratio), ..] = self.ratios();
        ensure!(ratio.median() > 1.0, "the direct path is not cheaper than netfilter's masquerade");
        Ok(())
    }

    pub fn table(&self) -> String {
        let mut text = format!(
            "CPU time for one 64-byte packet, in ns, with no encryption: {PEERS} peers, {FLOWS} flows, median of {} rounds\n\n\
             {:36} {:>9} {:>6} {:>6} {:>13} {:>10}\n",
            self.samples(Path::Harness).len(),
            "",
            "From peer",
            "Reply",
            "Both",
            "Quartiles",
            "Delivered"
        );
        for (path, _, name) in ROWS {
            let [out, back] =
                [0, 1].map(|way| Spread::of(self.costs(path).map(|costs| costs[way])).median());
            let Spread([low, both, high]) = Spread::of(self.sums(path));
            let (quartiles, delivered) =
                (format!("{low:.0} to {high:.0}"), 100.0 * self.delivered(path));
            text += &format!(
                "{name:36} {out:9.0} {back:6.0} {both:6.0} {quartiles:>13} {delivered:9.1}%\n"
            );
        }
        text += "\n";
        for (_, name, Spread([low, median, high])) in self.ratios() {
            text += &format!("{name:44} {median:5.2}  ({low:.2} to {high:.2})\n");
        }
        text
    }

    pub fn json(&self) -> Value {
        let paths = ROWS.map(|(path, key, _)| {
            let [out, back] =
                [0, 1].map(|way| Spread::of(self.costs(path).map(|costs| costs[way])).median());
            let Spread([low, both, high]) = Spread::of(self.sums(path));
            let figures = json!({
                "from_peer_ns": out, "reply_ns": back, "both_ns": both,
                "both_quartiles_ns": [low, high], "delivered": self.delivered(path),
            });
            (key.to_owned(), figures)
        });
        let summary = self.ratios().map(|(key, _, ratio)| (key.to_owned(), json!(ratio.median())));
        json!({
            "settings": {"peers": PEERS, "flows": FLOWS, "packets": PACKETS, "rounds": self.samples(Path::Harness).len()},
            "paths": Value::Object(paths.into_iter().collect()),
            "summary": Value::Object(summary.into_iter().collect()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(direct: Sample) -> Report {
        let mut report = Report::default();
        let whole = |cost| Sample { nanoseconds: [cost; 2], delivered: [1.0; 2] };
        for (path, sample) in [
            (Path::Harness, whole(100.0)),
            (Path::Iptables, whole(700.0)),
            (Path::Nftables, whole(500.0)),
            (Path::Direct, direct),
        ] {
            report.add(path, sample);
        }
        report
    }

    #[test]
    fn the_headline_is_net_of_the_harness_and_against_the_faster_baseline() {
        let report = report(Sample { nanoseconds: [300.0; 2], delivered: [1.0; 2] });
        assert_eq!(report.json()["summary"]["direct_vs_masquerade"], 2.0);
        assert!(report.ensure_direct_path_is_cheaper().is_ok());
    }

    #[test]
    fn a_path_cannot_win_by_dropping_packets() {
        let report = report(Sample { nanoseconds: [150.0; 2], delivered: [1.0, 0.0] });
        assert!(report.ensure_direct_path_is_cheaper().is_err());
    }
}
