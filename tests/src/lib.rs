//! Helpers that several test targets share, and that xtask does not need.

pub mod maps;
pub mod programs;

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use aya::util::KernelVersion;
use socket2::{Domain, Socket, Type};
use wgnode_lab::client::Client;
use wgnode_lab::manifest::peer;
use wgnode_lab::netns::Netns;
use wgnode_lab::site::{self, Site};
use wgnode_lab::traffic::patience;

/// An IPv4 connection from a given port. It ends with a reset, so the port is free again at once.
pub fn tcp_from(host: &Netns, port: u16, to: SocketAddr) -> Result<TcpStream> {
    let socket = host.enter(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_read_timeout(Some(patience()))?;
    // A child that another thread has forked holds the port's last socket until it executes its program.
    let own = SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into();
    eventually("the port to be free", || Ok(socket.bind(&own).map(|()| true)?))?;
    socket.connect_timeout(&to.into(), patience())?;
    Ok(socket.into())
}

/// A gateway that drops conntrack-INVALID packets, with the peer `alice` connected.
pub fn site_with_alice() -> Result<(Site, Client)> {
    let site = Site::start(&(site::network("") + &peer("alice", "")))?;
    site.watch_forwarding()?;
    let alice = site.connect("alice")?;
    Ok((site, alice))
}

/// Whether wgnode attaches with tcx on this kernel, and not with clsact.
pub fn has_tcx() -> Result<bool> {
    Ok(KernelVersion::current()? >= KernelVersion::new(6, 6, 0))
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wgnode_lab::wait::until(what, Duration::from_secs(15), || Ok(holds()?.then_some(())))
}

/// The kind of the I/O error in `result`, if it holds one.
pub fn refusal<T>(result: Result<T>) -> Option<std::io::ErrorKind> {
    Some(result.err()?.downcast_ref::<std::io::Error>()?.kind())
}

/// Calls `keep_busy` until the flow from `port` is offloaded to the direct path.
pub fn until_direct(
    site: &Site,
    port: u16,
    mut keep_busy: impl FnMut() -> Result<()>,
) -> Result<()> {
    eventually("the flow to go direct", || {
        (0..20).try_for_each(|_| keep_busy())?;
        // A busy flow's offload lasts a second, and under emulation `wgnode flows` takes longer to
        // answer. So the flow must stay busy during the query.
        std::thread::scope(|scope| {
            let query = scope.spawn(|| site.wgnode.goes_direct(port));
            while !query.is_finished() {
                keep_busy()?;
                std::thread::sleep(patience() / 1000);
            }
            query.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

/// Makes the gateway translate a Service's address to the server, as kube-proxy does.
pub fn add_service(site: &Site, address: &str) -> Result<()> {
    let server = site::SERVER[0];
    site.gateway.run(&format!(
        "iptables -t nat -A PREROUTING -d {address} -j DNAT --to-destination {server}"
    ))?;
    let of_service = format!("-m conntrack --ctorigdst {address}");
    site.gateway
        .run(&format!("iptables -t nat -A POSTROUTING {of_service} -j MASQUERADE --random-fully"))
        .map(drop)
}
