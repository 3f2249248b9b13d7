//! The thread that runs a userspace device, and how its tasks take turns.
//!
//! gotatun passes each packet through three tasks. On the process's own runtime they wake each other
//! across cores, which costs more than the encryption. On one thread they take turns instead, each
//! with a batch of packets.

use std::future::poll_fn;
use std::io;
use std::pin::pin;

use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;

/// The most packets that a reader gives to gotatun before it yields. Tokio ends a task's turn after
/// 128 awaits, and gotatun makes four for a packet. A faster reader would fill gotatun's queues, whose
/// 16 MiB of buffers then stay resident.
pub const PACKETS_PER_TURN: usize = 31;
/// The most packets that a writer gathers.
pub const PACKETS_PER_BATCH: usize = 128;
/// Tokio does not keep the order of tasks between turns, so a writer may see one turn without packets
/// while more are on their way.
const IDLE_TURNS: usize = 2;

/// Dropping this ends the thread and its tasks.
pub struct DeviceThread {
    runtime: Handle,
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

impl DeviceThread {
    pub fn spawn() -> io::Result<Self> {
        let ((stop, stopping), (running, stopped)) = (oneshot::channel(), oneshot::channel());
        let (started, start) = std::sync::mpsc::channel();
        // The thread builds the runtime, because Tokio forbids dropping one within an async task.
        std::thread::Builder::new().name("wireguard".to_owned()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    started.send(Ok(runtime.handle().clone())).ok();
                    runtime.block_on(stopping).ok();
                }
                Err(error) => _ = started.send(Err(error)),
            }
            drop(running);
        })?;
        Ok(Self { runtime: start.recv().map_err(io::Error::other)??, stop, stopped })
    }

    /// Awaits `work` in the caller's task. The tasks and sockets that it makes belong to this thread.
    pub async fn enter<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            let _entered = self.runtime.enter();
            work.as_mut().poll(context)
        })
        .await
    }

    /// Returns once every task has been dropped, with the descriptors that it held.
    pub async fn stop(self) {
        drop(self.stop);
        self.stopped.await.ok();
    }
}

/// Replaces `batch` by the packets that come before the thread runs out of work. No timer is involved,
/// so a lone packet is not delayed. Returns false once the queue is closed.
pub async fn gather<T>(queue: &mut mpsc::Receiver<T>, batch: &mut Vec<T>) -> bool {
    batch.clear();
    queue.recv_many(batch, PACKETS_PER_BATCH).await;
    let mut idle_turns = 0;
    while batch.len() < PACKETS_PER_BATCH && idle_turns < IDLE_TURNS {
        yield_now().await;
        if queue.is_empty() {
            idle_turns += 1;
        } else {
            idle_turns = 0;
            queue.recv_many(batch, PACKETS_PER_BATCH - batch.len()).await;
        }
    }
    !batch.is_empty()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[tokio::test]
    async fn packets_of_successive_turns_are_gathered_into_full_batches() {
        let (sender, mut queue) = mpsc::channel(PACKETS_PER_BATCH);
        tokio::spawn(async move {
            for packet in 0..=PACKETS_PER_BATCH {
                sender.send(packet).await.unwrap();
                yield_now().await;
            }
        });
        let (mut batch, mut batches) = (Vec::new(), Vec::new());
        while gather(&mut queue, &mut batch).await {
            batches.push(batch.len());
        }
        assert_eq!(batches, [PACKETS_PER_BATCH, 1]);
    }

    #[tokio::test]
    async fn a_lone_packet_does_not_wait_for_another() {
        let (sender, mut queue) = mpsc::channel(1);
        sender.send(()).await.unwrap();
        assert!(gather(&mut queue, &mut Vec::new()).await);
    }

    #[tokio::test]
    async fn tasks_run_on_the_thread_and_are_dropped_when_it_stops() {
        let (thread, held) = (DeviceThread::spawn().unwrap(), Arc::new(()));
        let (name, watched) = (async { std::thread::current() }, Arc::downgrade(&held));
        let work = async {
            tokio::spawn(async move {
                let _held = held;
                std::future::pending::<()>().await;
            });
            tokio::spawn(name).await.unwrap()
        };
        assert_eq!(thread.enter(work).await.name(), Some("wireguard"));
        thread.stop().await;
        assert!(watched.upgrade().is_none());
    }
}
