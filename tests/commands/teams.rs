//! What `who-can`, `trace`, `doctor` and `plan` say of policies, on the example that is shipped.

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::client::{Client, setting};
use wgnode_lab::manifest::service;
use wgnode_lab::site::{ENDPOINT, Site};
use wgnode_lab::traffic;

const EXAMPLE: &str = include_str!("../../deploy/examples/teams.yaml");

#[test]
fn the_commands_name_who_may_reach_what_and_by_which_policy() -> Result<()> {
    let example = EXAMPLE.replace("vpn.example.com", &ENDPOINT.to_string());
    let mut site = Site::new(&example)?;
    site.wgnode.write(
        "services.yaml",
        &(service("postgres", "10.96.0.7") + &service("grafana", "10.96.0.8")),
    )?;
    site.wgnode.start()?;
    let wgnode = &site.wgnode;
    let who_can = |to: &str| -> Result<String> {
        let peers: Vec<Value> =
            serde_json::from_value(wgnode.json(&format!("who-can {to}"))?["peers"].take())?;
        let text = |one: &Value| {
            format!("{} by {}", one["peer"], one["policy"]).replace('"', "").replace("default/", "")
        };
        Ok(peers.iter().map(text).collect::<Vec<_>>().join(", "))
    };
    assert_eq!(who_can("10.96.0.7:5432")?, "dana-laptop by data, olli-laptop by operations");
    assert_eq!(who_can("10.20.5.1:22")?, "olli-laptop by operations");
    assert_eq!(who_can("10.20.9.1:22")?, "");
    assert_eq!(who_can("169.254.169.254:80")?, "");
    let printer = setting(&wgnode.config("printer")?, "Address").next().unwrap().to_owned();
    assert_eq!(who_can(&format!("{printer}:631"))?.matches("by everyone").count(), 3);
    assert!(wgnode.run("who-can 10.20.5.1:22")?.contains("olli@example.com"));

    let trace = wgnode.json("trace olli-laptop 10.20.9.1:22")?;
    assert_eq!([&trace["verdict"], &trace["policy"]], ["rejected", "everyone"]);
    // The automatic config leaves that address out, which a client can undo.
    let config = wgnode.config("olli-laptop")?;
    let olli =
        Client::connect(&site.host("olli")?, &config.replace("IPs = ", "IPs = 10.20.9.1, "))?;
    assert!(traffic::tcp(olli.host(), ([10, 20, 9, 1], 22)).is_err());
    let findings = wgnode.json("doctor olli-laptop")?.to_string();
    assert!(
        findings.contains("rejected by WireguardPolicy default/everyone spec.rules[2]"),
        "{findings}"
    );

    let moved = example.replace("labels: {team: data}", "labels: {team: web}");
    std::fs::write(wgnode.manifests().with_file_name("next.yaml"), moved)?;
    let plan = "plan -f next.yaml -f manifests/services.yaml";
    let expected = json!([{
        "peers": ["default/dana-laptop"],
        "gains": ["TCP 22, 443 to 10.20.1.0/24"],
        "loses": ["TCP 5432 to 10.96.0.7 (Service default/postgres)"],
    }]);
    assert_eq!(wgnode.json(plan)?["access"], expected);
    assert!(wgnode.run(plan)?.contains("access of default/dana-laptop\n    gains TCP 22, 443"));

    wgnode.reload("vpn.yaml", &example.replace("10.20.9.0/24", "10.20.9.0/33"))?;
    assert!(
        wgnode.json("doctor")?.to_string().contains("WireguardPolicy default/everyone is invalid")
    );
    assert_eq!(who_can("10.20.9.1:22")?, "");
    Ok(())
}
