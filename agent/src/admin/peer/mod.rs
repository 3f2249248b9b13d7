//! `wgnode peer`: adds, lists, rotates, revokes and removes peers, in a cluster or in a folder of
//! manifests.

mod cluster;
mod documents;
mod folder;
mod model;

pub use self::cluster::InCluster;
pub use self::folder::InFolder;
pub use self::model::{NewPeer, Peers, Row};
