//! Whether another gateway is alive, by its heartbeats and by probes of its node.
//!
//! Silence alone shows little: the agent may be restarting or starved of CPU while its kernel serves on.
//! So a silent gateway's port is probed by TCP, which its kernel answers with or without the agent.

use std::time::Duration;

use tokio::time::Instant;

/// One lost packet must not start a failover.
const PROBES_TO_FAIL: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Liveness {
    /// `--failover-after`.
    limit: Duration,
    heard_at: Option<Instant>,
    answered_at: Option<Instant>,
    /// When the last probe began, and whether it is still open.
    probed: Option<(Instant, bool)>,
    /// The probes since the last sign of life that got no answer, and when the last of them began.
    unanswered: (u32, Option<Instant>),
    /// Whether TCP has ever got through. If not, an unanswered probe may only show a firewall.
    is_reachable: bool,
}

impl Liveness {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            heard_at: None,
            answered_at: None,
            probed: None,
            unanswered: (0, None),
            is_reachable: false,
        }
    }

    pub fn note_heartbeat(&mut self, now: Instant) {
        (self.heard_at, self.unanswered) = (Some(now), (0, None));
    }

    pub fn note_connection(&mut self) {
        self.is_reachable = true;
    }

    /// When to probe next. `None` while a probe is open, and for a gateway that was never heard.
    pub fn probe_at(&self) -> Option<Instant> {
        let silent_from = self.heard_at? + self.limit / 2;
        match self.probed {
            Some((_, true)) => None,
            Some((began, false)) => Some(silent_from.max(began + self.limit / 4)),
            None => Some(silent_from),
        }
    }

    pub fn note_probe(&mut self, now: Instant) {
        self.probed = Some((now, true));
    }

    /// A probe that has counted as unanswered may still be answered later.
    pub fn note_result(&mut self, began: Instant, is_answered: bool, now: Instant) {
        self.probed = self.probed.map(|(last, is_open)| (last, is_open && last != began));
        if is_answered {
            (self.answered_at, self.unanswered) = (Some(now), (0, None));
        } else if self.last_sign() <= Some(began) {
            self.unanswered = (self.unanswered.0.saturating_add(1), Some(began));
        }
    }

    pub fn last_sign(&self) -> Option<Instant> {
        self.heard_at.max(self.answered_at)
    }

    /// `None` if it was never heard.
    pub fn silence(&self, now: Instant) -> Option<Duration> {
        self.heard_at.map(|heard_at| now.saturating_duration_since(heard_at))
    }

    pub fn is_heard(&self, now: Instant) -> bool {
        self.silence(now).is_some_and(|silence| silence < self.limit)
    }

    /// Whether there has been no sign of life for half of the limit.
    pub fn is_suspect(&self, now: Instant) -> bool {
        self.is_reachable && self.last_sign().is_some_and(|sign| now >= sign + self.limit / 2)
    }

    /// If the node is down: when the last probe began that shows it.
    pub fn down_at(&self, now: Instant) -> Option<Instant> {
        let is_silent = self.last_sign().is_some_and(|sign| now >= sign + self.limit);
        self.unanswered
            .1
            .filter(|_| self.is_reachable && is_silent && self.unanswered.0 >= PROBES_TO_FAIL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first millisecond at which a gateway counts as down that was last heard at 0. This node
    /// does nothing during `paused`.
    fn down_after(
        is_reachable: bool,
        answers: impl Fn(u64) -> bool,
        paused: std::ops::Range<u64>,
    ) -> Option<u64> {
        let (start, mut liveness, mut open) =
            (Instant::now(), Liveness::new(Duration::from_millis(400)), None);
        let at = |time| start + Duration::from_millis(time);
        liveness.note_heartbeat(start);
        liveness.is_reachable = is_reachable;
        (0..10_000).filter(|time| !paused.contains(time)).find(|time| {
            if let Some(began) = open.take_if(|began| answers(*began) || *time >= *began + 100) {
                liveness.note_result(at(began), answers(began), at(*time));
            }
            if liveness.probe_at().is_some_and(|due| due <= at(*time)) {
                liveness.note_probe(at(*open.insert(*time)));
            }
            liveness.down_at(at(*time)).is_some()
        })
    }

    #[test]
    fn a_node_is_down_once_neither_its_agent_nor_its_kernel_has_answered_for_the_limit() {
        assert_eq!(down_after(true, |_| false, 0..0), Some(400));
        assert_eq!(down_after(true, |_| true, 0..0), None);
        assert_eq!(down_after(true, |time| time % 300 == 0, 0..0), None, "most probes are lost");
        assert_eq!(down_after(true, |time| time <= 3000, 0..0), Some(3401));
    }

    #[test]
    fn neither_a_pause_of_this_node_nor_a_firewall_is_evidence() {
        assert_eq!(down_after(true, |_| true, 100..5000), None);
        assert_eq!(down_after(true, |_| false, 100..5000), Some(5200));
        assert_eq!(down_after(false, |_| false, 0..0), None);
    }
}
