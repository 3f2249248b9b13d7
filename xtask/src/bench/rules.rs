//! The firewall rules of the baselines, and the egress policy that wgnode and the pod enforce.

use std::net::Ipv4Addr;

use anyhow::Result;
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::process::run_with_input;

/// A UDP Service whose endpoint is the server.
pub const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 31, 1, 1);
/// An egress policy in which only the last rule accepts the benchmark's packets.
pub const POLICY: &str = "{action: Reject, to: {ip: 172.16.0.0/12}}, {action: Accept, protocol: TCP}, {action: Accept, protocol: UDP}";
/// Speed limits that are checked for each packet, and too high to be reached.
pub const LIMITS: &str =
    "uploadSpeed: {config: 100000, unit: mbps}, downloadSpeed: {config: 100000, unit: mbps}";
const OTHER_SERVICES: u8 = 20;

pub fn peer_address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 8, 0, 2).to_bits() + number)
}

/// The firewall of a Kubernetes node, in the shape that kube-proxy gives it. Only the filter table's
/// chains see the packets of an open flow.
pub fn kube_proxy(node: &Netns) -> Result<()> {
    let services: String = (1..=OTHER_SERVICES)
        .map(|host| format!("-A KUBE-SERVICES -d 10.31.0.{host} -p tcp --dport 80 -j DNAT --to 10.244.0.{host}\n"))
        .collect();
    let services = format!(
        "{services}-A KUBE-SERVICES -d {SERVICE} -j MARK --or-mark 0x4000\n-A KUBE-SERVICES -d {SERVICE} -j DNAT --to 192.0.2.2\n"
    );
    for (tool, services) in [("iptables-restore", services.as_str()), ("ip6tables-restore", "")] {
        let rules = format!(
            "*filter
:KUBE-PROXY-FIREWALL -
:KUBE-FORWARD -
:KUBE-SERVICES -
:KUBE-EXTERNAL-SERVICES -
-A FORWARD -m conntrack --ctstate NEW -j KUBE-PROXY-FIREWALL
-A FORWARD -j KUBE-FORWARD
-A FORWARD -m conntrack --ctstate NEW -j KUBE-SERVICES
-A FORWARD -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
*nat
:KUBE-SERVICES -
-A PREROUTING -j KUBE-SERVICES
-A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE --random-fully
{services}COMMIT
"
        );
        run_with_input(&mut node.command(tool), &rules)?;
    }
    Ok(())
}

pub fn iptables_masquerade(node: &Netns, uplink: &str) -> Result<()> {
    node.run(&format!("iptables -t nat -A POSTROUTING -s 10.8.0.0/16 -o {uplink} -j MASQUERADE"))?;
    node.run(&format!("ip6tables -t nat -A POSTROUTING -s fd00:8::/64 -o {uplink} -j MASQUERADE"))
        .map(drop)
}

pub fn nftables_masquerade(node: &Netns, uplink: &str) -> Result<()> {
    let table = |(family, pool)| {
        format!(
            "table {family} vpn {{\nchain postrouting {{\ntype nat hook postrouting priority 99\n{family} saddr {pool} oifname {uplink} masquerade\n}}\n}}\n"
        )
    };
    nft(node, &[("ip", "10.8.0.0/16"), ("ip6", "fd00:8::/64")].map(table).concat())
}

pub fn flowtable(node: &Netns, devices: [&str; 2]) -> Result<()> {
    let flowtable = format!(
        "flowtable flows {{\nhook ingress priority 0\ndevices = {{ {} }}\n}}",
        devices.join(", ")
    );
    nft(
        node,
        &format!(
            "table ip fast {{\n{flowtable}\nchain forward {{\ntype filter hook forward priority -1\nip protocol udp flow add @flows\n}}\n}}\n"
        ),
    )
}

fn nft(node: &Netns, rules: &str) -> Result<()> {
    run_with_input(node.command("nft").args(["-f", "-"]), rules).map(drop)
}

/// The tables of wireguard-operator's pod: MASQUERADE, and a chain for each peer with what every
/// peer may do, [`POLICY`], and the final reject.
pub fn pod_tables(peers: u32) -> String {
    let chain = |number| {
        let (address, name) = (peer_address(number), format!("peer-{number}"));
        let rules = [
            "-d 10.8.0.1 -p icmp -j ACCEPT".to_owned(),
            format!("-d {address} -j ACCEPT"),
            "-d 10.31.0.10 -p udp --dport 53 -j ACCEPT".to_owned(),
            "-d 172.16.0.0/12 -j REJECT".to_owned(),
            "-p tcp -j ACCEPT".to_owned(),
            "-p udp -j ACCEPT".to_owned(),
            "-j REJECT".to_owned(),
        ];
        format!(":{name} -\n-A FORWARD -s {address} -j {name}\n")
            + &rules.map(|rule| format!("-A {name} {rule}\n")).concat()
    };
    let chains: String = (0..peers).map(chain).collect();
    format!(
        "*nat\n-A POSTROUTING -s 10.8.0.0/16 -o eth0 -j MASQUERADE\nCOMMIT\n*filter\n{chains}COMMIT\n"
    )
}

/// Builds wireguard-operator's pod: a namespace behind a veth and the node's own masquerade.
pub fn pod_on(node: &Netns, uplink: &str, peers: u32) -> Result<Netns> {
    let pod = Netns::new("pod")?;
    netns::link((node, "pod", "10.244.0.1/24"), (&pod, "eth0", "10.244.0.2/24"))?;
    pod.run("ip route add default via 10.244.0.1")?;
    pod.sysctl("net.ipv4.ip_forward", "1")?;
    run_with_input(&mut pod.command("iptables-restore"), &pod_tables(peers))?;
    node.run(&format!(
        "iptables -t nat -A POSTROUTING -s 10.244.0.0/16 -o {uplink} -j MASQUERADE"
    ))?;
    Ok(pod)
}
