//! The IP forwarding sysctls. wgnode never turns them off again, since other software may have come
//! to rely on them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use wgnode_core::pool::Family;

const IPV6_DEVICES: &str = "/proc/sys/net/ipv6/conf";

/// The path of the family's forwarding sysctl.
pub fn switch(family: Family) -> &'static Path {
    Path::new(match family {
        Family::V4 => "/proc/sys/net/ipv4/ip_forward",
        Family::V6 => "/proc/sys/net/ipv6/conf/all/forwarding",
    })
}

/// Whether the device can have IPv6 addresses. One whose MTU is below 1280 has no settings of its own.
pub fn has_ipv6(device: &str) -> bool {
    let setting = |device| fs::read_to_string(format!("{IPV6_DEVICES}/{device}/disable_ipv6"));
    setting(device).or_else(|_| setting("default")).is_ok_and(|value| value.trim() == "0")
}

pub fn is_enabled(family: Family) -> Result<bool> {
    let state = fs::read_to_string(switch(family)).with_context(|| {
        format!("cannot read the {family} forwarding sysctl: is {family} disabled on this node?")
    })?;
    Ok(state.trim() != "0")
}

pub fn enable(family: Family) -> Result<()> {
    if is_enabled(family)? {
        return Ok(());
    }
    let switch = switch(family);
    let turn_on = || {
        if family == Family::V6 {
            keep_router_advertisements()?;
        }
        fs::write(switch, "1")
    };
    turn_on()
        .with_context(|| format!("{family} forwarding is off: write 1 to {}", switch.display()))?;
    tracing::info!("turned {family} forwarding on");
    Ok(())
}

/// With forwarding on, Linux ignores router advertisements unless `accept_ra` is 2, and the node
/// would lose its IPv6 default route.
fn keep_router_advertisements() -> std::io::Result<()> {
    for device in fs::read_dir(IPV6_DEVICES)? {
        let device = device?;
        let setting = device.path().join("accept_ra");
        let is_template = device.file_name() == "all" || device.file_name() == "default";
        if !is_template && fs::read_to_string(&setting).is_ok_and(|value| value.trim() == "1") {
            fs::write(setting, "2")?;
        }
    }
    Ok(())
}
