//! Peers' names, from the comments that install scripts write.

use std::collections::HashMap;

/// What comes before a name, in lower case.
const MARKS: [&str; 7] = [
    // angristan/wireguard-install and wg-easy
    "client",
    // Nyr/wireguard-install and hwdsl2/wireguard-install
    "begin_peer",
    // PiVPN
    "begin",
    // prometheus_wireguard_exporter
    "friendly_name",
    // wireguard-ui and WGDashboard
    "name",
    "_name",
    "peer",
];
/// A longer comment without a mark is a remark, and no name.
const MOST_WORDS: usize = 3;
/// It leaves room for a number and for the suffix of a Secret within a DNS label.
const LONGEST: usize = 50;

/// The last marked name among a peer's comments, or else the last short one.
pub fn in_comments(comments: &[&str]) -> Option<String> {
    let texts = || {
        comments.iter().rev().map(|text| text.trim_matches(|c: char| c == '#' || c.is_whitespace()))
    };
    let is_a_name = |text: &&str| {
        // A setting that is commented out may hold a key.
        !text.contains(['=', '[', ':'])
            && text.split_whitespace().count() <= MOST_WORDS
            && !["end ", "end_peer"].iter().any(|mark| text.to_lowercase().starts_with(mark))
    };
    let marked =
        texts().filter_map(after_mark).filter(|name| !name.contains('=')).find_map(resource_name);
    marked.or_else(|| texts().filter(is_a_name).find_map(resource_name))
}

fn after_mark(text: &str) -> Option<&str> {
    let (mark, rest) = text.split_once([' ', '\t', ':', '='])?;
    let name = rest.trim_start_matches([' ', '\t', ':', '=']);
    // wg-easy adds the client's id in brackets.
    let has_id = |(_, id): &(&str, &str)| id.len() > 36;
    let name = name.rsplit_once(" (").filter(has_id).map_or(name, |(name, _)| name);
    MARKS.contains(&mark.to_lowercase().as_str()).then_some(name)
}

/// `Dana's iPhone` becomes `dana-s-iphone`. `None` if nothing is left.
pub fn resource_name(text: &str) -> Option<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    name.truncate(LONGEST);
    Some(name.trim_end_matches('-').to_owned()).filter(|name| !name.is_empty())
}

/// Gives each name out once, and a number to those that come again.
#[derive(Default)]
pub struct Unique(HashMap<String, usize>);

impl Unique {
    pub fn take(&mut self, wanted: String) -> String {
        let mut name = wanted.clone();
        while self.0.contains_key(&name) {
            let count = self.0.entry(wanted.clone()).or_insert(1);
            *count += 1;
            name = format!("{wanted}-{count}");
        }
        self.0.insert(name.clone(), 1);
        name
    }
}
