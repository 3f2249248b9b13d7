//! Someone who uses the portal through curl, with a cookie jar of their own.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::client::key_pair;
use crate::cluster::objects::text;
use crate::netns::Netns;
use crate::process;

pub struct Visitor {
    host: Netns,
    url: String,
    cookies: NamedTempFile,
}

impl Visitor {
    pub(super) fn new(host: &Netns, url: &str) -> Result<Self> {
        Ok(Self { host: host.clone(), url: url.to_owned(), cookies: NamedTempFile::new()? })
    }

    /// Goes through the provider, and returns the URL at which that ends.
    pub fn sign_in(&self, subject: &str) -> Result<String> {
        let choice = self.follow(&format!("{}/auth/login", self.url))?;
        self.follow(&format!("{choice}?account={subject}"))
    }

    /// Follows redirects, and returns the last URL.
    pub fn follow(&self, url: &str) -> Result<String> {
        let mut curl = self.curl();
        curl.args([
            "--location",
            "--output",
            "/dev/null",
            "--write-out",
            "%{url_effective}",
            "--cookie-jar",
        ]);
        process::run(curl.arg(self.cookies.path()).arg(url))
    }

    /// curl, which sends the cookies.
    pub fn curl(&self) -> Command {
        let mut curl = self.host.command("curl");
        curl.args(["--silent", "--show-error", "--noproxy", "*", "--max-time", "60", "--cookie"])
            .arg(self.cookies.path());
        curl
    }

    /// Sends what the page would: a POST if there is a body. Returns the status and the answer.
    pub fn request(&self, path: &str, body: &Value) -> Result<(u16, Value)> {
        self.request_from(&self.url, path, body)
    }

    /// Like [`Self::request`], from a page at `origin`.
    pub fn request_from(&self, origin: &str, path: &str, body: &Value) -> Result<(u16, Value)> {
        let mut curl = self.curl();
        curl.args(["--write-out", "\n%{http_code}", "--header", &format!("Origin: {origin}")]);
        if !body.is_null() {
            curl.args(["--json", &body.to_string()]);
        }
        let output = process::run(curl.arg(format!("{}{path}", self.url)))?;
        let (answer, status) = output.rsplit_once('\n').context("curl has given no status")?;
        Ok((status.parse()?, serde_json::from_str(answer).unwrap_or_else(|_| answer.into())))
    }

    /// Fails unless the request succeeds.
    pub fn send(&self, path: &str, body: &Value) -> Result<Value> {
        let (status, answer) = self.request(path, body)?;
        ensure!(status == 200, "{path} has answered {status}: {answer}");
        Ok(answer)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.send(path, &Value::Null)
    }

    /// Adds a device to `vpn`. Returns its `NAMESPACE/NAME` and its whole config.
    pub fn enrol(&self, name: &str) -> Result<(String, String)> {
        let (private_key, public_key) = key_pair()?;
        let added = self.send(
            "/api/devices",
            &json!({"network": "default/vpn", "name": name, "publicKey": public_key}),
        )?;
        Ok((
            text(&added["id"]).to_owned(),
            text(&added["config"]).replace("<your private key>", &private_key),
        ))
    }
}
