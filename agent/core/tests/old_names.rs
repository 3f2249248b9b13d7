//! Code that was written against the names of release 0.1.0 still compiles and works.
#![allow(deprecated)]

use wgnode_api::Wireguard;
use wgnode_core::guard::{Landmark, LandmarkKind, conflict};
use wgnode_core::resolve::{Input, Surroundings, Verdict, resolve};

#[test]
fn a_landmark_is_a_reserved_prefix() {
    use wgnode_core::guard::LandmarkKind::Vital;

    let (prefix, kind): (_, LandmarkKind) = ("10.8.0.1/32".parse().unwrap(), Vital);
    let landmarks = [Landmark { prefix, kind, description: "a router".to_owned() }];
    assert_eq!(
        conflict("10.8.0.0/24".parse().unwrap(), &landmarks).unwrap(),
        "10.8.0.0/24 overlaps 10.8.0.1/32, a router"
    );
}

#[test]
fn surroundings_are_an_environment() {
    let mut wireguard = Wireguard::default();
    wireguard.metadata.name = Some("vpn".to_owned());
    let resolution = resolve(&Input {
        wireguard: &wireguard,
        peers: &[],
        secrets: &|_| None,
        gateway_keys: None,
        surroundings: Surroundings { endpoint_port: Some(443), ..Surroundings::default() },
    });
    assert_eq!(resolution.network.verdict, Verdict::NeedsKey("vpn".to_owned()));
}
