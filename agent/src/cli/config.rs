//! `wgnode config`: finds a peer's client config.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use wgnode_api::{ObjectId, Problem};

use super::DEFAULT_STATE_DIR;
use crate::cluster;
use crate::standalone::State;

pub async fn find(
    peer: &str,
    namespace: Option<String>,
    state_dir: Option<PathBuf>,
) -> Result<String> {
    let (namespace, name) = match peer.split_once('/') {
        Some((namespace, name)) => (Some(namespace), name),
        None => (namespace.as_deref(), peer),
    };
    let usual = Path::new(DEFAULT_STATE_DIR);
    match state_dir.as_deref().or(State::exists(usual).then_some(usual)) {
        Some(dir) => from_state(dir, namespace, name),
        None => cluster::client_config(namespace, name).await,
    }
}

fn from_state(dir: &Path, namespace: Option<&str>, name: &str) -> Result<String> {
    let state = State::read(dir)?.with_context(|| {
        format!("{} holds no state: run `wgnode up` with that folder first", dir.display())
    })?;
    let is_meant =
        |id: &ObjectId| id.name == name && namespace.is_none_or(|given| id.namespace == given);
    let found: Vec<_> = state.peers.iter().filter(|(id, _)| is_meant(id)).collect();
    let (id, peer) = match found[..] {
        [one] => one,
        [] => bail!("there is no peer {} in {}", Problem::quote(name), dir.display()),
        _ => {
            let names: Vec<String> = found.iter().map(|(id, _)| id.to_string()).collect();
            bail!("several peers have that name; give one of {}", names.join(", "))
        }
    };
    match (&peer.problem, &peer.config, &peer.accepted) {
        (Some(problem), ..) => bail!("WireguardPeer {id} is not served: {problem}"),
        (None, Some(config), _) => Ok(config.clone()),
        (None, None, Some(record)) if !record.key_from_secret => {
            bail!("WireguardPeer {id} has no config here, since only its public key is known")
        }
        (None, None, _) => {
            bail!("WireguardPeer {id} has no config: set spec.externalAddress on its Wireguard")
        }
    }
}
