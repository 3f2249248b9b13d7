//! `wgnode import`, beside wireguard-tools' own reading of the same file.

use std::collections::BTreeSet;

use anyhow::Result;
use wgnode_lab::client::{Client, key_pair};
use wgnode_lab::manifest::key;
use wgnode_lab::netns::Netns;
use wgnode_lab::process;
use wgnode_lab::site::{ENDPOINT, SERVER, Site};
use wgnode_lab::traffic;
use wgnode_tests::eventually;

use crate::{assert_says, findings};

/// The keys, the port and the allowed IPs that a device has.
fn settings(host: &Netns, device: &str) -> Result<BTreeSet<Vec<String>>> {
    let mut lines = BTreeSet::new();
    for what in ["public-key", "listen-port", "preshared-keys", "allowed-ips"] {
        for line in host.run(&format!("wg show {device} {what}"))?.lines() {
            lines.insert(
                line.split_whitespace()
                    .map(str::to_owned)
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .collect(),
            );
        }
    }
    Ok(lines)
}

#[test]
fn an_imported_server_is_what_wg_makes_of_the_file_and_its_client_changes_nothing() -> Result<()> {
    let ((server, server_public), (laptop, laptop_public)) = (key_pair()?, key_pair()?);
    let [old, preshared, twice, last] = [1, 2, 3, 4].map(key);
    let file = format!(
        "[interface] # the server\nPrivateKey = {old}\nprivatekey={server}\nLISTENPORT = 4 1194\n\
         Address = 10.66.0.254/24\nPostUp = touch ran; iptables -t nat -A POSTROUTING -j MASQUERADE\n\n\
         ### Client laptop\n[Peer]\n  PublicKey\t= {laptop_public}\nPresharedKey = {preshared} # secret\n\
         AllowedIPs = 10.66.0.1/32\nallowedips = 172.16.0.9/24 , 172.17.0.0/24\n\
         [ PEER ]\nPublicKey = {twice}\nPresharedKey = {old}\nAllowedIPs = 10.66.0.2\n\
         [Peer]\nPublicKey = {twice}\nAllowedIPs = 10.66.0.3\nPersistentKeepalive = off\n\
         [Peer]\nAllowedIPs = 10.66.0.4/32,172.17.0.0/24\nPublicKey = {last}"
    )
    .replace('\n', "\r\n");
    let mut site = Site::new("")?;
    let former = Client::connect(
        &site.gateway,
        &format!("[Interface]\nPrivateKey = {server}\nAddress = 10.66.0.254/24"),
    )?;
    former.configure(&format!("{file}\n"))?;
    let expected = settings(&site.gateway, former.device())?;
    let client = format!(
        "[Interface]\nPrivateKey = {laptop}\nAddress = 10.66.0.1\n[Peer]\nPublicKey = {server_public}\n\
         PresharedKey = {preshared}\nAllowedIPs = 0.0.0.0/0\nEndpoint = {ENDPOINT}:41194\n"
    );
    let client = Client::connect(&site.host("laptop")?, &client)?;
    eventually("the former server", || Ok(client.pings("10.66.0.254")))?;

    let manifests =
        process::run_with_input(&mut site.wgnode.command("import - --name office"), &file)?;
    assert!(!site.wgnode.manifests().with_file_name("ran").exists());
    site.wgnode.write("vpn.yaml", &wgnode_lab::manifest::network("other", ""))?;
    site.wgnode.start()?;
    site.wgnode.reload("vpn.yaml", &manifests)?;
    assert_says(&findings(&site, "", "import")?, &["broken", former.device()]);

    drop(former);
    // The client notices the new server when it next makes a handshake, after 15 s without an answer.
    wgnode_lab::wait::until("the gateway", std::time::Duration::from_secs(40), || {
        Ok(client.pings("10.66.0.254").then_some(()))
    })?;
    assert_eq!(settings(&site.gateway, &site.wgnode.device()?.0)?, expected);
    traffic::seen_over_tcp(client.host(), SERVER[0])?;
    assert_eq!(findings(&site, "laptop", "import")?, "");
    Ok(())
}
