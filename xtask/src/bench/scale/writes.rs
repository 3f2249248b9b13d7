//! Counts wgnode's writes to the API server.

use std::collections::BTreeMap;
use std::time::Duration;

use wgnode_lab::cluster::Request;

/// How often an idle agent or controller renews its Lease.
const IDLE_RENEWAL: Duration = Duration::from_secs(2);

/// The writes among `requests`, failed ones too, by resource. They leave out the renewals that each
/// Lease would have had anyway in the time `elapsed`.
pub fn by_resource(requests: &[Request], elapsed: Duration) -> BTreeMap<&str, usize> {
    let idle = elapsed.div_duration_f64(IDLE_RENEWAL) as usize;
    let (mut counts, mut renewals) = (BTreeMap::new(), BTreeMap::new());
    for Request { resource, name, .. } in requests.iter().filter(|request| request.is_write()) {
        if resource == "leases" {
            let renewals = renewals.entry(name).or_insert(0);
            *renewals += 1;
            if *renewals <= idle {
                continue;
            }
        }
        *counts.entry(resource.as_str()).or_default() += 1;
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_write_counts_but_each_leases_renewals_at_the_idle_rate() {
        let requests = [
            (8, "patch", "leases", "busy", 200),
            (1, "patch", "leases", "slow", 200),
            (2, "create", "secrets", "a", 409),
            (4, "get", "secrets", "a", 200),
        ];
        let requests = requests.into_iter().flat_map(|(count, verb, resource, name, code)| {
            let [verb, resource, name, account, namespace] =
                [verb, resource, name, "", ""].map(str::to_owned);
            vec![Request { account, verb, resource, namespace, name, code }; count]
        });
        let requests: Vec<_> = requests.collect();
        let counts = by_resource(&requests, Duration::from_secs(10));
        assert_eq!(counts, [("leases", 3), ("secrets", 2)].into());
    }
}
