//! The configuration of the node's components. In the guest these files are in `/run/node`.

use serde_json::{Value, json};

use crate::cluster::addresses::{NODE_ADDRESS, NODE_NAME, POD_RANGE};
use crate::image;

/// Each file's name and content.
pub(super) fn files() -> [(&'static str, String); 4] {
    [
        ("containerd.toml", containerd()),
        ("bridge.template", bridge().to_string()),
        ("kubelet.json", kubelet().to_string()),
        ("kube-proxy.json", kube_proxy().to_string()),
    ]
}

fn containerd() -> String {
    format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/run/node/cni"
conf_dir = "/run/node/net.d"
conf_template = "/run/node/bridge.template"
"#,
        image::PAUSE
    )
}

/// containerd fills in the range that the controller manager gives the node.
fn bridge() -> Value {
    json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{
            "type": "bridge",
            "bridge": "cni0",
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": {"type": "host-local", "subnet": "{{.PodCIDR}}"},
        }],
    })
}

fn kubelet() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        // Only the lab's own LAN can reach the kubelet.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        // The guest has no disk whose usage the kubelet could measure.
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "50Mi"},
        // Never garbage-collect an image: the node could not pull it again.
        "imageGCHighThresholdPercent": 100,
        // The host's DNS servers cannot be reached from the guest.
        "resolvConf": "",
        // No DNS server runs at this address, but without one every pod gets a warning.
        "clusterDNS": ["10.31.0.10"],
        "nodeStatusUpdateFrequency": "3s",
    })
}

fn kube_proxy() -> Value {
    json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": "/run/node/kubeconfig"},
        "hostnameOverride": NODE_NAME,
        "bindAddress": NODE_ADDRESS.to_string(),
        "mode": "iptables",
        "clusterCIDR": POD_RANGE,
    })
}
