//! Reads the filter table of iptables-legacy, by its socket options.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use wgnode_core::pool::Family;

use super::{Blocker, Hook};

// From linux/netfilter_ipv4/ip_tables.h and its IPv6 twin.
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// In `ipt_getinfo`: the offset of each chain's last entry, which is its policy, and the table's size.
const UNDERFLOWS: usize = 56;
const TABLE_SIZE: usize = 80;
/// In `ipt_get_entries`.
const SIZE: usize = 32;
const ENTRIES: usize = 40;
/// In an entry with no matches, by family: the verdict.
const VERDICT: [usize; 2] = [112 + 32, 168 + 32];
const DROP: u32 = u32::MAX;

/// Asking for a table that is not in use would make the kernel load it.
pub fn is_in_use(family: Family) -> bool {
    let list = if family == Family::V4 { "ip_tables_names" } else { "ip6_tables_names" };
    std::fs::read_to_string(format!("/proc/thread-self/net/{list}"))
        .is_ok_and(|names| names.lines().any(|name| name == "filter"))
}

pub fn blocker(
    family: Family,
    hook: Hook,
    is_exception: &dyn Fn(&[u8]) -> bool,
) -> Option<Blocker> {
    is_in_use(family).then_some(())?;
    let (domain, level) = match family {
        Family::V4 => (AddressFamily::Inet, libc::IPPROTO_IP),
        Family::V6 => (AddressFamily::Inet6, libc::IPPROTO_IPV6),
    };
    let socket = socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None).ok()?;
    let info = read(&socket, level, GET_INFO, TABLE_SIZE + 4, 0)?;
    let size = word(&info, TABLE_SIZE)?;
    let table = read(&socket, level, GET_ENTRIES, ENTRIES + size as usize, size)?;
    let policy = ENTRIES + word(&info, UNDERFLOWS + 4 * hook as usize)? as usize;
    let drops = word(&table, policy + VERDICT[family as usize])? == DROP;
    (drops && !is_exception(&table)).then(|| Blocker {
        family: Some(family),
        table: "filter".to_owned(),
        chain: format!("{hook:?}").to_uppercase(),
        is_legacy: true,
    })
}

fn read(socket: &OwnedFd, level: i32, option: i32, length: usize, size: u32) -> Option<Vec<u8>> {
    let (mut buffer, mut length) = (vec![0u8; length], length as libc::socklen_t);
    buffer[..6].copy_from_slice(b"filter");
    buffer[SIZE..][..4].copy_from_slice(&size.to_ne_bytes());
    // SAFETY: the buffer is as long as `length` says.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &mut length)
    };
    (result == 0).then_some(buffer)
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}
