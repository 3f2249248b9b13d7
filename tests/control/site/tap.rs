//! A relay between one wgnode process and the API server, which can hold its writes back or give
//! it a leader Lease of its own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;

use anyhow::Result;
use serde_json::json;
use tempfile::NamedTempFile;
use wgnode_lab::cluster::{Api, ControlPlane};

pub struct Tap {
    shared: Arc<Shared>,
    kubeconfig: NamedTempFile,
}

struct Shared {
    api: Api,
    /// How many more writes pass, those to Leases aside. Below zero, one has been held back.
    writes_left: AtomicI64,
    has_own_lease: AtomicBool,
}

impl Tap {
    /// Requests are passed on with the credentials in the kubeconfig `rights`.
    pub fn open(control: &ControlPlane, rights: &Path) -> Result<Self> {
        let listener = control.netns().enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
        let config = json!({
            "clusters": [{"name": "tap", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
            "users": [{"name": "tap", "user": {}}],
            "contexts": [{"name": "tap", "context": {"cluster": "tap", "user": "tap"}}],
            "current-context": "tap",
        });
        let kubeconfig = NamedTempFile::new()?;
        serde_json::to_writer(&kubeconfig, &config)?;
        let (api, writes_left) = (Api::open(control, rights)?, i64::MAX.into());
        let shared = Arc::new(Shared { api, writes_left, has_own_lease: false.into() });
        let weak = Arc::downgrade(&shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let weak = weak.clone();
                thread::spawn(move || relay(&client, &weak).ok());
            }
        });
        Ok(Self { shared, kubeconfig })
    }

    pub fn kubeconfig(&self) -> &Path {
        self.kubeconfig.path()
    }

    /// Later writes are never sent, and never answered.
    pub fn allow_writes(&self, count: i64) {
        self.shared.writes_left.store(count, SeqCst);
    }

    pub fn has_held_back(&self) -> bool {
        self.shared.writes_left.load(SeqCst) < 0
    }

    /// The controller behind the tap campaigns alone, and so believes that it leads.
    pub fn give_own_lease(&self) {
        self.shared.has_own_lease.store(true, SeqCst);
    }
}

fn relay(client: &TcpStream, shared: &Weak<Shared>) -> Result<()> {
    let Some(mut server) = shared.upgrade().map(|shared| shared.api.connect()).transpose()? else {
        return Ok(());
    };
    client.set_nodelay(true)?;
    let (mut answers, mut back) = (server.try_clone()?, client.try_clone()?);
    thread::spawn(move || io::copy(&mut answers, &mut back));
    let mut requests = BufReader::new(client);
    while let (Ok(Some(mut request)), Some(shared)) = (next(&mut requests), shared.upgrade()) {
        let line = request.lines().next().unwrap_or_default();
        if line.contains("/leases") {
            if shared.has_own_lease.load(SeqCst) {
                // The new name has the same length, so that Content-Length stays right.
                request = request.replace("wgnode-controller", "second-controller");
            }
        } else if !line.starts_with("GET ") && shared.writes_left.fetch_sub(1, SeqCst) <= 0 {
            continue;
        }
        server.write_all(request.as_bytes())?;
    }
    Ok(server.shutdown(Shutdown::Both)?)
}

fn next(requests: &mut BufReader<&TcpStream>) -> Result<Option<String>> {
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        if requests.read_line(&mut request)? == 0 {
            return Ok(None);
        }
    }
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: "));
    let length = length.map_or(Ok(0), str::parse)?;
    requests.take(length).read_to_string(&mut request)?;
    Ok(Some(request))
}
