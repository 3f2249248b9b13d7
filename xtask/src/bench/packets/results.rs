//! The costs of gateways that were measured together.

use anyhow::Result;

use super::gateway::Gateway;
use super::load::{Between, Load, Traffic};
use super::measure::{Sample, Schedule, Workload, measure};
use crate::bench::report::{PathCost, Report, Spread};

const TURNS_IN_ROUND: usize = 16;

/// The samples of each gateway, after those of the benchmark's own overhead.
pub struct Results(pub Vec<Vec<Sample>>);

/// The cost of a round trip in each round, in nanoseconds.
#[derive(Clone)]
pub struct Costs {
    pub net: Vec<f64>,
    /// With the benchmark's own overhead: the system call, and making and freeing the packet.
    pub gross: Vec<f64>,
    /// The part that the agent and the kernel's threads took.
    pub background: f64,
}

impl Results {
    pub fn of_traffic(
        forwarding: &Gateway,
        gateways: &[&Gateway],
        traffic: Traffic,
        rounds: usize,
    ) -> Result<Self> {
        let loads = gateways.iter().map(|gateway| Load::open(gateway, traffic));
        let loads = [harness(forwarding, traffic)].into_iter().chain(loads);
        Self::of_loads(loads.collect::<Result<_>>()?, rounds)
    }

    /// The warm-up lasts a round, or until each flow has sent six packets each way.
    pub fn of_loads(mut loads: Vec<Load<'_>>, rounds: usize) -> Result<Self> {
        let warm_up =
            loads.iter().map(|load| 6 * load.turns_for_all()).fold(TURNS_IN_ROUND, usize::max);
        Self::of(&mut loads, Schedule { warm_up, rounds, turns_in_round: TURNS_IN_ROUND })
    }

    pub fn of(loads: &mut [impl Workload], schedule: Schedule) -> Result<Self> {
        let mut loads: Vec<_> = loads.iter_mut().map(|load| load as &mut dyn Workload).collect();
        measure(&mut loads, schedule).map(Self)
    }

    fn net(&self, gateway: usize) -> impl Iterator<Item = [f64; 2]> {
        self.0[gateway + 1].iter().zip(&self.0[0]).map(|(sample, harness)| sample.net_of(harness))
    }

    pub fn costs<const N: usize>(&self) -> [Costs; N] {
        std::array::from_fn(|gateway| self.costs_of(gateway))
    }

    fn costs_of(&self, gateway: usize) -> Costs {
        let gross = self.0[gateway + 1].iter().map(|sample| sample.net_of(&Sample::NOTHING));
        let sum = |[request, reply]: [f64; 2]| request + reply;
        let samples = self.0[gateway + 1].iter();
        let background = Spread::of(samples.map(|sample| sample.background)).median();
        Costs {
            net: self.net(gateway).map(sum).collect(),
            gross: gross.map(sum).collect(),
            background,
        }
    }

    pub fn path(&self, gateway: usize, key: &'static str, name: &'static str) -> PathCost {
        let [from_peer, reply] =
            [0, 1].map(|way| Spread::of(self.net(gateway).map(|costs| costs[way])).median());
        let (samples, Costs { net, gross, background }) =
            (&self.0[gateway + 1], self.costs_of(gateway));
        PathCost {
            key,
            name,
            from_peer,
            reply,
            both: Spread::of(net),
            gross: Spread::of(gross).median(),
            background,
            delivered: samples.iter().flat_map(|sample| sample.delivered).fold(1.0, f64::min),
        }
    }
}

/// The load that measures the benchmark's own overhead.
pub fn harness(forwarding: &Gateway, mut traffic: Traffic) -> Result<Load<'_>> {
    // The plain forwarding gateway has no DNAT rule for the Service.
    if traffic.between == Between::PeersAndService {
        traffic.between = Between::PeersAndServer;
    }
    Load::open_from(forwarding, &forwarding.tunnel, traffic, true)
}

impl Costs {
    pub fn faster<'a>(&'a self, other: &'a Self) -> &'a Self {
        let median = |costs: &Self| Spread::of(costs.net.iter().copied()).median();
        if median(self) <= median(other) { self } else { other }
    }

    /// Reports these costs of ours in nanoseconds, beside a rival's.
    pub fn report_beside(&self, rival: &Self, key: &str, report: &mut Report) {
        let net = |costs: &Self| Spread::of(costs.net.iter().copied());
        report.add(format!("{key}_ns"), "Our cost for two packets", net(self));
        let meaning = "The part of that which the agent and the kernel's threads took";
        report.add(format!("{key}_background_ns"), meaning, self.background);
        report.add(format!("{key}_masquerade_ns"), "The faster masquerade's cost", net(rival));
    }

    /// Reports these costs over `under`: net of the benchmark's overhead, and with it.
    pub fn report_over(&self, under: &Self, key: &str, meaning: &str, report: &mut Report) {
        report.add(key, meaning, Spread::of_ratios(&self.net, &under.net));
        let meaning = "The same, with the benchmark's own overhead in both costs";
        report.add(format!("{key}_gross"), meaning, Spread::of_ratios(&self.gross, &under.gross));
    }
}
