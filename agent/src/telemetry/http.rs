//! Serves `/metrics`, and the kubelet's probes `/healthz` and `/readyz`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::BoxFuture;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::process;

/// Peers can reach this port, and must not use up the agent's memory or descriptors. The oldest
/// connection makes way for a new one, so that idle ones cannot fail the probes.
const MOST_CONNECTIONS: usize = 64;
const LONGEST_CONNECTION: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(5);

/// Gathers a role's own metrics anew for each scrape.
pub type Collect = Arc<dyn Fn() -> BoxFuture<'static, Result<Registry>> + Send + Sync>;

/// An address, or `off`.
#[derive(Clone, Copy)]
pub struct Listen(pub Option<SocketAddr>);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Kubernetes puts a node's IPv6 address into an argument without brackets.
        let bare = || {
            text.rsplit_once(':').and_then(|(host, port)| {
                Some(SocketAddr::new(host.parse().ok()?, port.parse().ok()?))
            })
        };
        match text.parse().ok().or_else(bare) {
            None if text != "off" => Err("not ADDRESS:PORT, and not off".to_owned()),
            address => Ok(Self(address)),
        }
    }
}

/// Tunnels do not wait for the port to be free.
pub async fn serve(Listen(address): Listen, collect: Option<Collect>) {
    let Some(address) = address else { return };
    let mut has_warned = false;
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(
                    "no metrics and no probes on {address}: {error}; see --metrics-address"
                );
            }
            Err(_) => sleep(RETRY).await,
        }
    };
    let (mut open, turn) = (VecDeque::<JoinHandle<()>>::new(), Arc::new(Mutex::new(())));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        let (collect, turn) = (collect.clone(), Arc::clone(&turn));
        open.retain(|connection| !connection.is_finished());
        open.drain(..(open.len() + 1).saturating_sub(MOST_CONNECTIONS)).for_each(|old| old.abort());
        open.push_back(tokio::spawn(async move {
            let service = service_fn(|request| {
                respond(request.uri().path().to_owned(), collect.as_ref(), &turn)
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            timeout(LONGEST_CONNECTION, connection).await.ok();
        }));
    }
}

async fn respond(
    path: String,
    collect: Option<&Collect>,
    turn: &Mutex<()>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, text) = match path.as_str() {
        "/healthz" => (StatusCode::OK, "ok\n".to_owned()),
        "/readyz" if process::is_ready() => (StatusCode::OK, "ok\n".to_owned()),
        "/readyz" => {
            (StatusCode::SERVICE_UNAVAILABLE, "the resources have not been listed yet\n".to_owned())
        }
        "/metrics" => {
            let _one_at_a_time = turn.lock().await;
            match metrics(collect).await {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
            }
        }
        _ => (StatusCode::NOT_FOUND, "see /metrics\n".to_owned()),
    };
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
    Ok(response)
}

async fn metrics(collect: Option<&Collect>) -> Result<String> {
    let registry = match collect {
        Some(collect) => collect().await?,
        None => Registry::new(),
    };
    let render = move || {
        process::register(&registry)?;
        TextEncoder::new().encode_to_string(&registry.gather())
    };
    Ok(tokio::task::spawn_blocking(render).await??)
}
