//! A dialled site and a rule by name, across a failover.

use serde_json::json;
use wgnode_lab::cluster::lan_address;
use wgnode_lab::cluster::pair::{FLOATING, MASQUERADE, SERVER};
use wgnode_lab::dns::{Dnsmasq, dig};
use wgnode_lab::router::{PREFIX, Router};
use wgnode_lab::traffic::{self, ECHO};
use wgnode_lab::{client::Client, wait};

use crate::site::*;

#[test]
fn only_the_active_gateway_dials_a_site_and_after_a_failover_the_next() -> Outcome {
    let site = Site::new()?;
    let (pair, (host, number)) = (site.pair()?, site.host("router")?);
    pair.objects.add_network("vpn", json!({"serviceType": "ClusterIP"}))?;
    let endpoint = format!("{}:4500", lan_address(number));
    pair.objects.add_peer("office", json!({"routes": [PREFIX], "endpoint": endpoint}))?;
    pair.objects.until_ready(PEER, "office")?;
    let [holder, standby] = pair.until_ready_to_fail("vpn")?;
    host.run(&format!(
        "iptables -A INPUT -s {} -p udp --dport 4500",
        lan_address(standby.last_octet)
    ))?;
    let router = Router::listening(&host, &site.wgnode("config office --site")?)?;
    let until_dialled_by = |last_octet| {
        wait::until("the call", PATIENCE, || {
            let is_it =
                router.client.endpoint()?.starts_with(&format!("{}:", lan_address(last_octet)));
            Ok((is_it && traffic::seen_over_tcp(&router.behind, SERVER).is_ok()).then_some(()))
        })
    };
    host.run(&format!(
        "wg set {} peer {} allowed-ips 10.8.0.0/24,{SERVER}",
        router.client.device(),
        text(&pair.objects.get(NETWORK, "vpn")?["status"]["uniqueIdentifier"])
    ))?;
    host.run(&format!("ip route add {SERVER} dev {}", router.client.device()))?;
    until_dialled_by(holder.last_octet)?;
    assert!(host.run("iptables -L INPUT 1 -n -v -x")?.trim().starts_with("0 "));

    pair.plug(holder, false)?;
    until_dialled_by(standby.last_octet)?;
    // The former gateway comes back, and must not call again.
    pair.plug(holder, true)?;
    pair.until_ready_to_fail("vpn")?;
    wait::until("the former gateway to hang up", PATIENCE, || {
        Ok(holder
            .json("doctor office")?
            .to_string()
            .contains("another gateway dials it")
            .then_some(()))
    })?;
    until_dialled_by(standby.last_octet)?;
    Ok(())
}

#[test]
fn an_address_that_a_name_has_opened_stays_open_across_a_failover() -> Outcome {
    let site = Site::new()?;
    let pair = site.pair()?;
    let _upstream = Dnsmasq::start(
        &pair.server,
        SERVER,
        &format!("{SERVER} git.example.com"),
        "--local-ttl=600",
    )?;
    let example = include_str!("../../deploy/examples/names.yaml").replace(
        "externalAddress: vpn.example.com",
        &format!(
            "floatingAddress: {FLOATING}\n  masquerade: {{address: {MASQUERADE}}}\n  dns: {SERVER}"
        ),
    );
    site.plane()
        .control
        .apply(&format!("---\n{}", example.replace("port: 22", &format!("port: {ECHO}"))))?;
    pair.objects.until_ready(PEER, "laptop")?;
    pair.objects.until_reason(POLICY, "by-name", "Enforced")?;
    let [holder, standby] = pair.until_ready_to_fail("vpn")?;
    let laptop = Client::connect(&pair.office()?, &pair.objects.config("laptop")?)?;
    until_pings(&laptop, "10.8.0.1")?;
    assert!(traffic::tcp(laptop.host(), (SERVER, ECHO)).is_err());
    assert_eq!(dig(laptop.host(), "10.8.0.1", "git.example.com")?, SERVER.to_string());
    let stream = traffic::tcp(laptop.host(), (SERVER, ECHO))?;
    traffic::echo(&stream)?;
    wait::until("the standby to have it", PATIENCE, || {
        Ok((standby.json(&format!("who-can {SERVER}:{ECHO}"))?["peers"][0]["host"]
            == "git.example.com")
            .then_some(()))
    })?;

    pair.plug(holder, false)?;
    pair.until_held_by("vpn", standby)?;
    traffic::echo(&stream)?;
    traffic::echo(&traffic::tcp(laptop.host(), (SERVER, ECHO))?)?;
    assert_eq!(dig(laptop.host(), "10.8.0.1", "-x 10.8.0.1")?, "vpn.internal.");

    pair.objects.edit(NETWORK, "vpn", json!({"peerDomain": null}))?;
    let policy = pair.objects.until_reason(POLICY, "by-name", "Invalid")?;
    assert!(text(&policy["status"]["message"]).contains("a wildcard needs peerDomain"));
    Ok(())
}
