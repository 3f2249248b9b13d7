//! The kernel's WireGuard, over generic netlink. Reads and writes go one message at a time, so that
//! a device with 10,000 peers is never held in memory as messages.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NetlinkMessage, NetlinkPayload};
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlMessage};
use netlink_packet_wireguard::{WireguardAttribute, WireguardCmd, WireguardMessage};
use netlink_sys::protocols::NETLINK_GENERIC;
use parking_lot::Mutex;
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::PublicKey;

use super::attributes;
use super::session::{Sessions, Wake};
use crate::entropy;
use crate::node::netlink::Netlink;
use crate::node::port::port_in_use;

#[derive(Clone)]
pub struct KernelDevice {
    name: String,
    /// A reset writes back what it has read, so nothing may come in between.
    in_use: Arc<Mutex<()>>,
}

impl KernelDevice {
    pub fn new(name: &str) -> Result<Self> {
        ensure!((1..libc::IFNAMSIZ).contains(&name.len()), "{name:?} is not a device's name");
        Ok(Self { name: name.to_owned(), in_use: Arc::default() })
    }

    pub fn read(&self) -> Result<(DeviceState, Sessions)> {
        let _in_use = self.in_use.lock();
        self.dump()
    }

    pub fn reset(&self, peers: &[PublicKey]) -> Result<()> {
        let _in_use = self.in_use.lock();
        let (mut all, mut kept) = (self.dump()?.0.peers, DeviceState::default());
        kept.peers.extend(peers.iter().filter_map(|key| all.remove_entry(key)));
        let removal = DeviceDiff::between(&kept, &DeviceState::default());
        let addition = DeviceDiff::between(&DeviceState::default(), &kept);
        self.write(attributes::revocations(&removal, None).chain(attributes::grants(&addition)))
            .context("resetting peers of the WireGuard device")
    }

    pub fn wake(&self, wakes: &[Wake]) -> Result<()> {
        self.write(attributes::wakes(wakes)).context("waking peers of the WireGuard device")
    }

    pub fn keep_alive(&self, peers: &[PublicKey]) -> Result<()> {
        self.write(attributes::keepalives(peers)).context("sending keepalives")
    }

    /// A dump can miss peers if another process writes to the device meanwhile. The missed peers
    /// are then written again, which is harmless, and the next read is complete.
    fn dump(&self) -> Result<(DeviceState, Sessions)> {
        const CONTEXT: &str = "reading the WireGuard device";
        let (mut state, mut sessions, mut is_whole) =
            (DeviceState::default(), Sessions::new(), true);
        let (mut netlink, family) = connect().context(CONTEXT)?;
        let request = self.message(family, WireguardCmd::GetDevice, None);
        let dumped = netlink.request(request, NLM_F_DUMP, |bytes| {
            // The decoder's error is dropped, because it may quote a message that holds keys.
            match NetlinkMessage::<GenlMessage<WireguardMessage>>::deserialize(bytes) {
                Ok(NetlinkMessage { payload: NetlinkPayload::InnerMessage(inner), .. }) => {
                    attributes::read(inner.payload.attributes, &mut state, &mut sessions);
                }
                _ => is_whole = false,
            }
        });
        match dumped {
            // An error with no number says that the device was written during the dump.
            Err(error)
                if error.kind() != io::ErrorKind::Interrupted || error.raw_os_error().is_some() =>
            {
                Err(error).context(CONTEXT)
            }
            _ if !is_whole => Err(anyhow!("a message cannot be decoded")).context(CONTEXT),
            _ => Ok((state, sessions)),
        }
    }

    pub fn revoke(&self, diff: &DeviceDiff) -> Result<()> {
        let _in_use = self.in_use.lock();
        let loses_prefixes = diff.written.iter().any(|change| !change.lost.is_empty());
        let throwaway = loses_prefixes.then(entropy::private_key).transpose()?;
        self.write(attributes::revocations(diff, throwaway.map(|key| key.public_key())))
            .context("removing peers from the WireGuard device")
    }

    pub fn grant(&self, diff: &DeviceDiff) -> Result<()> {
        let _in_use = self.in_use.lock();
        self.write(attributes::grants(diff)).context("writing peers to the WireGuard device")?;

        // The port is set last, so that the peers are still served on the old one if it is in use.
        let Some(port) = diff.listen_port else { return Ok(()) };
        match self.write([WireguardAttribute::ListenPort(port)]) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(port_in_use(port)),
            result => result.context("setting the listen port"),
        }
    }

    /// Sends each attribute in a message of its own, in order.
    fn write(&self, attributes: impl IntoIterator<Item = WireguardAttribute>) -> io::Result<()> {
        let mut attributes = attributes.into_iter().peekable();
        if attributes.peek().is_none() {
            return Ok(());
        }
        let (mut netlink, family) = connect()?;
        attributes.try_for_each(|attribute| {
            let request = self.message(family, WireguardCmd::SetDevice, Some(attribute));
            netlink.request(request, NLM_F_ACK, |_| {})
        })
    }

    fn message(
        &self,
        family: u16,
        cmd: WireguardCmd,
        attribute: Option<WireguardAttribute>,
    ) -> NetlinkMessage<GenlMessage<WireguardMessage>> {
        let name = WireguardAttribute::IfName(self.name.clone());
        let attributes = [name].into_iter().chain(attribute).collect();
        let mut message = GenlMessage::from_payload(WireguardMessage { cmd, attributes });
        message.set_resolved_family_id(family);
        message.into()
    }
}

/// A socket, and the number of WireGuard's family. The kernel chooses that when it loads the module.
fn connect() -> io::Result<(Netlink, u16)> {
    let nlas = vec![GenlCtrlAttrs::FamilyName(WireguardMessage::family_name().to_owned())];
    let request = GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas });
    let (mut netlink, mut family) = (Netlink::new(NETLINK_GENERIC), None);
    netlink.request(request.into(), 0, |bytes| {
        let answer = NetlinkMessage::<GenlMessage<GenlCtrl>>::deserialize(bytes);
        if let Ok(NetlinkPayload::InnerMessage(inner)) = answer.map(|answer| answer.payload) {
            family = inner.payload.nlas.iter().find_map(|attribute| match attribute {
                GenlCtrlAttrs::FamilyId(id) => Some(*id),
                _ => None,
            });
        }
    })?;
    Ok((netlink, family.ok_or(io::ErrorKind::InvalidData)?))
}
