//! Answers one network's queries.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RecordType};
use parking_lot::{Mutex, RwLock};

use super::cache::{Answers, Question};
use super::upstream::{self, PAYLOAD};
use super::zone::Zone;
use crate::node::datapath::OpenedAddresses;

/// How many sockets one peer and one network may keep busy: TCP connections, and queries that wait
/// for an upstream server.
pub const SOCKETS_OF_A_PEER: usize = 64;
const SOCKETS_OF_A_NETWORK: usize = 4096;
/// Past half of the network's, a peer gets only this many, so that a few floods leave room for the rest.
const SOCKETS_WHEN_SCARCE: usize = 2;

pub struct Resolver {
    pub(super) zone: RwLock<Zone>,
    /// The one that has last answered comes first.
    servers: Mutex<Vec<IpAddr>>,
    cache: Mutex<Answers>,
    sockets: Mutex<(usize, HashMap<u64, usize>)>,
    pub(super) opened: Arc<OpenedAddresses>,
    pub(super) health: Mutex<DnsHealth>,
}

/// What `doctor` reports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DnsHealth {
    /// Why the last query to the upstream servers has failed, if it has.
    pub upstream: Option<String>,
    /// Why the last address could not be opened, if it could not.
    pub opening: Option<String>,
    /// The names in rules that the gateway follows and finds no address for, each with the cause.
    pub unresolved: BTreeMap<String, String>,
}

/// A query that has passed the checks.
pub struct Request {
    message: Message,
    question: Question,
    peer: u64,
    is_stream: bool,
}

pub enum Outcome {
    Ignore,
    Reply(Vec<u8>),
    /// Pass it to [`Resolver::forward`].
    Forward(Box<Request>),
}

/// One of a peer's sockets. Dropping it gives that back.
pub struct Permit(Arc<Resolver>, u64);

impl Drop for Permit {
    fn drop(&mut self) {
        let (total, by_peer) = &mut *self.0.sockets.lock();
        *total -= 1;
        if let Some(count) = by_peer.remove(&self.1).filter(|count| *count > 1) {
            by_peer.insert(self.1, count - 1);
        }
    }
}

impl Resolver {
    pub(super) fn new(opened: Arc<OpenedAddresses>) -> Self {
        let (zone, servers, cache, sockets, health) = Default::default();
        Self { zone, servers, cache, sockets, opened, health }
    }

    pub fn health(&self) -> DnsHealth {
        self.health.lock().clone()
    }

    /// Other servers may give other answers, so a change empties the cache.
    pub(super) fn set_servers(&self, servers: Vec<IpAddr>) {
        let mut known = self.servers.lock();
        if known.len() != servers.len() || servers.iter().any(|one| !known.contains(one)) {
            (*known, *self.cache.lock()) = (servers, Answers::default());
        }
    }

    /// `None` if the source is no peer, or has too many sockets.
    pub(super) fn permit(self: &Arc<Self>, source: IpAddr) -> Option<Permit> {
        let (peer, _) = self.zone.read().sender(source)?;
        let (total, by_peer) = &mut *self.sockets.lock();
        let most = match *total {
            SOCKETS_OF_A_NETWORK.. => 0,
            total if 2 * total >= SOCKETS_OF_A_NETWORK => SOCKETS_WHEN_SCARCE,
            _ => SOCKETS_OF_A_PEER,
        };
        (by_peer.get(&peer).copied().unwrap_or(0) < most).then(|| {
            *total += 1;
            *by_peer.entry(peer).or_default() += 1;
            Permit(Arc::clone(self), peer)
        })
    }

    /// Does all that needs no waiting.
    pub(super) fn receive(&self, bytes: &[u8], source: IpAddr, is_stream: bool) -> Outcome {
        let zone = self.zone.read();
        let (Some((peer, asker)), Ok(message)) = (zone.sender(source), Message::from_vec(bytes))
        else {
            return Outcome::Ignore;
        };
        if message.metadata.message_type != MessageType::Query {
            return Outcome::Ignore;
        }
        let question = match question(&message) {
            Ok(question) => question,
            Err(code) => {
                return encode(&message, failure(code), is_stream)
                    .map_or(Outcome::Ignore, Outcome::Reply);
            }
        };
        let known = (zone.answer(&message.queries[0], &question.name, Some(asker)))
            .or_else(|| self.cache.lock().get(&question, Instant::now()));
        drop(zone);
        let request = Request { message, question, peer, is_stream };
        match known {
            Some(answer) => self.reply(&request, answer).map_or(Outcome::Ignore, Outcome::Reply),
            None => Outcome::Forward(Box::new(request)),
        }
    }

    pub(super) async fn forward(&self, request: &Request) -> Option<Vec<u8>> {
        let answer = self.ask(&request.message.queries[0], &request.question).await;
        self.reply(request, answer.unwrap_or_else(|_| failure(ResponseCode::ServFail)))
    }

