//! When wgnode cannot start, it says what is missing and leaves nothing half made.

use std::net::UdpSocket;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, Site};

use crate::{assert_says, error_output};

fn assert_untouched(site: &Site) -> Result<()> {
    assert!(site.wgnode.device().is_err());
    assert!(!site.wgnode.bpf_dir().exists());
    assert!(!site.gateway.run("tc qdisc")?.contains("clsact"));
    assert_eq!(site.gateway.run("cat /proc/sys/net/ipv4/ip_forward")?, "0\n");
    Ok(())
}

/// Makes `bpf()` fail as it does in a kernel that was built without it.
fn without_bpf(command: &mut Command) {
    let instruction =
        |code: u32, jt, jf, k: u32| libc::sock_filter { code: code as u16, jt, jf, k };
    let filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 0, 1, libc::SYS_bpf as u32),
        instruction(
            libc::BPF_RET | libc::BPF_K,
            0,
            0,
            libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32,
        ),
        instruction(libc::BPF_RET | libc::BPF_K, 0, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let install = move || {
        let program =
            libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads the program, which outlives the call.
        let result =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
        if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
    };
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(install) };
}

#[test]
fn without_root_bpf_or_its_port_wgnode_says_so_and_leaves_nothing() -> Result<()> {
    let site = Site::new(&(site::network("") + &peer("alice", "")))?;
    let (manifests, up) = (site.wgnode.manifests(), || site.wgnode.command("up -f manifests"));

    // The user nobody runs a copy of the binary, because it may not be able to read the checkout.
    let folder = manifests.parent().unwrap();
    std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o777))?;
    wgnode_lab::process::run(Command::new("cp").arg(wgnode_lab::paths::wgnode()?).arg(folder))?;
    let mut as_nobody = site.gateway.command("setpriv");
    as_nobody.args("--reuid=65534 --regid=65534 --clear-groups ./wgnode up -f manifests --state-dir state --bpf-dir bpf".split(' '));
    as_nobody.current_dir(folder);
    assert_says(
        &error_output(as_nobody)?,
        &["missing CAP_NET_ADMIN, CAP_BPF, CAP_PERFMON", "run as root"],
    );
    assert_untouched(&site)?;

    let mut command = up();
    without_bpf(&mut command);
    assert_says(&error_output(command)?, &["cannot load the eBPF programs", "bpf()"]);
    assert_untouched(&site)?;
    assert!(!site.wgnode.state_dir().exists());

    // This failure comes after the device has been created, so the device must be removed again.
    let mut read_only = site.gateway.command("timeout");
    let script = r#"mount --bind -o ro /proc/sys /proc/sys; exec "$0" up -f manifests --state-dir state --bpf-dir bpf"#;
    read_only
        .args(["60", "unshare", "--mount", "sh", "-ec", script])
        .arg(wgnode_lab::paths::wgnode()?)
        .current_dir(folder);
    assert_says(&error_output(read_only)?, &["default/vpn", "IPv4 forwarding is off"]);
    assert_untouched(&site)?;

    let _port_holder = site.gateway.enter(|| Ok(UdpSocket::bind("0.0.0.0:51820")?))?;
    assert_says(&error_output(up())?, &["UDP port 51820 is in use", "agentListenPort"]);
    assert_untouched(&site)
}
