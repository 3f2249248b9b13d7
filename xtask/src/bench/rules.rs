//! The firewall of a Kubernetes node, in the shape that kube-proxy gives it.

const SERVICES: u8 = 20;

/// For `iptables-restore`. Only the filter table's chains see the packets of an open flow.
pub fn kube_proxy() -> String {
    let services: String = (1..=SERVICES)
        .map(|host| format!("-A KUBE-SERVICES -d 10.31.0.{host} -p tcp --dport 80 -j DNAT --to 10.244.0.{host}\n"))
        .collect();
    format!(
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
    )
}

pub const IPTABLES_MASQUERADE: &str =
    "iptables -t nat -A POSTROUTING -s 10.8.0.0/16 -o uplink -j MASQUERADE";

/// For `nft -f`.
pub const NFTABLES_MASQUERADE: &str = "table ip vpn {
    chain postrouting {
        type nat hook postrouting priority 99
        ip saddr 10.8.0.0/16 oifname uplink masquerade
    }
}
";
