//! A person and an administrator, in Chromium.

use anyhow::{Context, Result};
use serde_json::json;
use wgnode_lab::client::{Client, key_pair, setting};
use wgnode_lab::cluster::objects::{PEER, POLICY, text};
use wgnode_lab::cluster::pair::SERVER;
use wgnode_lab::portal::{Browser, Deployment, install};
use wgnode_lab::traffic::Probe;

use crate::{PORTS, qr, until_served};

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";
const ESCAPE: &str = "\u{e00c}";

fn sign_in(browser: &Browser, subject: &str) -> Result<()> {
    browser.click("Sign in")?;
    browser.click(&format!("{subject}@example.com"))
}

fn change_to(browser: &Browser, subject: &str) -> Result<()> {
    browser.click("Sign out")?;
    sign_in(browser, subject)?;
    browser.until_text("Your devices")
}

fn download(browser: &Browser) -> Result<String> {
    browser.click("Download the config")?;
    browser.take_download("vpn.conf")
}

#[test]
fn a_person_enrols_connects_and_is_renewed_until_an_administrator_revokes_them() -> Result<()> {
    let cluster = install(PORTS)?;
    let (portal, browser) =
        (Deployment::start(&cluster, PORTS)?, Browser::start(cluster.0.netns())?);
    let (objects, connect) =
        (portal.pair.objects, |config: &str| Client::connect(&portal.pair.office()?, config));
    browser.open(&portal.url)?;
    browser.until_text("Connect to the VPN")?;
    browser.check_layout("sign-in")?;
    qr::check_every_version(&browser)?;
    sign_in(&browser, "visitor")?;
    browser.until_text("You have no access")?;
    browser.check_layout("no-access")?;
    change_to(&browser, "developer")?;
    browser.until_text("No devices yet")?;
    browser.check_layout("empty")?;

    // Three clicks, from nothing to a file.
    browser.click("Add a device")?;
    browser.check_layout("add")?;
    browser.click("Add")?;
    let config = download(&browser)?;
    assert_eq!(qr::scan(&browser)?, config);
    browser.until_text("Waiting for the device to connect")?;
    browser.check_layout("setup")?;
    let client = connect(&config)?;
    until_served(&client, true)?;
    browser.until_text("Linux computer has connected")?;
    let requests = browser.log("performance")?.concat();
    let [peer] = &objects.list(PEER)?[..] else { anyhow::bail!("expected one peer") };
    let (name, private_key) =
        (text(&peer["metadata"]["name"]), setting(&config, "PrivateKey").next().context("no key")?);
    assert!(requests.contains(text(&peer["spec"]["publicKey"])) && !requests.contains(private_key));
    browser.press(ESCAPE)?;
    browser.until_text(&format!("all traffic to {SERVER}"))?;

    // By keyboard alone. The name stays text.
    browser.run("document.querySelector('[aria-label=\"Add a device\"]').focus()", &[])?;
    browser.press(&format!("{TAB}{ENTER}{MARKUP}{ENTER}"))?;
    browser.until_text(&format!("{MARKUP}\nConnected"))?;
    browser.click(&format!("Rename {MARKUP}"))?;
    browser.press(&format!("Laptop{ENTER}"))?;
    browser.until_text("Laptop\nConnected")?;

    // The device expires, and a sign-in renews it with its old config.
    objects.edit(PEER, name, json!({"expiresAt": "2020-01-01T00:00:00Z"}))?;
    until_served(&client, false)?;
    browser.until_text("to renew it")?;
    browser.until_text("Last seen\njust now")?;
    browser.check_layout("expired")?;
    browser.click("Sign in again")?;
    browser.click("developer@example.com")?;
    browser.until_text("in 30 days")?;
    until_served(&client, true)?;

    // A new group gives a label, whose policy changes the split tunnel.
    portal.provider.set_claim("developer", "groups", json!(["staff"]))?;
    change_to(&browser, "developer")?;
    until_served(&client, false)?;
    objects.edit(
        POLICY,
        "engineering",
        json!({"rules": [{"action": "Accept", "to": {"ip": "192.0.2.0/24"}}]}),
    )?;
    portal.provider.set_claim("developer", "groups", json!(["staff", "engineering"]))?;
    change_to(&browser, "developer")?;
    browser.until_text("needs a new config")?;
    browser.check_layout("changed")?;
    browser.click("Edit by hand Laptop")?;
    browser.until_text("192.0.2.0/24\nEndpoint")?;
    browser.check_layout("by-hand")?;
    browser.click("Cancel")?;
    browser.click("Get the new config Laptop")?;
    browser.check_layout("replace")?;
    browser.click("Make a new config")?;
    let replaced = connect(&download(&browser)?)?;
    until_served(&replaced, true)?;
    assert!(!client.pings(SERVER));
    browser.click("Done")?;
    objects.until_condition(PEER, name, "ConfigChanged", false)?;
    browser.click("Add a device")?;
    browser.type_into("System", "iOS")?;
    browser.click("Add")?;
    browser.until_text("Set up iPhone")?;
    browser.check_layout("setup-phone")?;
    browser.click("Done")?;
    browser.until_text("2 of 3 devices")?;
    browser.check_layout("devices")?;
    browser.click("Remove iPhone")?;
    browser.click("Remove")?;
    browser.until_text("1 of 3 devices")?;

    for number in 0..30 {
        objects.add_peer(&format!("site-{number:02}"), json!({"publicKey": key_pair()?.1}))?;
    }
    let traffic = Probe::start(replaced.host(), SERVER)?;
    change_to(&browser, "admin")?;
    browser.click("Overview")?;
    browser.until_text("31, 1 connected")?;
    browser.until_text("b/s\nUpload")?;
    assert!(!text(&browser.run("return document.body.innerText", &[])?).contains("Download 0 b/s"));
    browser.check_layout("overview")?;
    browser.click("All devices")?;
    browser.until_text("31 devices, page 1 of 2")?;
    browser.check_layout("all-devices")?;
    browser.click("Next")?;
    browser.click("site-29")?;
    browser.until_text("The portal does not manage this device")?;
    browser.click("All devices")?;
    browser.type_into("Search", "DEVELOPER")?;
    browser.until_text("1 device")?;
    browser.click("Laptop")?;
    for shown in [
        "handshake\tOK",
        "renamed to Laptop\tportal:developer@example.com",
        "its key was replaced",
        "Upload",
    ] {
        browser.until_text(shown)?;
    }
    browser.check_layout("device")?;
    traffic.finish()?;
    browser.click("Revoke its owner")?;
    browser.check_layout("revoke")?;
    browser.click("Revoke and block")?;
    browser.until_text("1 device revoked. The gateways have applied it.")?;
    assert!(!replaced.pings(SERVER));
    browser.click("Overview")?;
    browser.until_text("developer@example.com\tportal:admin@example.com")?;
    browser.check_layout("blocked-people")?;

    change_to(&browser, "developer")?;
    browser.until_text("An administrator has revoked your access")?;
    browser.check_layout("blocked")?;
    assert!(!replaced.pings(SERVER));
    // The only errors are the answers to a page that nobody is signed in to.
    let mut errors = browser.log("browser")?;
    errors.retain(|error| !error.contains("status of 401") && !error.contains(":9000/favicon.ico"));
    assert_eq!(errors, [""; 0]);

    portal.provider.set_claim("visitor", "email_verified", json!(false))?;
    browser.click("Sign out")?;
    sign_in(&browser, "visitor")?;
    browser.until_text("no verified email address")?;
    browser.check_layout("refused")
}
