//! A routing rule that looks into a table, and whether peers' packets match it.

use ipnetwork::IpNetwork;
use wgnode_core::pool::{Family, canonical, covers, overlaps};

pub const DEFAULT_TABLE: u32 = 253;
pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub priority: u32,
    pub table: u32,
    pub from: IpNetwork,
    pub to: IpNetwork,
    /// The name of the device that packets must arrive on.
    pub input: Option<String>,
    pub needs_mark: bool,
    /// Whether it selects by a protocol, a port or the like, and so matches only some packets.
    pub has_other_selectors: bool,
    pub is_inverted: bool,
    /// It ignores the table's routes whose prefix is no longer than this.
    pub suppresses_up_to: Option<u8>,
}

impl Rule {
    /// A rule for every packet of the family of `anywhere`.
    pub fn to_table(table: u32, anywhere: IpNetwork) -> Self {
        Self {
            priority: 0,
            table,
            from: anywhere,
            to: anywhere,
            input: None,
            needs_mark: false,
            has_other_selectors: false,
            is_inverted: false,
            suppresses_up_to: None,
        }
    }

    pub fn family(&self) -> Family {
        Family::of(self.to.ip())
    }

    /// The destinations for which an unmarked packet from one of `sources` may match, if it arrives on
    /// a device that `is_input` accepts.
    pub fn destinations(
        &self,
        sources: &[IpNetwork],
        is_input: impl Fn(&str) -> bool,
    ) -> Option<IpNetwork> {
        if self.is_inverted {
            return self.anywhere();
        }
        self.may_select(sources, is_input).then_some(self.to)
    }

    /// The destinations for which every unmarked packet from `pool` that arrives on `input` matches.
    pub fn sure_destinations(&self, pool: IpNetwork, input: &str) -> Option<IpNetwork> {
        let may_select = self.may_select(&[pool], |name| name == input);
        match self.is_inverted {
            true => self.anywhere().filter(|_| !may_select),
            false => (may_select && covers(self.from, pool) && !self.has_other_selectors)
                .then_some(self.to),
        }
    }

    fn anywhere(&self) -> Option<IpNetwork> {
        IpNetwork::new(self.to.ip(), 0).ok().map(canonical)
    }

    /// Whether the selectors other than `to` may hold, before any inversion.
    fn may_select(&self, sources: &[IpNetwork], is_input: impl Fn(&str) -> bool) -> bool {
        let is_from =
            self.from.prefix() == 0 || sources.iter().any(|source| overlaps(*source, self.from));
        is_from && !self.needs_mark && self.input.as_deref().is_none_or(is_input)
    }
}
