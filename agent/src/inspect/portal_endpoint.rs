//! The port on which an agent answers the portal, and the portal's end of it.
//!
//! The client trusts only the certificate in the gateway's Lease. It sends one line of JSON, with a token
//! of its service account and a question, and gets the answer that the control socket would give.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::Api;
use quick_cache::sync::Cache;
use ring::digest::{SHA256, digest};
use rustls::RootCertStore;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::question::Question;
use super::socket::Answer;
use crate::kube::client::{REQUEST_TIMEOUT, Requests, post_params, within};
use crate::kube::report::PortalContact;
use crate::telemetry::Listen;
use crate::{connections, tls};

/// A token for this audience is good for nothing else, so a gateway cannot pose as the portal to the
/// API server.
const AUDIENCE: &str = "wgnode-agent";
const SERVER_NAME: &str = "gateway.wgnode.internal";
const TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MOST_CONNECTIONS: usize = 64;
const LONGEST_REQUEST: u64 = 16 << 10;
const LONGEST_ANSWER: u64 = 32 << 20;
/// How long a token counts as valid after its review.
const REVIEW_LIFETIME: Duration = Duration::from_secs(60);
/// Peers can reach the port, and must not be able to load the API server through it.
const REVIEWS: Quota = Quota::per_second(NonZeroU32::new(5).unwrap());
/// An answer about 10,000 peers takes megabytes.
const ANSWERS_AT_ONCE: usize = 2;

#[derive(Clone, clap::Args)]
#[group(id = "portal")]
pub struct Options {
    /// The address on which to give the portal read-only answers, or `off`
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "off")]
    portal_address: Listen,
    /// The only service account that is answered there
    #[arg(long, value_name = "NAMESPACE:NAME", default_value = "wgnode-portal:wgnode-portal")]
    portal_account: String,
}

#[derive(Serialize, Deserialize)]
struct Request {
    token: String,
    question: Question,
}

pub struct Endpoint {
    pub contact: PortalContact,
    listener: TcpListener,
    server: Arc<Server>,
}

struct Server {
    tls: TlsAcceptor,
    requests: Requests,
    user: String,
    /// By the token's hash.
    reviewed: Cache<Vec<u8>, Instant>,
    reviews: DefaultDirectRateLimiter,
    turns: Semaphore,
}

impl Endpoint {
    /// `None` if it is off. A failure is only a warning, so that the tunnels are served regardless.
    pub async fn open(options: &Options, requests: &Requests) -> Option<Self> {
        let address = options.portal_address.0?;
        let open = async {
            let (config, certificate) = tls::self_signed_server(SERVER_NAME)?;
            let server = Server {
                tls: Arc::new(config).into(),
                requests: requests.clone(),
                user: format!("system:serviceaccount:{}", options.portal_account),
                reviewed: Cache::new(32),
                reviews: RateLimiter::direct(REVIEWS),
                turns: Semaphore::new(ANSWERS_AT_ONCE),
            };
            let contact = PortalContact { address, certificate: STANDARD.encode(certificate) };
            anyhow::Ok(Self {
                contact,
                listener: TcpListener::bind(address).await?,
                server: server.into(),
            })
        };
        let warn = |error| tracing::warn!("cannot answer the portal on {address}: {error:#}");
        open.await.map_err(warn).ok()
    }

    pub(super) async fn serve<F: Future<Output = Result<Answer>> + Send + 'static>(
        self,
        answer: impl Fn(Question) -> F + Clone + Send + 'static,
    ) {
        let serve = move |stream, _| {
            let (server, answer) = (Arc::clone(&self.server), answer.clone());
            async move { _ = timeout(TIMEOUT, server.reply(stream, answer)).await }
        };
        connections::accept(self.listener, MOST_CONNECTIONS, serve).await
    }
}

impl Server {
    async fn reply<F: Future<Output = Result<Answer>>>(
        &self,
        stream: TcpStream,
        answer: impl FnOnce(Question) -> F,
    ) -> Result<()> {
        let (mut stream, mut line) = (self.tls.accept(stream).await?, Vec::new());
        BufReader::new((&mut stream).take(LONGEST_REQUEST)).read_until(b'\n', &mut line).await?;
        let answer = async {
            let request = serde_json::from_slice(&line).ok();
            let Request { token, question } =
                request.context("this release knows no such request")?;
            self.authenticate(token).await?;
            ensure!(is_for_the_portal(&question), "the portal may not ask that");
            let _turn = self.turns.acquire().await?;
            answer(question).await
        };
        stream.write_all(&Answer::bytes(answer.await)?).await?;
        Ok(stream.shutdown().await?)
    }

