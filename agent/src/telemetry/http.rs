//! Serves `/metrics`, and the kubelet's probes `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::{process, watchdog};
use crate::connections;

/// VPN peers can reach this port on the node's address.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(5);

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct Metrics {
    pub registry: Registry,
    /// Further metrics in the text format. A piece is asked for only when it can be sent.
    pub text: Box<dyn Iterator<Item = String> + Send>,
}

/// Builds the metrics that are particular to a role. It is called for each scrape.
pub type Collect = Arc<dyn Fn() -> BoxFuture<'static, Result<Metrics>> + Send + Sync>;

/// The value of `--metrics-address`: an address, or `None` for `off`.
#[derive(Clone, Copy)]
pub struct Listen(pub Option<SocketAddr>);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Kubernetes expands `$(POD_IP):9586` without putting brackets around an IPv6 address.
        let bare = || {
            text.rsplit_once(':').and_then(|(host, port)| {
                Some(SocketAddr::new(host.parse().ok()?, port.parse().ok()?))
            })
        };
        match text.parse().ok().or_else(bare) {
            None if text != "off" => {
                Err("expected an IP address and a port, such as 127.0.0.1:9586, or off".to_owned())
            }
            address => Ok(Self(address)),
        }
    }
}

/// If the port is in use, this warns once and keeps trying, so that the tunnels are served regardless.
pub async fn serve(Listen(address): Listen, collect: Option<Collect>) {
    let Some(address) = address else { return };
    let mut has_warned = false;
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(
                    "cannot serve metrics and probes on {address}: {error}; free the port, or change \
                     --metrics-address"
                );
            }
            Err(_) => sleep(RETRY).await,
        }
    };
    accept(listener, collect).await
}

async fn accept(listener: TcpListener, collect: Option<Collect>) {
    let turn = Arc::new(Mutex::new(()));
    let serve = |stream, _| {
        let (collect, turn) = (collect.clone(), Arc::clone(&turn));
        async move {
            let service = service_fn(|request| {
                respond(request.uri().path().to_owned(), collect.as_ref(), &turn)
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            timeout(CONNECTION_TIMEOUT, connection).await.ok();
        }
    };
    connections::accept(listener, MAX_CONNECTIONS, serve).await
}

async fn respond(
    path: String,
    collect: Option<&Collect>,
    turn: &Mutex<()>,
) -> Result<Response<Body>, Infallible> {
    let (status, text) = match path.as_str() {
        "/healthz" | "/readyz" if let Some(cause) = watchdog::stall() => {
            (StatusCode::SERVICE_UNAVAILABLE, cause + "\n")
        }
        "/healthz" => (StatusCode::OK, "ok\n".to_owned()),
        "/readyz" if process::is_ready() => (StatusCode::OK, "ok\n".to_owned()),
        "/readyz" => {
            (StatusCode::SERVICE_UNAVAILABLE, "the resources have not been listed yet\n".to_owned())
        }
        "/metrics" => {
            // A scrape of 10,000 peers reads megabytes, so concurrent ones wait their turn.
            let _one_at_a_time = turn.lock().await;
            match metrics(collect).await {
                Ok(body) => return Ok(response(StatusCode::OK, body)),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
            }
        }
        _ => (StatusCode::NOT_FOUND, "see /metrics\n".to_owned()),
    };
    Ok(response(status, Full::from(text).boxed_unsync()))
}

fn response(status: StatusCode, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
    response
}

async fn metrics(collect: Option<&Collect>) -> Result<Body> {
    let Metrics { registry, text } = match collect {
        Some(collect) => collect().await?,
        None => Metrics { registry: Registry::new(), text: Box::new(std::iter::empty()) },
    };
    let render = move || {
        process::register(&registry)?;
        TextEncoder::new().encode_to_string(&registry.gather())
    };
    let pieces = [tokio::task::spawn_blocking(render).await??].into_iter().chain(text);
    let frames = pieces.map(|piece| Ok(Frame::data(Bytes::from(piece))));
    Ok(StreamBody::new(futures::stream::iter(frames)).boxed_unsync())
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;
    use tokio::sync::mpsc;

    use super::*;

    async fn start(collect: Option<Collect>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept(listener, collect));
        address
    }

    async fn get(server: SocketAddr, path: &str) -> String {
        let (mut stream, mut answer) = (TcpStream::connect(server).await.unwrap(), String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        stream.read_to_string(&mut answer).await.unwrap();
        answer
    }

    #[test]
    fn an_ipv6_address_is_accepted_with_and_without_brackets() {
        let parse = |text: &str| text.parse::<Listen>().map(|listen| listen.0);
        assert_eq!(parse("2001:db8::1:9586"), Ok("[2001:db8::1]:9586".parse().ok()));
        assert_eq!(parse("[2001:db8::1]:9586"), parse("2001:db8::1:9586"));
        assert_eq!(parse("off"), Ok(None));
        assert!(parse("9586").is_err() && parse("localhost:9586").is_err());
    }

    #[tokio::test]
    async fn each_path_has_its_status() {
        let server = start(None).await;
        assert!(get(server, "/metrics").await.contains("\nwgnode_build_info{"));
        assert!(get(server, "/other").await.starts_with("HTTP/1.0 404"));
        assert!(get(server, "/readyz").await.starts_with("HTTP/1.0 503"));
        process::set_ready();
        assert!(get(server, "/readyz").await.starts_with("HTTP/1.0 200"));

        let failing = start(Some(Arc::new(|| async { anyhow::bail!("no maps") }.boxed()))).await;
        let answer = get(failing, "/metrics").await;
        assert!(answer.starts_with("HTTP/1.0 500") && answer.ends_with("no maps\n"), "{answer}");
    }

    #[tokio::test]
    async fn a_probe_gets_in_at_the_connection_limit_and_the_oldest_connection_is_closed() {
        let (server, mut idle) = (start(None).await, Vec::new());
        for _ in 0..MAX_CONNECTIONS {
            idle.push(TcpStream::connect(server).await.unwrap());
        }
        assert!(get(server, "/healthz").await.starts_with("HTTP/1.0 200"));
        let read = timeout(CONNECTION_TIMEOUT / 2, idle[0].read(&mut [0])).await.map(Result::ok);
        assert_eq!(read, Ok(Some(0)));
    }

    #[tokio::test]
    async fn a_scrape_that_hangs_holds_up_other_scrapes_but_no_probe() {
        let (started, mut scrapes) = mpsc::unbounded_channel();
        let hang = move || {
            started.send(()).unwrap();
            std::future::pending().boxed()
        };
        let server = start(Some(Arc::new(hang))).await;
        let _clients = [(); 2].map(|()| tokio::spawn(get(server, "/metrics")));
        scrapes.recv().await;
        assert!(get(server, "/healthz").await.starts_with("HTTP/1.0 200"));
        assert!(scrapes.is_empty());
    }
}
