//! What clusters differ in: proxies, admission rules, and leftovers of other software.

use std::io::{BufRead, BufReader, Write, copy};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use serde_json::{Value, json};
use wgnode_lab::cluster::ControlPlane;
use wgnode_lab::process;

use crate::site::*;

#[test]
fn commands_use_the_proxy_that_kubectl_would() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    objects.add_peer("laptop", json!({}))?;
    objects.until_ready(PEER, "laptop")?;
    let listener = site.plane().control.netns().enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
    let config = |no_proxy: &str, port: u16| {
        let mut command = site.wgnode_command("config laptop")?;
        command.env("HTTPS_PROXY", format!("http://127.0.0.1:{port}"));
        process::run(command.env("NO_PROXY", no_proxy).env_remove("no_proxy"))
    };
    let url = site.kubectl("config view -o jsonpath={.clusters[0].cluster.server}")?;
    let (closed_port, server) = (9, url.trim_start_matches("https://").parse::<SocketAddr>()?);
    assert!(config("", closed_port).is_err());
    assert_eq!(config(&server.ip().to_string(), closed_port)?, objects.config("laptop")?);

    let port = listener.local_addr()?.port();
    let host = site.plane().control.netns().clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = host.enter(|| Ok(TcpStream::connect(server)?)).unwrap();
            thread::spawn(move || answer_connect(client, server));
        }
    });
    assert_eq!(config("", port)?, objects.config("laptop")?);
    Ok(())
}

fn answer_connect(mut client: TcpStream, mut server: TcpStream) -> std::io::Result<u64> {
    BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || copy(&mut from, &mut to));
    copy(&mut server, &mut client)
}

#[test]
fn preflight_names_an_old_crd_and_a_missing_cilium_setting_and_the_chart_fits_gke_and_openshift()
-> Outcome {
    let plane = ControlPlane::start()?;
    plane.helm(
        "install wgnode deploy/chart -n wgnode-system --create-namespace --set openshift=true",
    )?;
    let get = |kind| plane.get_json(&["-n", INSTALL, kind]).map(|list| list["items"].to_string());
    assert!(
        !get("deployments")?.contains("runAsUser")
            && get("deployments")?.contains("--cluster-assigns-users")
    );
    assert!(
        get("daemonsets")?.contains("spc_t")
            && get("roles")?.contains("securitycontextconstraints")
    );
    assert!(
        ["system-node-critical", "system-cluster-critical"].iter().all(|class| get(
            "resourcequotas"
        )
        .unwrap()
        .contains(class))
    );

    let broken = || {
        let report = process::json(&mut plane.wgnode("doctor --preflight -o json")?)?;
        let is_broken =
            |finding: &&Value| finding["level"] == "broken" && finding["subject"] == "the cluster";
        let findings = report["findings"].as_array().into_iter().flatten().filter(is_broken);
        anyhow::Ok(findings.map(|finding| text(&finding["check"]).to_owned()).collect::<Vec<_>>())
    };
    assert_eq!(broken()?, [""; 0]);
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/accepted";
    let patch = json!([{"op": "remove", "path": field}]).to_string();
    plane.kubectl(&[
        "patch",
        "crd",
        "wireguardpeers.vpn.wireguard-operator.io",
        "--type=json",
        "-p",
        &patch,
    ])?;
    plane.kubectl(&[
        "-n",
        "kube-system",
        "create",
        "configmap",
        "cilium-config",
        "--from-literal=kube-proxy-replacement=true",
    ])?;
    assert_eq!(broken()?, ["cni", "crds"]);
    Ok(())
}

#[test]
fn doctor_and_trace_name_a_service_that_is_misspelt_or_has_no_endpoint() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, gateway) = site.serve(json!({"dns": SERVER}))?;
    let service = objects.create("Service", "db", json!({"spec": {"ports": [{"port": 5432}]}}))?;
    let rules =
        ["db", "bd"].map(|name| json!({"action": "Accept", "to": {"service": {"name": name}}}));
    objects.add_peer("laptop", json!({"egressNetworkPolicies": rules}))?;
    objects.until_ready(PEER, "laptop")?;

    let report = gateway.json("doctor laptop")?.to_string();
    assert!(report.contains("default/bd, which does not exist"), "{report}");
    assert!(report.contains("default/db, which its rules let it reach, has no ready"), "{report}");
    let trace =
        gateway.json(&format!("trace laptop {}:5432", text(&service["spec"]["clusterIP"])))?;
    assert_eq!(trace["reason"], "no_endpoint", "{trace}");
    Ok(())
}
