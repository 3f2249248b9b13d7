//! Names and dialled sites while the agent restarts, which only the kernel's WireGuard outlives.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::dns::{self, Dnsmasq, dig};
use wgnode_lab::manifest::{peer, policy};
use wgnode_lab::router::{HOST, PREFIX, Router};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO};
use wgnode_tests::{eventually, refusal};

use crate::{assert_no_extra_handshake, show};

#[test]
fn a_restart_refuses_no_lookup_closes_no_address_and_keeps_a_dialled_session() -> Result<()> {
    let fields = format!("peerDomain: vpn.test, defaultAction: Reject, dns: {}", SERVER[0]);
    let office = peer("office", &format!("routes: [{PREFIX}], endpoint: '198.51.100.2:4500'"));
    let rule = policy("all", "", "{action: Accept, to: {host: git.example.test}}");
    let mut site = Site::start(&(site::network(&fields) + &peer("alice", "") + &office + &rule))?;
    let _upstream =
        Dnsmasq::start(&site.server, SERVER[0], "192.0.2.2 git.example.test", "--local-ttl=3000")?;
    let router =
        Router::listening(&site.host("router")?, &site.wgnode.run("config office --site")?)?;
    let (alice, server) = (site.connect("alice")?, SocketAddr::from(([10, 8, 0, 1], 53)));
    assert_eq!(dig(alice.host(), server.ip(), "git.example.test")?, "192.0.2.2");
    eventually("the site", || Ok(traffic::seen_over_tcp(&site.gateway, HOST).is_ok()))?;
    let handshake = router.client.last_handshake()?;

    site.wgnode.daemon()?.kill()?;
    // No timer of the kernel's goes on dialling for an agent that has died.
    assert!(show(&site, "persistent-keepalive")?.iter().all(|peer| peer[1] == "off"));
    let (socket, query) = (traffic::udp(alice.host(), 0, server)?, dns::query(1, "alice.vpn.test"));
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    assert_eq!(traffic::exchange(&socket, &query).unwrap_err().kind(), ErrorKind::WouldBlock);
    let connect = || Ok(TcpStream::connect_timeout(&server, Duration::from_secs(2))?);
    assert_eq!(refusal(alice.host().enter(connect)), Some(ErrorKind::TimedOut));
    traffic::echo(&traffic::tcp(alice.host(), (SERVER[0], ECHO))?)?;

    site.wgnode.start()?;
    eventually("the retried lookup", || {
        Ok(traffic::exchange(&socket, &query)?.ends_with(&[10, 8, 0, 2]))
    })?;
    traffic::echo(&traffic::tcp(alice.host(), (SERVER[0], ECHO))?)?;
    traffic::seen_over_tcp(&site.gateway, HOST)?;
    assert_no_extra_handshake(&router.client, handshake)
}
