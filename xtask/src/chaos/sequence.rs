//! The seeded order of a run's faults.

use fastrand::Rng;

use super::pairs::Revocation;

/// Kinds of fault, each with its relative frequency.
pub type Weighted<T> = Vec<(T, usize)>;

/// Every kind once in random order, and then random kinds by their weights.
pub fn weighted<T: Copy>(kinds: Weighted<T>, mut rng: Rng) -> impl Iterator<Item = T> {
    let mut first: Vec<_> = kinds.iter().map(|(kind, _)| *kind).collect();
    rng.shuffle(&mut first);
    let all: Vec<_> = kinds.into_iter().flat_map(|(kind, weight)| vec![kind; weight]).collect();
    first.into_iter().chain(std::iter::from_fn(move || rng.choice(&all).copied()))
}

pub fn revocations(rng: Rng) -> impl FnMut() -> Revocation {
    let mut all = weighted(Revocation::ALL.map(|kind| (kind, 1)).into(), rng);
    move || all.next().unwrap_or(Revocation::Delete)
}
