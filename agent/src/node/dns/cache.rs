//! The upstream servers' answers, for as long as their TTLs allow.

use std::time::Instant;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use quick_cache::Weighter;
use quick_cache::unsync::Cache;

/// For each network. The cache keeps what is asked for again, so a peer that asks for ever new names
/// pushes nothing of the others' out.
const BYTES: u64 = 2 << 20;
const EXPECTED_ENTRIES: usize = 2048;
/// The longest TTL that a peer is told, and so the longest that a name keeps an address open.
const LONGEST_TTL: u32 = 3600;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// In lower case, and without its last dot.
    pub name: String,
    pub kind: RecordType,
    /// The query's DO and CD bits, on which the answer depends.
    pub dnssec_ok: bool,
    pub checking_disabled: bool,
}

#[derive(Clone)]
struct Stored {
    answer: Message,
    at: Instant,
    seconds: u32,
    bytes: u64,
}

#[derive(Clone)]
struct BySize;

impl Weighter<Question, Stored> for BySize {
    fn weight(&self, _: &Question, stored: &Stored) -> u64 {
        stored.bytes
    }
}

pub struct Answers(Cache<Question, Stored, BySize>);

impl Default for Answers {
    fn default() -> Self {
        let options = quick_cache::OptionsBuilder::new()
            .estimated_items_capacity(EXPECTED_ENTRIES)
            .weight_capacity(BYTES)
            .build()
            .expect("both sizes are set");
        Self(Cache::with_options(options, BySize, Default::default(), Default::default()))
    }
}

impl Answers {
    /// The answer, with what is left of its TTLs.
    pub fn get(&self, question: &Question, now: Instant) -> Option<Message> {
        let stored = self.0.get(question)?;
        let age = u32::try_from(now.duration_since(stored.at).as_secs()).ok()?;
        let mut answer = (age < stored.seconds).then(|| stored.answer.clone())?;
        records(&mut answer).for_each(|record| _ = record.decrement_ttl(age));
        Some(answer)
    }

    /// Limits the answer's TTLs, and keeps a copy if it may be kept.
    pub fn insert(&mut self, question: Question, answer: &mut Message, now: Instant) {
        records(answer).for_each(|record| record.ttl = record.ttl.min(LONGEST_TTL));
        let (Some(seconds @ 1..), Ok(wire)) = (lifetime(answer), answer.to_vec()) else { return };
        let decoded = answer.all_sections().count() * size_of::<Record>() + size_of::<Stored>();
        let bytes = (wire.len() + decoded + question.name.len()) as u64;
        self.0.insert(question, Stored { answer: answer.clone(), at: now, seconds, bytes });
    }
}

fn records(message: &mut Message) -> impl Iterator<Item = &mut Record> {
    message.answers.iter_mut().chain(&mut message.authorities).chain(&mut message.additionals)
}

/// RFC 2308: a negative answer is kept only if it has an SOA record, and no longer than that says.
fn lifetime(answer: &Message) -> Option<u32> {
    let negative = answer.authorities.iter().find_map(|record| match &record.data {
        RData::SOA(soa) => Some(soa.minimum),
        _ => None,
    });
    let may_be_kept = match answer.metadata.response_code {
        ResponseCode::NoError => !answer.answers.is_empty() || negative.is_some(),
        ResponseCode::NXDomain => negative.is_some(),
        _ => false,
    };
    answer.all_sections().map(|record| record.ttl).chain(negative).min().filter(|_| may_be_kept)
}
