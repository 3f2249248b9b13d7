//! An accept loop with a bound on its connections.
//!
//! With an unbounded loop clients could exhaust the process's descriptors, and with a plain limit they
//! could keep everyone else out by holding every connection. So the oldest is closed for a new one.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

/// The pause after an error, which most likely means that descriptors have run out.
const RETRY: Duration = Duration::from_secs(1);

pub async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    most: usize,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        open.drain(..(open.len() + 1).saturating_sub(most)).for_each(|old| old.abort());
        open.push_back(tokio::spawn(serve(stream, client)));
    }
}
