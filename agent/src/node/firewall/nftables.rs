//! Reads nftables' chains, which are also those of iptables on today's distributions.

use netlink_packet_core::{NLA_HEADER_SIZE, NLM_F_DUMP, NlasIterator};
use netlink_packet_netfilter::NetfilterProtoFamily;
use netlink_packet_netfilter::nftables::{
    ChainMessage, GenMessage, NfTablesMessage, RuleAttribute, RuleMessage,
};
use wgnode_core::pool::Family;

use super::{Blocker, Hook};
use crate::node::nfnetlink::Netfilter;

// From linux/netfilter/nf_tables.h. Rules may hold any expression, so they are not decoded whole.
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK_NUMBER: [u16; 2] = [4, 1];
const CHAIN_POLICY: u16 = 5;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const TARGET_NAME: [u16; 2] = [2, 1];
const IMMEDIATE_VERDICT: [u16; 4] = [2, 2, 2, 1];
const GENERATION_ID: u16 = 1;
const DROP: &[u8] = &0u32.to_be_bytes();
const ACCEPT: &[u8] = &1u32.to_be_bytes();
/// Where the family and the attributes start in a message.
const FAMILY: usize = 16;
const ATTRIBUTES: usize = 20;

/// Changes with every change of the rules.
pub fn generation() -> Vec<u8> {
    let (request, mut id) =
        (NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }), Vec::new());
    let keep = |message: &[u8]| id = find(body(message), &[GENERATION_ID]).to_vec();
    Netfilter::default().ask(NetfilterProtoFamily::Unspec, request, 0, keep).ok();
    id
}

pub fn blockers(hook: Hook, is_exception: &dyn Fn(&[u8]) -> bool) -> Vec<Blocker> {
    let (mut netfilter, mut chains) = (Netfilter::default(), Vec::new());
    let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    let listed = netfilter.ask(NetfilterProtoFamily::Unspec, request, NLM_F_DUMP, |message| {
        let chain = body(message);
        if find(chain, &CHAIN_HOOK_NUMBER) == (hook as u32).to_be_bytes() {
            let family = NetfilterProtoFamily::from(message[FAMILY]);
            let drops = find(chain, &[CHAIN_POLICY]) == DROP;
            chains.push((family, text(chain, &[CHAIN_TABLE]), text(chain, &[CHAIN_NAME]), drops));
        }
    });
    listed.ok();

    let blocker = |(kind, table, chain, drops): (NetfilterProtoFamily, String, String, bool)| {
        let family = match kind {
            NetfilterProtoFamily::IPv4 => Some(Family::V4),
            NetfilterProtoFamily::IPv6 => Some(Family::V6),
            NetfilterProtoFamily::Inet => None,
            _ => return None,
        };
        let mut rules = |chain: Option<&String>, each: &mut dyn FnMut(&[u8])| {
            let names = [
                Some(RuleAttribute::Table(table.clone())),
                chain.cloned().map(RuleAttribute::Chain),
            ];
            let request = NfTablesMessage::GetRule(RuleMessage {
                attributes: names.into_iter().flatten().collect(),
            });
            netfilter.ask(kind, request, NLM_F_DUMP, |message| each(body(message))).ok()
        };
        let (mut ending, mut has_exception) = (None, false);
        rules(Some(&chain), &mut |rule| {
            ending =
                ending.or(drops_everything(rule).filter(|_| text(rule, &[RULE_CHAIN]) == chain));
        })?;
        ending.unwrap_or(drops).then_some(())?;
        rules(None, &mut |rule| {
            has_exception |=
                expressions(rule).any(|(name, all)| name != "counter" && is_exception(all))
        })?;
        (!has_exception).then_some(Blocker { family, table, chain, is_legacy: false })
    };
    chains.into_iter().filter_map(blocker).collect()
}

/// For a rule that decides about every packet, whether it drops.
fn drops_everything(rule: &[u8]) -> Option<bool> {
    let (name, first) =
        expressions(rule).find(|(name, _)| !["counter", "log"].contains(&name.as_str()))?;
    match (name.as_str(), find(first, &IMMEDIATE_VERDICT)) {
        ("immediate", DROP) | ("reject", _) => Some(true),
        ("immediate", ACCEPT) => Some(false),
        ("target", _) => (text(first, &TARGET_NAME) == "REJECT").then_some(true),
        _ => None,
    }
}

fn expressions(rule: &[u8]) -> impl Iterator<Item = (String, &[u8])> {
    attributes(find(rule, &[RULE_EXPRESSIONS])).map(|(_, all)| (text(all, &[EXPRESSION_NAME]), all))
}

fn body(message: &[u8]) -> &[u8] {
    message.get(ATTRIBUTES..).unwrap_or_default()
}

fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(Result::ok).map(|attribute| {
        let (kind, length) = (attribute.kind(), attribute.value_length());
        (kind, &attribute.into_inner()[NLA_HEADER_SIZE..][..length])
    })
}

/// The value at a path of nested attributes. Empty if there is none.
fn find<'a>(bytes: &'a [u8], path: &[u16]) -> &'a [u8] {
    let inner = |bytes: &'a [u8], kind: &u16| attributes(bytes).find(|(found, _)| found == kind);
    path.iter().fold(bytes, |bytes, kind| inner(bytes, kind).map_or(&[], |(_, value)| value))
}

fn text(bytes: &[u8], path: &[u16]) -> String {
    String::from_utf8_lossy(find(bytes, path)).replace(char::is_control, "")
}
