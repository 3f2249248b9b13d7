//! How many requests a replica takes.

use std::net::IpAddr;
use std::num::NonZeroU32;

use axum::http::StatusCode;
use governor::{DefaultDirectRateLimiter, DefaultKeyedRateLimiter, Quota, RateLimiter};
use wgnode_api::Account;

use super::refusal::Refusal;

/// For each account.
const READS: Quota = quota(600, 100);
const WRITES: Quota = quota(30, 30);
/// For each client address. A whole office may share one.
const SIGN_INS: Quota = quota(120, 120);
/// For all together, since each sign-in sends requests to the provider.
const ALL_SIGN_INS: Quota = quota(3000, 500);

const fn quota(per_minute: u32, burst: u32) -> Quota {
    Quota::per_minute(NonZeroU32::new(per_minute).unwrap())
        .allow_burst(NonZeroU32::new(burst).unwrap())
}

pub struct Limits {
    reads: DefaultKeyedRateLimiter<Account>,
    writes: DefaultKeyedRateLimiter<Account>,
    sign_ins: DefaultKeyedRateLimiter<IpAddr>,
    all_sign_ins: DefaultDirectRateLimiter,
}

impl Limits {
    pub fn new() -> Self {
        Self {
            reads: RateLimiter::keyed(READS),
            writes: RateLimiter::keyed(WRITES),
            sign_ins: RateLimiter::keyed(SIGN_INS),
            all_sign_ins: RateLimiter::direct(ALL_SIGN_INS),
        }
    }

    pub fn admit(&self, account: &Account, is_write: bool) -> Result<(), Refusal> {
        (if is_write { &self.writes } else { &self.reads })
            .check_key(account)
            .map_err(|_| too_many())
    }

    pub fn admit_sign_in(&self, client: IpAddr) -> Result<(), Refusal> {
        self.sign_ins
            .check_key(&client)
            .and_then(|()| self.all_sign_ins.check())
            .map_err(|_| too_many())
    }

    /// Forgets the clients that have their whole allowance again.
    pub fn prune(&self) {
        self.reads.retain_recent();
        self.writes.retain_recent();
        self.sign_ins.retain_recent();
    }
}

fn too_many() -> Refusal {
    Refusal(
        StatusCode::TOO_MANY_REQUESTS,
        "That was too many requests. Wait a minute, and try again.".to_owned(),
    )
}
