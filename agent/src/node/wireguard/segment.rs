//! Does the work that the kernel leaves to a TUN device with offloads: segmentation and checksums.

use gotatun::packet::{Packet, PacketBufPool};
use tun_rs::{VIRTIO_NET_HDR_GSO_UDP_L4, VIRTIO_NET_HDR_LEN, VirtioNetHdr, checksum, gso_split};

use super::layout::{NEEDS_CHECKSUM, ip, tcp, udp};

/// The packets that one read stands for, or `None` if the read is malformed.
pub fn segments(read: &mut [u8], pool: &PacketBufPool) -> Option<Vec<Packet>> {
    let (header, packet) = read.split_at_mut_checked(VIRTIO_NET_HDR_LEN)?;
    let header = VirtioNetHdr::decode(header).ok()?;
    if header.gso_size != 0 {
        return split(header, packet, pool);
    }
    if header.flags & NEEDS_CHECKSUM != 0 {
        finish_checksum(packet.get_mut(header.csum_start.into()..)?, header.csum_offset.into())?;
    }
    Some(vec![pool.get().overwrite_with(&*packet)])
}

/// The checksum field, at `offset`, holds the sum of the pseudo-header.
fn finish_checksum(transport: &mut [u8], offset: usize) -> Option<()> {
    // To UDP, zero means "no checksum", which IPv6 forbids. 0xffff is the same sum (RFC 768).
    let sum = match !checksum(transport, 0) {
        0 => u16::MAX,
        sum => sum,
    };
    transport.get_mut(offset..offset + 2)?.copy_from_slice(&sum.to_be_bytes());
    Some(())
}

fn split(mut header: VirtioNetHdr, packet: &mut [u8], pool: &PacketBufPool) -> Option<Vec<Packet>> {
    let is_ipv6 = packet.first()? >> 4 == 6;
    // The kernel names no checksum start for a packet that a network card has merged and verified.
    let start = match header.flags & NEEDS_CHECKSUM {
        0 => ip::header_length(packet)?,
        _ => header.csum_start.into(),
    };
    // The kernel's `hdr_len` is only a hint: for a forwarded packet it may include payload.
    let (headers, checksum_offset) = match header.gso_type {
        VIRTIO_NET_HDR_GSO_UDP_L4 => (start + udp::HEADER, udp::CHECKSUM),
        _ => (start + tcp::header_length(packet.get(start..)?)?, tcp::CHECKSUM.start),
    };
    header.hdr_len = headers.try_into().ok()?;
    header.csum_start = start.try_into().ok()?;
    header.csum_offset = checksum_offset.try_into().ok()?;

    let size = usize::from(header.gso_size);
    let count = packet.len().checked_sub(headers)?.div_ceil(size);
    let mut packets: Vec<_> = (0..count).map(|_| pool.get()).collect();
    packets.iter_mut().for_each(|packet| packet.buf_mut().resize(headers + size, 0));
    let mut buffers: Vec<_> = packets.iter_mut().map(Packet::buf_mut).collect();
    let mut lengths = vec![0; count];
    gso_split(packet, header, &mut buffers, &mut lengths, 0, is_ipv6).ok()?;
    packets.iter_mut().zip(lengths).for_each(|(packet, length)| packet.truncate(length));
    Some(packets)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::wireguard::layout::samples::{self, FAMILIES};

    fn read(header: VirtioNetHdr, packet: &[u8]) -> Option<Vec<Vec<u8>>> {
        let mut read = [&[0; VIRTIO_NET_HDR_LEN], packet].concat();
        header.encode(&mut read).unwrap();
        let packets = segments(&mut read, &PacketBufPool::new(0))?;
        Some(packets.iter().map(|packet| packet.to_vec()).collect())
    }

    #[test]
    fn a_merged_packet_is_split_whatever_its_segment_size_and_with_no_hints() {
        for (is_ipv6, gso_type) in FAMILIES.into_iter().zip([1, 4]) {
            for gso_size in [48, 1368, 8900] {
                let payload = samples::payload(60_000);
                let header =
                    VirtioNetHdr { gso_type, gso_size, hdr_len: 200, ..Default::default() };
                let packets = read(header, &samples::tcp(is_ipv6, 0, &payload, |_| {}));
                assert!(packets == Some(samples::stream(is_ipv6, &payload, gso_size.into())));
            }
        }
    }

    #[test]
    fn merged_datagrams_are_split() {
        let header = VirtioNetHdr {
            flags: NEEDS_CHECKSUM,
            gso_type: VIRTIO_NET_HDR_GSO_UDP_L4,
            gso_size: 1000,
            csum_start: 40,
            ..Default::default()
        };
        let payload = samples::payload(2500);
        let expected = payload.chunks(1000).map(samples::udp).collect();
        assert_eq!(read(header, &samples::udp(&payload)), Some(expected));
    }

    #[test]
    fn a_partial_checksum_is_finished_and_never_zero() {
        let header = VirtioNetHdr {
            flags: NEEDS_CHECKSUM,
            csum_start: 40,
            csum_offset: 6,
            ..Default::default()
        };
        // A payload that equals the checksum without it makes the sum zero.
        let zeroing = samples::udp(&[0, 0])[46..48].to_vec();
        assert_eq!(samples::udp(&zeroing)[46..48], [0xff, 0xff]);
        for payload in [&zeroing[..], b"odd"] {
            let whole = samples::udp(payload);
            let mut partial = whole.clone();
            let pseudo = checksum(&whole[8..40], 17 + 8 + payload.len() as u64);
            partial[46..48].copy_from_slice(&pseudo.to_be_bytes());
            assert_eq!(read(header, &partial), Some(vec![whole]));
        }
    }

    #[test]
    fn a_header_that_points_outside_the_packet_is_refused() {
        for (gso_type, gso_size) in [(0, 0), (1, 100), (5, 100)] {
            let header = VirtioNetHdr {
                flags: NEEDS_CHECKSUM,
                gso_type,
                gso_size,
                csum_start: 60,
                csum_offset: 16,
                hdr_len: 0,
            };
            assert_eq!(read(header, &samples::tcp(false, 0, &[0; 10], |_| {})), None);
        }
    }
}
