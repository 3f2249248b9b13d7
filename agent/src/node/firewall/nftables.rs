//! Reads nftables' chains, which include those of iptables-nft.

use netlink_packet_core::{NLA_HEADER_SIZE, NLM_F_DUMP, NlasIterator};
use netlink_packet_netfilter::NetfilterProtoFamily;
use netlink_packet_netfilter::nftables::{
    ChainMessage, GenMessage, NfTablesMessage, RuleAttribute, RuleMessage,
};
use wgnode_core::pool::Family;

use super::blocker::{Blocker, Hook};
use crate::node::nfnetlink::Netfilter;

// Attribute numbers and paths from linux/netfilter/nf_tables.h. A rule may hold any expression, so
// only these attributes are decoded.
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK_NUMBER: [u16; 2] = [4, 1];
const CHAIN_POLICY: u16 = 5;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const TARGET_NAME: [u16; 2] = [2, 1];
const IMMEDIATE_VERDICT: [u16; 4] = [2, 2, 2, 1];
const COMPARED_VALUE: [u16; 3] = [2, 3, 1];
const GENERATION_ID: u16 = 1;
const DROP: &[u8] = &0u32.to_be_bytes();
const ACCEPT: &[u8] = &1u32.to_be_bytes();
/// Where the family and the attributes start in a message.
const FAMILY: usize = 16;
const ATTRIBUTES: usize = 20;

/// The ruleset's generation id, which changes whenever a rule does. It is 0 without nftables.
pub fn generation(netfilter: &mut Netfilter) -> Option<u32> {
    let (request, mut id) = (NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }), None);
    let keep = |message: &[u8]| id = find(body(message), &[GENERATION_ID]).first_chunk().copied();
    match netfilter.request(NetfilterProtoFamily::Unspec, request, 0, keep) {
        Ok(()) => id.map(u32::from_be_bytes),
        Err(error) => is_missing(&error).then_some(0),
    }
}

/// Whether the error is netfilter's answer to a request for a subsystem that the kernel lacks.
pub fn is_missing(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EPROTONOSUPPORT))
}

pub fn blockers(hook: Hook, is_exception: &dyn Fn(&[u8]) -> bool) -> Vec<Blocker> {
    let (mut netfilter, mut chains) = (Netfilter::default(), Vec::new());
    let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    let listed = netfilter.request(NetfilterProtoFamily::Unspec, request, NLM_F_DUMP, |message| {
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
            netfilter.request(kind, request, NLM_F_DUMP, |message| each(body(message))).ok()
        };
        let (mut verdict, mut has_exception) = (None, false);
        rules(Some(&chain), &mut |rule| verdict = verdict.or_else(|| verdict_in(&chain, rule)))?;
        // The first rule that matches every packet overrides the chain's policy.
        verdict.unwrap_or(drops).then_some(())?;
        // An exception may be in any chain of the table, since this one may jump there.
        rules(None, &mut |rule| has_exception |= mentions(rule, is_exception))?;
        (!has_exception).then_some(Blocker { family, table, chain, is_legacy: false })
    };
    chains.into_iter().filter_map(blocker).collect()
}

/// The values that packets are compared with in iptables' IPv4 NAT chains whose names start so. `None`
/// if there is no such chain.
pub fn compared_in_nat_chains(start: &str) -> Option<Vec<Vec<u8>>> {
    let (mut netfilter, mut chains) = (Netfilter::default(), Vec::new());
    let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    let each = |message: &[u8]| {
        chains
            .extend(Some(text(body(message), &[CHAIN_NAME])).filter(|name| name.starts_with(start)))
    };
    netfilter.request(NetfilterProtoFamily::IPv4, request, NLM_F_DUMP, each).ok()?;
    let mut values = Vec::new();
    for chain in &chains {
        let attributes =
            vec![RuleAttribute::Table("nat".to_owned()), RuleAttribute::Chain(chain.clone())];
        let each = |message: &[u8]| {
            let compared = expressions(body(message)).filter(|(name, _)| name == "cmp");
            values.extend(compared.map(|(_, bytes)| find(bytes, &COMPARED_VALUE).to_vec()));
        };
        let request = NfTablesMessage::GetRule(RuleMessage { attributes });
        netfilter.request(NetfilterProtoFamily::IPv4, request, NLM_F_DUMP, each).ok()?;
    }
    (!chains.is_empty()).then_some(values)
}

