//! The two specs, validated.

mod network;
mod peer;

use wgnode_api::Problem;

pub use self::network::*;
pub use self::peer::*;
pub use crate::fields::List;

fn keepalive(seconds: Option<i32>) -> Result<Option<u16>, Problem> {
    crate::fields::bounded("spec.persistentKeepalive", seconds, 0..=u16::MAX)
}
