//! Every tool and where it comes from, grouped by the job that needs it.

use super::tool::{Source, Tool};

/// The compiler release that builds the committed eBPF object. Another would emit other code.
pub const RUST_VERSION: &str = "1.95.0";
/// Strips the eBPF object. It is installed with [`EBPF`].
pub const LLVM_OBJCOPY: &str = "/usr/lib/llvm-22/bin/llvm-objcopy";
pub(super) const BPF_LINKER_VERSION: &str = "0.13.0";
pub(super) const LLVM_PREFIX: &str = "/usr/lib/llvm-22";

/// For tests in network namespaces.
pub const NETWORK: &[Tool] = &[
    IPROUTE,
    IPSET,
    IPTABLES,
    UTIL_LINUX,
    apt("conntrack", &["conntrack"], &["conntrack"]),
    apt("curl", &["curl"], &["curl"]),
    apt("ethtool", &["ethtool"], &["ethtool"]),
    apt("nft", &["nft"], &["nftables"]),
    apt("ping", &["ping"], &["iputils-ping"]),
    apt("wg", &["wg"], &["wireguard-tools"]),
    apt("wireguard-go", &["wireguard-go"], &["wireguard-go"]),
];

/// For building the eBPF programs.
pub const EBPF: &[Tool] = &[LLVM, RUST_SOURCE, BPF_LINKER];

/// For building arm64 programs on an x86-64 machine.
pub const ARM64_COMPILER: &[Tool] = &[
    apt(
        "gcc-aarch64-linux-gnu",
        &["aarch64-linux-gnu-gcc", "/usr/aarch64-linux-gnu/lib/libc.so"],
        &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
    ),
    RUST_SOURCE,
];

/// For an emulated machine, besides its kernel.
pub const VM: &[Tool] = &[IPROUTE, KMOD, BUSYBOX, QEMU];

/// For etcd and the API server.
pub const CONTROL_PLANE: &[Tool] = &[IPROUTE, OPENSSL, KUBERNETES];

/// For a cluster's node, besides [`VM`] and [`CONTROL_PLANE`].
pub const NODE: &[Tool] = &[IPTABLES, IPSET, UTIL_LINUX, KERNEL_6_12, CONTAINERD, CNI_PLUGINS];

/// For the portal and an OIDC provider, besides [`NETWORK`] and [`CONTROL_PLANE`].
pub const PORTAL: &[Tool] = &[HELM, NODE_JS, NPM_PACKAGES];

/// For the portal's page.
pub const CHROMIUM: Tool = apt(
    "chromium",
    &["chromium", "chromedriver"],
    &["chromium", "chromium-driver", "fonts-dejavu-core"],
);

pub const NODE_JS: Tool =
    Tool { name: "nodejs-22", programs: &["node", "npm"], source: Source::Conda(&["nodejs=22"]) };

/// The OIDC provider, and the linter and the type checker for JavaScript. The name ends in a number that
/// must change with these versions.
pub const NPM_PACKAGES: Tool = Tool {
    name: "npm-packages-1",
    programs: &[],
    source: Source::Npm(&[
        "@biomejs/biome@2.6.12",
        "@types/node@26.6.12",
        "@types/oidc-provider@9.16.1",
        "oidc-provider@9.16.1",
        "typescript@7.1.2",
    ]),
};

/// For installing from a repository.
pub const GIT: Tool = apt("git", &["git"], &["git"]);

/// The LLVM release that the Rust compiler uses, whose bitcode the linker must read.
const LLVM: Tool = apt(
    "llvm-22",
    &[LLVM_OBJCOPY, "/usr/lib/llvm-22/lib/libLLVMCore.a", "/usr/lib/llvm-22/lib/libPolly.a"],
    &["llvm-22", "llvm-22-dev", "libpolly-22-dev"],
);

/// Links Rust's bitcode into an eBPF object.
pub const BPF_LINKER: Tool =
    Tool { name: "bpf-linker-0.13.0", programs: &["bpf-linker"], source: Source::BpfLinker };

/// Builds for BPF and for arm64 compile the standard library from this.
pub(super) const RUST_SOURCE: Tool =
    Tool { name: "rust-src-1.95.0", programs: &[], source: Source::RustLibrary };

pub(crate) const KERNEL_6_1: Tool =
    Tool { name: "linux-6.1", programs: &[], source: Source::Kernel("linux-image-cloud-amd64") };

pub const KERNEL_6_12: Tool = Tool {
    name: "linux-6.12",
    programs: &[],
    source: Source::Kernel("linux-image-6.12-cloud-amd64"),
};

