//! `wgnode peer`: its flags and its output.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::SignedDuration;
use serde_json::json;
use wgnode_api::Problem;
use wgnode_core::policy::Labels;

use super::config::{qr_code, save};
use super::output::{Format, print, print_json};
use super::troubleshoot::{or_dash, table};
use crate::admin::peer::{InCluster, InFolder, NewPeer, Peers, Row};
use crate::entropy;
use crate::inspect::PeerName;
use crate::kube::people::Person;
use crate::kube::people::marks::parse_ttl;
use crate::text::count;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
    /// Change the manifests in this folder, which `wgnode up` reads, in place of a cluster
    #[arg(short = 'f', long, global = true, value_name = "FOLDER")]
    folder: Option<PathBuf>,
    /// The peer's namespace
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// How long to wait for the gateways
    #[arg(long, global = true, value_name = "TIME", default_value = "60s", value_parser = parse_ttl)]
    timeout: SignedDuration,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key on this machine, create a peer, and print its config once a gateway serves it
    #[command(
        after_help = "Example:\n  wgnode peer add ada-phone --owner ada@example.com --label team=dev --ttl 30d --qr"
    )]
    Add {
        /// The peer, as NAME or NAMESPACE/NAME
        peer: String,
        /// The Wireguard to join [default: the only one]
        #[arg(long, value_name = "NAME")]
        network: Option<String>,
        /// Whose device it is, such as an email address
        #[arg(long, value_parser = Person::parse_owner)]
        owner: Option<String>,
        /// A label, by which policies select the peer; may be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
        label: Vec<(String, String)>,
        /// How long until it expires, as 12h or 30d [default: never]
        #[arg(long, value_name = "TIME", value_parser = parse_ttl)]
        ttl: Option<SignedDuration>,
        #[command(flatten)]
        delivery: Delivery,
    },
    /// List peers, with their owners and when they expire
    #[command(after_help = "Example:\n  wgnode peer list -A --owner ada@example.com")]
    List {
        /// Only this person's
        #[arg(long, value_parser = Person::parse_owner)]
        owner: Option<String>,
        /// In every namespace of the cluster
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        /// The output format
        #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "table")]
        output: Format,
    },
    /// Give a peer a new key, made on this machine, and print its config; the old key stops working
    #[command(after_help = "Example:\n  wgnode peer rotate ada-laptop --save vpn.conf")]
    Rotate {
        /// The peer, as NAME or NAMESPACE/NAME
        peer: String,
        #[command(flatten)]
        delivery: Delivery,
    },
    /// Disable a peer, or all of a person's; returns when the gateways have applied it
    #[command(
        after_help = "Examples:\n  wgnode peer revoke ada-phone\n  wgnode peer revoke --owner ada@example.com"
    )]
    Revoke {
        /// The peer, as NAME or NAMESPACE/NAME
        #[arg(required_unless_present = "owner", conflicts_with = "owner")]
        peer: Option<String>,
        /// Revoke this person's peers in every namespace, and in a cluster block the person
        #[arg(long, value_parser = Person::parse_owner)]
        owner: Option<String>,
    },
    /// Let a blocked person enrol devices again; those that were revoked stay so
    #[command(after_help = "Example:\n  wgnode peer unblock ada@example.com")]
    Unblock {
        /// The person, as given to `revoke --owner`
        #[arg(value_parser = Person::parse_owner)]
        owner: String,
    },
    /// Delete a peer, which frees its address
    #[command(after_help = "Example:\n  wgnode peer remove ada-phone")]
    Remove {
        /// The peer, as NAME or NAMESPACE/NAME
        peer: String,
    },
}

