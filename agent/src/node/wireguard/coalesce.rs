//! Merges successive TCP segments of one flow into one write to the TUN device, as GRO does behind the
//! kernel's WireGuard. tun-rs's own merging copies each packet three times, needs 64 KiB for each, and
//! also merges UDP datagrams, which policy and limits would then count as one.

use std::ops::Range;

use tun_rs::{
    VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_TCPV6, VIRTIO_NET_HDR_LEN, VirtioNetHdr, checksum,
    checksum_no_fold,
};

use super::layout::{NEEDS_CHECKSUM, ipv4, ipv6, tcp};

const LARGEST_PACKET: usize = u16::MAX as usize;
/// An IPv6 header, and a TCP header with all options.
const LONGEST_HEADERS: usize = ipv6::HEADER + 60;

/// One write to the TUN device.
pub struct Write<'a, P> {
    /// The virtio header, and for merged packets their IP and TCP headers.
    front: [u8; VIRTIO_NET_HDR_LEN + LONGEST_HEADERS],
    /// How many bytes at the start of each packet are replaced by those in `front`.
    replaced: usize,
    packets: &'a [P],
}

impl<P: AsRef<[u8]>> Write<'_, P> {
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let payloads = self.packets.iter().map(|packet| &packet.as_ref()[self.replaced..]);
        std::iter::once(&self.front[..VIRTIO_NET_HDR_LEN + self.replaced]).chain(payloads)
    }

    pub fn packet_count(&self) -> usize {
        self.packets.len()
    }
}

/// The write for the first of `packets`, with those after it that continue it.
pub fn next_write<P: AsRef<[u8]>>(packets: &[P]) -> Option<Write<'_, P>> {
    let alone = packets.get(..1)?;
    merge(packets).or(Some(Write { front: [0; _], replaced: 0, packets: alone }))
}

fn merge<P: AsRef<[u8]>>(packets: &[P]) -> Option<Write<'_, P>> {
    let mut segments = packets.iter().map_while(|packet| Segment::parse(packet.as_ref()));
    let first = segments.next()?;
    let (shared, size) = (first.shared_headers(), first.payload_length());
    let (mut last, mut count, mut length) = (first, 1, first.packet.len());
    for next in segments {
        // The kernel splits the packet again at multiples of `size`, and sets PSH only at its end.
        let continues = last.payload_length() == size
            && last.flags() & tcp::PSH == 0
            && next.payload_length() <= size
            && next.sequence() == last.sequence().wrapping_add(size as u32)
            && length + next.payload_length() <= LARGEST_PACKET
            && next.shared_headers() == shared;
        if !continues || !next.is_intact() {
            break;
        }
        (last, count, length) = (next, count + 1, length + next.payload_length());
    }
    if count == 1 || !first.is_intact() {
        return None;
    }
    let mut front = [0; _];
    first.write_front(&mut front, length, last.flags())?;
    Some(Write { front, replaced: first.headers, packets: &packets[..count] })
}

/// A TCP segment that may be merged: plain data, behind a plain IP header.
#[derive(Clone, Copy)]
struct Segment<'a> {
    packet: &'a [u8],
    /// Where the TCP header starts, and where it ends.
    transport: usize,
    headers: usize,
}

impl<'a> Segment<'a> {
    fn parse(packet: &'a [u8]) -> Option<Self> {
        let number = |field: Range<usize>| {
            Some(usize::from(u16::from_be_bytes(packet.get(field)?.try_into().ok()?)))
        };
        let (transport, protocol, length) = match *packet.first()? {
            // Merging loses the packets' IDs, which matter only without this flag (RFC 6864).
            ipv4::PLAIN if packet.get(ipv4::FRAGMENT)? == ipv4::DONT_FRAGMENT => {
                (ipv4::HEADER, ipv4::PROTOCOL, number(ipv4::LENGTH)?)
            }
            first if first >> 4 == 6 => {
                (ipv6::HEADER, ipv6::NEXT_HEADER, ipv6::HEADER + number(ipv6::PAYLOAD_LENGTH)?)
            }
            _ => return None,
        };
        let headers = transport + tcp::header_length(packet.get(transport..)?)?;
        let segment = Self { packet, transport, headers };
        let is_plain_data = packet[protocol] == tcp::PROTOCOL
            && length == packet.len()
            && length > headers
            && segment.flags() & !(tcp::PSH | tcp::ECE) == tcp::ACK;
        is_plain_data.then_some(segment)
    }

