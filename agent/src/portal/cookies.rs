//! The portal's two signed cookies: a sign-in that is under way, and a session.

use anyhow::{Result, ensure};
use axum::http::header::COOKIE;
use axum::http::{HeaderMap, HeaderValue};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cookie::{Cookie, CookieJar, Key, SameSite};
use jiff::{SignedDuration, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use wgnode_api::Account;

const SHORTEST_KEY: usize = 32;
/// Browsers drop a longer cookie without a word.
const LONGEST_COOKIE: usize = 4000;

pub trait Content: Serialize + DeserializeOwned {
    const NAME: &str;
    const LIFETIME: SignedDuration;
}

/// The secrets of one authorization code flow.
#[derive(Serialize, Deserialize)]
pub struct SignIn {
    pub state: String,
    pub nonce: String,
    pub verifier: String,
}

impl Content for SignIn {
    const NAME: &str = "wgnode-sign-in";
    const LIFETIME: SignedDuration = SignedDuration::from_mins(10);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub account: Account,
    pub email: String,
    pub groups: Vec<String>,
    /// When the provider vouched for all this. A device's time counts from then.
    pub signed_in_at: Timestamp,
}

impl Content for Session {
    const NAME: &str = "wgnode-session";
    const LIFETIME: SignedDuration = SignedDuration::from_mins(30);
}

pub struct Cookies {
    key: Key,
    is_https: bool,
}

impl Cookies {
    pub fn new(secret: &[u8], is_https: bool) -> Result<Self> {
        ensure!(
            secret.len() >= SHORTEST_KEY,
            "it needs {SHORTEST_KEY} bytes or more; make one with `openssl rand -hex 32`"
        );
        Ok(Self { key: Key::derive_from(secret), is_https })
    }

    /// The value of a `Set-Cookie` header.
    pub fn set<T: Content>(&self, content: &T, now: Timestamp) -> Result<HeaderValue> {
        // The signature covers only the value, so that has the cookie's name and its end.
        let value = serde_json::to_vec(&(T::NAME, now + T::LIFETIME, content))?;
        let mut jar = CookieJar::new();
        jar.signed_mut(&self.key).add(self.cookie::<T>(URL_SAFE_NO_PAD.encode(value), T::LIFETIME));
        let header: String = jar.delta().map(ToString::to_string).collect();
        ensure!(header.len() <= LONGEST_COOKIE, "the person's groups do not fit into a cookie");
        Ok(header.try_into()?)
    }

    pub fn clear<T: Content>(&self) -> Result<HeaderValue> {
        Ok(self.cookie::<T>(String::new(), SignedDuration::ZERO).to_string().try_into()?)
    }

    pub fn get<T: Content>(&self, headers: &HeaderMap, now: Timestamp) -> Option<T> {
        let lines = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
        let mut all = lines.flat_map(Cookie::split_parse).flatten();
        let own = all.find(|cookie| cookie.name() == self.name::<T>())?.into_owned();
        let verified = CookieJar::new().signed(&self.key).verify(own)?;
        let (name, end, content): (String, Timestamp, T) =
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(verified.value()).ok()?).ok()?;
        (name == T::NAME && now < end).then_some(content)
    }

    /// The prefix keeps the company's other subdomains from setting the cookie.
    fn name<T: Content>(&self) -> String {
        format!("{}{}", if self.is_https { "__Host-" } else { "" }, T::NAME)
    }

    /// `Strict` would keep the cookies from the provider's redirect back to the portal.
    fn cookie<T: Content>(&self, value: String, lifetime: SignedDuration) -> Cookie<'static> {
        let cookie = Cookie::build((self.name::<T>(), value)).path("/").http_only(true);
        let lifetime = cookie::time::Duration::seconds(lifetime.as_secs());
        cookie.secure(self.is_https).same_site(SameSite::Lax).max_age(lifetime).build()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn session(subject: &str) -> Session {
        Session {
            account: Account { issuer: "https://id.example.com".into(), subject: subject.into() },
            email: format!("{subject}@example.com"),
            groups: vec!["staff".into()],
            signed_in_at: Timestamp::UNIX_EPOCH,
        }
    }

    #[test]
    fn a_session_holds_only_unchanged_under_its_key_and_for_its_lifetime() {
        let (cookies, start) = (Cookies::new(&[1; 32], true).unwrap(), Timestamp::UNIX_EPOCH);
        let set =
            |subject| cookies.set(&session(subject), start).unwrap().to_str().unwrap().to_owned();
        let (ada, bo) = (set("ada"), set("bo"));
        for part in
            ["__Host-wgnode-session=", "; HttpOnly", "; Secure", "; SameSite=Lax", "; Max-Age=1800"]
        {
            assert!(ada.contains(part), "{ada}");
        }
        let get = |cookies: &Cookies, line: &str, seconds| {
            let headers =
                HeaderMap::from_iter([(COOKIE, format!("a=b; {line}").try_into().unwrap())]);
            cookies.get::<Session>(&headers, start + SignedDuration::from_secs(seconds))
        };
        assert_eq!(get(&cookies, &ada, 1799), Some(session("ada")));
        assert_eq!(get(&cookies, &ada, 1800), None);
        assert_eq!(get(&Cookies::new(&[2; 32], true).unwrap(), &ada, 0), None);
        let signed = "__Host-wgnode-session=".len() + 44;
        assert_eq!(get(&cookies, &format!("{}{}", &ada[..signed], &bo[signed..]), 0), None);
        assert!(Cookies::new(b"short", true).is_err());
    }
}
