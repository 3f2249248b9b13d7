//! Which of the userspace device's datagrams go into one system call.

use std::net::SocketAddr;

use wgnode_abi::failover::{INITIATION, RESPONSE};

/// The limits of `UDP_SEGMENT` in Linux 6.1: its count, and the payload of one IPv4 datagram.
const MOST_SEGMENTS: usize = 64;
const MOST_BYTES: usize = 65_507;

#[derive(Debug, PartialEq)]
pub struct Group {
    pub count: usize,
    /// The size at which the kernel cuts the datagrams apart again, if they can be sent as one.
    pub segment_size: Option<u16>,
}

/// The first group of `datagrams`: those that can be sent as one, or else all before the next such.
pub fn next_group<P: AsRef<[u8]>>(datagrams: &[(P, SocketAddr)]) -> Option<Group> {
    let size = datagrams.first()?.0.as_ref().len();
    Some(match segment_count(datagrams) {
        count @ 2.. => Group { count, segment_size: size.try_into().ok() },
        _ => {
            let next = (1..datagrams.len()).find(|start| segment_count(&datagrams[*start..]) > 1);
            Group { count: next.unwrap_or(datagrams.len()), segment_size: None }
        }
    })
}

/// Segments have one destination and one size, except that the last may be shorter. A handshake
/// message goes alone, since the programs tell it by its packet's length.
fn segment_count<P: AsRef<[u8]>>(datagrams: &[(P, SocketAddr)]) -> usize {
    let Some((first, destination)) = datagrams.first() else { return 0 };
    let size = first.as_ref().len();
    let mut count = 0;
    for (datagram, to) in datagrams.iter().take(MOST_SEGMENTS) {
        let length = datagram.as_ref().len();
        let is_handshake = matches!(datagram.as_ref().first(), Some(&(INITIATION | RESPONSE)));
        if is_handshake
            || to != destination
            || !(1..=size).contains(&length)
            || count * size + length > MOST_BYTES
        {
            break;
        }
        count += 1;
        if length < size {
            break;
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The count and segment size of each group, for datagrams with these sizes and ports.
    fn groups(datagrams: &[(usize, u16)]) -> Vec<(usize, Option<u16>)> {
        let datagram = |&(size, port)| (vec![0; size], SocketAddr::from(([192, 0, 2, 1], port)));
        let datagrams: Vec<_> = datagrams.iter().map(datagram).collect();
        let (mut rest, mut groups) = (&datagrams[..], Vec::new());
        while let Some(Group { count, segment_size }) = next_group(rest) {
            groups.push((count, segment_size));
            rest = &rest[count..];
        }
        groups
    }

    #[test]
    fn only_the_last_segment_may_be_shorter() {
        assert_eq!(groups(&[(90, 1), (90, 1), (50, 1), (50, 1)]), [(3, Some(90)), (1, None)]);
        assert_eq!(groups(&[(50, 1), (90, 1), (90, 1)]), [(1, None), (2, Some(90))]);
    }

    #[test]
    fn datagrams_to_different_clients_share_a_call_and_stay_apart() {
        assert_eq!(groups(&[(90, 1), (90, 2), (90, 3), (90, 3)]), [(2, None), (2, Some(90))]);
    }

    #[test]
    fn a_group_keeps_within_the_kernels_limits() {
        assert_eq!(groups(&[(1452, 1); 50]), [(45, Some(1452)), (5, Some(1452))]);
        assert_eq!(groups(&[(96, 1); 70]), [(64, Some(96)), (6, Some(96))]);
    }
}
