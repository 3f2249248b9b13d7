//! Where the fields are in the headers that segmentation and coalescing change.

/// The virtio header's flag for a checksum that covers only the pseudo-header so far.
pub const NEEDS_CHECKSUM: u8 = 1;

pub mod ip {
    /// IPv6's extension headers are not counted.
    pub fn header_length(packet: &[u8]) -> Option<usize> {
        match packet.first()? {
            first if first >> 4 == 6 => Some(super::ipv6::HEADER),
            first => Some(usize::from(first & 0xf) * 4),
        }
    }
}

pub mod ipv4 {
    use std::ops::Range;

    /// The header's length and first byte when it has no options.
    pub const HEADER: usize = 20;
    pub const PLAIN: u8 = 0x45;
    pub const LENGTH: Range<usize> = 2..4;
    pub const ID: Range<usize> = 4..6;
    pub const FRAGMENT: Range<usize> = 6..8;
    pub const DONT_FRAGMENT: [u8; 2] = [0x40, 0];
    pub const PROTOCOL: usize = 9;
    pub const CHECKSUM: Range<usize> = 10..12;
    pub const ADDRESSES: Range<usize> = 12..20;
}

pub mod ipv6 {
    use std::ops::Range;

    pub const HEADER: usize = 40;
    pub const PAYLOAD_LENGTH: Range<usize> = 4..6;
    pub const NEXT_HEADER: usize = 6;
    pub const ADDRESSES: Range<usize> = 8..40;
}

pub mod tcp {
    use std::ops::Range;

    pub const PROTOCOL: u8 = 6;
    pub const SEQUENCE: Range<usize> = 4..8;
    pub const FLAGS: usize = 13;
    pub const CHECKSUM: Range<usize> = 16..18;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
    pub const ECE: u8 = 0x40;
    const DATA_OFFSET: usize = 12;
    const SHORTEST: usize = 20;

    /// `None` unless the segment holds a whole header.
    pub fn header_length(segment: &[u8]) -> Option<usize> {
        let length = usize::from(segment.get(DATA_OFFSET)? >> 4) * 4;
        (SHORTEST..=segment.len()).contains(&length).then_some(length)
    }
}

pub mod udp {
    pub const HEADER: usize = 8;
    pub const CHECKSUM: usize = 6;
}

/// Packets from an independent builder.
#[cfg(test)]
pub mod samples {
    use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, TcpHeader, TcpOptionElement};

    /// The values of `is_ipv6`.
    pub const FAMILIES: [bool; 2] = [false, true];

    pub fn payload(length: usize) -> Vec<u8> {
        (0..length).map(|place| (place % 251) as u8).collect()
    }

    /// The segment at `offset` of a stream whose sequence numbers wrap around.
    pub fn tcp(is_ipv6: bool, offset: usize, payload: &[u8], edit: fn(&mut TcpHeader)) -> Vec<u8> {
        numbered(is_ipv6, 0, offset, payload, edit)
    }

    pub fn stream(is_ipv6: bool, payload: &[u8], size: usize) -> Vec<Vec<u8>> {
        let parts = payload.chunks(size).enumerate();
        parts.map(|(n, part)| numbered(is_ipv6, n as u16, n * size, part, |_| {})).collect()
    }

    fn numbered(
        is_ipv6: bool,
        identification: u16,
        offset: usize,
        payload: &[u8],
        edit: fn(&mut TcpHeader),
    ) -> Vec<u8> {
        let mut header = TcpHeader::new(1234, 80, (offset as u32).wrapping_sub(1500), 500);
        header.ack = true;
        header.set_options(&[TcpOptionElement::Timestamp(1, 2)]).unwrap();
        edit(&mut header);
        let ipv4 = Ipv4Header::new(0, 64, 6.into(), [10, 8, 0, 2], [192, 0, 2, 2]).unwrap();
        let ipv4 = Ipv4Header { identification, dont_fragment: true, ..ipv4 };
        let builder = match is_ipv6 {
            true => PacketBuilder::ipv6([1; 16], [2; 16], 64),
            false => PacketBuilder::ip(IpHeaders::Ipv4(ipv4, Default::default())),
        };
        let mut packet = Vec::new();
        builder.tcp_header(header).write(&mut packet, payload).unwrap();
        packet
    }

    /// An IPv6 datagram.
    pub fn udp(payload: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        PacketBuilder::ipv6([1; 16], [2; 16], 64).udp(1, 2).write(&mut packet, payload).unwrap();
        packet
    }
}
