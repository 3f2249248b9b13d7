//! The chart and the one-file manifest on a real API server.

use serde_json::json;
use wgnode_lab::cluster::{Api, ControlPlane};
use wgnode_lab::paths;
use wgnode_lab::process::Daemon;

use crate::site::*;

#[test]
fn the_charts_settings_reach_the_controller_and_either_uninstall_keeps_the_keys() -> Outcome {
    let plane = ControlPlane::start()?;
    let install = "install wgnode deploy/chart -n wgnode-system --create-namespace";
    for mistake in
        ["agent.maxFlow=1", "agent.maxFlows=1", "sharedCluster.closedRanges={everything}"]
    {
        assert!(
            plane
                .helm(&format!("{install} --set {mistake}"))
                .unwrap_err()
                .to_string()
                .contains("schema"),
            "{mistake}"
        );
    }
    let monitoring = plane.helm("template deploy/chart --kube-version 1.34.0 --set monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true")?;
    assert!(
        ["kind: PodMonitor", "alert: WgnodeNetworkUnhealthy", "grafana_dashboard"]
            .iter()
            .all(|part| monitoring.contains(part))
    );
    plane.helm(&format!("{install} --set tunnels=false,sharedCluster.allowedNamespaces={{default}},sharedCluster.allowedPools={{10.8.0.0/16}}"))?;
    plane.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])?;

    let api = Api::open(&plane, plane.kubeconfig())?;
    let in_namespace = |namespace| Objects { api: &api, namespace };
    let container = in_namespace(INSTALL).get("Deployment", "wgnode-controller")?["spec"]["template"]["spec"]["containers"][0].take();
    let mut command = wgnode(plane.netns(), &plane.kubeconfig_for(INSTALL, "wgnode-controller")?)?;
    command.args(
        container["args"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|word| text(word).replace("$(POD_IP)", "127.0.0.1")),
    );
    let controller = Daemon::spawn("controller", command)?;
    for (namespace, name, spec, reason, cause) in [
        ("default", "vpn", json!({}), "NoGateway", "kubectl label node"),
        (
            "default",
            "wide",
            json!({"peerCIDR": "10.9.0.0/24"}),
            "Invalid",
            "outside what the install settings allow",
        ),
        (
            "default",
            "web",
            json!({"tunnel": {"enabled": true}}),
            "WriteRefused",
            "allow no tunnels",
        ),
        ("kube-system", "vpn", json!({}), "Invalid", "the install settings do not serve it"),
    ] {
        in_namespace(namespace).add_network(name, spec)?;
        assert!(
            text(
                &in_namespace(namespace).until_reason(NETWORK, name, reason)?["status"]["message"]
            )
            .contains(cause)
        );
    }
    assert_eq!(in_namespace("kube-system").find("Service", "vpn-svc")?, None);
    let idle = || Ok(std::net::TcpStream::connect("127.0.0.1:9586")?);
    let _idle: Vec<_> = plane.netns().enter(|| (0..300).map(|_| idle()).collect())?;
    let not_ready = r#"wgnode_network_ready{network="default/vpn"} 0"#;
    for (path, answer) in [("healthz", "ok"), ("readyz", "ok"), ("metrics", not_ready)] {
        let url = format!("http://127.0.0.1:9586/{path}");
        assert!(wgnode_lab::traffic::fetch(plane.netns(), &url)?.contains(answer), "{path}");
    }
    let objects = in_namespace("default");
    objects.add_peer("laptop", json!({}))?;
    objects.until_reason(PEER, "laptop", "WaitingForGateway")?;
    controller.kill()?;

    let kept = || {
        anyhow::Ok((
            objects.get(PEER, "laptop")?,
            objects.secret("laptop-peer")?,
            objects.secret("vpn")?,
        ))
    };
    let (before, manifest) = (kept()?, paths::workspace().join("deploy/wgnode.yaml"));
    let is_installed = || {
        plane
            .kubectl(&[
                "get",
                "daemonset,deployment,clusterrole,role,serviceaccount",
                "-A",
                "-o",
                "name",
            ])
            .map(|all| all.contains("wgnode"))
    };
    plane.helm("uninstall wgnode -n wgnode-system")?;
    assert!(!is_installed()? && kept()? == before);
    plane.install()?;
    assert!(is_installed()?);
    plane.kubectl(&[
        "delete",
        "-f",
        &manifest.to_string_lossy(),
        "-l",
        "app.kubernetes.io/name=wgnode",
    ])?;
    assert!(!is_installed()? && kept()? == before);

    // An uninstall that forgets the label selector is refused for the CRDs, and so loses no key.
    plane.install()?;
    let delete = |what: &[&str]| plane.kubectl(&[&["delete", "--wait=false"], what].concat());
    let is_refused =
        |what: &[&str]| delete(what).is_err_and(|e| e.to_string().contains("wgnode keeps"));
    let definition = "crd/wireguardpeers.vpn.wireguard-operator.io";
    wgnode_lab::wait::until("the safeguard", PATIENCE, || {
        Ok(is_refused(&[definition, "--dry-run=server"]).then_some(()))
    })?;
    assert!(is_refused(&["-k", &manifest.with_file_name("").to_string_lossy()]));
    assert!(!is_installed()? && kept()? == before);
    Ok(())
}
