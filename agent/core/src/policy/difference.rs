//! What one peer's rules accept and another's do not.

use std::fmt;

use ipnetwork::IpNetwork;

use super::destinations::{Class, accepts, classes, destinations};
use super::rules::{Protocol, Rule};

/// Some traffic to some addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reach {
    pub to: IpNetwork,
    /// The parts of `to` for which this does not hold.
    pub except: Vec<IpNetwork>,
    traffic: Vec<Class>,
}

/// What each list of `after` accepts, and some list of `before` does not.
pub fn gained(before: &[Vec<Rule>], after: &[Vec<Rule>]) -> Vec<Reach> {
    let lists: Vec<&[Rule]> = before.iter().chain(after).map(Vec::as_slice).collect();
    // For each destination, the index of the `Reach` that it belongs to.
    let (mut all, mut places): (Vec<Reach>, Vec<usize>) = Default::default();
    for destination in destinations(&lists) {
        let (old, new) = destination.applying.split_at(before.len());
        let mut traffic = classes(&destination.applying);
        traffic.retain(|class| accepts(new, class) && !accepts(old, class));
        traffic.dedup_by(|(protocol, later), (earlier_protocol, earlier)| {
            let (Some(later), Some(earlier)) = (later, earlier) else { return false };
            let is_next = protocol == earlier_protocol && *earlier.end() + 1 == *later.start();
            if is_next {
                *earlier = *earlier.start()..=*later.end();
            }
            is_next
        });
        let parent = destination.parent.map(|parent| places[parent]);
        if let Some(same) = parent.filter(|parent| all[*parent].traffic == traffic) {
            places.push(same);
            continue;
        }
        parent.into_iter().for_each(|parent| all[parent].except.push(destination.prefix));
        places.push(all.len());
        all.push(Reach { to: destination.prefix, except: Vec::new(), traffic });
    }
    all.retain(|reach| !reach.traffic.is_empty());
    all
}

impl Reach {
    /// As in "TCP 443, 8000-8999 and ICMP".
    pub fn traffic(&self) -> impl fmt::Display {
        let of = |wanted| self.traffic.iter().filter(move |(protocol, _)| *protocol == wanted);
        let with_ports = |name: &str, protocol| {
            let ranges: Vec<String> = (of(Some(protocol)).filter_map(|(_, ports)| ports.clone()))
                .map(|ports| match ports.into_inner() {
                    (0, u16::MAX) => String::new(),
                    (first, last) if first == last => format!(" {first}"),
                    (first, last) => format!(" {first}-{last}"),
                })
                .collect();
            (!ranges.is_empty()).then(|| format!("{name}{}", ranges.join(",")))
        };
        let parts = [
            with_ports("TCP", Protocol::Tcp),
            with_ports("UDP", Protocol::Udp),
            of(Some(Protocol::Icmp)).next().map(|_| "ICMP".to_owned()),
            of(None).next().map(|_| "other protocols".to_owned()),
        ];
        match parts.into_iter().flatten().collect::<Vec<_>>().join(" and ") {
            all if all == "TCP and UDP and ICMP and other protocols" => "all traffic".to_owned(),
            some => some,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(rules: &[(bool, &str, u16)]) -> Vec<Vec<Rule>> {
        let rule = |&(accept, to, port): &(bool, &str, u16)| Rule {
            accept,
            to: to.parse().ok(),
            protocol: (port != 0).then_some(Protocol::Tcp),
            ports: (port != 0).then_some(port..=port),
        };
        vec![rules.iter().map(rule).collect()]
    }

    fn texts(before: &[Vec<Rule>], after: &[Vec<Rule>]) -> Vec<String> {
        let text = |reach: &Reach| {
            let except: String = reach.except.iter().map(|hole| format!(" -{hole}")).collect();
            format!("{} {}{except}", reach.traffic(), reach.to)
        };
        gained(before, after).iter().map(text).collect()
    }

    #[test]
    fn only_what_changes_a_verdict_is_gained() {
        let before = list(&[(false, "10.0.5.0/24", 0), (true, "10.0.0.0/16", 80)]);
        let shadowed =
            list(&[(false, "10.0.5.0/24", 0), (true, "10.0.5.7", 0), (true, "10.0.0.0/16", 80)]);
        assert_eq!([texts(&before, &shadowed), texts(&shadowed, &before)], [[""; 0]; 2]);

        let wider =
            [(false, "10.0.5.0/24", 0), (true, "10.0.0.0/16", 81), (true, "10.0.0.0/16", 82)];
        assert_eq!(texts(&before, &list(&wider)), ["TCP 81-82 10.0.0.0/16 -10.0.5.0/24"]);
        assert_eq!(texts(&list(&wider), &before), ["TCP 80 10.0.0.0/16 -10.0.5.0/24"]);
    }

    #[test]
    fn no_list_accepts_everything() {
        let closed = list(&[(false, "10.0.5.0/24", 0), (true, "", 0)]);
        assert_eq!(texts(&closed, &[]), ["all traffic 10.0.5.0/24"]);
        assert_eq!(texts(&[], &closed), [""; 0]);
    }
}
