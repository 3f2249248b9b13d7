//! The portal as the chart deploys it, with an OIDC provider, two gateways, and ways to use it.
//!
//! ```text
//! browser or curl ── proxy ─┬─ replica ─┬─ API server, gateways
//!                           └─ replica ─┴─ provider
//! ```
//!
//! All but the gateways are on the loopback of the control plane's namespace.

mod browser;
mod deployment;
mod provider;
mod proxy;
mod visitor;

pub use self::browser::Browser;
pub use self::deployment::{Deployment, NAMESPACE, Ports, install};
pub use self::provider::ACCOUNTS;
pub use self::proxy::Proxy;
pub use self::visitor::Visitor;
