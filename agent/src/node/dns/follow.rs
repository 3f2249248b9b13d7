//! Follows the names in a network's rules, where the gateway does not see what peers look up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::iter;
use tokio::sync::watch;

use super::resolver::Resolver;

/// The cache answers until a TTL is over, so a server is asked no more often than that.
const EVERY: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 16;

/// `asker` stands for the network. It ends when the sender of `names` is dropped.
pub async fn follow(
    resolver: Arc<Resolver>,
    asker: u64,
    mut names: watch::Receiver<BTreeSet<String>>,
) {
    loop {
        let follow_one = |name: String| {
            let resolver = Arc::clone(&resolver);
            async move {
                let cause = match resolver.look_up(&name).await {
                    Ok(found) if found.is_empty() => "it has no address".to_owned(),
                    Ok(found) => {
                        resolver.note_answer(asker, &name, found.into_iter());
                        return None;
                    }
                    Err(error) => format!("{error:#}"),
                };
                Some((name, cause))
            }
        };
        let all = names.borrow_and_update().clone();
        let failures: Vec<_> = iter(all).map(follow_one).buffer_unordered(AT_ONCE).collect().await;
        resolver.health.lock().unresolved = failures.into_iter().flatten().collect();
        if let Ok(Err(_)) = tokio::time::timeout(EVERY, names.changed()).await {
            return;
        }
    }
}
