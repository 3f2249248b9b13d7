//! What holds for every request: the check against CSRF, the bound on bodies, and the security headers.

use std::sync::Arc;
use std::time::Duration;

use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::portal::refusal::{Error, Refusal};
use crate::portal::state::Portal;

const LONGEST_BODY: usize = 4096;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

const HEADERS: [(HeaderName, &str); 5] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (header::CACHE_CONTROL, "no-store"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::STRICT_TRANSPORT_SECURITY, "max-age=31536000"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
];

pub async fn guard(State(portal): State<Arc<Portal>>, request: Request, next: Next) -> Response {
    let mut response = admit(&portal, request, next).await.into_response();
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn admit(portal: &Portal, request: Request, next: Next) -> Result<Response, Error> {
    // `SameSite` alone would trust the company's other subdomains.
    let is_own = request
        .headers()
        .get(header::ORIGIN)
        .is_some_and(|origin| *origin == portal.config.origin());
    if !request.method().is_safe() && !is_own {
        return Err(Refusal::forbidden(format!("Open the portal at {}.", portal.config.url)).into());
    }
    let (head, body) = request.into_parts();
    let Ok(Ok(body)) = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, LONGEST_BODY)).await
    else {
        return Err(Refusal(
            StatusCode::PAYLOAD_TOO_LARGE,
            "The request is too long, or too slow.".to_owned(),
        )
        .into());
    };
    // On a task of its own, a revocation or the undoing of an enrolment outlasts a closed page.
    Ok(tokio::spawn(next.run(Request::from_parts(head, body.into()))).await?)
}
