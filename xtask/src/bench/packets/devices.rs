//! TUN and TAP devices. A write to one runs the kernel's whole receive path on the writer's core.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use nix::errno::Errno;
use wgnode_lab::netns::Netns;

/// Creates a device that carries IP packets (`IFF_TUN`) or Ethernet frames (`IFF_TAP`).
pub fn create(host: &Netns, name: &str, kind: libc::c_int) -> Result<File> {
    host.enter(|| {
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")?;
        // SAFETY: an `ifreq` is plain data, for which all zeros is a valid value.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request
            .ifr_name
            .iter_mut()
            .zip(name.bytes())
            .for_each(|(to, byte)| *to = byte as libc::c_char);
        request.ifr_ifru.ifru_flags = (kind | libc::IFF_NO_PI) as libc::c_short;
        // SAFETY: this request takes an `ifreq`, which outlives the call.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
        Ok(file)
    })
}

/// The TUN device of a `wgnode up` that this process started. What is written to it arrives as if
/// WireGuard had just decrypted it, so the shipped agent and programs are measured as they are.
pub fn borrow_from(process: u32) -> Result<File> {
    let is_tun = |entry: &fs::DirEntry| {
        fs::read_link(entry.path()).is_ok_and(|path| path.ends_with("net/tun"))
    };
    let entry = fs::read_dir(format!("/proc/{process}/fd"))?.flatten().find(is_tun);
    let number: RawFd =
        entry.context("wgnode has no TUN device")?.file_name().to_string_lossy().parse()?;
    // SAFETY: each call takes only integers and returns a new descriptor, which a `File` then owns.
    unsafe {
        let handle =
            File::from_raw_fd(
                Errno::result(libc::syscall(libc::SYS_pidfd_open, process, 0))? as RawFd
            );
        let copy =
            Errno::result(libc::syscall(libc::SYS_pidfd_getfd, handle.as_raw_fd(), number, 0))?;
        Ok(File::from_raw_fd(copy as RawFd))
    }
}

/// From now on, what is sent out of the device is counted and thrown away.
pub fn make_sink(host: &Netns, device: &str) -> Result<()> {
    host.run(&format!("tc qdisc replace dev {device} root pfifo limit 0")).map(drop)
}

/// From now on, what is sent out of the device can be read from it.
pub fn remove_sink(host: &Netns, device: &str) -> Result<()> {
    host.run(&format!("tc qdisc replace dev {device} root pfifo limit 1000")).map(drop)
}

/// How many packets the device has discarded since [`make_sink`].
pub fn discarded(host: &Netns, device: &str) -> Result<u64> {
    let shown: serde_json::Value =
        serde_json::from_str(&host.run(&format!("tc -s -json qdisc show dev {device} root"))?)?;
    shown[0]["drops"].as_u64().context("tc shows no drop count for the device's qdisc")
}
