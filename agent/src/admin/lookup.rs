//! Reads peers, networks and client configs from the cluster.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::Api;
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};
use wgnode_core::config::without_private_key;
use wgnode_core::keys::{PRESHARED_KEY, SecretKey};
use wgnode_core::resolve::peer_secret_name;
use wgnode_core::site::Site;

use crate::agent::cluster_node;
use crate::inspect::PeerName;
use crate::kube::client::{self, Requests};
use crate::kube::names;

/// The cluster of the user's current kubeconfig context.
pub struct Cluster {
    pub(super) requests: Requests,
}

impl Cluster {
    pub async fn connect() -> Result<Self> {
        Ok(Self { requests: Requests(client::connect().await?) })
    }

    /// A name without a namespace is in that of the kubeconfig's context.
    pub(super) fn id_of(&self, peer: &PeerName) -> ObjectId {
        ObjectId::new(peer.namespace.as_deref().unwrap_or(self.default_namespace()), &peer.name)
    }

    pub async fn peer(&self, peer: &PeerName) -> Result<WireguardPeer> {
        let id = self.id_of(peer);
        (self.requests.get(&id).await?)
            .with_context(|| format!("there is no WireguardPeer {id}; name its namespace with -n"))
    }

    /// With `through_tunnel`, returns the config that uses the WebSocket tunnel. A network in dual
    /// mode has that as a second config, beside the one for plain UDP.
    pub async fn client_config(&self, peer: &PeerName, through_tunnel: bool) -> Result<String> {
        let peer = self.peer(peer).await?;
        let (id, message) = (peer.id(), &peer.status.message);
        if peer.status.status == "error" {
            bail!("WireguardPeer {id} is not served: {message}");
        }
        let network = self
            .requests
            .get::<Wireguard>(&peer.network())
            .await?
            .and_then(|network| network.status.accepted);
        if through_tunnel && network.as_ref().is_none_or(|record| record.tunnel_port.is_none()) {
            bail!("Wireguard {} has no tunnel: set its spec.tunnel.enabled", peer.network());
        }
        let is_second = through_tunnel && network.as_ref().is_some_and(|record| record.dual_mode);
        let config = match (&peer.status.accepted, network) {
            // The cluster has only the peer's public key, so no config is stored. Render one here.
            (Some(record), Some(network))
                if !record.key_from_secret && peer.status.config_secret.is_none() =>
            {
                let secret = record.preshared.then(|| id.sibling(peer_secret_name(&id.name)));
                let key = match secret {
                    Some(secret) => Some(SecretKey::parse(
                        &self.entry(&secret, PRESHARED_KEY).await?.flatten().unwrap_or_default(),
                    )?),
                    None => None,
                };
                without_private_key(&network, &peer, key.as_ref())
                    .and_then(|(first, second)| if is_second { second } else { Some(first) })
            }
            _ => self.stored_config(&peer, is_second).await?,
        };
        config.with_context(|| format!("WireguardPeer {id} has no config yet: {message}"))
    }

    /// With `clusterRoutes`, the site must also take packets from every node's pods.
    pub async fn site(&self, peer: &PeerName) -> Result<Site> {
        let peer = self.peer(peer).await?;
        let wireguard = self.requests.get::<Wireguard>(&peer.network()).await?;
        let records =
            wireguard.and_then(|one| one.status.accepted).zip(peer.status.accepted.as_ref());
        let (network, own) =
            records.with_context(|| format!("WireguardPeer {} is not accepted", peer.id()))?;
        let peers: Vec<WireguardPeer> = self.requests.list(&peer.id().namespace).await?;
        let mut site =
            Site::of(&network, own, peers.iter().filter_map(|one| one.status.accepted.as_ref()));
        if network.cluster_routes
            && peer.spec.allowed_ips.is_empty()
            && network.allowed_ips.is_empty()
        {
            let nodes =
                client::list::<Node>(Api::all(self.requests.0.clone()), <_>::default()).await;
            let ranges = nodes.into_iter().flatten().flat_map(|node| cluster_node(node).pod_ranges);
            site.remote.extend(ranges);
            eprintln!(
                "note: AllowedIPs has the pod ranges that the nodes list now; for later nodes, or a \
                 CNI that keeps its own, put the cluster's ranges into spec.allowedIPs"
            );
        }
        Ok(site)
    }

    /// The status names only the Secret that holds the first config. The second may be in any of the
    /// network's config Secrets, so they are searched in order.
    async fn stored_config(&self, peer: &WireguardPeer, is_second: bool) -> Result<Option<String>> {
        let entry =
            if is_second { names::tunnel_config(peer.name()) } else { peer.name().to_owned() };
        let all = (1..).map(|number| names::configs(&peer.spec.wireguard_ref, number));
        for secret in peer.status.config_secret.clone().into_iter().chain(all) {
            match self.entry(&peer.id().sibling(secret), &entry).await? {
                Some(Some(config)) => return Ok(Some(String::from_utf8(config)?)),
                Some(None) => {}
                None => break,
            }
        }
        Ok(None)
    }

    /// Returns `None` if the Secret does not exist, and `Some(None)` if it lacks the entry.
    async fn entry(&self, secret: &ObjectId, name: &str) -> Result<Option<Option<Vec<u8>>>> {
        let secret = self.requests.get::<Secret>(secret).await?;
        Ok(secret.map(|secret| Some(secret.data?.remove(name)?.0)))
    }

    pub fn default_namespace(&self) -> &str {
        self.requests.0.default_namespace()
    }
}