/// Whether one of the rule's expressions satisfies `is_exception`. Counters are skipped, since their
/// values could match by chance.
fn mentions(rule: &[u8], is_exception: &dyn Fn(&[u8]) -> bool) -> bool {
    expressions(rule).any(|(name, bytes)| name != "counter" && is_exception(bytes))
}

/// For a rule of `chain` that matches every packet: `true` if it drops or rejects, and `false` if it
/// accepts. `None` for any other rule.
fn verdict_in(chain: &str, rule: &[u8]) -> Option<bool> {
    (text(rule, &[RULE_CHAIN]) == chain).then_some(())?;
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

#[cfg(test)]
mod tests {
    use super::*;

    /// `value`, wrapped in the attributes of `path` from the inside out.
    fn nested(path: &[u16], value: &[u8]) -> Vec<u8> {
        path.iter().rfold(value.to_vec(), |value, kind| {
            let length = (NLA_HEADER_SIZE + value.len()) as u16;
            let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &value].concat();
            bytes.resize(bytes.len().next_multiple_of(4), 0);
            bytes
        })
    }

    fn expression(name: &str, path: &[u16], value: &[u8]) -> Vec<u8> {
        let name = nested(&[EXPRESSION_NAME], format!("{name}\0").as_bytes());
        nested(&[1], &[name, nested(path, value)].concat())
    }

    fn rule(expressions: &[Vec<u8>]) -> Vec<u8> {
        [nested(&[RULE_CHAIN], b"forward\0"), nested(&[RULE_EXPRESSIONS], &expressions.concat())]
            .concat()
    }

    fn plain(name: &str) -> Vec<u8> {
        expression(name, &[2], &[])
    }

    fn immediate(verdict: &[u8]) -> Vec<u8> {
        expression("immediate", &IMMEDIATE_VERDICT, verdict)
    }

    #[test]
    fn only_a_rule_without_conditions_decides_for_its_chain() {
        let jump = (-3i32).to_be_bytes();
        for (case, expressions, expected) in [
            ("drop", vec![plain("counter"), plain("log"), immediate(DROP)], Some(true)),
            ("reject", vec![plain("reject")], Some(true)),
            ("-j REJECT", vec![expression("target", &TARGET_NAME, b"REJECT\0")], Some(true)),
            ("accept", vec![immediate(ACCEPT)], Some(false)),
            ("-j LOG", vec![expression("target", &TARGET_NAME, b"LOG\0")], None),
            ("jump", vec![immediate(&jump)], None),
            ("a conditional drop", vec![plain("meta"), plain("cmp"), immediate(DROP)], None),
            ("a counter alone", vec![plain("counter")], None),
        ] {
            assert_eq!(verdict_in("forward", &rule(&expressions)), expected, "{case}");
        }
        assert_eq!(verdict_in("input", &rule(&[immediate(DROP)])), None);
    }

    #[test]
    fn an_exception_is_found_in_a_match_but_not_in_a_counters_value() {
        let is_exception = |bytes: &[u8]| bytes.windows(3).any(|part| part == b"wgn");
        let found = |name| mentions(&rule(&[expression(name, &[2], b"wgn")]), &is_exception);
        assert_eq!(["cmp", "counter"].map(found), [true, false]);
    }

    #[test]
    fn a_truncated_rule_decides_nothing() {
        let whole = rule(&[immediate(DROP)]);
        assert!((0..whole.len()).all(|length| verdict_in("forward", &whole[..length]).is_none()));
    }
}
