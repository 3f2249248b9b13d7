//! Requests to the API server, for tests that make too many to start a kubectl for each.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::control_plane::ControlPlane;
use crate::netns::Netns;
use crate::process::Daemon;
use crate::wait;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Plain HTTP to a `kubectl proxy` on the control plane's loopback.
#[derive(Debug)]
pub struct Api {
    netns: Netns,
    port: u16,
    _proxy: Daemon,
}

impl Api {
    /// Starts the proxy. Requests through it have the rights of `kubeconfig`.
    pub fn open(plane: &ControlPlane, kubeconfig: &Path) -> Result<Self> {
        let mut command = plane.kubectl_command();
        command.env("KUBECONFIG", kubeconfig).args(["proxy", "--port=0"]);
        let proxy = Daemon::spawn("kubectl proxy", command)?;
        let port = proxy.wait_until("its port", TIMEOUT, || {
            let output = proxy.output();
            let rest = output.split_once("127.0.0.1:").map(|(_, rest)| rest);
            Ok(rest.and_then(|rest| rest.split_once('\n')?.0.parse().ok()))
        })?;
        Ok(Self { netns: plane.netns().clone(), port, _proxy: proxy })
    }

    /// A TCP connection to the proxy, for a caller that writes its own HTTP.
    pub fn connect(&self) -> Result<TcpStream> {
        self.netns.enter(|| Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?))
    }

    /// Returns the status code and the answer. A `PATCH` is a merge patch, and a null body is none.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<(u16, Value)> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
        // In HTTP/1.0 the answer is not chunked, and ends with the connection.
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nUser-Agent: lab\r\n\
             Content-Type: application/{format}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut stream = self.connect()?;
        stream.set_read_timeout(Some(wait::scaled(TIMEOUT)))?;
        stream.write_all(request.as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        let (head, text) = answer.split_once("\r\n\r\n").context("the answer is not HTTP")?;
        let code = head.split(' ').nth(1).context("the answer has no status")?.parse()?;
        Ok((code, serde_json::from_str(text).unwrap_or_else(|_| text.into())))
    }

    /// Like [`Self::request`], but a status code of 300 or above is an error.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let (code, answer) = self.request(method, path, body)?;
        ensure!(code < 300, "{method} {path}: {code} {}", answer["message"]);
        Ok(answer)
    }
}
