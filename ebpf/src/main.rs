//! wgnode's tc programs. docs/datapath.md follows a packet through them.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the only way to an atomic addition on this target")]

mod action;
mod alias;
mod arrival;
mod clock;
mod direct;
mod drops;
mod failover;
mod flow_log;
mod hooks;
mod hosts;
mod limit;
mod maps;
mod nat;
mod packet;
mod peers;
mod policy;
mod reject;
mod resolver;
mod skb;
mod source;

use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, socket_filter};
use aya_ebpf::programs::{SkBuffContext, TcContext};
use wgnode_abi::{V4, V6};

use crate::action::{Action, Outcome};
use crate::packet::{ETHERNET_HEADER, Family};
use crate::skb::Skb;

#[inline(always)]
fn run<A: Family>(
    skb: Skb,
    link_header: u32,
    is_to_uplink: bool,
    hook: impl Fn(Skb, u32, &mut u32) -> Outcome,
) -> i32 {
    if is_to_uplink && failover::on_egress::<A>(skb, link_header) {
        return TC_ACT_SHOT;
    }
    let mut slot = 0;
    match hook(skb, link_header, &mut slot) {
        Ok(Action::Pass) => TC_ACT_UNSPEC,
        Ok(Action::Redirect) => TC_ACT_REDIRECT,
        Ok(Action::Discard) => TC_ACT_SHOT,
        Err(reason) => {
            drops::note::<A>(skb, link_header, reason, slot);
            TC_ACT_SHOT
        }
    }
}

/// Defines a program that runs `$hook` for the packet's address family. It passes a packet that is
/// not IP, since none can come from a tunnel.
macro_rules! program {
    ($name:ident, $hook:ident, $link_header:expr, is_egress: $is_egress:literal, is_uplink: $is_uplink:literal) => {
        #[classifier]
        fn $name(context: TcContext) -> i32 {
            let skb = Skb::new(&context);
            match skb.ether_type() {
                _ if $is_egress && skb.was_redirected() => TC_ACT_UNSPEC,
                V4::ETHER_TYPE => {
                    run::<V4>(skb, $link_header, $is_egress && $is_uplink, hooks::$hook::<V4>)
                }
                V6::ETHER_TYPE => {
                    run::<V6>(skb, $link_header, $is_egress && $is_uplink, hooks::$hook::<V6>)
                }
                _ => TC_ACT_UNSPEC,
            }
        }
    };
}

// The kernel keeps 15 bytes of a program's name.
program!(wgn_from_peer, from_peer, 0, is_egress: false, is_uplink: false);
program!(wgn_to_peer, to_peer, 0, is_egress: true, is_uplink: false);
program!(wgn_from_ether, from_uplink, ETHERNET_HEADER, is_egress: false, is_uplink: true);
program!(wgn_to_ether, to_uplink, ETHERNET_HEADER, is_egress: true, is_uplink: true);
program!(wgn_from_ip, from_uplink, 0, is_egress: false, is_uplink: true);
program!(wgn_to_ip, to_uplink, 0, is_egress: true, is_uplink: true);

/// Returns how many bytes of a datagram the socket gets: enough for its headers.
#[socket_filter]
fn wgn_dead_data(context: SkBuffContext) -> i64 {
    failover::is_for_dead_session(Skb(context.skb.skb)).map_or(0, |()| 96)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, so a program that can panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