    fn is_ipv6(self) -> bool {
        self.transport == ipv6::HEADER
    }

    fn tcp(self) -> &'a [u8] {
        &self.packet[self.transport..]
    }

    fn flags(self) -> u8 {
        self.tcp()[tcp::FLAGS]
    }

    fn sequence(self) -> u32 {
        self.tcp()[tcp::SEQUENCE].iter().fold(0, |number, byte| number << 8 | u32::from(*byte))
    }

    fn payload_length(self) -> usize {
        self.packet.len() - self.headers
    }

    /// The headers without the fields in which the segments of one merged packet may differ.
    fn shared_headers(self) -> [u8; LONGEST_HEADERS] {
        let mut headers = [0; _];
        headers[..self.headers].copy_from_slice(&self.packet[..self.headers]);
        let (ip, tcp) = headers.split_at_mut(self.transport);
        if self.is_ipv6() {
            ip[ipv6::PAYLOAD_LENGTH].fill(0);
        } else {
            for field in [ipv4::LENGTH, ipv4::ID, ipv4::CHECKSUM] {
                ip[field].fill(0);
            }
        }
        tcp[tcp::SEQUENCE].fill(0);
        tcp[tcp::CHECKSUM].fill(0);
        tcp[tcp::FLAGS] &= !tcp::PSH;
        headers
    }

    /// The sum of TCP's pseudo-header, for a packet of `length` bytes.
    fn pseudo_header(self, length: usize) -> u64 {
        let addresses = if self.is_ipv6() { ipv6::ADDRESSES } else { ipv4::ADDRESSES };
        let rest = u64::from(tcp::PROTOCOL) + (length - self.transport) as u64;
        checksum_no_fold(&self.packet[addresses], rest)
    }

    /// A merged packet gets new checksums, which must not hide damage to one of its segments.
    fn is_intact(self) -> bool {
        (self.is_ipv6() || checksum(&self.packet[..ipv4::HEADER], 0) == u16::MAX)
            && checksum(self.tcp(), self.pseudo_header(self.packet.len())) == u16::MAX
    }

    /// Writes the headers of a merged packet of `length` bytes that starts with this segment.
    fn write_front(self, front: &mut [u8], length: usize, flags: u8) -> Option<()> {
        let (virtio, headers) = front.split_at_mut(VIRTIO_NET_HDR_LEN);
        headers[..self.headers].copy_from_slice(&self.packet[..self.headers]);
        let (ip, tcp) = headers.split_at_mut(self.transport);
        let set = |field: &mut [u8], value: u16| field.copy_from_slice(&value.to_be_bytes());
        let gso_type = if self.is_ipv6() {
            set(&mut ip[ipv6::PAYLOAD_LENGTH], (length - ipv6::HEADER) as u16);
            VIRTIO_NET_HDR_GSO_TCPV6
        } else {
            set(&mut ip[ipv4::LENGTH], length as u16);
            set(&mut ip[ipv4::CHECKSUM], 0);
            let sum = !checksum(ip, 0);
            set(&mut ip[ipv4::CHECKSUM], sum);
            VIRTIO_NET_HDR_GSO_TCPV4
        };
        tcp[tcp::FLAGS] = flags;
        set(&mut tcp[tcp::CHECKSUM], checksum(&[], self.pseudo_header(length)));
        let header = VirtioNetHdr {
            flags: NEEDS_CHECKSUM,
            gso_type,
            hdr_len: self.headers as u16,
            gso_size: self.payload_length() as u16,
            csum_start: self.transport as u16,
            csum_offset: tcp::CHECKSUM.start as u16,
        };
        header.encode(virtio).ok()
    }
}

#[cfg(test)]
mod tests {
    use etherparse::{TcpHeader, TcpOptionElement};
    use gotatun::packet::PacketBufPool;

    use super::*;
    use crate::node::wireguard::layout::samples::{self, FAMILIES, payload, stream};
    use crate::node::wireguard::segment::segments;

    /// How many packets each write holds, and its bytes.
    fn writes(mut packets: &[Vec<u8>]) -> (Vec<usize>, Vec<Vec<u8>>) {
        let (mut counts, mut bytes) = (Vec::new(), Vec::new());
        while let Some(write) = next_write(packets) {
            counts.push(write.packet_count());
            bytes.push(write.parts().collect::<Vec<_>>().concat());
            packets = &packets[write.packet_count()..];
        }
        (counts, bytes)
    }

