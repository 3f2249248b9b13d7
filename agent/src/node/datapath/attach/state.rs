//! What is known about each hook, and how a check of the hook changes that.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::node::uplinks::Program;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HookState {
    /// Our program is the first on the hook.
    First,
    /// Someone had removed our program or put another before it, and at this time it was restored.
    Repaired(Instant),
    /// Another filter runs before ours, and may keep packets from it.
    Behind,
    Failed(String),
}

/// By device index and program.
pub type Hooks = BTreeMap<(u32, Program), HookState>;

/// How a check found a hook. In every case the hook has our program afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    InPlace,
    Behind,
    Missing,
}

/// Whether this process has attached its program to the hook.
pub fn was_attached(before: Option<&HookState>) -> bool {
    before.is_some_and(|state| !matches!(state, HookState::Failed(_)))
}

pub fn next_state(before: Option<&HookState>, found: Found, now: Instant) -> HookState {
    match (found, before) {
        (Found::Missing, _) if was_attached(before) => HookState::Repaired(now),
        (Found::Behind, _) => HookState::Behind,
        // The time of a repair is kept, so that `doctor` can report it.
        (_, Some(HookState::Repaired(time))) => HookState::Repaired(*time),
        _ => HookState::First,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::HookState::{Behind, Failed, First, Repaired};
    use super::*;

    #[test]
    fn attaching_counts_as_a_repair_only_if_the_program_was_attached_before() {
        let now = Instant::now();
        assert_eq!(next_state(None, Found::Missing, now), First);
        assert_eq!(next_state(Some(&Failed("no device".into())), Found::Missing, now), First);
        assert_eq!(next_state(Some(&First), Found::Missing, now), Repaired(now));
        assert_eq!(next_state(Some(&Behind), Found::Missing, now), Repaired(now));
    }

    #[test]
    fn the_time_of_a_repair_stays_until_the_hook_is_disturbed_again() {
        let then = Instant::now();
        let next = |found| next_state(Some(&Repaired(then)), found, then + Duration::from_secs(4));
        assert_eq!(next(Found::InPlace), Repaired(then));
        assert_eq!(next(Found::Missing), Repaired(then + Duration::from_secs(4)));
        assert_eq!(next(Found::Behind), Behind);
    }

    #[test]
    fn a_hook_is_first_again_when_the_other_filter_is_removed() {
        assert_eq!(next_state(Some(&Behind), Found::InPlace, Instant::now()), First);
    }
}
