//! The image and `deploy/` on real Kubernetes: a kubelet, containerd, kube-proxy and kernel WireGuard.

mod late_client;
mod second_node;

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use wgnode_lab::client::{Client, setting};
use wgnode_lab::cluster::{Cluster, lan_address};
use wgnode_lab::image::BUSYBOX;
use wgnode_lab::netns::Netns;
use wgnode_lab::traffic::{self, Probe, Servers, Transfer};
use wgnode_lab::{process, wait};

use self::second_node::{PROBE_PAUSE, TIMEOUT};

const CLUSTER_IP: &str = "10.31.0.80";

fn manifests(address: impl std::fmt::Display) -> String {
    format!(
        r#"
apiVersion: v1
kind: Namespace
metadata: {{name: wireguard-system}}
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: Wireguard
metadata: {{name: wg, namespace: wireguard-system}}
spec: {{serviceType: LoadBalancer, mtu: "1280", address: {address}, dns: 10.31.0.10}}
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata: {{name: test, namespace: wireguard-system}}
spec: {{wireguardRef: "wg"}}
"#
    )
}

/// A pod behind a ClusterIP, which answers each connection with the addresses that it sees.
fn workload() -> String {
    format!(
        r#"
apiVersion: v1
kind: Pod
metadata: {{name: web, namespace: default, labels: {{app: web}}}}
spec:
  containers:
    - name: web
      image: {BUSYBOX}
      command: [sh, -c]
      args:
        - mkdir -p /www/cgi-bin && cd /www &&
          printf '#!/bin/sh\necho\necho $REMOTE_ADDR\n' > cgi-bin/who && chmod +x cgi-bin/who &&
          exec httpd -f -p 0.0.0.0:80
---
apiVersion: v1
kind: Service
metadata: {{name: web, namespace: default}}
spec: {{clusterIP: {CLUSTER_IP}, selector: {{app: web}}, ports: [{{port: 80}}]}}
"#
    )
}

fn get(cluster: &Cluster, object: &str, path: &str) -> Result<String> {
    let template = format!("--output=jsonpath={{{path}}}");
    cluster.kubectl(&[&["get", &template], &object.split(' ').collect::<Vec<_>>()[..]].concat())
}

fn until(cluster: &Cluster, object: &str, path: &str, expected: &str) -> Result<()> {
    wait::until(&format!("{path} of {object} to be {expected}"), TIMEOUT, || {
        let found = get(cluster, object, path)?;
        anyhow::ensure!(found == expected, "it is {found:?}");
        Ok(Some(()))
    })
}

fn start_probe(host: &Netns, server: IpAddr) -> Result<Probe> {
    Probe::paced(traffic::udp(host, 0, (server, traffic::ECHO))?, PROBE_PAUSE)
}

