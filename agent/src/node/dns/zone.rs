//! The names and the reverse names of one network's peers.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use hickory_proto::op::{Message, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::{PTR, SOA};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use ipnetwork::IpNetwork;
use wgnode_core::alias::Alias;
use wgnode_core::assemble::Admitted;
use wgnode_core::desired::{Member, Network};

/// Short, so that a new peer's name soon works for those who asked too early.
const TTL: u32 = 10;

#[derive(Default)]
pub struct Zone {
    /// Empty without a `peerDomain`.
    domain: String,
    gateways: Vec<IpAddr>,
    pools: Vec<IpNetwork>,
    alias: Option<Alias>,
    is_isolated: bool,
    by_name: HashMap<String, Arc<Member>>,
    /// Every peer's addresses and routes, by their first address, each with the peer's id.
    by_prefix: BTreeMap<IpAddr, (IpNetwork, u64, Arc<Member>)>,
}

impl Zone {
    pub fn of(Admitted { network, alias, .. }: &Admitted) -> Self {
        let settings = &network.settings;
        let Some(domain) = settings.peer_domain.clone() else { return Self::default() };
        let mut zone = Self {
            domain,
            gateways: settings.gateways().collect(),
            pools: settings.pools.iter().map(|pool| pool.prefix()).collect(),
            alias: *alias,
            is_isolated: settings.peer_isolation,
            ..Self::default()
        };
        network.members().for_each(|member| zone.add(network, member));
        zone
    }

    pub fn add(&mut self, network: &Network, member: &Arc<Member>) {
        if !self.domain.is_empty() {
            let id = network.id_of(member);
            self.by_name.insert(member.name.clone(), Arc::clone(member));
            self.by_prefix
                .extend(member.prefixes().map(|one| (one.ip(), (one, id, Arc::clone(member)))));
        }
    }

    pub fn remove(&mut self, member: &Member) {
        self.by_name.remove(&member.name);
        member.prefixes().for_each(|prefix| _ = self.by_prefix.remove(&prefix.ip()));
    }

    /// The id and the peer that has this source address, as the node sees it.
    pub fn sender(&self, source: IpAddr) -> Option<(u64, &Member)> {
        self.holder(self.alias.map_or(source, |alias| alias.in_tunnel(source)))
    }

    fn holder(&self, address: IpAddr) -> Option<(u64, &Member)> {
        let (_, (prefix, id, member)) = self.by_prefix.range(..=address).next_back()?;
        prefix.contains(address).then_some((*id, member))
    }

    /// `None` for a name that is not the network's. `name` is the query's, in lower case and without its
    /// last dot. With no `asker`, isolation hides nobody.
    pub fn answer(&self, query: &Query, name: &str, asker: Option<&Member>) -> Option<Message> {
        let is_visible = |member: &&Member| {
            !self.is_isolated || asker.is_none_or(|asker| asker.name == member.name)
        };
        let addresses = |all: &[IpAddr]| all.iter().copied().map(RData::from).collect();
        let found: Option<Vec<RData>> = match name.strip_suffix(&self.domain) {
            _ if self.domain.is_empty() => return None,
            Some("") => Some([addresses(&self.gateways), vec![RData::SOA(self.soa()?)]].concat()),
            Some(start) if let Some(peer) = start.strip_suffix('.') => {
                let member = self.by_name.get(peer).map(Arc::as_ref).filter(is_visible);
                member.map(|member| addresses(&member.addresses))
            }
            _ => {
                let address = reversed(query, name)?;
                let member = self.holder(address).map(|(_, member)| member);
                let member = member.filter(|member| member.addresses.contains(&address));
                let target = match member {
                    _ if self.gateways.contains(&address) => self.name(""),
                    Some(member) if is_visible(&member) => self.name(&format!("{}.", member.name)),
                    None if !self.pools.iter().any(|pool| pool.contains(address)) => return None,
                    _ => None,
                };
                target.map(|target| vec![RData::PTR(PTR(target))])
            }
        };

        let mut answer = Message::response(0, OpCode::Query);
        answer.metadata.authoritative = true;
        if found.is_none() {
            answer.metadata.response_code = ResponseCode::NXDomain;
        }
        let asked = found
            .into_iter()
            .flatten()
            .filter(|data| [RecordType::ANY, data.record_type()].contains(&query.query_type));
        answer.add_answers(asked.map(|data| Record::from_rdata(query.name.clone(), TTL, data)));
        if answer.answers.is_empty() && name.ends_with(&self.domain) {
            answer.add_authority(Record::from_rdata(self.name("")?, TTL, RData::SOA(self.soa()?)));
        }
        Some(answer)
    }

    /// `None` if a label or the whole is too long for DNS.
    fn name(&self, start: &str) -> Option<Name> {
        Name::from_ascii(format!("{start}{}.", self.domain)).ok()
    }

    /// Nobody transfers the zone, so only the last field has a use: the TTL of a negative answer.
    fn soa(&self) -> Option<SOA> {
        let (own, seconds) = (self.name("")?, TTL as i32);
        Some(SOA::new(own.clone(), own, 1, seconds, seconds, seconds, TTL))
    }
}

/// The address of a complete reverse name.
fn reversed(query: &Query, name: &str) -> Option<IpAddr> {
    let prefix = name.ends_with(".arpa").then(|| query.name.parse_arpa_name().ok())??;
    (prefix.prefix_len() == prefix.max_prefix_len()).then(|| prefix.addr())
}
