//! Policies, from a manifest to the tables that the programs read.

mod doubt;
mod model;
mod split_tunnel;

use std::sync::Arc;

use wgnode_api::manifest::Manifest;
use wgnode_api::{PeerRecord, WireguardPeer};
use wgnode_core::assemble::{Inputs, NetworkInput, peer_entry};
use wgnode_core::keys::PublicKey;
use wgnode_core::settings::NetworkSettings;

/// The manifest's one network and its peers, all accepted. Each peer has its addresses in its spec.
fn accepted(text: &str) -> Inputs {
    let Manifest { mut wireguards, peers, policies, services, .. } =
        Manifest::parse(text.as_bytes()).unwrap();
    let mut wireguard = wireguards.remove(0);
    let settings = NetworkSettings::parse(&wireguard.spec).unwrap();
    wireguard.status.accepted = Some(settings.record(PublicKey([1; 32])));
    let entry = |(mut peer, number): (WireguardPeer, u8)| {
        let written = [&peer.spec.address, &peer.spec.address_v6].into_iter();
        peer.status.accepted = Some(PeerRecord {
            wireguard_ref: "vpn".to_owned(),
            public_key: PublicKey([number; 32]).to_string(),
            key_from_secret: true,
            addresses: written.filter(|text| !text.is_empty()).cloned().collect(),
            ..PeerRecord::default()
        });
        (peer.name().to_owned(), peer_entry(&peer).unwrap())
    };
    let peers = peers.into_iter().zip(2..).map(entry).collect();
    let network = NetworkInput { wireguard, peers, is_accepted: true, ..NetworkInput::default() };
    let services = Arc::new(services.into_iter().collect());
    Inputs { networks: vec![network], policies, services, ..Inputs::default() }
}