#[derive(clap::Args)]
struct Delivery {
    /// Draw a QR code, for the phone apps
    #[arg(long, conflicts_with = "save")]
    qr: bool,
    /// Write the config to a file that only you can read
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

impl Delivery {
    /// Unlike elsewhere, a closed pipe is an error: this is the only copy of the key.
    fn deliver(&self, config: &str) -> Result<()> {
        if let Some(path) = &self.save {
            return save(path, config).with_context(|| format!("writing {}", path.display()));
        }
        let (text, mut output) =
            (if self.qr { qr_code(config)? } else { config.to_owned() }, std::io::stdout());
        output
            .write_all(text.as_bytes())
            .and_then(|()| output.flush())
            .context("printing the config")
    }
}

pub async fn run(
    Options { action, folder, mut namespace, timeout }: Options,
    state_dir: PathBuf,
) -> Result<()> {
    namespace.iter().try_for_each(|name| Problem::unless_name("the namespace", name))?;
    let timeout = Duration::try_from(timeout)?;
    if let Some(folder) = folder {
        return act(&InFolder::open(folder, state_dir, timeout)?, action, namespace.as_deref())
            .await;
    }
    let cluster = InCluster::connect(timeout).await?;
    match &action {
        Action::Unblock { owner } => {
            ensure!(cluster.unblock(owner, namespace.as_deref()).await?, "{owner} is not blocked");
            return print(&format!("{owner} may enrol devices again\n"));
        }
        Action::List { all_namespaces: false, .. } => {
            namespace.get_or_insert_with(|| cluster.default_namespace().to_owned());
        }
        _ => {}
    }
    act(&cluster, action, namespace.as_deref()).await
}

async fn act(peers: &impl Peers, action: Action, namespace: Option<&str>) -> Result<()> {
    let parse = |peer: &str| PeerName::parse(peer, namespace);
    match action {
        Action::Add { peer, network, owner, label, ttl, delivery } => {
            let (name, labels, key) =
                (parse(&peer)?, label.into_iter().collect(), entropy::private_key()?);
            peers
                .add(NewPeer { name, network, owner, labels, ttl, key }, &|config| {
                    delivery.deliver(config)
                })
                .await
        }
        Action::List { owner, output, .. } => {
            let mut rows = peers.list(namespace).await?;
            let lower = |owner: &Option<String>| owner.as_deref().map(str::to_lowercase);
            rows.retain(|row| owner.is_none() || lower(&row.owner) == lower(&owner));
            rows.sort_by(|a, b| a.peer.cmp(&b.peer));
            match output {
                Format::Json => print_json(&json!({"peers": rows})),
                Format::Table if rows.is_empty() => print("no peers\n"),
                Format::Table => print(&table(
                    ["PEER", "NETWORK", "OWNER", "ADDRESSES", "STATUS", "EXPIRES"],
                    rows.into_iter().map(cells),
                    "",
                )),
            }
        }
        Action::Rotate { peer, delivery } => {
            peers
                .rotate(&parse(&peer)?, &entropy::private_key()?, &|config| {
                    delivery.deliver(config)
                })
                .await
        }
        Action::Revoke { owner: Some(owner), .. } => {
            let revoked = peers.revoke_owner(&owner, namespace).await?;
            let lines: String = revoked.iter().map(|id| format!("revoked {id}\n")).collect();
            print(&format!(
                "{lines}{owner} had {}, and has no access now\n",
                count(revoked.len(), "peer")
            ))
        }
        Action::Revoke { peer, .. } => {
            print(&format!("revoked {}\n", peers.revoke(&parse(&peer.unwrap_or_default())?).await?))
        }
        Action::Unblock { .. } => {
            bail!("only a cluster has blocks; a folder has no portal to keep a person out of")
        }
        Action::Remove { peer } => {
            print(&format!("removed {}\n", peers.remove(&parse(&peer)?).await?))
        }
    }
}

fn cells(row: Row) -> [String; 6] {
    let addresses = Some(row.addresses.join(", ")).filter(|all| !all.is_empty());
    [
        row.peer.to_string(),
        row.network,
        or_dash(row.owner),
        or_dash(addresses),
        row.status,
        or_dash(row.expires_at),
    ]
    .map(|text| text.replace(char::is_control, " "))
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Labels::check(key, value).map(|()| (key.to_owned(), value.to_owned()))
}
