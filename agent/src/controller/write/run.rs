//! Runs a scheduler against the API server.

use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::api::{self, EventQueue};
use super::scheduler::{Effect, Reconciler, Scheduler};
use crate::controller::cache::watches::Change;
use crate::kube::client::Requests;
use crate::kube::clock::Now;
use crate::telemetry::Watchdog;

/// The most changes that wait while a plan is made. No more than these are taken in between two
/// plans, so that a flood of changes cannot keep plans from being made.
const BACKLOG: usize = 10_000;
const IDLE: Duration = Duration::from_secs(60);

/// Returns only if one of its tasks has panicked.
pub async fn run<R: Reconciler>(
    reconciler: R,
    mut watches: BoxStream<'static, Change>,
    requests: Requests,
) {
    let mut background = JoinSet::new();
    // A watch reads ahead only while it is polled. Without a task of its own, each plan would learn
    // of a change or two, and its writes would conflict with all the rest.
    let (sender, mut changes) = mpsc::channel(BACKLOG);
    background.spawn(async move {
        while let Some(change) = watches.next().await
            && sender.send(change).await.is_ok()
        {}
    });
    let events = EventQueue::start(&requests, &mut background);
    let (mut scheduler, mut in_flight) = (Scheduler::new(reconciler), JoinSet::new());
    let mut has_synced = false;
    let watchdog = Watchdog::for_passes();
    loop {
        watchdog.finish(true);
        let mut answers = Vec::new();
        tokio::select! {
            Some(change) = changes.recv() => scheduler.observe(change, Now::read()),
            Some(answer) = in_flight.join_next() => answers.push(answer),
            () = sleep_until(scheduler.wake_at().unwrap_or_else(|| Instant::now() + IDLE)) => {}
            _ = background.join_next() => return,
        }
        watchdog.start();
        answers.extend(std::iter::from_fn(|| in_flight.try_join_next()));
        for answer in answers {
            let Ok((target, result)) = answer else { return };
            scheduler.answer(&target, result, Now::read());
        }
        for change in std::iter::from_fn(|| changes.try_recv().ok()).take(BACKLOG) {
            scheduler.observe(change, Now::read());
        }
        if !has_synced && scheduler.reconciler.has_synced() {
            has_synced = true;
            tracing::info!("{}", R::SYNCED_MESSAGE);
        }

        for effect in scheduler.poll(Now::read()) {
            match effect {
                Effect::Send(request) => {
                    let requests = requests.clone();
                    in_flight.spawn(async move {
                        (request.target.clone(), api::send(&requests, &request).await)
                    });
                }
                Effect::Publish(event) => events.push(*event),
                Effect::PassEnded { started, has_succeeded } => {
                    scheduler.reconciler.export_pass(started, has_succeeded);
                }
            }
        }
        // With one worker thread, the requests and the other loop run only when this task yields.
        tokio::task::yield_now().await;
    }
}
