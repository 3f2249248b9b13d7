//! TUN and TAP devices. A write to one runs the kernel's whole receive path on the writer's core.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};
use wgnode_lab::netns::Netns;

/// The size of `virtio_net_hdr`.
const VIRTIO_HEADER: usize = 10;

pub struct Device {
    host: Netns,
    pub name: String,
    file: File,
    /// How many bytes the device expects before each packet. They stay zero: no offload is claimed.
    header: usize,
}

impl Device {
    /// Creates a device that carries IP packets (`IFF_TUN`) or Ethernet frames (`IFF_TAP`).
    pub fn create(host: &Netns, name: &str, kind: libc::c_int) -> Result<Self> {
        Ok(Self {
            host: host.clone(),
            name: name.into(),
            file: create(host, name, kind)?,
            header: 0,
        })
    }

    /// The TUN device of a `wgnode up` that this process started. What is written to it arrives as if
    /// WireGuard had just decrypted it, so the shipped agent and programs are measured as they are.
    pub fn borrow(host: &Netns, name: String, process: u32) -> Result<Self> {
        let file = borrow_from(process)?;
        // SAFETY: an `ifreq` is plain data, which this request fills in.
        let flags = unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            Errno::result(libc::ioctl(file.as_raw_fd(), libc::TUNGETIFF, &mut request))?;
            libc::c_int::from(request.ifr_ifru.ifru_flags)
        };
        let header = if flags & libc::IFF_VNET_HDR == 0 { 0 } else { VIRTIO_HEADER };
        Ok(Self { host: host.clone(), name, file, header })
    }

    /// The bytes that [`Self::write_all`] takes for a packet.
    pub fn wrap(&self, packet: &[u8]) -> Vec<u8> {
        [&[0; VIRTIO_HEADER][..self.header], packet].concat()
    }

    /// Writes the packets, and returns the CPU time that this thread spent on it.
    pub fn write_all<'a>(
        &self,
        mut packets: impl Iterator<Item = &'a Vec<u8>>,
    ) -> Result<Duration> {
        let clock = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
        let started = clock()?;
        packets.try_for_each(|packet| (&self.file).write_all(packet))?;
        Ok(clock()? - started)
    }

    /// The next frame that was sent out of the device, if there is one.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        let mut frame = [0; 2048];
        match (&self.file).read(&mut frame) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            length => Ok(Some(frame[..length?].to_vec())),
        }
    }

    /// From now on, frames of up to `longest` bytes that are sent out of the device can be read from
    /// it. Longer ones are counted and thrown away.
    pub fn discard_over(&self, longest: usize) -> Result<()> {
        self.host.run(&format!("tc qdisc replace dev {} root bfifo limit {longest}", self.name))?;
        Ok(())
    }

    /// How many packets have been sent out of the device, whether thrown away or not.
    pub fn sent(&self) -> Result<u64> {
        let shown = self.host.run(&format!("tc -s -json qdisc show dev {} root", self.name))?;
        let shown: serde_json::Value = serde_json::from_str(&shown)?;
        let count =
            |key| shown[0][key].as_u64().context("tc shows no counts for the device's qdisc");
        Ok(count("drops")? + count("packets")?)
    }
}

fn create(host: &Netns, name: &str, kind: libc::c_int) -> Result<File> {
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

fn borrow_from(process: u32) -> Result<File> {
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
