//! Checksums of the lines of a client config, by which `ConfigChanged` is judged.

use flate2::Crc;

/// All but those with keys, which `ConfigOutdated` covers. Add new ones at the end.
pub const LINES: [&str; 7] =
    ["Address", "DNS", "MTU", "PreUp", "AllowedIPs", "Endpoint", "PersistentKeepalive"];
/// Of one line's checksum.
pub const DIGITS: usize = 6;

pub fn of_lines(config: &str) -> [String; LINES.len()] {
    let value =
        |name: &str| config.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(" = "));
    LINES.map(|name| checksum(value(name).unwrap_or_default()))
}

/// The value of the annotation which says that the client has this config.
pub fn of_config(config: &str) -> String {
    checksum(&of_lines(config).concat())
}

fn checksum(text: &str) -> String {
    let mut crc = Crc::new();
    crc.update(text.as_bytes());
    format!("{:0DIGITS$x}", crc.sum() >> (32 - 4 * DIGITS))
}
