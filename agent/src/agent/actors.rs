//! Finds who has changed a peer or a policy, for the history. A watch shows no user, so this is the
//! field manager: a tool's name, or what was given to `kubectl --field-manager`.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use kube::core::ObjectMeta;
use kube::runtime::watcher::Event;
use wgnode_api::{Object, Spec};

use super::cache::Change;
use crate::history::History;
use crate::kube::names::MANAGER;

/// Removing a field leaves no entry of the remover, so an older entry is of another change.
const RECENT: SignedDuration = SignedDuration::from_secs(5);

pub fn note(change: &Change, history: &History) {
    fn of<S: Spec>(event: &Event<Object<S>>, is_policy: bool, history: &History) {
        match event {
            Event::Apply(one) => {
                history.note_actor(is_policy, one.id(), actor(&one.metadata, Timestamp::now()))
            }
            Event::Delete(one) => history.note_actor(is_policy, one.id(), None),
            _ => {}
        }
    }
    match change {
        Change::Peer(event) => of(event, false, history),
        Change::Policy(event) => event.iter().for_each(|event| of(event, true, history)),
        _ => {}
    }
}

/// Names all managers that have written within the last write's second, since times are no finer.
fn actor(metadata: &ObjectMeta, now: Timestamp) -> Option<String> {
    let entries =
        metadata.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
    let others =
        entries.filter_map(|entry| Some((entry.time.as_ref()?.0, entry.manager.as_ref()?)));
    let others: Vec<_> = others.filter(|(_, manager)| *manager != MANAGER).collect();
    let (time, _) = others.iter().max()?;
    let last = others.iter().filter(|(at, _)| at == time).map(|(_, manager)| manager.as_str());
    let is_edit =
        metadata.deletion_timestamp.is_none() && now.duration_since(*time).abs() <= RECENT;
    is_edit.then(|| Vec::from_iter(last.collect::<BTreeSet<_>>()).join(" or "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_actor_is_the_manager_that_has_just_written() {
        let of = |entries: &[(&str, u32)]| {
            let entry = |(name, second): &(&str, u32)| json!({"manager": name, "time": format!("2030-01-01T00:00:{second}Z")});
            let metadata = json!({"managedFields": entries.iter().map(entry).collect::<Vec<_>>()});
            actor(
                &serde_json::from_value(metadata).unwrap(),
                "2030-01-01T00:00:30Z".parse().unwrap(),
            )
        };
        assert_eq!(of(&[("helm", 10), ("alice", 29), (MANAGER, 30)]).as_deref(), Some("alice"));
        assert_eq!(of(&[("helm", 10), (MANAGER, 30)]), None);
        assert_eq!(of(&[("helm", 29), ("alice", 29)]).as_deref(), Some("alice or helm"));
    }
}
