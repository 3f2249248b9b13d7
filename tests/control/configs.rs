//! The Secrets that hold client configs, and who can read keys.

use serde_json::{Value, json};
use wgnode_lab::cluster::Api;

use crate::site::*;

#[test]
fn configs_go_on_in_further_secrets_and_each_status_says_where() -> Outcome {
    let site = Site::new()?;
    // At 16 kB for each config, 70 of them are too many for one Secret.
    let prefixes = |count: usize| {
        (0..count)
            .map(|n| format!("10.{}.{}.0/24", 100 + n / 100, 100 + n % 100))
            .collect::<Vec<_>>()
            .join(",")
    };
    let (objects, _controller, _gateway) = site.serve(json!({"allowedIPs": prefixes(10)}))?;
    (0..70).try_for_each(|n| objects.add_peer(&format!("p{n}"), json!({})).map(drop))?;
    let peers = objects.until_all_ready(70)?;
    assert!(peers.iter().all(|peer| peer["status"]["configSecret"] == "vpn-peer-configs"));

    objects.edit(NETWORK, "vpn", json!({"allowedIPs": prefixes(1000)}))?;
    objects.until_ready(NETWORK, "vpn")?;
    objects.add_peer("last", json!({}))?;
    let peers = objects.until_all_ready(71)?;
    let secrets = ["vpn-peer-configs", "vpn-peer-configs-2"]
        .map(|name| (name, objects.secret(name).unwrap()));
    assert_eq!(secrets[0].1.len() + secrets[1].1.len(), 71);
    for peer in &peers {
        let (_, configs) =
            secrets.iter().find(|(name, _)| peer["status"]["configSecret"] == *name).unwrap();
        assert!(configs[text(&peer["metadata"]["name"])].contains(&prefixes(1000)));
    }
    assert_eq!(site.wgnode("config last")?, secrets[1].1["last"]);

    objects.delete("Secret", "vpn-peer-configs")?;
    objects.config_with("p0", &prefixes(1000))?;
    Ok(())
}

#[test]
fn an_agent_cannot_read_a_peers_private_key() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    site.connect("laptop", json!({}))?;
    let install = site.objects(INSTALL);
    install.add_network("vpn", json!({"address": "172.30.0.3"}))?;
    install.add_peer("misplaced", json!({}))?;
    let refused = install.until_reason(NETWORK, "vpn", "Invalid")?;
    assert!(text(&refused["status"]["message"]).contains("gateways can read the Secrets"));
    install.until_reason(PEER, "misplaced", "WaitingForWireguard")?;

    let agent = Api::open(&site.plane().control, &site.plane().agent_config)?;
    let everywhere = "/api/v1/secrets".to_owned();
    for path in [objects.path("Secret", "laptop-peer"), collection("Secret", "default"), everywhere]
    {
        assert_eq!(agent.request("GET", &path, &Value::Null)?.0, 403, "{path}");
    }
    let readable = Objects { api: &agent, namespace: INSTALL }.list("Secret")?;
    let [only] = &readable[..] else { panic!("it can read {} Secrets", readable.len()) };
    let seen = json!([entries(only), objects.list(PEER)?]).to_string();
    assert!(seen.contains(&objects.secret("vpn")?["privateKey"]));
    assert!(!seen.contains(&objects.secret("laptop-peer")?["privateKey"]));
    Ok(())
}
