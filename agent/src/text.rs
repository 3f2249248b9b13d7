//! Wording that several commands share.

use wgnode_abi::protocol;

pub fn protocol_name(number: u32) -> String {
    match number as u8 {
        protocol::TCP => "tcp".to_owned(),
        protocol::UDP => "udp".to_owned(),
        protocol::ICMP | protocol::ICMPV6 => "icmp".to_owned(),
        other => format!("ip-{other}"),
    }
}

/// `1 peer`, `2 peers`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Joins the first `max` items with commas, and counts the rest: `a, b and 3 more`.
pub fn list_some(items: &[impl std::borrow::Borrow<str>], max: usize) -> String {
    match items.split_at_checked(max) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_cut_only_when_it_is_longer_than_the_maximum() {
        let lists = [4, 3, 1].map(|max| list_some(&["a", "b", "c"], max));
        assert_eq!(lists, ["a, b, c", "a, b, c", "a and 2 more"]);
    }
}
