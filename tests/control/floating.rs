//! Which floating addresses a network gets, and how long a node keeps them.

use serde_json::json;
use wgnode_lab::client::setting;
use wgnode_lab::cluster::pair::FLOATING;
use wgnode_lab::wait;

use crate::site::*;

#[test]
fn an_address_must_be_allowed_free_and_on_the_link_and_goes_with_its_network() -> Outcome {
    let site = Site::new()?;
    let pair = site.pair()?;
    let objects = pair.objects;
    objects.add_network("vpn", json!({"floatingAddress": FLOATING, "agentListenPort": 4500}))?;
    pair.connect("vpn", "laptop")?;
    assert!(setting(&objects.config("laptop")?, "Endpoint").eq([format!("{FLOATING}:4500")]));

    site.plane().control.register("three", 103, false)?;
    objects.add_network("lab", json!({}))?;
    for (address, cause) in [
        ("172.30.0.50", "outside what the install settings allow"),
        (FLOATING, "an address of Wireguard default/vpn"),
        ("172.30.0.103", "a node's address"),
        ("fd00:30::23", "a router that this node uses"),
    ] {
        objects.edit(NETWORK, "lab", json!({"floatingAddress": address}))?;
        objects.until(NETWORK, "lab", |lab| {
            lab["status"]["status"] == "error" && text(&lab["status"]["message"]).contains(cause)
        })?;
    }

    let [holder, _] = pair.until_ready_to_fail("vpn")?;
    objects.delete(NETWORK, "vpn")?;
    wait::until("the address and the Lease to go", PATIENCE, || {
        Ok((!holder.has_address(FLOATING)? && pair.lease("vpn").is_err()).then_some(()))
    })?;
    Ok(())
}

#[test]
fn an_upgrade_lengthens_an_addresss_life_and_the_next_agent_goes_on_renewing_it() -> Outcome {
    let site = Site::new()?;
    let mut pair = site.pair()?;
    pair.objects.add_network("vpn", json!({"floatingAddress": FLOATING}))?;
    pair.objects.until_ready(NETWORK, "vpn")?;
    let (name, lease) = (pair.until_ready_to_fail("vpn")?[0].name, pair.lease("vpn")?);
    let holder = pair.gateways.iter_mut().find(|gateway| gateway.name == name).unwrap();
    let host = holder.host().clone();
    let seconds_left = || {
        let shown: serde_json::Value =
            serde_json::from_str(&host.run(&format!("ip -j address show to {FLOATING}"))?)?;
        anyhow::Ok(
            shown[0]["addr_info"]
                .as_array()
                .into_iter()
                .flatten()
                .find_map(|one| one["valid_life_time"].as_u64()),
        )
    };
    assert!(matches!(seconds_left()?, Some(1..=7)));
    holder.agent.terminate()?;
    assert!(matches!(seconds_left()?, Some(100..=120)));
    std::thread::sleep(std::time::Duration::from_secs(2));
    holder.restart_with(&[])?;
    wait::until("a renewal", PATIENCE, || Ok(seconds_left()?.filter(|left| *left <= 7)))?;
    pair.until_ready_to_fail("vpn")?;
    assert_eq!(pair.lease("vpn")?, lease);
    Ok(())
}
