//! Reads the tables of iptables-legacy, with `getsockopt`.

use std::hash::Hasher;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use wgnode_core::pool::Family;

use super::blocker::{Blocker, Hook};

// From linux/netfilter_ipv4/ip_tables.h and its IPv6 twin.
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// Offsets in `ipt_getinfo`: of the array that locates each chain's last entry, which is its
/// policy, and of the table's size.
const UNDERFLOWS: usize = 56;
const TABLE_SIZE: usize = 80;
/// Offsets in `ipt_get_entries`: of the size, and of the first entry.
const SIZE: usize = 32;
const ENTRIES: usize = 40;
/// The offset of the verdict in an entry without matches, for IPv4 and for IPv6.
const VERDICT: [usize; 2] = [112 + 32, 168 + 32];
const DROP: u32 = u32::MAX;
/// The offset in an entry of its size, for IPv4 and for IPv6. Its counters follow.
const ENTRY_SIZE: [usize; 2] = [90, 142];
const COUNTERS: [usize; 2] = [96, 152];
const COUNTERS_SIZE: usize = 16;
/// The size of the largest table that [`hash`] reads: about 1,000 rules.
const LARGEST_HASHED: u32 = 256 << 10;

/// The tables that exist. Reading any other would make the kernel load it.
fn tables(family: Family) -> Vec<String> {
    let list = if family == Family::V4 { "ip_tables_names" } else { "ip6_tables_names" };
    let names = std::fs::read_to_string(format!("/proc/thread-self/net/{list}"));
    names.unwrap_or_default().lines().map(str::to_owned).collect()
}

pub fn is_in_use(family: Family) -> bool {
    tables(family).iter().any(|name| name == "filter")
}

pub fn blocker(
    family: Family,
    hook: Hook,
    is_exception: &dyn Fn(&[u8]) -> bool,
) -> Option<Blocker> {
    is_in_use(family).then_some(())?;
    let (info, table) = read_table(family, "filter", u32::MAX)?;
    (policy_drops(&info, &table, family, hook)? && !is_exception(&table)).then(|| Blocker {
        family: Some(family),
        table: "filter".to_owned(),
        chain: format!("{hook:?}").to_uppercase(),
        is_legacy: true,
    })
}

/// Hashes the rules of every table. `None` if one cannot be read, or is too large.
pub fn hash(family: Family, hasher: &mut impl Hasher) -> Option<()> {
    tables(family).iter().try_for_each(|name| {
        let (_, table) = read_table(family, name, LARGEST_HASHED)?;
        without_counters(table, family).map(|table| hasher.write(&table))
    })
}

fn without_counters(mut table: Vec<u8>, family: Family) -> Option<Vec<u8>> {
    let mut entry = ENTRIES;
    while entry < table.len() {
        let size = *table.get(entry + ENTRY_SIZE[family as usize]..)?.first_chunk()?;
        let size = usize::from(u16::from_ne_bytes(size));
        let counters = table.get_mut(entry..entry + size)?.get_mut(COUNTERS[family as usize]..)?;
        counters.get_mut(..COUNTERS_SIZE)?.fill(0);
        entry += size;
    }
    Some(table)
}

/// The table's `ipt_getinfo` and its entries, unless those take more than `largest` bytes.
fn read_table(family: Family, name: &str, largest: u32) -> Option<(Vec<u8>, Vec<u8>)> {
    let (domain, level) = match family {
        Family::V4 => (AddressFamily::Inet, libc::IPPROTO_IP),
        Family::V6 => (AddressFamily::Inet6, libc::IPPROTO_IPV6),
    };
    let socket = socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None).ok()?;
    let info = read(&socket, (level, GET_INFO), name, TABLE_SIZE + 4, 0)?;
    let size = word(&info, TABLE_SIZE).filter(|size| *size <= largest)?;
    let entries = read(&socket, (level, GET_ENTRIES), name, ENTRIES + size as usize, size)?;
    Some((info, entries))
}

/// Whether the policy of the chain at `hook` is DROP. `None` if either answer is too short.
fn policy_drops(info: &[u8], table: &[u8], family: Family, hook: Hook) -> Option<bool> {
    let policy = ENTRIES + word(info, UNDERFLOWS + 4 * hook as usize)? as usize;
    Some(word(table, policy + VERDICT[family as usize])? == DROP)
}

fn read(
    socket: &OwnedFd,
    (level, option): (i32, i32),
    table: &str,
    length: usize,
    size: u32,
) -> Option<Vec<u8>> {
    let (mut buffer, mut length) = (vec![0u8; length], length as libc::socklen_t);
    buffer[..SIZE].get_mut(..table.len())?.copy_from_slice(table.as_bytes());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_chains_policy_is_read_from_its_own_last_entry() {
        // An entry without matches is 152 bytes for IPv4 and 208 for IPv6, and its verdict is 8 bytes
        // from the end. -2 is ACCEPT, and -1 DROP.
        for (family, size) in [(Family::V4, 152u32), (Family::V6, 208)] {
            let entry = |verdict: i32| {
                [&vec![0; size as usize - 8][..], &verdict.to_ne_bytes(), &[0; 4]].concat()
            };
            let table = [vec![0; 40], entry(-2), entry(-1)].concat();
            let info = [&[0; 64][..], &size.to_ne_bytes(), &[0; 16]].concat();
            assert_eq!(policy_drops(&info, &table, family, Hook::Input), Some(false));
            assert_eq!(policy_drops(&info, &table, family, Hook::Forward), Some(true));
            assert_eq!(policy_drops(&info, &table[..200], family, Hook::Forward), None);
        }
    }

    #[test]
    fn only_the_counters_of_each_entry_are_left_out_of_the_hash() {
        for (family, size, size_at) in [(Family::V4, 152u16, 90), (Family::V6, 208, 142)] {
            let mut entry = vec![1; size.into()];
            entry[size_at..][..2].copy_from_slice(&size.to_ne_bytes());
            let table = [vec![1; 40], entry.clone(), entry.clone()].concat();
            let counters = usize::from(size) - 40 - 16;
            entry[counters..][..16].fill(0);
            assert_eq!(without_counters(table[..300].to_vec(), family), None);
            let expected = [vec![1; 40], entry.clone(), entry].concat();
            assert_eq!(without_counters(table, family), Some(expected));
        }
    }
}
