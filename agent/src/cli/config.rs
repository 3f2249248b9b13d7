//! `wgnode config`: finds a peer's client config, and prints, saves or draws it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use qrcode::render::unicode::Dense1x2;
use qrcode::{EcLevel, QrCode};
use wgnode_core::site::Site;

use super::output::{Format, print, print_json};
use crate::admin::lookup::Cluster;
use crate::inspect::{DEFAULT_STATE_DIR, PeerName};
use crate::standalone::State;

#[derive(clap::Args)]
pub struct Options {
    /// The peer, as NAME or NAMESPACE/NAME
    peer: String,
    /// The peer's namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Draw a QR code, for the phone apps
    #[arg(long, conflicts_with_all = ["save", "output"])]
    qr: bool,
    /// Write it to a file that only you can read
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print the config that goes through the network's WebSocket tunnel
    #[arg(long)]
    tunnel: bool,
    /// Print a config for the Linux router of a site: it forwards, keeps alive, and has no default route
    #[arg(long, conflicts_with = "qr")]
    site: bool,
    /// Ask the cluster even if this machine has a state folder
    #[arg(long)]
    cluster: bool,
    /// How to print it
    #[arg(short, long, value_enum, conflicts_with = "save")]
    output: Option<Format>,
}

pub async fn run(options: Options, state_dir: Option<PathBuf>) -> Result<()> {
    let peer = PeerName::parse(&options.peer, options.namespace.as_deref())?;
    let default_dir = Path::new(DEFAULT_STATE_DIR);
    let config = match state_dir.as_deref().or(State::exists(default_dir).then_some(default_dir)) {
        _ if options.cluster => from_cluster(&Cluster::connect().await?, &peer, &options).await?,
        Some(dir) => from_state(dir, &peer, &options)?,
        None => {
            let cluster = Cluster::connect().await.context("there is no state folder, and")?;
            from_cluster(&cluster, &peer, &options).await?
        }
    };
    if config.contains(wgnode_core::config::PLACEHOLDER) {
        ensure!(
            !options.qr,
            "only the client has the private key of {}, and an app cannot import a config without it",
            peer.name
        );
        eprintln!(
            "note: only the public key of {} is known here; fill in its PrivateKey",
            peer.name
        );
    }
    if options.qr {
        return print(&qr_code(&config)?);
    }
    match (options.save, options.output) {
        (Some(path), _) => {
            save(&path, &config).with_context(|| format!("writing {}", path.display()))
        }
        (None, Some(Format::Json)) => {
            print_json(&serde_json::json!({"peer": peer.name, "config": config}))
        }
        (None, _) => print(&config),
    }
}

/// Black on white, whatever the terminal's colours are.
pub(super) fn qr_code(config: &str) -> Result<String> {
    let code = QrCode::with_error_correction_level(config, EcLevel::L)
        .context("the config is too long for a QR code")?;
    let lines = code.render::<Dense1x2>().build();
    Ok(lines.lines().map(|line| format!("\x1b[30;107m{line}\x1b[0m\n")).collect())
}

/// Refuses to overwrite other content, which may be the only copy of a private key.
pub(super) fn save(path: &Path, config: &str) -> Result<()> {
    if std::fs::read(path).is_ok_and(|old| !old.is_empty() && old != config.as_bytes()) {
        bail!("the file exists with other content, which may be a key: remove it first");
    }
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.set_permissions(std::fs::Permissions::from_mode(0o600))?;
    Ok(file.write_all(config.as_bytes())?)
}

async fn from_cluster(cluster: &Cluster, peer: &PeerName, options: &Options) -> Result<String> {
    let config = cluster.client_config(peer, options.tunnel).await?;
    Ok(if options.site { cluster.site(peer).await?.config(&config) } else { config })
}

fn from_state(dir: &Path, peer: &PeerName, options: &Options) -> Result<String> {
    let state = State::read(dir)?.with_context(|| {
        format!("{} holds no state: run `wgnode up` with that folder first", dir.display())
    })?;
    let location = format!("in {}", dir.display());
    let site = options.site.then(|| site_in(&state, peer, &location));
    let config = pick_config(state, peer, options.tunnel, &location)?;
    Ok(site.transpose()?.map(|site| site.config(&config)).unwrap_or(config))
}

fn site_in(state: &State, peer: &PeerName, location: &str) -> Result<Site> {
    let records =
        || state.peers.iter().filter_map(|(id, stored)| Some((id, stored.accepted.as_ref()?)));
    let (id, own) = peer.pick(records().map(|(id, record)| (id.clone(), record)), location)?;
    let network = state.networks.get(&id.sibling(&own.wireguard_ref));
    let network = network.with_context(|| format!("WireguardPeer {id} has no Wireguard"))?;
    let others = records().filter(|(other, _)| other.namespace == id.namespace);
    Ok(Site::of(&network.accepted, own, others.map(|(_, record)| record)))
}

/// `location` says where the state is from, for the error about an unknown peer.
fn pick_config(
    state: State,
    peer: &PeerName,
    through_tunnel: bool,
    location: &str,
) -> Result<String> {
    let (id, stored) = peer.pick(state.peers.into_iter(), location)?;
    if let Some(problem) = stored.problem {
        bail!("WireguardPeer {id} is not served: {problem}");
    }
    let config = stored.tunnel_config.filter(|_| through_tunnel).or(stored.config);
    let config = config.with_context(|| {
        format!("WireguardPeer {id} has no config: set spec.externalAddress on its Wireguard")
    })?;
    if through_tunnel && !config.contains("\nPreUp = ") {
        bail!("the Wireguard of {id} has no tunnel");
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::standalone::fixtures::{network, peer, resolve};

    fn config_of(name: &str, spec: &str, through_tunnel: bool) -> Result<String> {
        let mut state = State::default();
        let peers = ["alice", "twin"].map(|name| peer(name, "address: 10.8.0.2"));
        resolve(&(network("vpn", spec) + &peers.concat()), &mut state);
        pick_config(state, &PeerName::parse(name, None)?, through_tunnel, "here")
    }

    #[test]
    fn a_refused_peer_gets_the_cause_instead_of_a_config() {
        assert_eq!(
            config_of("twin", "", false).unwrap_err().to_string(),
            "WireguardPeer default/twin is not served: \
             spec.address: 10.8.0.2 belongs to WireguardPeer alice"
        );
    }

    #[test]
    fn the_tunnel_flag_picks_the_config_that_starts_wstunnel() {
        let starts_wstunnel =
            |spec, flag| config_of("alice", spec, flag).unwrap().contains("wstunnel");
        let dual = "tunnel: {enabled: true, dualMode: true}";
        assert!(starts_wstunnel(dual, true) && !starts_wstunnel(dual, false));
        assert!(starts_wstunnel("tunnel: {enabled: true}", true));
        assert!(config_of("alice", "", true).unwrap_err().to_string().ends_with("has no tunnel"));
    }
}