#[test]
fn a_stock_client_reaches_a_pod_a_cluster_ip_and_an_outside_host() -> Result<()> {
    let image = PathBuf::from(std::env::var_os("WGNODE_IMAGE").context("WGNODE_IMAGE is not set")?);
    let cluster = Cluster::start(&[&image])?;
    let (node, node_address) = (cluster.node_name(), IpAddr::from(cluster.node_address()));
    let (laptop, outside) =
        (cluster.attach_host("laptop", 10)?, cluster.attach_host("outside", 20)?);
    let (_servers, outside_address) = (Servers::start(&outside)?, IpAddr::from(lan_address(20)));

    cluster.helm("install wgnode deploy/chart -n wgnode-system --create-namespace --set controller.replicas=1")?;
    cluster.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])?;
    cluster.apply(&workload())?;
    cluster.apply(&manifests(node_address))?;
    let (network, peer) =
        ("-n wireguard-system wireguard wg", "-n wireguard-system wireguardpeer test");
    until(&cluster, peer, ".spec.address", "10.8.0.2")?;
    assert_eq!(get(&cluster, peer, ".status.status")?, "pending", "no gateway has it yet");

    cluster.kubectl(&["label", "node", node, "vpn.wireguard-operator.io/gateway=true"])?;
    until(&cluster, peer, ".status.status", "ready")?;
    assert_eq!(get(&cluster, network, ".status.status} {.status.implementation")?, "ready kernel");
    let template = "--template={{.data.test | base64decode}}";
    let config = cluster.kubectl(&[
        "-n",
        "wireguard-system",
        "get",
        "secret",
        "wg-peer-configs",
        template,
    ])?;
    for (name, value) in [
        ("Endpoint", format!("{node_address}:51820").as_str()),
        ("MTU", "1280"),
        ("DNS", "10.31.0.10"),
    ] {
        assert_eq!(setting(&config, name).collect::<Vec<_>>(), [value]);
    }

    // The outside host is on the laptop's own subnet, and must be reached through the tunnel.
    let client = Client::connect(&laptop, &config)?;
    laptop.run(&format!("ip route add {outside_address} dev {}", client.device()))?;
    let seen = traffic::seen_over_tcp(&laptop, outside_address)?;
    assert!(seen.ip() == node_address && wgnode_abi::flow::PORTS.contains(&seen.port()), "{seen}");
    until(&cluster, "pod web", ".status.phase", "Running")?;
    let pod = get(&cluster, "pod web", ".status.podIP")?;
    let seen_by = |address: &str| {
        let url = format!("http://{address}/cgi-bin/who");
        wait::until(&url, TIMEOUT, || traffic::fetch(&laptop, &url).map(Some))
    };
    assert_eq!(seen_by(&pod)?.trim(), "10.244.0.1");
    assert_eq!(seen_by(CLUSTER_IP)?.trim(), "10.244.0.1");
    assert!(!cluster.node_run("iptables-save -t nat")?.contains("10.8.0."));

    let second = second_node::SecondNode::join(&cluster)?;
    second.check(&cluster, &laptop)?;
    check_troubleshooting_commands(&cluster, &laptop, outside_address)?;

    // A new agent takes over the tunnel, the programs and the flows.
    let (probe, transfer) =
        (start_probe(&laptop, outside_address)?, Transfer::gentle(&laptop, second_node::SERVICE)?);
    for step in ["restart", "status"] {
        cluster.kubectl(&["-n", "wgnode-system", "rollout", step, "daemonset/wgnode-agent"])?;
    }
    probe.advance(100)?;
    transfer.advance(200_000)?;
    assert_eq!(probe.finish()?.lost, 0);
    transfer.finish()?;

    cluster.use_nftables()?;
    assert_eq!(seen_by(CLUSTER_IP)?.trim(), "10.244.0.1");
    second.check(&cluster, &laptop)?;

    // With IPVS, a ClusterIP is one of the node's own addresses.
    cluster.use_ipvs()?;
    assert_eq!(seen_by(CLUSTER_IP)?.trim(), "10.244.0.1");
    second.check(&cluster, &laptop)?;
    assert!(
        cluster.node_run("cat /proc/net/ip_vs_conn")?.contains("0A080002"),
        "10.8.0.2 used IPVS"
    );

    // The Service leads to the gateway too: here by its node port.
    let node_port = get(&cluster, "-n wireguard-system service wg-svc", ".spec.ports[0].nodePort")?;
    client.configure(&config.replace(":51820", &format!(":{node_port}")))?;
    assert_eq!(traffic::seen_over_tcp(&laptop, outside_address)?.ip(), node_address);

    cluster.helm("uninstall wgnode -n wgnode-system")?;
    wait::until("the node to be cleaned", TIMEOUT, || {
        Ok((!cluster.node_run("ip link; ls /sys/fs/bpf")?.contains("wgn")).then_some(()))
    })?;
    assert_eq!(process::run(&mut cluster.wgnode("config test -n wireguard-system")?)?, config);
    Ok(())
}

/// Runs the troubleshooting commands from outside the node, with only a kubeconfig, and once as a
/// kubectl plugin.
fn check_troubleshooting_commands(cluster: &Cluster, laptop: &Netns, server: IpAddr) -> Result<()> {
    let ask = |arguments: &str| {
        process::json(&mut cluster.wgnode(&format!("{arguments} -n wireguard-system -o json"))?)
    };
    let _probe = start_probe(laptop, server)?;
    let network = ask("status")?["gateways"][0]["networks"][0].take();
    assert_eq!(
        [&network["implementation"], &network["role"], &network["peers"][0]["state"]],
        ["kernel", "active", "connected"]
    );
    let trace = ask(&format!("trace test {server}:80"))?;
    assert_eq!(
        [&trace["node"], &trace["verdict"], &trace["device"]],
        [cluster.node_name(), "forwarded", "eth0"]
    );
    assert!(ask("flows test")?["flows"].to_string().contains(&format!("{server}:7")));
    assert!(ask("drops --once")?["drops"].is_array());
    for command in ["doctor", "doctor --peer test"] {
        let report = ask(command)?;
        assert!(
            report["healthy"] == true && report.to_string().contains("leads to node-1"),
            "{report:#}"
        );
    }

    let folder = tempfile::tempdir()?;
    let entries =
        ask(&format!("bundle {}/report.tar.gz", folder.path().display()))?["entries"].to_string();
    assert!(entries.contains("node-1/log.txt"), "{entries}");
    std::os::unix::fs::symlink(wgnode_lab::paths::wgnode()?, folder.path().join("kubectl-wgnode"))?;
    let table = process::run(cluster.kubectl_command().env("PATH", folder.path()).args([
        "wgnode",
        "status",
        "--node",
        cluster.node_name(),
    ]))?;
    assert!(table.starts_with("Gateway node-1"), "{table}");
    Ok(())
}
