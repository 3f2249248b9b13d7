//! Conntrack's timeouts, which bound how long it may miss a flow's packets.

use wgnode_abi::SECOND;

/// The longest that an offload lasts, in seconds.
const LONGEST_OFFLOAD: u32 = 30;
const READ_EVERY: u64 = SECOND;

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// The shortest that a packet of an open flow can give its entry.
    shortest: u32,
    udp_stream: u32,
}

impl Default for Timeouts {
    /// The kernel's defaults.
    fn default() -> Self {
        Self { shortest: 30, udp_stream: 120 }
    }
}

impl Timeouts {
    /// `setting` reads the sysctl `net.netfilter.nf_conntrack_NAME`, which is missing without conntrack.
    fn from_settings(setting: impl Fn(&str) -> Option<u32>) -> Self {
        let udp_stream = setting("udp_timeout_stream").unwrap_or(Self::default().udp_stream);
        let others = [
            "udp_timeout",
            "tcp_timeout_established",
            "tcp_timeout_unacknowledged",
            "tcp_timeout_max_retrans",
        ];
        Self {
            shortest: others.into_iter().filter_map(setting).fold(udp_stream, u32::min),
            udp_stream,
        }
    }

    fn offload_seconds(self) -> u32 {
        self.shortest.min(LONGEST_OFFLOAD)
    }

    /// In nanoseconds. An entry outlasts an offload even if the agent never refreshes it.
    pub fn offload_lifetime(self) -> u64 {
        u64::from(self.offload_seconds()) * SECOND
    }

    /// An entry that has less time left just after a packet has a timeout policy of its own, and might
    /// expire before it is refreshed.
    pub fn least_remaining(self) -> u32 {
        self.offload_seconds() * 3 / 4
    }

    /// What keeps a UDP entry for as long as if conntrack saw the offload's last packet.
    pub fn for_offloaded_udp(self) -> u32 {
        self.udp_stream.saturating_add(self.offload_seconds())
    }
}

#[derive(Default)]
pub struct CachedTimeouts {
    timeouts: Timeouts,
    read_again_at: u64,
}

impl CachedTimeouts {
    pub fn at(&mut self, now: u64) -> Timeouts {
        if now >= self.read_again_at {
            self.read_again_at = now + READ_EVERY;
            self.timeouts = Timeouts::from_settings(|name| {
                let path = format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
                std::fs::read_to_string(path).ok()?.trim().parse().ok()
            });
        }
        self.timeouts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offload_lasts_no_longer_than_any_timeout_of_an_open_flow() {
        assert_eq!(Timeouts::from_settings(|_| None).offload_lifetime(), 30 * SECOND);
        for short in ["udp_timeout", "udp_timeout_stream", "tcp_timeout_unacknowledged"] {
            let timeouts = Timeouts::from_settings(|name| Some(if name == short { 4 } else { 99 }));
            assert_eq!((timeouts.offload_lifetime(), timeouts.least_remaining()), (4 * SECOND, 3));
        }
        assert_eq!(Timeouts::default().for_offloaded_udp(), 150);
    }
}
