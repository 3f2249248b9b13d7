//! The maps through which the programs take part in a failover. None is pinned.

use std::collections::{BTreeSet, HashMap as StdHashMap};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{Array, HashMap, Map, MapData, RingBuf};
use aya::programs::{ProgramFd, SocketFilter};
use parking_lot::Mutex;
use wgnode_abi::V4;
use wgnode_abi::failover::{Endpoint, Recipient, SentHandshake, Settings};
use wgnode_abi::flow::Tuple;

use super::addresses::widened;
use super::hosts::OpenedAddresses;
use super::mappings::{FlowKey, Mappings};
use super::pins::take_unpinned;
use super::syscall::read_record;
use super::table::Table;

/// The maps that take much memory even while they are empty.
pub const LARGE: [&str; 3] = ["wake_sources", "dead_sessions", "muted_ports"];

pub struct FailoverMaps {
    pub mappings: Mappings,
    pub opened: Arc<OpenedAddresses>,
    port: u16,
    settings: Mutex<Array<MapData, Settings>>,
    muted_ports: Mutex<Table<u16, u8>>,
    wake_sources: Mutex<HashMap<MapData, Recipient, Endpoint>>,
    dead_sessions: Mutex<HashMap<MapData, u32, u8>>,
    lost_changes: Array<MapData, u64>,
    dead_data_filter: ProgramFd,
}

impl FailoverMaps {
    pub(super) fn open(
        ebpf: &mut Ebpf,
        mappings: Mappings,
        opened: Arc<OpenedAddresses>,
        port: u16,
    ) -> Result<Self> {
        let filter = ebpf.program_mut("wgn_dead_data").context("the eBPF object has no filter")?;
        let filter: &mut SocketFilter = filter.try_into()?;
        filter.load().context("loading wgn_dead_data")?;
        let maps = Self {
            dead_data_filter: filter.fd()?.try_clone()?,
            mappings,
            opened,
            port: port.to_be(),
            settings: Mutex::new(take_unpinned(ebpf, "failover")?),
            muted_ports: Mutex::new(Table::of_hash_map(take_unpinned(ebpf, "muted_ports")?)?),
            wake_sources: Mutex::new(take_unpinned(ebpf, "wake_sources")?),
            dead_sessions: Mutex::new(take_unpinned(ebpf, "dead_sessions")?),
            lost_changes: take_unpinned(ebpf, "lost_changes")?,
        };
        maps.mute(&BTreeSet::new()).map(|()| maps)
    }

    /// Drops all that leaves these listen ports, and nothing from others.
    pub fn mute(&self, ports: &BTreeSet<u16>) -> Result<()> {
        let entries: StdHashMap<_, _> = ports.iter().map(|port| (port.to_be(), 1)).collect();
        self.muted_ports.lock().replace(entries)?;
        let settings = Settings { port: self.port, has_muted_ports: (!ports.is_empty()).into() };
        Ok(self.settings.lock().set(0, settings, 0)?)
    }

    /// Makes initiations from the listen port to `client` leave from `source`, or else as routed. If
    /// the map is full they leave as routed too, and a client behind a NAT reconnects by itself.
    pub fn set_wake_source(
        &self,
        listen_port: u16,
        client: SocketAddr,
        source: Option<SocketAddr>,
    ) {
        let key =
            Recipient { client: endpoint(client), listen_port: listen_port.to_be(), padding: 0 };
        let mut sources = self.wake_sources.lock();
        _ = match source {
            Some(source) => sources.insert(key, endpoint(source), 0),
            None => sources.remove(&key),
        };
    }

    /// Says whether [`Self::filter_dead_data`] passes the data of the session with this index.
    pub fn set_dead(&self, index: u32, is_dead: bool) {
        let mut sessions = self.dead_sessions.lock();
        _ = if is_dead { sessions.insert(index, 1, 0) } else { sessions.remove(&index) };
    }

    /// Lets a raw UDP socket receive only the headers of data for dead sessions.
    pub fn filter_dead_data(&self, socket: &impl AsRawFd) -> io::Result<()> {
        let program = self.dead_data_filter.as_fd().as_raw_fd();
        let (value, size) = ((&raw const program).cast(), size_of_val(&program) as u32);
        // SAFETY: the option's value is a descriptor, which outlives the call.
        let result = unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_BPF, value, size)
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// How many changes of flows have found their ring full.
    pub fn lost_changes(&self) -> u64 {
        self.lost_changes.get(&0, 0).unwrap_or(0)
    }
}

fn endpoint(address: SocketAddr) -> Endpoint {
    Endpoint { address: widened(address.ip()), port: address.port().to_be(), padding: 0 }
}

/// What the programs report.
pub struct FailoverEvents {
    pub handshakes: RingBuf<MapData>,
    pub changed_flows: RingBuf<MapData>,
}

impl FailoverEvents {
    pub(super) fn open(ebpf: &mut Ebpf) -> Result<Self> {
        // The object keeps a descriptor of each, since the programs that it loads later name those.
        let ring = |name: &str| {
            let Some(Map::RingBuf(ring)) = ebpf.map(name) else { bail!("no ring {name}") };
            Ok(RingBuf::try_from(Map::RingBuf(MapData::from_fd(
                ring.fd().as_fd().try_clone_to_owned()?,
            )?))?)
        };
        Ok(Self { handshakes: ring("handshakes")?, changed_flows: ring("changed_flows")? })
    }

    pub fn handshake(record: &[u8]) -> Option<SentHandshake> {
        read_record(record)
    }

    pub fn changed_flow(record: &[u8]) -> Option<FlowKey> {
        read_record::<Tuple<V4>>(record)
            .map(FlowKey::V4)
            .or_else(|| read_record(record).map(FlowKey::V6))
    }
}
