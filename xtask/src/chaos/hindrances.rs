//! What hinders wgnode in a cluster while access is taken away.

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use wgnode_lab::cluster::objects::{INSTALL, PATIENCE, PEER};
use wgnode_lab::cluster::{API_PORT, lan_address};
use wgnode_lab::{disk, wait};

use super::gateways::NODES;
use super::pairs::{Hindrance, REMOVE_PINS, VICTIM};
use super::testbed::Testbed;

const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

pub const ALL: [Hindrance<Testbed>; 7] = [
    Hindrance::new(15, "all is well", |_| Ok(()), |_| Ok(())),
    Hindrance::new(
        40,
        "the gateways' disks are full",
        |testbed| testbed.gateways.run_on_all(&disk::fill("state")),
        |testbed| testbed.gateways.run_on_all(&disk::make_room("state")),
    ),
    Hindrance::new(
        40,
        "the pins are removed",
        |testbed| testbed.gateways.run_on_all(REMOVE_PINS),
        |_| Ok(()),
    ),
    Hindrance::new(
        40,
        "no controller runs",
        |testbed| signal_controllers(testbed, Signal::SIGSTOP),
        |testbed| signal_controllers(testbed, Signal::SIGCONT),
    ),
    Hindrance::new(30, "a webhook fails the controller's writes", add_webhook, |testbed| {
        testbed.objects().api.send("DELETE", &format!("{WEBHOOKS}/failing"), &Value::Null).map(drop)
    }),
    Hindrance {
        delay: Duration::from_secs(15),
        ..Hindrance::new(2, "the agents' watches stall", stall_connections, |testbed| {
            testbed.plane.netns().run("iptables -F OUTPUT").map(drop)
        })
    },
    Hindrance::new(2, "etcd is restored", restore_etcd, |_| Ok(())),
];

fn signal_controllers(testbed: &Testbed, signal: Signal) -> Result<()> {
    testbed.controllers.iter().try_for_each(|controller| controller.signal(signal))
}

/// The webhook's port, on the control plane's loopback, is closed.
fn add_webhook(testbed: &mut Testbed) -> Result<()> {
    let user = format!("system:serviceaccount:{INSTALL}:wgnode-controller");
    let groups = ["", "discovery.k8s.io", "vpn.wireguard-operator.io"];
    let webhook = json!({
        "name": "failing.example.com",
        "clientConfig": {"url": "https://127.0.0.1:9"},
        "rules": [{"apiGroups": groups, "apiVersions": ["*"], "operations": ["*"], "resources": ["*/*"]}],
        "matchConditions": [{"name": "controller", "expression": format!("request.userInfo.username == '{user}'")}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    let objects = testbed.objects();
    objects.api.send(
        "POST",
        WEBHOOKS,
        &json!({"metadata": {"name": "failing"}, "webhooks": [webhook]}),
    )?;
    let path = objects.path(PEER, VICTIM) + "?dryRun=All";
    wait::until("the webhook to take effect", PATIENCE, || {
        let change = json!({"metadata": {"labels": {"tried": "true"}}});
        Ok((testbed.controller_api.request("PATCH", &path, &change)?.0 == 500).then_some(()))
    })
}

/// Drops what the API server sends on the agents' present connections, as a load balancer does that
/// has lost their state. New connections work.
fn stall_connections(testbed: &mut Testbed) -> Result<()> {
    let plane = testbed.plane.netns();
    for (node, last_octet) in NODES {
        let address = lan_address(last_octet);
        let listed =
            plane.run(&format!("ss -Htn state established sport = :{API_PORT} dst {address}"))?;
        let ports: Vec<_> =
            listed.lines().filter_map(|line| Some(line.trim().rsplit_once(':')?.1)).collect();
        ensure!(!ports.is_empty(), "the agent on {node} has no connection");
        for port in ports {
            plane.run(&format!("iptables -A OUTPUT -d {address} -p tcp --dport {port} -j DROP"))?;
        }
    }
    Ok(())
}

/// The victim is written to after the backup, so the agents know a version of it that is higher
/// than that of its revocation.
fn restore_etcd(testbed: &mut Testbed) -> Result<()> {
    testbed.plane.back_up_etcd()?;
    for number in 0..100 {
        let annotations = json!({"lost-write": number.to_string()});
        testbed.objects().patch(PEER, VICTIM, json!({"metadata": {"annotations": annotations}}))?;
    }
    testbed.plane.restore_etcd()?;
    testbed.restart_proxy()
}
