//! Shares a network's client configs out among Secrets, each of which holds at most 1 MiB.

use std::collections::{BTreeMap, HashMap};

use wgnode_core::resolve::Config;

use crate::kube::secrets::StoredSecret;

/// The most that the values of a Secret may hold.
const SECRET_BYTES: usize = 1 << 20;
/// A Secret takes new configs while its [`cost`] is below this. The rest is room for configs to
/// grow, and keeps the whole object within what etcd stores.
const FILLED: usize = 900_000;

/// One Secret's entries as they should be.
pub type Shard<'a> = BTreeMap<&'a str, &'a [u8]>;

/// Whether an entry has the shape of a config that wgnode or wireguard-operator wrote.
fn is_config(text: &[u8]) -> bool {
    text.starts_with(b"[Interface]\nPrivateKey = ")
}

/// An entry's name is stored twice: in the data, and in the managed fields.
fn cost(name: &str, text: &[u8]) -> usize {
    text.len() + 2 * name.len() + 16
}

/// A config stays in its Secret while it fits there. Other people's entries are never touched.
pub fn arrange<'a>(
    stored: &[Option<&'a StoredSecret>],
    configs: &[(&'a str, &'a Config)],
) -> Vec<Shard<'a>> {
    let wanted: HashMap<&str, &Config> = configs.iter().copied().collect();
    let mut unplaced: BTreeMap<&str, &[u8]> = (configs.iter())
        .filter_map(|(name, config)| {
            if let Config::Text(text) = config { Some((*name, text.as_bytes())) } else { None }
        })
        .collect();
    let mut shards: Vec<Shard<'a>> = Vec::new();
    for secret in stored {
        let (mut shard, mut ours) = (Shard::new(), Vec::new());
        for (secret, (name, text)) in
            secret.iter().flat_map(|s| s.texts.iter().map(move |entry| (s, entry)))
        {
            match wanted.get(name.as_str()) {
                Some(Config::Text(_)) => ours.push(name.as_str()),
                Some(Config::Keep) => _ = shard.insert(name, text),
                _ if !is_config(text) || secret.foreign.contains(name) => {
                    _ = shard.insert(name, text)
                }
                _ => {}
            }
        }
        let mut bytes: usize = shard.values().map(|text| text.len()).sum();
        for name in ours {
            if let Some(text) =
                unplaced.get(name).copied().filter(|text| bytes + text.len() <= SECRET_BYTES)
            {
                bytes += text.len();
                shard.extend(unplaced.remove_entry(name));
            }
        }
        shards.push(shard);
    }

    let mut costs: Vec<usize> = shards
        .iter()
        .map(|shard| shard.iter().map(|(name, text)| cost(name, text)).sum())
        .collect();
    for (name, text) in unplaced {
        let index =
            costs.iter().position(|used| used + cost(name, text) <= FILLED).unwrap_or(costs.len());
        if index == shards.len() {
            shards.push(Shard::new());
            costs.push(0);
        }
        costs[index] += cost(name, text);
        shards[index].insert(name, text);
    }
    shards
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(bytes: usize) -> String {
        format!("[Interface]\nPrivateKey = {}", "x".repeat(bytes))
    }

    fn secret(entries: &[(&str, &str)]) -> StoredSecret {
        let texts = entries.iter().map(|(name, text)| ((*name).into(), (*text).into())).collect();
        StoredSecret { texts, ..StoredSecret::of(Default::default()) }
    }

    fn names<'a>(shards: &[Shard<'a>]) -> Vec<Vec<&'a str>> {
        shards.iter().map(|shard| shard.keys().copied().collect()).collect()
    }

    #[test]
    fn new_configs_fill_a_secret_short_of_its_limit_and_go_on_in_the_next() {
        let text = Config::Text(config(330_000));
        let shards = arrange(&[None], &[("a", &text), ("b", &text), ("c", &text)]);
        assert_eq!(names(&shards), [vec!["a", "b"], vec!["c"]]);
    }

    #[test]
    fn a_config_that_grows_stays_in_its_secret_until_that_is_really_full() {
        let stored = secret(&[("a", &config(1)), ("b", &config(1))]);
        for (bytes, expected) in
            [(500_000, vec![vec!["a", "b"]]), (530_000, vec![vec!["a"], vec!["b"]])]
        {
            let text = Config::Text(config(bytes));
            assert_eq!(names(&arrange(&[Some(&stored)], &[("a", &text), ("b", &text)])), expected);
        }
    }

    #[test]
    fn only_our_own_configs_of_peers_that_need_none_are_removed() {
        let text = config(1);
        let entries = [("deleted", &*text), ("own-key", &text), ("lost", &text), ("spare", &text)];
        let mut stored = secret(&[&entries[..], &[("note", "mine")]].concat());
        stored.foreign.insert("spare".to_owned());
        let shards =
            arrange(&[Some(&stored)], &[("own-key", &Config::None), ("lost", &Config::Keep)]);
        assert_eq!(names(&shards), [["lost", "note", "spare"]]);
    }
}