    async fn authenticate(&self, token: String) -> Result<()> {
        let hash = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        if self.reviewed.get(&hash).is_some_and(|at| at.elapsed() < REVIEW_LIFETIME) {
            return Ok(());
        }
        ensure!(self.reviews.check().is_ok(), "too many unknown tokens; try again");
        let spec = TokenReviewSpec { token, audiences: Some(vec![AUDIENCE.to_owned()]) };
        let review = TokenReview { spec, ..TokenReview::default() };
        let api = Api::all(self.requests.0.clone());
        let review = within(REQUEST_TIMEOUT, api.create(&post_params(), &review)).await;
        let status = review.context("cannot review the token")?.status.unwrap_or_default();
        ensure!(is_user(status, &self.user), "the token is not the portal's");
        self.reviewed.insert(hash, Instant::now());
        Ok(())
    }
}

fn is_user(review: TokenReviewStatus, user: &str) -> bool {
    review.authenticated == Some(true)
        && review.audiences.is_some_and(|all| all.iter().any(|one| one == AUDIENCE))
        && review.user.and_then(|user| user.username).as_deref() == Some(user)
}

/// The other questions show flows and the node's own settings, or make the gateway send DNS queries.
fn is_for_the_portal(question: &Question) -> bool {
    match question {
        Question::Sessions | Question::Reach { .. } => true,
        Question::Doctor { peer } => peer.is_some(),
        Question::History { query } => {
            query.peer.is_some()
                && !query.events.is_empty()
                && !query.events.iter().any(|event| event.is_about_a_flow())
        }
        _ => false,
    }
}

/// The portal's end.
pub async fn ask<T: DeserializeOwned>(
    contact: &PortalContact,
    token: &str,
    question: Question,
) -> Result<T> {
    let mut roots = RootCertStore::empty();
    roots.add(STANDARD.decode(&contact.certificate)?.into())?;
    let config = tls::client_trusting(roots)?;
    let request = serde_json::to_string(&Request { token: token.to_owned(), question })? + "\n";
    let exchange = async {
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(contact.address)).await??;
        let connector = TlsConnector::from(Arc::new(config));
        let mut stream = connector.connect(SERVER_NAME.try_into()?, stream).await?;
        stream.write_all(request.as_bytes()).await?;
        stream.flush().await?;
        let mut answer = Vec::new();
        stream.take(LONGEST_ANSWER).read_to_end(&mut answer).await?;
        anyhow::Ok(answer)
    };
    let answer = timeout(TIMEOUT, exchange).await.context("no answer").flatten();
    let answer = answer.with_context(|| format!("asking {}", contact.address))?;
    serde_json::from_slice::<Result<T, String>>(&answer)?.map_err(|message| anyhow!(message))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_portals_token_for_the_agents_audience_is_accepted() {
        let accepts = |authenticated: bool, audience: &str, user: &str| {
            let review = json!({"authenticated": authenticated, "audiences": [audience], "user": {"username": user}});
            is_user(serde_json::from_value(review).unwrap(), "portal")
        };
        assert!(accepts(true, AUDIENCE, "portal"));
        assert!(!accepts(false, AUDIENCE, "portal"));
        assert!(!accepts(true, "https://kubernetes.default.svc", "portal"));
        assert!(!accepts(true, AUDIENCE, "tenant"));
    }

    #[test]
    fn the_portal_gets_neither_flows_nor_the_nodes_settings() {
        let may = |question| is_for_the_portal(&serde_json::from_value(question).unwrap());
        let history = |events| json!({"ask": "history", "query": {"peer": "a", "events": events}});
        assert!(may(json!({"ask": "sessions"})) && may(history(json!(["connected"]))));
        assert!(!may(history(json!([]))) && !may(history(json!(["connected", "flow"]))));
        for ask in ["flows", "drops", "system", "outline", "nodeFacts", "doctor", "status"] {
            assert!(!may(json!({"ask": ask})), "{ask}");
        }
    }
}