    fn split_again(writes: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
        let split = |mut write: Vec<u8>| segments(&mut write, &PacketBufPool::new(0)).unwrap();
        writes.into_iter().flat_map(split).map(|packet| packet.to_vec()).collect()
    }

    #[test]
    fn a_stream_is_merged_up_to_64_kib_and_splits_into_the_same_packets() {
        for is_ipv6 in FAMILIES {
            let packets = stream(is_ipv6, &payload(70_500), 1000);
            let (counts, bytes) = writes(&packets);
            assert_eq!(counts, [65, 6]);
            assert!(split_again(bytes) == packets);
        }
    }

    #[test]
    fn a_merged_packet_is_the_one_that_the_sender_could_have_made() {
        for is_ipv6 in FAMILIES {
            let (data, push) = (payload(1501), |tcp: &mut TcpHeader| tcp.psh = true);
            let first = samples::tcp(is_ipv6, 0, &data[..1000], |_| {});
            let (_, mut bytes) = writes(&[first, samples::tcp(is_ipv6, 1000, &data[1000..], push)]);
            // Without a segment size, only the partial checksum is finished.
            let header = VirtioNetHdr::decode(&bytes[0]).unwrap();
            VirtioNetHdr { gso_size: 0, ..header }.encode(&mut bytes[0]).unwrap();
            assert_eq!(split_again(bytes), [samples::tcp(is_ipv6, 0, &data, push)]);
        }
    }

    #[test]
    fn a_segment_with_other_headers_stays_alone() {
        let edits: [fn(&mut TcpHeader); _] = [
            |tcp| tcp.destination_port += 1,
            |tcp| tcp.sequence_number += 1,
            |tcp| tcp.acknowledgment_number += 1,
            |tcp| tcp.window_size += 1,
            |tcp| tcp.fin = true,
            |tcp| tcp.cwr = true,
            |tcp| tcp.ece = true,
            |tcp| tcp.set_options(&[TcpOptionElement::Timestamp(1, 3)]).unwrap(),
        ];
        for (is_ipv6, edit) in FAMILIES.into_iter().flat_map(|f| edits.map(|edit| (f, edit))) {
            let mut packets = stream(is_ipv6, &[0; 500], 100);
            packets[2] = samples::tcp(is_ipv6, 200, &[0; 100], edit);
            assert_eq!(writes(&packets).0, [2, 1, 2]);
        }
    }

    #[test]
    fn a_push_or_a_change_of_size_ends_a_merged_packet() {
        let plain = |offset, length| samples::tcp(false, offset, &payload(length), |_| {});
        let pushed = samples::tcp(false, 100, &[0; 100], |tcp| tcp.psh = true);
        assert_eq!(writes(&[plain(0, 100), pushed, plain(200, 100)]).0, [2, 1]);
        assert_eq!(writes(&[plain(0, 100), plain(100, 50), plain(200, 100)]).0, [2, 1]);
        assert_eq!(writes(&[plain(0, 50), plain(50, 100)]).0, [1, 1]);
    }

    #[test]
    fn repeated_acknowledgments_and_datagrams_are_not_merged() {
        for packet in [samples::tcp(false, 0, &[], |_| {}), samples::udp(&[0x50; 100])] {
            assert_eq!(writes(&[packet.clone(), packet]).0, [1, 1]);
        }
    }

    #[test]
    fn a_damaged_or_truncated_segment_is_passed_on_as_it_is() {
        for (is_ipv6, victim) in FAMILIES.into_iter().flat_map(|f| [(f, 0), (f, 1)]) {
            let intact = stream(is_ipv6, &payload(30), 10);
            for place in 0..intact[victim].len() {
                let (mut flipped, mut truncated) = (intact.clone(), intact.clone());
                flipped[victim][place] ^= 0x10;
                truncated[victim].truncate(place);
                for packets in [flipped, truncated] {
                    let (counts, bytes) = writes(&packets);
                    assert_eq!(counts[..=victim], [1, 1][..=victim], "at byte {place}");
                    assert_eq!(split_again(bytes), packets);
                }
            }
        }
    }
}
