//! What is known about each hook, and how a check of the hook changes that.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::node::uplinks::Program;

/// A hook on which another program has got in front of ours this often, each time within
/// [`CONTEST_ENDS_AFTER`] of the last, is one on which ours cannot stay first.
const MOST_DISPLACEMENTS: u32 = 3;
const CONTEST_ENDS_AFTER: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HookState {
    /// Our program is the first on the hook.
    First,
    /// Someone had removed our program or put another before it, and at this time it was restored.
    Repaired(Instant),
    /// Another program keeps getting in front of ours, and may keep packets from it.
    Behind,
    Failed(String),
}

/// By device index and program.
pub type Hooks = BTreeMap<(u32, Program), HookState>;

/// How a check found a hook. In every case our program is the first on it afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    InPlace,
    Behind,
    Missing,
}

/// How often in a row another program has got in front of ours, and when last.
#[derive(Default)]
pub struct Displacements(Option<(u32, Instant)>);

impl Displacements {
    /// Returns whether ours cannot stay first.
    pub fn note(&mut self, found: Found, now: Instant) -> bool {
        self.0.take_if(|(_, last)| now > *last + CONTEST_ENDS_AFTER);
        let count = self.0.map_or(0, |(count, _)| count) + u32::from(found == Found::Behind);
        if found == Found::Behind {
            self.0 = Some((count, now));
        }
        count >= MOST_DISPLACEMENTS
    }
}

/// Whether this process has attached its program to the hook.
pub fn was_attached(before: Option<&HookState>) -> bool {
    before.is_some_and(|state| !matches!(state, HookState::Failed(_)))
}

pub fn next_state(before: Option<&HookState>, found: Found, now: Instant) -> HookState {
    match (found, before) {
        (Found::Missing | Found::Behind, _) if was_attached(before) => HookState::Repaired(now),
        // The time of a repair is kept, so that `doctor` can report it.
        (_, Some(HookState::Repaired(time))) => HookState::Repaired(*time),
        _ => HookState::First,
    }
}

#[cfg(test)]
mod tests {
    use super::HookState::{Failed, First, Repaired};
    use super::*;

    #[test]
    fn only_a_hook_that_had_our_program_counts_as_repaired_and_the_time_is_kept() {
        let (now, failed) = (Instant::now(), Failed("no".to_owned()));
        for found in [Found::Missing, Found::Behind] {
            assert_eq!(
                [None, Some(&failed)].map(|before| next_state(before, found, now)),
                [First, First]
            );
            assert_eq!(next_state(Some(&First), found, now), Repaired(now));
        }
        assert_eq!(
            next_state(Some(&Repaired(now)), Found::InPlace, now + CONTEST_ENDS_AFTER),
            Repaired(now)
        );
    }

    #[test]
    fn a_hook_is_contested_from_the_third_displacement_in_a_row_until_it_is_left_alone() {
        let (start, mut displacements) = (Instant::now(), Displacements::default());
        for (second, found, is_contested) in [
            (0, Found::Behind, false),
            (30, Found::Behind, false),
            (40, Found::Missing, false),
            (41, Found::Behind, false),
            (50, Found::Behind, true),
            (69, Found::InPlace, true),
            (71, Found::InPlace, false),
        ] {
            assert_eq!(
                displacements.note(found, start + Duration::from_secs(second)),
                is_contested,
                "{second}"
            );
        }
    }
}
