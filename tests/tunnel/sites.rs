//! The gateway dials a site.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::client::{Client, key_pair, setting};
use wgnode_lab::manifest::{self, peer, secret};
use wgnode_lab::router::{HOST, Router};
use wgnode_lab::site::{self, ENDPOINT, SERVER, Site};
use wgnode_lab::standalone::Standalone;
use wgnode_lab::{traffic, wait};
use wgnode_tests::eventually;

use crate::{assert_says, findings};

const EXAMPLE: &str = include_str!("../../deploy/examples/site.yaml");
/// The gateway resolves a name again after 10 s.
const REFRESH: Duration = Duration::from_secs(30);

#[test]
fn a_site_is_dialled_by_its_name_and_followed_when_that_changes() -> Result<()> {
    let hosts = tempfile::NamedTempFile::new()?;
    let point_to =
        |address: &str| std::fs::write(&hosts, format!("{address} office.example.com\n"));
    point_to("198.51.100.2")?;
    let example = EXAMPLE.replace("vpn.example.com", &ENDPOINT.to_string());
    let mut site = Site::new(&(example + &peer("laptop", "")))?;
    site.wgnode.hosts_file = Some(hosts.path().into());
    let (first, second) = (site.host("first")?, site.host("second")?);
    site.wgnode.start()?;
    eventually("doctor to miss the site", || {
        Ok(findings(&site, "office", "endpoint")?.contains("does not answer"))
    })?;

    let config = site.wgnode.run("config office --site")?;
    assert!(setting(&config, "AllowedIPs").eq(["10.8.0.0/24"]) && !config.contains("DNS"));
    let (router, laptop) = (Router::listening(&first, &config)?, site.connect("laptop")?);
    // No packet is sent to the site, so only the gateway's own calls can bring this about.
    let until_dialled = |router: &Router| {
        wait::until("a handshake", REFRESH, || {
            Ok((router.client.last_handshake()? > 0).then_some(()))
        })
    };
    until_dialled(&router)?;
    assert_eq!(traffic::seen_over_tcp(laptop.host(), HOST)?.ip(), laptop.addresses()[0]);
    assert_says(&findings(&site, "office", "endpoint")?, &["ok", "198.51.100.2:51820"]);
    assert_says(&findings(&site, "office", "site")?, &["ok", "1 route"]);

    let moved = Router::listening(&second, &config)?;
    point_to("198.51.100.3")?;
    until_dialled(&moved)?;
    traffic::seen_over_tcp(laptop.host(), HOST)?;

    point_to("127.0.0.1")?;
    let refusal = || Ok(findings(&site, "", "endpoint")?.contains("loopback").then_some(()));
    wait::until("the refusal", REFRESH, refusal)?;
    assert!(!laptop.pings(HOST) && laptop.pings(SERVER[0]));
    Ok(())
}

#[test]
fn an_endpoint_that_the_install_settings_close_gets_no_packet() -> Result<()> {
    let mut site = Site::new(&(site::network("") + &peer("open", "endpoint: '192.0.2.2:500'")))?;
    site.wgnode.write("closed.yaml", &peer("closed", "endpoint: '[2001:db8::2]:501'"))?;
    site.wgnode.flags = "--closed-ranges 2001:db8::/64".to_owned();
    let open = traffic::udp(&site.server, 500, (site::GATEWAY[0], 51820))?;
    let closed = traffic::udp(&site.server, 501, (site::GATEWAY[1], 51820))?;
    site.wgnode.start()?;
    eventually("an initiation", || Ok(open.recv(&mut [0; 200])? == 148))?;
    assert!(closed.recv(&mut [0; 200]).is_err());
    assert_says(
        &findings(&site, "", "endpoint")?,
        &["broken", "closed is not dialled", "install settings"],
    );
    Ok(())
}

#[test]
fn two_gateways_join_each_other() -> Result<()> {
    let keys = [key_pair()?, key_pair()?];
    let side = |own: usize, name: &str, far: &str| {
        let fields = format!("peerCIDR: 10.{}.0.0/24, externalAddress: unused.test", 8 + own);
        let far = format!("publicKey: {}, routes: [10.{}.0.0/24], {far}", keys[1 - own].1, 9 - own);
        manifest::network(name, &fields)
            + &secret(name, &format!("privateKey: {}", keys[own].0))
            + &manifest::peer_of(name, "far", &far)
            + &manifest::peer_of(name, "laptop", "")
    };
    // A userspace device's socket is named after its network, in a folder that all namespaces share.
    let site = Site::start(&side(0, "here", ""))?;
    let far = site.host("far")?;
    let mut wgnode =
        Standalone::new(&far, &side(1, "there", &format!("endpoint: '{ENDPOINT}:51820'")))?;
    wgnode.start()?;
    let connect = |config: String, to: &str| {
        Client::connect(&site.host("laptop")?, &config.replace("unused.test", to))
    };
    let near = connect(site.wgnode.config("laptop")?, &ENDPOINT.to_string())?;
    let other = connect(wgnode.config("laptop")?, "198.51.100.2")?;
    let (to, _servers): (IpAddr, _) =
        (other.addresses()[0], traffic::Servers::start(other.host())?);
    eventually("the far laptop to connect", || Ok(other.pings("10.9.0.1")))?;
    eventually("the far laptop", || {
        Ok(traffic::seen_over_tcp(near.host(), to)?.ip() == near.addresses()[0])
    })
}
