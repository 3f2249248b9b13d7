//! This test needs no cluster. It is in this tier because it sleeps for three minutes, which costs
//! no time beside the long cluster test.

use std::time::Duration;

use anyhow::Result;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::Probe;

/// WireGuard's REJECT_AFTER_TIME, and a little more.
const LONGER_THAN_A_SESSION: Duration = Duration::from_secs(183);

#[test]
fn the_userspace_device_keeps_the_first_session_of_a_client_that_comes_late() -> Result<()> {
    let site =
        Site::start(&(site::network("useWgUserspaceImplementation: true") + &peer("alice", "")))?;
    std::thread::sleep(LONGER_THAN_A_SESSION);
    let alice = site.connect("alice")?;
    let probe = Probe::start(alice.host(), SERVER[0])?;
    let handshake = alice.last_handshake()?;
    probe.advance(500)?;
    assert_eq!((probe.finish()?.lost, alice.last_handshake()?), (0, handshake));
    Ok(())
}
