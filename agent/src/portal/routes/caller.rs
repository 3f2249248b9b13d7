//! Who sends a request, and which device it is about.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::StatusCode;
use axum::http::request::Parts;
use jiff::Timestamp;
use wgnode_api::{BlockSpec, ObjectId, Problem};

use crate::portal::config::Entitlement;
use crate::portal::cookies::Session;
use crate::portal::refusal::{Error, Refusal};
use crate::portal::state::Portal;

/// Someone who is signed in. A blocked person is entitled to nothing, and may only read.
pub struct Caller {
    pub session: Session,
    pub entitled: Entitlement,
    pub is_blocked: bool,
}

pub struct Admin(pub Caller);

/// The peer that the path names. It may be anyone's.
pub struct PeerId(pub ObjectId);

impl Caller {
    /// The log has the changes that leave no record in a gateway's history, too.
    pub fn log(&self, what: &str, object: impl ToString) {
        tracing::info!("{} {what} {}", self.session.email, object.to_string().escape_debug());
    }
}

pub fn blocked() -> Refusal {
    Refusal::forbidden("An administrator has revoked your access.")
}

impl FromRequestParts<Arc<Portal>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, portal: &Arc<Portal>) -> Result<Self, Error> {
        let (config, is_write) = (&portal.config, !request.method.is_safe());
        let session = portal.cookies.get::<Session>(&request.headers, Timestamp::now());
        let session = session
            .filter(|session| session.account.issuer == config.oidc.issuer)
            .ok_or_else(|| {
                Refusal(
                    StatusCode::UNAUTHORIZED,
                    "Your session has ended. Sign in again.".to_owned(),
                )
            })?;
        portal.limits.admit(&session.account, is_write)?;
        if !portal.cache.read().has_listed() {
            return Err(
                Refusal::unavailable("The portal is starting. Try again in a moment.").into()
            );
        }
        // A write asks the API server, and a read the cache.
        if is_write && portal.is_blocked(&session).await? {
            return Err(blocked().into());
        }
        let covers = |block: &BlockSpec| block.covers(&session.email, Some(&session.account));
        let is_blocked = !is_write && portal.cache.read().blocks(config).any(covers);
        let entitled = if is_blocked {
            <_>::default()
        } else {
            config.entitlement(&session.email, &session.groups)
        };
        Ok(Self { session, entitled, is_blocked })
    }
}

impl FromRequestParts<Arc<Portal>> for Admin {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, portal: &Arc<Portal>) -> Result<Self, Error> {
        match Caller::from_request_parts(request, portal).await? {
            caller if caller.entitled.is_admin => Ok(Self(caller)),
            _ => Err(Refusal::forbidden("This is for administrators.").into()),
        }
    }
}

impl FromRequestParts<Arc<Portal>> for PeerId {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, portal: &Arc<Portal>) -> Result<Self, Error> {
        let path = Path::<(String, String)>::from_request_parts(request, portal).await.ok();
        // The two become part of a URL of the API server.
        let are_names = |Path((namespace, name)): &Path<(String, String)>| {
            [namespace, name].iter().all(|text| Problem::unless_name("", text).is_ok())
        };
        let Path((namespace, name)) = path.filter(are_names).ok_or_else(Refusal::no_device)?;
        Ok(Self(ObjectId::new(namespace, name)))
    }
}
