//! Installs the chart with the portal, and runs what it has rendered.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::provider::{CLIENT_SECRET, Provider};
use super::proxy::Proxy;
use super::visitor::Visitor;
use crate::cluster::objects::{INSTALL, NETWORK, Objects, PATIENCE, POLICY, text};
use crate::cluster::pair::{FLOATING, Pair, SERVER};
use crate::cluster::{Api, ControlPlane, lan_address};
use crate::process::Daemon;
use crate::{paths, tools};

pub const NAMESPACE: &str = "wgnode-portal";
const REPLICAS: [Ipv4Addr; 2] = [Ipv4Addr::new(127, 0, 0, 2), Ipv4Addr::new(127, 0, 0, 3)];

/// The ports of 127.0.0.1 that a browser uses.
#[derive(Clone, Copy)]
pub struct Ports {
    pub portal: u16,
    pub provider: u16,
}

impl Ports {
    /// The portal's URL and the provider's.
    fn urls(self) -> [String; 2] {
        [self.portal, self.provider].map(|port| format!("http://127.0.0.1:{port}"))
    }
}

/// A control plane that has the chart, with the example's values but for the two URLs.
pub fn install(ports: Ports) -> Result<(ControlPlane, Api)> {
    tools::ensure(tools::PORTAL)?;
    let (plane, [url, issuer]) = (ControlPlane::start()?, ports.urls());
    plane.kubectl(&["create", "namespace", NAMESPACE])?;
    plane.helm(&format!(
        "install wgnode deploy/chart -n {INSTALL} --create-namespace -f deploy/examples/portal/values.yaml
         --set portal.config.url={url},portal.config.oidc.issuer={issuer},portal.ingress.enabled=false"
    ))?;
    plane.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])?;
    let api = Api::open(&plane, plane.kubeconfig())?;
    Ok((plane, api))
}

/// With the network `vpn`, on which only the group `engineering` reaches the server.
pub struct Deployment<'a> {
    pub url: String,
    pub replicas: Vec<Daemon>,
    pub provider: Provider,
    pub pair: Pair<'a>,
    plane: &'a ControlPlane,
    _proxy: Proxy,
    _folder: TempDir,
}

impl<'a> Deployment<'a> {
    pub fn start((plane, api): &'a (ControlPlane, Api), ports: Ports) -> Result<Self> {
        let (objects, [url, issuer]) = (Objects { api, namespace: "default" }, ports.urls());
        let agent = arguments(plane, INSTALL, "daemonset/wgnode-agent")?;
        let for_the_portal = |last_octet| {
            let own = agent.iter().filter(|flag| flag.starts_with("--portal-"));
            own.map(|flag| flag.replace("$(POD_IP)", &lan_address(last_octet).to_string()))
                .collect()
        };
        let pair = Pair::with_flags(plane, objects, for_the_portal)?;
        let network = json!({"floatingAddress": FLOATING, "defaultAction": "Reject", "allowedIPs": "auto", "dns": SERVER, "persistentKeepalive": 25});
        objects.add_network("vpn", network)?;
        let selector = json!({"matchLabels": {"team-engineering": "true"}});
        let rules = json!([{"action": "Accept", "to": {"ip": SERVER}}]);
        objects.create(
            POLICY,
            "engineering",
            json!({"spec": {"wireguardRef": "vpn", "peerSelector": selector, "rules": rules}}),
        )?;

        let (folder, provider) =
            (mounted_files(plane)?, Provider::start(plane.netns(), &issuer, &url)?);
        let flags = arguments(plane, NAMESPACE, "deployment/wgnode-portal")?;
        let start = |address: Ipv4Addr| {
            let mut command = plane.netns().command("setpriv");
            command.args([
                "--reuid=65532",
                "--regid=65532",
                "--clear-groups",
                "--bounding-set=-all",
                "./wgnode",
            ]);
            command.args(flags.iter().map(|flag| {
                flag.replace("$(POD_IP)", &address.to_string()).replace("/etc/portal/", "")
            }));
            command.env("KUBECONFIG", "kubeconfig").env("NO_PROXY", "*").current_dir(&folder);
            let replica = Daemon::spawn("portal", command)?;
            replica.wait_for("ready: ", PATIENCE).map(|()| replica)
        };
        let replicas = REPLICAS.into_iter().map(start).collect::<Result<_>>()?;
        let listener =
            plane.netns().enter(|| Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, ports.portal))?))?;
        let proxy = Proxy::start(
            listener,
            plane.netns(),
            REPLICAS.map(|one| SocketAddr::from((one, 8080))).into(),
        )?;
        objects.until_ready(NETWORK, "vpn")?;
        Ok(Self { url, replicas, provider, pair, plane, _proxy: proxy, _folder: folder })
    }

    /// Someone who has not signed in.
    pub fn visitor(&self) -> Result<Visitor> {
        Visitor::new(self.plane.netns(), &self.url)
    }

    pub fn sign_in(&self, subject: &str) -> Result<Visitor> {
        let visitor = self.visitor()?;
        let end = visitor.sign_in(subject)?;
        anyhow::ensure!(end == format!("{}/", self.url), "the sign-in has ended at {end}");
        Ok(visitor)
    }
}

fn arguments(plane: &ControlPlane, namespace: &str, workload: &str) -> Result<Vec<String>> {
    let mut workload: Value = plane.get_json(&["-n", namespace, workload])?;
    Ok(serde_json::from_value(
        workload["spec"]["template"]["spec"]["containers"][0]["args"].take(),
    )?)
}

/// What a kubelet would give the pod, in a folder that its user can read.
fn mounted_files(plane: &ControlPlane) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let config = plane.get_json(&["-n", NAMESPACE, "configmap/wgnode-portal"])?;
    let token = plane.kubectl(&[
        "-n",
        NAMESPACE,
        "create",
        "token",
        "wgnode-portal",
        "--audience=wgnode-agent",
        "--duration=24h",
    ])?;
    let mut flatten = plane.kubectl_command();
    flatten.env("KUBECONFIG", plane.kubeconfig_for(NAMESPACE, "wgnode-portal")?);
    for (name, content) in [
        ("config.yaml", text(&config["data"]["config.yaml"]).to_owned()),
        ("clientSecret", format!("{CLIENT_SECRET}\n")),
        ("cookieKey", std::iter::repeat_with(fastrand::alphanumeric).take(64).collect()),
        ("agentToken", token),
        (
            "kubeconfig",
            crate::process::run(flatten.args(["config", "view", "--flatten", "--raw"]))?,
        ),
    ] {
        fs::write(folder.path().join(name), content)?;
    }
    fs::copy(paths::wgnode()?, folder.path().join("wgnode"))?;
    crate::process::run(
        std::process::Command::new("chown").args(["-R", "65532"]).arg(folder.path()),
    )?;
    fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
    Ok(folder)
}
