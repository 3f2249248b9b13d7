//! The authorization code flow with PKCE, against the provider.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::http::HeaderValue;
use axum::http::header::USER_AGENT;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client as HyperClient;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreGenderClaim, CoreProviderMetadata,
};
use openidconnect::url::Url;
use openidconnect::{
    AdditionalClaims, AsyncHttpClient, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IssuerUrl, Nonce,
    OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope, TokenResponse,
    UserInfoClaims,
};
use parking_lot::Mutex;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use wgnode_api::Account;

use super::claims::{self, Claims};
use super::config::{Config, Oidc, ensure_secure};
use super::cookies::SignIn;
use crate::tls::client_trusting;

pub const CALLBACK: &str = "/auth/callback";
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: usize = 1 << 20;
/// The provider's endpoints and signing keys are read again after this time.
const DISCOVERY_LIFETIME: Duration = Duration::from_secs(60);

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

#[derive(Debug, Serialize, Deserialize)]
struct OtherClaims(Claims);

impl AdditionalClaims for OtherClaims {}

pub struct Provider {
    http: Http,
    secret: Option<ClientSecret>,
    callback: Url,
    discovered: Mutex<Option<(Instant, Client)>>,
}

impl Provider {
    pub fn new(config: &Config, secret: Option<String>) -> Result<Self> {
        Ok(Self {
            http: Http::new(&config.oidc.ca_certificates).context("oidc.caCertificates")?,
            secret: secret.map(ClientSecret::new),
            callback: config.url.join(CALLBACK)?,
            discovered: Mutex::default(),
        })
    }

    /// Returns where to send the browser, and what it must bring back.
    pub async fn begin(&self, settings: &Oidc) -> Result<(Url, SignIn)> {
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let (url, state, nonce) = (self.client(settings).await?)
            .authorize_url(
                CoreAuthenticationFlow::AuthorizationCode,
                CsrfToken::new_random,
                Nonce::new_random,
            )
            .add_scopes(settings.scopes.iter().cloned().map(Scope::new))
            .set_pkce_challenge(challenge)
            .url();
        let [state, nonce, verifier] =
            [state.secret(), nonce.secret(), verifier.secret()].map(String::clone);
        Ok((url, SignIn { state, nonce, verifier }))
    }

    /// Redeems the code, and verifies the ID token.
    pub async fn finish(
        &self,
        settings: &Oidc,
        code: String,
        sign_in: SignIn,
    ) -> Result<(Account, Claims)> {
        let client = self.client(settings).await?;
        let request = client.exchange_code(AuthorizationCode::new(code))?;
        let request = request.set_pkce_verifier(PkceCodeVerifier::new(sign_in.verifier));
        let tokens = request.request_async(&self.http).await.context("redeeming the code")?;
        let token = tokens.id_token().context("the provider has sent no ID token")?;
        let verified = token.claims(&client.id_token_verifier(), &Nonce::new(sign_in.nonce));
        let verified = verified.context("verifying the ID token")?;
        let (issuer, subject) = (verified.issuer().to_string(), verified.subject().clone());

        // The crate's type has only the standard claims, so all are read from the verified token.
        let text = token.to_string();
        let payload = URL_SAFE_NO_PAD.decode(text.split('.').nth(1).unwrap_or_default())?;
        let mut all: Claims = serde_json::from_slice(&payload)?;
        if !claims::are_complete(&all, settings)
            && let Ok(request) =
                client.user_info(tokens.access_token().clone(), Some(subject.clone()))
        {
            let info: UserInfoClaims<OtherClaims, CoreGenderClaim> =
                request.request_async(&self.http).await.context("reading the user info")?;
            all = claims::complete(
                all,
                serde_json::from_value(serde_json::to_value(info)?)?,
                settings,
            );
        }
        Ok((Account { issuer, subject: subject.into() }, all))
    }

    async fn client(&self, settings: &Oidc) -> Result<Client> {
        let known = self.discovered.lock().clone();
        if let Some((_, client)) = known.filter(|(at, _)| at.elapsed() < DISCOVERY_LIFETIME) {
            return Ok(client);
        }
        let metadata = CoreProviderMetadata::discover_async(
            IssuerUrl::new(settings.issuer.clone())?,
            &self.http,
        )
        .await;
        let metadata = metadata
            .with_context(|| format!("reading the configuration of {}", settings.issuer))?;
        let client = CoreClient::from_provider_metadata(
            metadata,
            ClientId::new(settings.client_id.clone()),
            self.secret.clone(),
        )
        .set_redirect_uri(RedirectUrl::from_url(self.callback.clone()));
        *self.discovered.lock() = Some((Instant::now(), client.clone()));
        Ok(client)
    }
}

/// It follows no redirect. The image has no certificate store, so the public roots are built in.
struct Http(HyperClient<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl Http {
    fn new(ca_certificates: &str) -> Result<Self> {
        let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() };
        for certificate in CertificateDer::pem_slice_iter(ca_certificates.as_bytes()) {
            roots.add(certificate?)?;
        }
        let tls = client_trusting(roots)?;
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .build();
        Ok(Self(HyperClient::builder(TokioExecutor::new()).build(connector)))
    }

    async fn send(&self, mut request: HttpRequest) -> Result<HttpResponse> {
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static("wgnode"));
        ensure_secure(&request.uri().to_string().parse()?).context("the provider's endpoint")?;
        let exchange = async {
            let (head, body) = self.0.request(request.map(Full::from)).await?.into_parts();
            let body = Limited::new(body, LONGEST_ANSWER)
                .collect()
                .await
                .map_err(anyhow::Error::from_boxed)?;
            Ok(HttpResponse::from_parts(head, body.to_bytes().into()))
        };
        tokio::time::timeout(TIMEOUT, exchange).await.context("the provider did not answer")?
    }
}

impl<'a> AsyncHttpClient<'a> for Http {
    type Error = io::Error;
    type Future = BoxFuture<'a, io::Result<HttpResponse>>;

    fn call(&'a self, request: HttpRequest) -> Self::Future {
        self.send(request).map_err(|error| io::Error::other(format!("{error:#}"))).boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::http::Request;
    use base64::engine::general_purpose::STANDARD;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;

    use super::*;

    #[tokio::test]
    async fn a_provider_is_asked_only_over_tls_with_a_certificate_that_is_trusted() {
        let (config, certificate) = crate::tls::self_signed_server("127.0.0.1").unwrap();
        let (tls, listener) =
            (TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(crate::connections::accept(listener, 4, move |stream, _| {
            tls.accept(stream).then(async |stream| {
                let Ok(mut stream) = stream else { return };
                assert!(stream.read(&mut [0; 1024]).await.unwrap() > 0);
                stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}").await.unwrap();
                stream.shutdown().await.unwrap();
            })
        }));
        let get = async |trusted: &str, start: &str| {
            let request = Request::get(format!("{start}:{port}/keys")).body(Vec::new()).unwrap();
            let answer = Http::new(trusted).unwrap().send(request).await;
            answer.map(HttpResponse::into_body).map_err(|error| format!("{error:#}"))
        };
        let pem = format!(
            "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
            STANDARD.encode(certificate)
        );
        assert_eq!(get(&pem, "https://127.0.0.1").await.unwrap(), b"{}");
        assert!(get("", "https://127.0.0.1").await.unwrap_err().contains("UnknownIssuer"));
        assert!(ensure_secure(&"http://id.example.com/keys".parse().unwrap()).is_err());
    }
}
