//! `history`, against a running gateway with real clients.

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::client::{key_pair, setting};
use wgnode_lab::manifest::{key, peer, policy, secret, service};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, WHO, exchange, udp};
use wgnode_tests::{add_service, eventually, until_direct};

fn records(site: &Site, arguments: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(
        site.wgnode.json(&format!("history {arguments}"))?["records"].take(),
    )?)
}

fn events(site: &Site, arguments: &str) -> Result<String> {
    let event = |record: &Value| record["event"].as_str().unwrap().to_owned();
    Ok(records(site, arguments)?.iter().map(event).collect::<Vec<_>>().join(" "))
}

#[test]
fn a_peers_story_outlives_it_and_a_restart_and_holds_no_key() -> Result<()> {
    let ann = site::network("") + &peer("ann", "owner: ann@example.com, address: 10.8.0.2");
    let mut site = Site::start(&ann)?;
    let client = site.connect("ann")?;
    assert!(client.pings(SERVER[0]));
    assert_eq!(events(&site, "ann")?, "granted connected");
    client.host().run(&format!("wg set {} listen-port 40404", client.device()))?;
    assert!(client.pings(SERVER[0]));
    let roamed = records(&site, "ann --event roamed")?.remove(0);
    assert_eq!([&roamed["endpoint"], &roamed["owner"]], ["198.51.100.2:40404", "ann@example.com"]);

    let (config, preshared) = (site.wgnode.config("ann")?, key("preshared"));
    site.wgnode
        .reload("vpn.yaml", &(ann + &secret("ann-peer", &format!("presharedKey: {preshared}"))))?;
    assert!(events(&site, "ann")?.starts_with("granted connected roamed key-changed"));
    let printed = site.wgnode.daemon()?.output();
    site.wgnode.daemon()?.kill()?;
    let bob = peer("bob", &format!("address: 10.8.0.2, publicKey: {}", key_pair()?.1));
    site.wgnode.write("vpn.yaml", &(site::network("") + &bob))?;
    site.wgnode.start()?;
    site.wgnode.restart("")?;
    assert_eq!(events(&site, "--event granted,revoked")?, "granted revoked granted");

    let holders = |at: &str| -> Result<Vec<Value>> {
        Ok(records(&site, &format!("--source 10.8.0.2:4000 {at}"))?
            .iter()
            .map(|one| one["peer"].clone())
            .collect())
    };
    assert_eq!(holders(&format!("--at {}", roamed["time"].as_str().unwrap()))?, ["ann"]);
    assert_eq!(
        (holders("--at 0s")?, holders("")?),
        (vec![json!("bob")], vec![json!("ann"), json!("bob")])
    );
    assert!(site.wgnode.run("history ann")?.contains("it was removed, since 20"));

    let stored =
        std::fs::read_to_string(site.wgnode.state_dir().join("history/events-000001.jsonl"))?;
    assert!(printed.contains(stored.lines().next().unwrap()), "{printed}");
    let keys =
        setting(&config, "PrivateKey").chain(setting(&config, "PublicKey")).chain([&*preshared]);
    keys.for_each(|key| assert!(!stored.contains(key)));
    Ok(())
}

#[test]
fn the_flow_log_has_every_byte_on_both_paths_and_finds_the_peer_behind_a_masqueraded_port()
-> Result<()> {
    let rest = site::network("flowLog: true")
        + &service("db", "10.31.0.7")
        + &policy("all", "", "{action: Reject, to: {port: 22}}");
    let mut site = Site::start(&(rest.clone() + &peer("ann", "owner: ann@example.com")))?;
    add_service(&site, "10.31.0.7")?;
    let ann = site.connect("ann")?;
    let (busy, mut exchanges) = (udp(ann.host(), 4000, (SERVER[0], ECHO))?, 0);
    until_direct(&site, 4000, || {
        exchanges += 1;
        Ok(exchange(&busy, &[0; 72]).map(drop)?)
    })?;
    let to_service = traffic::seen_over_tcp(ann.host(), [10, 31, 0, 7].into())?;
    let over_ipv6 = traffic::seen_over_udp(&udp(ann.host(), 0, (SERVER[1], WHO))?)?;
    assert!(traffic::tcp(ann.host(), (SERVER[0], 22)).is_err());

    let behind = |site: &Site, source| {
        anyhow::Ok(json!(records(site, &format!("--source {source} --at 0s"))?))
    };
    let found = behind(&site, to_service)?;
    let fields = ["peer", "owner", "service", "destination"].map(|field| &found[0][field]);
    assert_eq!(fields, ["ann", "ann@example.com", "default/db", "10.31.0.7:80"], "{found}");
    assert_eq!(behind(&site, over_ipv6)?[0]["open"], true);

    // Open flows outlive the process, and end with their peer.
    site.wgnode.restart("")?;
    site.wgnode.reload("vpn.yaml", &rest)?;
    eventually("the flows to end", || {
        Ok(records(&site, "ann")?.iter().all(|one| one["open"].is_null()))
    })?;
    let flows = records(&site, "ann --event flow")?;
    let busy = flows.iter().find(|flow| flow["source"] == "10.8.0.2:4000").unwrap();
    assert_eq!([&busy["bytesFromPeer"], &busy["bytesToPeer"]], [100 * exchanges; 2]);
    assert_eq!(flows.len(), 3, "{flows:?}");
    assert_eq!(records(&site, "ann --event rejected")?[0]["destination"], "192.0.2.2:22");
    Ok(())
}

#[test]
fn a_history_that_cannot_be_stored_is_counted_and_delays_no_revocation() -> Result<()> {
    let network = site::network("flowLog: true");
    let site = Site::start(&(network.clone() + &peer("ann", "")))?;
    let (ann, folder) = (site.connect("ann")?, site.wgnode.state_dir().join("history"));
    assert_eq!(events(&site, "--event granted")?, "granted");
    std::fs::remove_dir_all(&folder)?;
    std::fs::write(&folder, "")?;
    assert!(ann.pings(SERVER[0]));
    site.wgnode.reload("vpn.yaml", &network)?;
    assert!(!ann.pings(SERVER[0]));
    eventually("the flow to be dropped", || {
        Ok(site.wgnode.json("status")?["gateways"][0]["history"]["droppedRecords"] == 1)
    })?;
    assert!(site.wgnode.json("doctor")?.to_string().contains("1 records could not be stored"));

    std::fs::remove_file(&folder)?;
    eventually("the waiting events", || Ok(events(&site, "--event revoked")? == "revoked"))
}
