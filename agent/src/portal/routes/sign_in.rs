//! Signing in, which also renews the person's devices, and signing out.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::Extension;
use axum::extract::{Query, State};
use axum::http::header::SET_COOKIE;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use futures::future::join_all;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use wgnode_api::{ObjectId, Problem, WireguardPeer};

use crate::portal::claims::{self, Failure};
use crate::portal::cookies::{Session, SignIn};
use crate::portal::enrolment;
use crate::portal::refusal::Error;
use crate::portal::state::Portal;

#[derive(Deserialize)]
pub struct Callback {
    code: Option<String>,
    state: Option<String>,
    error: Option<String>,
}

pub async fn begin(
    State(portal): State<Arc<Portal>>,
    Extension(client): Extension<SocketAddr>,
    headers: HeaderMap,
) -> Result<Response, Error> {
    portal.limits.admit_sign_in(client_address(&headers, client))?;
    Ok(match portal.provider.begin(&portal.config.oidc).await.map_err(logged(Failure::Provider)) {
        Ok((url, sign_in)) => {
            let cookie = portal.cookies.set(&sign_in, Timestamp::now())?;
            ([(SET_COOKIE, cookie)], Redirect::to(url.as_str())).into_response()
        }
        Err(failure) => explain(failure).into_response(),
    })
}

pub async fn finish(
    State(portal): State<Arc<Portal>>,
    Extension(client): Extension<SocketAddr>,
    Query(callback): Query<Callback>,
    headers: HeaderMap,
) -> Result<Response, Error> {
    portal.limits.admit_sign_in(client_address(&headers, client))?;
    let cleared = (SET_COOKIE, portal.cookies.clear::<SignIn>()?);
    Ok(match open_session(&portal, callback, &headers).await {
        Ok(session) => {
            (AppendHeaders([(SET_COOKIE, session), cleared]), Redirect::to("/")).into_response()
        }
        Err(failure) => explain(failure).into_response(),
    })
}

pub async fn sign_out(State(portal): State<Arc<Portal>>) -> Result<Response, Error> {
    Ok(([(SET_COOKIE, portal.cookies.clear::<Session>()?)], StatusCode::NO_CONTENT).into_response())
}

/// Returns the session's cookie.
async fn open_session(
    portal: &Portal,
    callback: Callback,
    headers: &HeaderMap,
) -> Result<HeaderValue, Failure> {
    let settings = &portal.config.oidc;
    let sign_in = portal.cookies.get::<SignIn>(headers, Timestamp::now());
    let sign_in = sign_in
        .filter(|begun| callback.state.as_ref() == Some(&begun.state))
        .ok_or(Failure::Expired)?;
    let Some(code) = callback.code else {
        tracing::info!(
            "the provider has refused a sign-in: {}",
            Problem::quote(&callback.error.unwrap_or_default())
        );
        return Err(Failure::Denied);
    };
    let (account, claims) =
        portal.provider.finish(settings, code, sign_in).await.map_err(logged(Failure::Provider))?;
    let (email, mut groups) = claims::identify(&claims, settings).inspect_err(|failure| {
        tracing::warn!(
            "the sign-in of the subject {} is refused: {}",
            Problem::quote(&account.subject),
            json!(failure)
        )
    })?;
    groups.retain(|group| portal.config.uses(group));
    let session = Session { account, email, groups, signed_in_at: Timestamp::now() };
    renew_devices(portal, &session).await.map_err(logged(Failure::Cluster))?;
    tracing::info!("{} has signed in, with the groups {:?}", session.email, session.groups);
    portal.cookies.set(&session, session.signed_in_at).map_err(logged(Failure::TooManyGroups))
}

async fn renew_devices(portal: &Portal, session: &Session) -> Result<()> {
    if portal.is_blocked(session).await? {
        return Ok(());
    }
    let ids: Vec<ObjectId> = {
        let cache = portal.cache.read();
        ensure!(cache.has_listed(), "the peers are not listed yet");
        cache.devices_of(&portal.config, &session.account).map(|device| device.id.clone()).collect()
    };
    let (editor, entitled) =
        (portal.editor(&session.email), portal.config.entitlement(&session.email, &session.groups));
    let renew =
        |peer: &WireguardPeer| Ok(enrolment::renew(peer, session, &entitled, Timestamp::now()));
    let results = join_all(ids.iter().map(|id| editor.edit(id, renew))).await;
    results.into_iter().try_for_each(|result| result.map(drop))
}

fn logged(failure: Failure) -> impl Fn(anyhow::Error) -> Failure {
    move |error| {
        tracing::warn!(
            "a sign-in has failed: {}",
            format!("{error:#}").replace(char::is_control, " ")
        );
        failure
    }
}

fn explain(failure: Failure) -> Redirect {
    Redirect::to(&format!("/?error={}", json!(failure).as_str().unwrap_or_default()))
}

/// The last address in `X-Forwarded-For` is the proxy's own finding. The client may have made up others.
fn client_address(headers: &HeaderMap, client: SocketAddr) -> IpAddr {
    let line =
        headers.get_all("x-forwarded-for").iter().next_back().and_then(|line| line.to_str().ok());
    line.and_then(|line| line.rsplit(',').next()?.trim().parse().ok()).unwrap_or(client.ip())
}
