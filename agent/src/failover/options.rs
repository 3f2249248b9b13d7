//! The failover's flags, and the times that follow from them.

use std::time::Duration;

use jiff::SignedDuration;

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Failover")]
#[group(id = "failover")]
pub struct Options {
    /// How long a gateway and its node must be silent before a standby takes over, such as 400ms or 2s
    #[arg(long, value_name = "TIME", default_value = "400ms", value_parser = silence)]
    pub failover_after: Duration,
    /// The UDP and TCP port on which gateways talk to each other; 0 leaves failover to the controller
    #[arg(long, value_name = "PORT", default_value_t = 9587)]
    pub failover_port: u16,
}

impl Options {
    /// The time between two heartbeats, and how long a probe waits for its answer.
    pub fn interval(&self) -> Duration {
        self.failover_after / 4
    }
}

fn silence(text: &str) -> Result<Duration, String> {
    let time = text.parse::<SignedDuration>().ok().and_then(|time| time.try_into().ok());
    let allowed = Duration::from_millis(100)..=Duration::from_secs(5);
    time.filter(|time| allowed.contains(time))
        .ok_or_else(|| "not a time from 100ms to 5s".to_owned())
}
