//! The tiers of tests: what each needs and where it runs.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;
use clap::ValueEnum;
use wgnode_lab::tools::{self, Tool};
use wgnode_lab::vm::Kernel;

/// A group of checks. On each kernel they run in this order, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Tier {
    /// lint and unit, which need no root
    Quick,
    /// rustfmt, clippy, Biome, tsc, import cycles and layers, and whether the eBPF object or the manifest is
    /// stale
    Lint,
    /// Every test outside the wgnode-tests package
    Unit,
    /// The eBPF programs, on every kernel
    Datapath,
    /// The datapath beside iptables, with and without its direct path, and with 100,000 flows
    Parity,
    /// Stock clients through a gateway, on every kernel
    Tunnel,
    /// The troubleshooting commands, and the metrics in a real Prometheus
    Commands,
    /// The kernel's WireGuard, on the emulated kernels
    Kernel,
    /// The controller and agents against an API server
    Control,
    /// The portal, with Chromium, an OIDC provider and an API server
    Portal,
    /// The image on a Kubernetes node
    Cluster,
    /// A short run of `cargo xtask chaos`
    Chaos,
    /// The binary that `cargo install` gives
    Install,
    /// datapath and tunnel on an emulated arm64 kernel. Runs only if it is named
    Arm64,
}

/// The kernel that a test binary runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Host,
    Guest(Kernel),
}

/// One line of the final table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub tier: Tier,
    pub place: Place,
}

/// The steps for the `asked` tiers (all, if none), narrowed to the places in `on` (if any).
pub fn plan(asked: &[Tier], on: &[Place]) -> Vec<Step> {
    let is_asked = |tier: &&Tier| {
        asked.is_empty()
            || asked.contains(tier)
            || (!tier.needs_root() && asked.contains(&Tier::Quick))
    };
    let tiers = Tier::value_variants().iter().filter(is_asked);
    let arm64 = Place::Guest(Kernel::Arm64);
    let on_arm64 = [Tier::Datapath, Tier::Tunnel]
        .into_iter()
        .filter(|tier| asked.contains(&Tier::Arm64) || (on.contains(&arm64) && is_asked(&tier)));
    tiers
        .flat_map(|&tier| tier.places().into_iter().map(move |place| Step { tier, place }))
        .chain(on_arm64.map(|tier| Step { tier, place: arm64 }))
        .filter(|step| on.is_empty() || on.contains(&step.place))
        .collect()
}

impl Tier {
    pub fn needs_root(self) -> bool {
        !matches!(self, Self::Quick | Self::Lint | Self::Unit)
    }

    fn places(self) -> Vec<Place> {
        let guests = Kernel::ALL.map(Place::Guest);
        match self {
            Self::Quick | Self::Arm64 => Vec::new(),
            Self::Datapath | Self::Tunnel => [Place::Host].into_iter().chain(guests).collect(),
            Self::Kernel => guests.to_vec(),
            _ => vec![Place::Host],
        }
    }
}

impl Step {
    /// Whether the step runs the release build. Under emulation, an unoptimised wgnode would take
    /// minutes to read a few thousand peers.
    pub fn needs_release(self) -> bool {
        (self.is_emulated() && !self.is_on_arm64()) || self.tier == Tier::Install
    }

    /// Whether the step runs programs that are built for arm64.
    pub fn is_on_arm64(self) -> bool {
        self.place == Place::Guest(Kernel::Arm64)
    }

    /// Whether the step runs an emulated machine, which keeps one of the host's cores busy.
    pub fn is_emulated(self) -> bool {
        self.place != Place::Host || matches!(self.tier, Tier::Cluster | Tier::Chaos)
    }

    /// The tools that the step needs.
    pub fn tools(self) -> Vec<&'static Tool> {
        let groups: &[&'static [Tool]] = match self.tier {
            Tier::Quick | Tier::Unit | Tier::Arm64 => &[],
            Tier::Lint => &[tools::EBPF, &[tools::HELM, tools::NODE_JS, tools::NPM_PACKAGES]],
            Tier::Datapath | Tier::Parity => &[tools::NETWORK],
            Tier::Tunnel | Tier::Kernel => &[tools::NETWORK, tools::DNS],
            Tier::Commands => &[tools::NETWORK, &[tools::PROMETHEUS]],
            Tier::Chaos => {
                &[tools::NETWORK, tools::CONTROL_PLANE, tools::VM, &[tools::KERNEL_6_12]]
            }
            Tier::Control => &[tools::NETWORK, tools::DNS, tools::CONTROL_PLANE, &[tools::HELM]],
            Tier::Portal => {
                &[tools::NETWORK, tools::CONTROL_PLANE, tools::PORTAL, &[tools::CHROMIUM]]
            }
            Tier::Cluster => {
                &[tools::NETWORK, tools::CONTROL_PLANE, tools::VM, tools::NODE, &[tools::HELM]]
            }
            Tier::Install => &[tools::NETWORK, &[tools::GIT]],
        };
        let mut tools: Vec<_> = groups.iter().copied().flatten().collect();
        if let Place::Guest(kernel) = self.place {
            tools.extend(kernel.tools());
        }
        tools
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.place {
            Place::Host => write!(f, "{}", self.tier),
            Place::Guest(kernel) => write!(f, "{} on {kernel}", self.tier),
        }
    }
}

impl FromStr for Place {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        match text {
            "host" => Ok(Self::Host),
            _ => text.parse().map(Self::Guest).context("choose host, 6.1, 6.12 or arm64"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(asked: &[Tier], on: &[Place]) -> Vec<String> {
        plan(asked, on).iter().map(Step::to_string).collect()
    }

    #[test]
    fn tiers_run_once_each_and_cheapest_first() {
        let asked = [Tier::Kernel, Tier::Unit, Tier::Quick];
        assert_eq!(names(&asked, &[]), ["lint", "unit", "kernel on 6.1", "kernel on 6.12"]);
    }

    #[test]
    fn naming_a_kernel_leaves_only_what_runs_on_it() {
        let on = [Place::Guest(Kernel::V6_1)];
        assert_eq!(names(&[], &on), ["datapath on 6.1", "tunnel on 6.1", "kernel on 6.1"]);
    }

    #[test]
    fn arm64_runs_only_on_request() {
        let on = [Place::Guest(Kernel::Arm64)];
        assert!(!plan(&[], &[]).iter().any(|step| step.is_on_arm64()));
        assert_eq!(names(&[Tier::Arm64], &[]), ["datapath on arm64", "tunnel on arm64"]);
        assert_eq!(names(&[Tier::Tunnel], &on), ["tunnel on arm64"]);
    }
}
