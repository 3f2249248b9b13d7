//! Keeps a resolver, with its sockets or its followed names, for each network that needs one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;
use tokio::task::JoinSet;
use wgnode_api::ObjectId;
use wgnode_core::assemble::Admitted;
use wgnode_core::desired::{Member, Network, device_name};
use wgnode_core::settings::List;

use super::follow::follow;
use super::listen::Sockets;
use super::resolver::Resolver;
use super::zone::Zone;
use crate::node::closed::ClosedDestinations;
use crate::node::datapath::OpenedAddresses;
use crate::node::model::BoundNetwork;

pub struct DnsService {
    opened: Arc<OpenedAddresses>,
    /// Started for the first network that needs it. No pass can then delay an answer.
    thread: Option<Handle>,
    networks: BTreeMap<ObjectId, Served>,
}

struct Served {
    resolver: Arc<Resolver>,
    /// By the device's index and the address.
    listeners: BTreeMap<(u32, IpAddr), JoinSet<io::Result<()>>>,
    followed: Option<watch::Sender<BTreeSet<String>>>,
}

impl DnsService {
    pub fn new(opened: Arc<OpenedAddresses>) -> Self {
        Self { opened, thread: None, networks: BTreeMap::new() }
    }

    pub fn resolvers(&self) -> BTreeMap<ObjectId, Arc<Resolver>> {
        self.networks.iter().map(|(id, one)| (id.clone(), Arc::clone(&one.resolver))).collect()
    }

    pub fn keep_only(&mut self, is_served: impl Fn(&ObjectId) -> bool) {
        self.networks.retain(|id, _| is_served(id));
    }

    /// Call it once the device has its addresses. After an error, whatever could be set up works.
    pub fn apply(&mut self, bound: &BoundNetwork, closed: &ClosedDestinations) -> Result<()> {
        let (admitted, network) = (&bound.admitted, &bound.admitted.network);
        let (has_domain, names) = (network.settings.peer_domain.is_some(), followed_names(network));
        if !has_domain && names.is_empty() {
            self.networks.remove(&network.id);
            return Ok(());
        }
        let thread = match &self.thread {
            Some(thread) => thread,
            None => self.thread.insert(start_thread().context("starting the DNS thread")?),
        };
        let served = self.networks.entry(network.id.clone()).or_insert_with(|| Served {
            resolver: Arc::new(Resolver::new(Arc::clone(&self.opened))),
            listeners: BTreeMap::new(),
            followed: None,
        });
        let (servers, left_out) = upstream_servers(admitted, closed);
        let zone = Zone::of(admitted);
        drop(std::mem::replace(&mut *served.resolver.zone.write(), zone));
        served.resolver.set_servers(servers);

        match &served.followed {
            _ if names.is_empty() => served.followed = None,
            Some(sender) => {
                sender.send_if_modified(|known| std::mem::replace(known, names) != *known);
            }
            None => {
                let ((sender, receiver), asker) =
                    (watch::channel(names), OpenedAddresses::gateway_of(&network.id));
                thread.spawn(follow(Arc::clone(&served.resolver), asker, receiver));
                served.followed = Some(sender);
            }
        }

        let own = admitted.device_addresses().filter(|_| has_domain);
        let wanted: Vec<_> = own.map(|address| (bound.device, address.ip())).collect();
        served.listeners.retain(|place, _| wanted.contains(place));
        for place @ (_, address) in wanted {
            if !served.listeners.contains_key(&place) {
                let sockets = Sockets::bind(&device_name(&network.id), address)
                    .map_err(|error| explain(address, &error))?;
                let task = served.listeners.entry(place).or_default();
                task.spawn_on(sockets.serve(Arc::clone(&served.resolver)), thread);
            }
        }
        left_out.map_or(Ok(()), |cause| {
            Err(anyhow!("spec.dns: {cause}, so the gateway does not ask it"))
        })
    }

    /// Replaces the peers `old` by `new`.
    pub fn change(&self, network: &Network, old: &[Arc<Member>], new: &[Arc<Member>]) {
        let Some(served) = self.networks.get(&network.id) else { return };
        let mut zone = served.resolver.zone.write();
        old.iter().for_each(|member| zone.remove(member));
        new.iter().for_each(|member| zone.add(network, member));
    }
}

/// The names that the gateway must resolve by itself.
fn followed_names(Network { settings, .. }: &Network) -> BTreeSet<String> {
    let hosts = settings.policies.rules().filter_map(|rule| rule.host.as_ref());
    let followed = hosts.filter(|host| settings.peer_domain.is_none() && !host.is_wildcard());
    followed.map(ToString::to_string).collect()
}

/// The servers that may be asked, as the node routes them, and why the first of the others may not.
pub(super) fn upstream_servers(
    admitted: &Admitted,
    closed: &ClosedDestinations,
) -> (Vec<IpAddr>, Option<String>) {
    let (Network { id, settings, .. }, mut servers, mut left_out) =
        (&admitted.network, Vec::new(), None);
    for server in settings.dns.iter().flat_map(List::addresses).map(|one| one.to_canonical()) {
        let is_own =
            settings.resolvers().any(|own| admitted.on_node(own) == admitted.on_node(server));
        let own = is_own.then(|| format!("{server} is the gateway itself"));
        match own.or_else(|| closed.for_dns(id, admitted.on_node(server))) {
            Some(cause) => _ = left_out.get_or_insert(cause),
            None => servers.push(admitted.on_node(server)),
        }
    }
    (servers, left_out)
}

fn explain(address: IpAddr, error: &io::Error) -> anyhow::Error {
    let cause = match error.kind() {
        ErrorKind::PermissionDenied => "the agent lacks CAP_NET_BIND_SERVICE".to_owned(),
        ErrorKind::AddrInUse => {
            "another DNS server has port 53 there, or on all addresses".to_owned()
        }
        _ => error.to_string(),
    };
    anyhow!("spec.peerDomain: cannot answer DNS on {address}: {cause}")
}

fn start_thread() -> Result<Handle> {
    // Each query that waits has a socket, and the usual soft limit is 1,024 descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    // The benchmark finds this thread by its name.
    let thread = std::thread::Builder::new().name("dns".to_owned());
    thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