    /// The addresses of `name`, each with its TTL, as a peer would get them. It opens nothing.
    pub async fn look_up(&self, name: &str) -> Result<Vec<(IpAddr, u32)>> {
        let absolute = Name::from_ascii(format!("{}.", name.trim_end_matches('.')))?;
        let of_kind = async |kind| {
            let mut message = Message::query();
            message.add_query(Query::query(absolute.clone(), kind));
            let (query, question) =
                (&message.queries[0], question(&message).ok().context("not a name")?);
            let local = self.zone.read().answer(query, &question.name, None);
            let answer = match local.or_else(|| self.cache.lock().get(&question, Instant::now())) {
                Some(answer) => answer,
                None => self.ask(query, &question).await?,
            };
            anyhow::Ok(addresses(&answer).collect::<Vec<_>>())
        };
        match tokio::join!(of_kind(RecordType::A), of_kind(RecordType::AAAA)) {
            (Err(error), Err(_)) => Err(error),
            (v4, v6) => Ok([v4, v6].into_iter().flatten().flatten().collect()),
        }
    }

    async fn ask(&self, query: &Query, question: &Question) -> Result<Message> {
        let servers = self.servers.lock().clone();
        let result = upstream::ask(&servers, query, question).await;
        self.health.lock().upstream = result.as_ref().err().map(|error| format!("{error:#}"));
        let (mut answer, server) = result?;
        let mut known = self.servers.lock();
        if let Some(place) = known.iter().position(|one| *one == server) {
            known.swap(0, place);
        }
        answer.metadata.authoritative = false;
        self.cache.lock().insert(question.clone(), &mut answer, Instant::now());
        Ok(answer)
    }

    /// A peer gets no address that should have been opened and was not.
    fn reply(&self, request: &Request, answer: Message) -> Option<Vec<u8>> {
        let Request { message, question, peer, is_stream } = request;
        match self.note_answer(*peer, &question.name, addresses(&answer)) {
            true => encode(message, answer, *is_stream),
            false => encode(message, failure(ResponseCode::ServFail), *is_stream),
        }
    }

    pub(super) fn note_answer(
        &self,
        asker: u64,
        name: &str,
        addresses: impl Iterator<Item = (IpAddr, u32)>,
    ) -> bool {
        let result = self.opened.note_answer(asker, name, addresses);
        self.health.lock().opening = result.as_ref().err().map(|error| format!("{error:#}"));
        result.is_ok()
    }
}

fn question(message: &Message) -> Result<Question, ResponseCode> {
    let [query] = &message.queries[..] else { return Err(ResponseCode::FormErr) };
    let is_transfer = matches!(query.query_type, RecordType::AXFR | RecordType::IXFR);
    match message.metadata.op_code {
        OpCode::Query if message.version() > 0 => return Err(ResponseCode::BADVERS),
        OpCode::Query if is_transfer || query.query_class != DNSClass::IN => {
            return Err(ResponseCode::Refused);
        }
        OpCode::Query => {}
        _ => return Err(ResponseCode::NotImp),
    }
    let mut name = query.name.to_ascii();
    name.make_ascii_lowercase();
    name.pop();
    Ok(Question {
        name,
        kind: query.query_type,
        dnssec_ok: message.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok),
        checking_disabled: message.metadata.checking_disabled,
    })
}

/// An answer to an alias has the addresses under another name, which count all the same.
fn addresses(answer: &Message) -> impl Iterator<Item = (IpAddr, u32)> {
    let all = answer.answers.iter();
    all.filter_map(|record| Some((record.data.ip_addr()?.to_canonical(), record.ttl)))
}

fn failure(code: ResponseCode) -> Message {
    Message::error_msg(0, OpCode::Query, code)
}

/// Makes `answer` the reply to `query`. If it does not fit a datagram, the client is told to use TCP.
fn encode(query: &Message, mut answer: Message, is_stream: bool) -> Option<Vec<u8>> {
    let (asked, own) = (&query.metadata, &mut answer.metadata);
    (own.id, own.op_code, own.recursion_available) = (asked.id, asked.op_code, true);
    (own.recursion_desired, own.checking_disabled) =
        (asked.recursion_desired, asked.checking_disabled);
    answer.queries.clone_from(&query.queries);
    answer.edns = query.edns.as_ref().map(|asked| {
        let mut edns = Edns::new();
        edns.set_max_payload(PAYLOAD).set_dnssec_ok(asked.flags().dnssec_ok);
        edns
    });
    let wire = answer.to_vec().ok()?;
    let fits = is_stream || wire.len() <= query.max_payload().min(PAYLOAD).into();
    if fits { Some(wire) } else { answer.truncate().to_vec().ok() }
}
