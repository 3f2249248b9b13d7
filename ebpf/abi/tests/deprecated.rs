//! Code that was written against the former names must still compile, and read the same maps.

#![expect(deprecated)]

use std::mem::offset_of;
use std::net::Ipv4Addr;

use wgnode_abi::flow::{Flow, RESET, Tuple, Way};
use wgnode_abi::lease::{APPROVAL, Approval, LEASE, Lease, Nomination};
use wgnode_abi::peer::{PeerLimits, Purpose, Terms, flag};
use wgnode_abi::{Peer, PeerEntry, SECOND, V4, V6, maps, protocol};

macro_rules! assert_same_layout {
    ($old:ty, $new:ty, $old_name:ident => $new_name:ident, $($field:ident),*) => {
        assert_eq!((size_of::<$old>(), align_of::<$old>()), (size_of::<$new>(), align_of::<$new>()));
        assert_eq!(offset_of!($old, $old_name), offset_of!($new, $new_name));
        $(assert_eq!(offset_of!($old, $field), offset_of!($new, $field), stringify!($field));)*
    };
}

#[test]
fn each_old_struct_has_the_layout_of_its_successor() {
    fn check<A>() {
        assert_same_layout!(Peer<A>, PeerEntry<A>, stamp => config_hash,
            id, policy, slot, device, mtu, flags, gateway, padding);
    }
    check::<V4>();
    check::<V6>();
    assert_eq!([size_of::<Lease<V4>>(), size_of::<Approval<V4>>()], [72, 24]);
    assert_same_layout!(Terms, PeerLimits, stamp => config_hash, id, upload, download, flows);
}

#[test]
fn the_old_constants_and_methods_give_what_they_gave() {
    assert_eq!((LEASE, APPROVAL, maps::LEASES), (SECOND, 2 * SECOND, 32_768));

    let gateway = V4::new(Ipv4Addr::new(10, 8, 0, 1));
    let peer =
        wgnode_abi::peer::Peer { stamp: 1, flags: flag::GATEWAY_DNS, gateway, ..Peer::default() };
    assert!(peer.has(flag::GATEWAY_DNS) && !peer.has(flag::SITE));
    assert!(
        peer.is_kept_from(gateway, Purpose::Other) && !peer.is_kept_from(gateway, Purpose::Dns)
    );

    let Nomination { flow, device, .. } =
        Nomination { flow: Tuple { source: gateway, ..Tuple::default() }, device: 7, packets: 0 };
    let lease = Lease { leaves_as: flow, to: device, ..Lease::default() };
    assert_eq!(lease.opposite(Way::Inbound), flow.reversed().in_tunnel(7));

    let closed = Flow::<V4> { inbound_ended: RESET, ..Flow::default() };
    assert!(closed.is_spent(protocol::TCP.into(), 80, 3 * SECOND));
}

#[cfg(feature = "aya")]
const _: () = {
    const fn is_map_value<T: aya::Pod>() {}
    is_map_value::<Peer<V6>>();
    is_map_value::<Terms>();
    is_map_value::<Lease<V4>>();
    is_map_value::<Approval<V4>>();
};
