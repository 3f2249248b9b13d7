//! Errors as the page gets them.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Answer = Result<Json<Value>, Error>;

/// An error whose text the person may read.
#[derive(Debug, PartialEq)]
pub struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn invalid(text: impl Into<String>) -> Self {
        Self(StatusCode::UNPROCESSABLE_ENTITY, text.into())
    }

    pub fn forbidden(text: impl Into<String>) -> Self {
        Self(StatusCode::FORBIDDEN, text.into())
    }

    pub fn conflict(text: impl Into<String>) -> Self {
        Self(StatusCode::CONFLICT, text.into())
    }

    /// Someone else's device gets the same answer as one that does not exist.
    pub fn no_device() -> Self {
        Self(StatusCode::NOT_FOUND, "There is no such device.".to_owned())
    }

    pub fn unavailable(text: impl Into<String>) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, text.into())
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for Refusal {}

/// What a handler fails with. Any error but a [`Refusal`] goes only to the log, since it may name other
/// people's devices.
pub struct Error(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let Refusal(status, text) = self.0.downcast().unwrap_or_else(|error| {
            tracing::warn!("{}", format!("{error:#}").replace(char::is_control, " "));
            Refusal::unavailable("That did not work. Try again, or ask an administrator to look at the portal's log.")
        });
        (status, Json(json!({"error": text}))).into_response()
    }
}
