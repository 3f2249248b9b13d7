//! wgnode's tc programs. docs/datapath.md follows a packet through them.

#![no_std]
#![no_main]

mod alias;
mod direct;
mod family;
mod hooks;
mod maps;
mod nat;
mod packet;
mod policy;
mod reject;
mod skb;

use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use wgnode_abi::{Counter, V4, V6};

use crate::family::Family;
use crate::packet::ETHERNET_HEADER;
use crate::skb::Skb;

/// What a hook does with a packet that it does not drop. As wide as a [`Counter`], so that no bits of
/// an [`Outcome`] are undefined: LLVM may leave a pointer there, which the verifier refuses to shift.
#[repr(u32)]
#[derive(Clone, Copy)]
enum Action {
    /// On to other programs and the kernel.
    Pass,
    Redirect,
}

/// An error drops the packet, and is counted.
type Outcome = Result<Action, Counter>;

#[inline(always)]
fn verdict(outcome: Outcome) -> i32 {
    match outcome {
        Ok(Action::Pass) => TC_ACT_UNSPEC,
        Ok(Action::Redirect) => TC_ACT_REDIRECT,
        Err(reason) => {
            maps::count(reason);
            TC_ACT_SHOT
        }
    }
}

/// Runs a hook for the packet's family. `$other` is the outcome for a packet that is not IP.
macro_rules! program {
    ($name:ident, $hook:ident($($argument:expr)?), $other:expr) => {
        #[classifier]
        fn $name(context: TcContext) -> i32 {
            let skb = Skb::new(&context);
            verdict(match skb.ether_type() {
                V4::ETHER_TYPE => hooks::$hook::<V4>(skb, $($argument)?),
                V6::ETHER_TYPE => hooks::$hook::<V6>(skb, $($argument)?),
                _ => $other,
            })
        }
    };
}

// The kernel keeps 15 bytes of a program's name.
program!(wgn_from_peer, from_peer(), Err(Counter::Malformed));
program!(wgn_to_peer, to_peer(), Ok(Action::Pass));
program!(wgn_from_ether, from_uplink(ETHERNET_HEADER), Ok(Action::Pass));
program!(wgn_to_ether, to_uplink(ETHERNET_HEADER), Ok(Action::Pass));
program!(wgn_from_ip, from_uplink(0), Ok(Action::Pass));
program!(wgn_to_ip, to_uplink(0), Ok(Action::Pass));

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, so a program that can panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