/// The kernel and the programs of the arm64 guest, which cannot run the host's.
pub(crate) const ARM64_ROOT: Tool = Tool {
    name: "debian-arm64",
    programs: &[],
    source: Source::Arm64Root(&[
        "linux-image-6.12-cloud-arm64",
        "bash",
        "busybox-static",
        "conntrack",
        "coreutils",
        "curl",
        "dash",
        "ethtool",
        "findutils",
        "grep",
        "iproute2",
        "iptables",
        "iputils-ping",
        "kmod",
        "mount",
        "nftables",
        "sed",
        "util-linux",
        "wireguard-go",
        "wireguard-tools",
    ]),
};

pub(crate) const QEMU_ARM64: Tool = Tool {
    name: "qemu-arm64",
    programs: &["qemu-system-aarch64"],
    source: Source::Unpacked(&["qemu-system-arm", "qemu-system-common", "qemu-system-data"]),
};

/// The machine's own busybox may be linked dynamically, which is no use in an initramfs.
pub(crate) const BUSYBOX: Tool =
    Tool { name: "busybox-static", programs: &[], source: Source::Unpacked(&["busybox-static"]) };

/// QEMU is unpacked, because installing it would remove any QEMU package of another release.
pub(crate) const QEMU: Tool = Tool {
    name: "qemu",
    programs: &["qemu-system-x86_64", "virtiofsd"],
    source: Source::Unpacked(&[
        "qemu-system-x86",
        "qemu-system-common",
        "qemu-system-data",
        "seabios",
    ]),
};

/// containerd is unpacked, because installing it would start its service on the machine.
pub(crate) const CONTAINERD: Tool = Tool {
    name: "containerd",
    programs: &["containerd", "containerd-shim-runc-v2", "ctr", "runc"],
    source: Source::Unpacked(&["containerd", "runc"]),
};

pub(crate) const KUBERNETES: Tool = Tool {
    name: "kubernetes-1.34",
    programs: &[
        "etcd",
        "etcdctl",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-proxy",
        "kube-scheduler",
        "kubectl",
        "kubelet",
    ],
    source: Source::Conda(&[
        "etcd",
        "kubernetes-client=1.34",
        "kubernetes-node=1.34",
        "kubernetes-server=1.34",
    ]),
};

/// For the chart.
pub const HELM: Tool =
    Tool { name: "helm-3", programs: &["helm"], source: Source::Conda(&["kubernetes-helm=3"]) };

/// For the metrics, the dashboard and the alerts.
pub const PROMETHEUS: Tool = Tool {
    name: "prometheus",
    programs: &["prometheus", "promtool"],
    source: Source::Unpacked(&["prometheus"]),
};

/// For the benchmark of whole tunnels. Unpacked, because installing it would start a server.
pub const IPERF: Tool =
    Tool { name: "iperf3", programs: &["iperf3"], source: Source::Unpacked(&["iperf3"]) };

/// A DNS server, which is also the benchmark's baseline. Unpacked, since installing it adds a user.
pub const DNSMASQ: Tool =
    Tool { name: "dnsmasq", programs: &["dnsmasq"], source: Source::Unpacked(&["dnsmasq-base"]) };

pub const DIG: Tool =
    Tool { name: "dig", programs: &["dig"], source: Source::Unpacked(&["bind9-dnsutils"]) };

/// For the tests of names.
pub const DNS: &[Tool] = &[DNSMASQ, DIG];

/// The baseline of the failover's benchmark. Unpacked, because installing it would start a service.
pub const KEEPALIVED: Tool = Tool {
    name: "keepalived",
    programs: &["keepalived"],
    source: Source::Unpacked(&["keepalived"]),
};

/// The rival of the userspace device. Debian 12's wireguard-go has neither GSO nor GRO.
pub const WIREGUARD_GO: Tool = Tool {
    name: "wireguard-go-trixie",
    programs: &[],
    source: Source::Newer { suite: "trixie", package: "wireguard-go" },
};

pub(crate) const CNI_PLUGINS: Tool =
    Tool { name: "cni-plugins", programs: &[], source: Source::Conda(&["cni-plugins"]) };

pub(crate) const KMOD: Tool = apt("kmod", &["depmod", "modprobe"], &["kmod"]);
const IPROUTE: Tool = apt("iproute2", &["ip", "tc"], &["iproute2"]);
const IPSET: Tool = apt("ipset", &["ipset"], &["ipset"]);
const IPTABLES: Tool = apt("iptables", &["iptables"], &["iptables"]);
const OPENSSL: Tool = apt("openssl", &["openssl"], &["openssl"]);
const UTIL_LINUX: Tool =
    apt("util-linux", &["mount", "nsenter", "setpriv", "unshare"], &["mount", "util-linux"]);

const fn apt(
    name: &'static str,
    programs: &'static [&'static str],
    packages: &'static [&'static str],
) -> Tool {
    Tool { name, programs, source: Source::Apt(packages) }
}
