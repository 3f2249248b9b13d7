//! The client whose access is taken away, and the traffic that shows whether it is gone.

use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Result, ensure};
use wgnode_lab::netns::Netns;
use wgnode_lab::{traffic, wait};

use super::bystanders::User;

/// Returns once packets that were sent before the call have crossed the victim's gateway.
pub type Barrier<'a> = &'a dyn Fn() -> Result<()>;

pub struct Victim {
    pub user: User,
    pub server: Netns,
}

/// A UDP flow with a socket at each end, so that each direction can be tried alone.
pub struct Flow {
    client: UdpSocket,
    server: UdpSocket,
}

/// Which datagrams got through.
#[derive(Debug, Default, PartialEq)]
struct Arrivals {
    open_flow_out: bool,
    open_flow_in: bool,
    new_flow: bool,
}

impl Victim {
    /// Opens a flow, and shows that the checks of [`Self::until_cut_off`] can see traffic pass.
    pub fn open_flow(&self, barrier: Barrier<'_>) -> Result<Flow> {
        let User { client, config, .. } = &self.user;
        let everything = Arrivals { open_flow_out: true, open_flow_in: true, new_flow: true };
        wait::until("the victim to have access", Duration::from_secs(60), || {
            // A client whose session has ended would try a new handshake only after 15 s.
            client.configure(config)?;
            let flow = self.new_flow()?;
            flow.client.send(b"open")?;
            barrier().and_then(|()| barrier())?;
            flow.server.connect(flow.server.recv_from(&mut [0; 8])?.1)?;
            Ok((self.try_all(&flow, barrier)? == everything).then_some(flow))
        })
    }

    /// Waits until nothing gets through, on `flow` or a new one.
    pub fn until_cut_off(&self, flow: &Flow, barrier: Barrier<'_>, limit: Duration) -> Result<()> {
        wait::until("the victim to lose access", limit, || {
            self.ensure_cut_off(flow, barrier).map(Some)
        })
    }

    /// A revoked client may start again, and a new handshake must not let it in.
    pub fn ensure_cut_off_after_handshake(&self, flow: &Flow, barrier: Barrier<'_>) -> Result<()> {
        self.user.client.configure(&self.user.config)?;
        self.ensure_cut_off(flow, &|| barrier().and_then(|()| barrier()))
    }

    fn ensure_cut_off(&self, flow: &Flow, barrier: Barrier<'_>) -> Result<()> {
        let arrivals = self.try_all(flow, barrier)?;
        ensure!(arrivals == Arrivals::default(), "the victim has access: {arrivals:?}");
        Ok(())
    }

    fn try_all(&self, open: &Flow, barrier: Barrier<'_>) -> Result<Arrivals> {
        let new = self.new_flow()?;
        for socket in [&open.client, &open.server, &new.client] {
            // An ICMP error for an earlier datagram fails one call, which then sends nothing.
            socket.send(b"try").or_else(|_| socket.send(b"try"))?;
        }
        barrier()?;
        let [open_flow_out, open_flow_in, new_flow] =
            [&open.server, &open.client, &new.server].map(drain);
        Ok(Arrivals { open_flow_out, open_flow_in, new_flow })
    }

    fn new_flow(&self) -> Result<Flow> {
        let User { client, server: address, .. } = &self.user;
        let server = self.server.enter(|| Ok(UdpSocket::bind((*address, 0))?))?;
        let client = traffic::udp(client.host(), 0, server.local_addr()?)?;
        [&client, &server].iter().try_for_each(|socket| socket.set_nonblocking(true))?;
        Ok(Flow { client, server })
    }
}

/// Whether the socket has received a datagram.
fn drain(socket: &UdpSocket) -> bool {
    socket.take_error().ok();
    std::iter::from_fn(|| socket.recv(&mut [0; 8]).ok()).count() > 0
}
