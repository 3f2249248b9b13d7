//! What the install settings of a shared cluster allow its tenants. An empty list allows everything.

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use wgnode_api::Problem;

use crate::floating::FloatingAddresses;
use crate::pool::{Pool, covers};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bounds {
    pub namespaces: Vec<String>,
    pub pools: Vec<IpNetwork>,
    /// Limits peers' routes, and peers' addresses that are outside their pool.
    pub routes: Vec<IpNetwork>,
    /// Limits floating addresses. Here an empty list allows none, and `None`, as without a cluster, any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floating: Option<Vec<IpNetwork>>,
}

impl Bounds {
    pub fn check_namespace(&self, namespace: &str) -> Result<(), Problem> {
        match self.namespaces.is_empty()
            || self.namespaces.iter().any(|allowed| allowed == namespace)
        {
            true => Ok(()),
            false => {
                Err(Problem::new("metadata.namespace", "the install settings do not serve it"))
            }
        }
    }

    pub fn check_pools(&self, pools: &[Pool]) -> Result<(), Problem> {
        pools
            .iter()
            .try_for_each(|pool| within(pool.prefix(), &self.pools, pool.family().pool_field()))
    }

    pub fn check_floating(&self, floating: &FloatingAddresses) -> Result<(), Problem> {
        let Some(ranges) = &self.floating else { return Ok(()) };
        if ranges.is_empty() {
            let cause = "the install settings allow no floating address; set floatingRanges";
            return floating.check(|_| Some(cause.to_owned()));
        }
        floating.iter().try_for_each(|(field, address)| within(address.into(), ranges, field))
    }

    pub fn check_route(&self, route: IpNetwork, field: &str) -> Result<(), Problem> {
        within(route, &self.routes, field)
    }
}

fn within(prefix: IpNetwork, allowed: &[IpNetwork], field: &str) -> Result<(), Problem> {
    if allowed.is_empty() || allowed.iter().any(|range| covers(*range, prefix)) {
        return Ok(());
    }
    let allowed: Vec<String> = allowed.iter().map(IpNetwork::to_string).collect();
    let cause =
        format!("{prefix} is outside what the install settings allow: {}", allowed.join(", "));
    Err(Problem::new(field, cause))
}
