//! The portal's addresses. A `GET` changes nothing, but for the end of a sign-in.

mod admin;
mod assets;
mod caller;
mod devices;
mod guard;
mod sign_in;

use std::sync::Arc;

use axum::routing::{get, post};
use axum::{Router, middleware};

use super::oidc::CALLBACK;
use super::state::Portal;

pub fn router(portal: &Arc<Portal>) -> Router {
    Router::new()
        .route("/auth/login", get(sign_in::begin))
        .route(CALLBACK, get(sign_in::finish))
        .route("/auth/logout", post(sign_in::sign_out))
        .route("/api/me", get(devices::list))
        .route("/api/devices", post(devices::add))
        .route("/api/devices/{namespace}/{name}", get(devices::details))
        .route("/api/devices/{namespace}/{name}/config", get(devices::config))
        .route("/api/devices/{namespace}/{name}/rename", post(devices::rename))
        .route("/api/devices/{namespace}/{name}/replace", post(devices::replace))
        .route("/api/devices/{namespace}/{name}/delivered", post(devices::delivered))
        .route("/api/devices/{namespace}/{name}/remove", post(devices::remove))
        .route("/api/admin/overview", get(admin::overview))
        .route("/api/admin/traffic", get(admin::traffic))
        .route("/api/admin/devices", get(admin::devices))
        .route("/api/admin/devices/{namespace}/{name}", get(admin::device))
        .route("/api/admin/devices/{namespace}/{name}/revoke", post(admin::revoke))
        .route("/api/admin/devices/{namespace}/{name}/remove", post(admin::remove))
        .route("/api/admin/people/revoke", post(admin::revoke_person))
        .route("/api/admin/people/unblock", post(admin::unblock_person))
        .fallback(get(assets::serve))
        .layer(middleware::from_fn_with_state(Arc::clone(portal), guard::guard))
        .with_state(Arc::clone(portal))
}
