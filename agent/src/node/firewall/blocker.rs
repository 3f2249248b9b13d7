//! A firewall chain that drops wgnode's packets, and the commands that open it.

use wgnode_core::pool::Family;

/// Netfilter's hook numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Input = 1,
    Forward = 2,
}

/// A chain that drops by default, in a table with no rule that looks like an exception for wgnode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocker {
    /// `None` for an `inet` table, which filters both families.
    pub family: Option<Family>,
    pub table: String,
    pub chain: String,
    pub is_legacy: bool,
}

impl Blocker {
    pub fn covers(&self, family: Family) -> bool {
        self.family.is_none_or(|own| own == family)
    }

    /// The iptables command that owns the chain. `None` for a native nftables chain.
    fn iptables(&self) -> Option<String> {
        let is_iptables_chain =
            self.table == "filter" && ["INPUT", "FORWARD"].contains(&self.chain.as_str());
        let version =
            if self.family.filter(|_| is_iptables_chain)? == Family::V6 { "6" } else { "" };
        Some(format!("ip{version}tables{}", if self.is_legacy { "-legacy" } else { "" }))
    }

    fn nft(&self, rule: &str) -> String {
        let family =
            self.family.map_or("inet", |family| if family == Family::V6 { "ip6" } else { "ip" });
        format!("nft insert rule {family} {} {} {rule} accept", self.table, self.chain)
    }

    pub fn forwarding_cause(&self) -> String {
        format!("the firewall's chain {} in table {} drops peers' packets", self.chain, self.table)
    }

    pub fn forwarding_fix(&self) -> String {
        match self.iptables() {
            Some(tool) => format!(
                "{tool} -I FORWARD -i wgn+ -j ACCEPT; \
                 {tool} -I FORWARD -o wgn+ -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
            ),
            None => [r#"iifname '"wgn*"'"#, r#"oifname '"wgn*"' ct state related,established"#]
                .map(|rule| self.nft(rule))
                .join("; "),
        }
    }

    pub fn port_fix(&self, port: u16) -> String {
        match self.iptables() {
            Some(tool) => format!("{tool} -I INPUT -p udp --dport {port} -j ACCEPT"),
            None => self.nft(&format!("udp dport {port}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocker(family: Option<Family>, table: &str, chain: &str, is_legacy: bool) -> Blocker {
        Blocker { family, table: table.to_owned(), chain: chain.to_owned(), is_legacy }
    }

    #[test]
    fn the_fix_uses_the_tool_that_owns_the_chain() {
        let (v4, v6) = (Some(Family::V4), Some(Family::V6));
        for (blocker, command) in [
            (blocker(v4, "filter", "FORWARD", false), "iptables -I FORWARD "),
            (blocker(v6, "filter", "FORWARD", true), "ip6tables-legacy -I FORWARD "),
            (blocker(v6, "filter", "forward", false), "nft insert rule ip6 filter forward "),
            (blocker(None, "filter", "FORWARD", false), "nft insert rule inet filter FORWARD "),
            (blocker(v4, "wall", "FORWARD", false), "nft insert rule ip wall FORWARD "),
        ] {
            let fix = blocker.forwarding_fix();
            assert!(fix.split("; ").map(|part| part.starts_with(command)).eq([true; 2]), "{fix}");
        }
    }

    #[test]
    fn the_fix_for_a_listen_port_opens_that_port_alone() {
        assert_eq!(
            blocker(Some(Family::V4), "filter", "INPUT", false).port_fix(51820),
            "iptables -I INPUT -p udp --dport 51820 -j ACCEPT"
        );
        assert_eq!(
            blocker(None, "wall", "in", false).port_fix(51820),
            "nft insert rule inet wall in udp dport 51820 accept"
        );
    }
}
