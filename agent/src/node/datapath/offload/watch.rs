//! The thread that watches the node's routing and firewall. Offloads carry packets only while it runs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use wgnode_abi::MILLISECOND;

use super::validity::{Validity, lifetime};
use crate::node::datapath::clock::now;
use crate::node::datapath::conntrack::CachedTimeouts;
use crate::node::datapath::maps::Maps;
use crate::node::firewall::RulesetReader;
use crate::node::routing_events::RoutingEvents;

const INTERVAL: Duration = Duration::from_millis(400);
/// How long one look at the node counts. So a change applies within this time even if the agent stops.
const TRUSTED_FOR: u64 = 1200 * MILLISECOND;

pub struct OffloadWatch {
    maps: Arc<Maps>,
    routing: RoutingEvents,
    rules: RulesetReader,
    timeouts: CachedTimeouts,
    validity: Validity,
}

impl OffloadWatch {
    pub fn open(maps: Arc<Maps>) -> Result<Self> {
        Ok(Self {
            maps,
            routing: RoutingEvents::open().context("listening for changes of routing")?,
            rules: RulesetReader::default(),
            timeouts: CachedTimeouts::default(),
            validity: Validity::default(),
        })
    }

    pub fn run(mut self) {
        let mut has_warned = false;
        loop {
            if let Err(error) = self.look()
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("flows cannot take the direct path: {error:#}");
            }
            std::thread::sleep(INTERVAL);
        }
    }

    fn look(&mut self) -> Result<()> {
        let (started, rules, offloads) = (now(), self.rules.read(), self.maps.offloads());
        if self.validity.has_ended(rules, self.routing.has_changed(), started) {
            offloads.invalidate()?;
        }
        let longest = self.timeouts.at(started).offload_lifetime();
        offloads.renew(started + TRUSTED_FOR, lifetime(rules, longest))
    }
}
