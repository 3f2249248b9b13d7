//! What the portal refuses, whatever a page sends it.

use std::thread;

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::client::{Client, key_pair};
use wgnode_lab::cluster::objects::{BLOCK, PATIENCE, PEER, text};
use wgnode_lab::cluster::pair::SERVER;
use wgnode_lab::portal::{Deployment, Visitor, install};
use wgnode_lab::{process, wait};

use crate::{PORTS, until_served};

fn new_device() -> Value {
    json!({"network": "default/vpn", "name": "Phone", "publicKey": key_pair().unwrap().1})
}

fn status(visitor: &Visitor, path: &str, body: Value) -> u16 {
    visitor.request(path, &body).unwrap().0
}

fn name_of(id: &str) -> &str {
    id.trim_start_matches("default/")
}

#[test]
fn nobody_reaches_anothers_device_or_picks_their_own_fields_or_passes_their_limit() -> Result<()> {
    let cluster = install(PORTS)?;
    let portal = Deployment::start(&cluster, PORTS)?;
    let (developer, objects) = (portal.sign_in("developer")?, portal.pair.objects);
    let (id, _) = developer.enrol("Laptop")?;
    let (own, before) =
        (format!("/api/devices/{id}"), objects.get(PEER, name_of(&id))?["spec"].take());

    // The same address at another account is another person.
    portal.provider.set_claim("contractor", "email", json!("developer@example.com"))?;
    let (other, nobody) = (portal.sign_in("contractor")?, portal.visitor()?);
    assert_eq!(other.get("/api/me")?["devices"], json!([]));
    for (end, body) in [
        ("", Value::Null),
        ("/config", Value::Null),
        ("/rename", json!({"name": "Mine"})),
        ("/replace", json!({"publicKey": key_pair()?.1})),
        ("/delivered", json!({"checksum": ""})),
        ("/remove", json!({})),
    ] {
        let path = format!("{own}{end}");
        assert_eq!(
            [&other, &nobody].map(|visitor| status(visitor, &path, body.clone())),
            [404, 401],
            "{path}"
        );
    }
    for (path, body) in [
        ("overview".to_owned(), Value::Null),
        ("traffic".to_owned(), Value::Null),
        ("devices".to_owned(), Value::Null),
        (format!("devices/{id}"), Value::Null),
        (format!("devices/{id}/revoke"), json!({})),
        (format!("devices/{id}/remove"), json!({})),
        ("people/revoke".to_owned(), json!({"owner": "admin@example.com"})),
        ("people/unblock".to_owned(), json!({"owner": "admin@example.com"})),
    ] {
        assert_eq!(status(&other, &format!("/api/admin/{path}"), body), 403, "{path}");
    }
    assert_eq!(status(&portal.sign_in("visitor")?, "/api/devices", new_device()), 403);
    for (field, value, refusal) in [
        ("labels", json!({"team-engineering": "true"}), 422),
        ("address", json!("10.8.0.99"), 422),
        ("routes", json!(["10.0.0.0/8"]), 422),
        ("network", json!("other/vpn"), 403),
        ("publicKey", json!("no key"), 422),
        ("publicKey", before["publicKey"].clone(), 409),
        ("name", json!("x".repeat(5000)), 413),
    ] {
        let mut device = new_device();
        device[field] = value;
        assert_eq!(status(&other, "/api/devices", device), refusal, "{field}");
    }
    for origin in ["http://127.0.0.1:8001", "null", ""] {
        assert_eq!(developer.request_from(origin, &format!("{own}/remove"), &json!({}))?.0, 403);
    }
    assert_eq!(objects.get(PEER, name_of(&id))?["spec"], before);

    // A code that another browser has asked for signs nobody in.
    let choice = nobody.follow(&format!("{}/auth/login", portal.url))?;
    assert!(choice.contains("/interaction/"));
    assert!(
        nobody
            .follow(&format!("{}/auth/callback?code=x&state=y", portal.url))?
            .ends_with("/?error=expired")
    );
    let head = process::run(nobody.curl().args(["--head", &portal.url]))?;
    assert!(
        head.contains("content-security-policy: default-src 'none'; script-src 'self';"),
        "{head}"
    );

    let mut answers = thread::scope(|scope| {
        [(); 12]
            .map(|()| scope.spawn(|| status(&developer, "/api/devices", new_device())))
            .map(|one| one.join().unwrap())
    });
    answers.sort();
    assert_eq!((&answers[..3], objects.list(PEER)?.len()), (&[200, 200, 409][..], 3));
    assert!(
        (0..200).any(|_| status(&developer, &format!("{own}/rename"), json!({"name": ""})) == 429)
    );

    // An enrolment that no gateway confirms leaves nothing behind.
    portal.pair.controller.kill()?;
    assert_eq!((status(&other, "/api/devices", new_device()), objects.list(PEER)?.len()), (503, 3));
    let logs: String = portal.replicas.iter().map(|replica| replica.output()).collect();
    assert!(
        logs.contains("developer@example.com has added default/p-") && !logs.contains("the-secret")
    );
    Ok(())
}

#[test]
fn a_revoked_device_stays_so_and_a_blocked_person_stays_out_until_the_block_is_lifted() -> Result<()>
{
    let cluster = install(PORTS)?;
    let portal = Deployment::start(&cluster, PORTS)?;
    let (developer, admin, objects) =
        (portal.sign_in("developer")?, portal.sign_in("admin")?, portal.pair.objects);
    let wgnode = |line: &str| process::run(&mut cluster.0.wgnode(line)?);
    let connect = |config: &str| {
        let client = Client::connect(&portal.pair.office()?, config)?;
        until_served(&client, true).map(|()| client)
    };
    let ((lost, config), (kept, other_config)) =
        (developer.enrol("Lost")?, developer.enrol("Kept")?);
    let (lost_client, kept_client) = (connect(&config)?, connect(&other_config)?);
    assert_eq!(status(&admin, &format!("/api/admin/devices/{lost}/remove"), json!({})), 409);
    assert!(
        admin.send(&format!("/api/admin/devices/{lost}/revoke"), &json!({}))?["unconfirmed"]
            .is_null()
    );
    assert!(!lost_client.pings(SERVER) && kept_client.pings(SERVER));
    let revoked = objects.get(PEER, name_of(&lost))?["spec"].take();
    let developer = portal.sign_in("developer")?;
    for (end, body) in [("remove", json!({})), ("replace", json!({"publicKey": key_pair()?.1}))] {
        assert_eq!(status(&developer, &format!("/api/devices/{lost}/{end}"), body), 403);
    }
    assert_eq!(objects.get(PEER, name_of(&lost))?["spec"], revoked);

    // The portal revokes what `wgnode peer` has made too, and says what it must leave to GitOps.
    wgnode("peer add tablet --owner Developer@example.com")?;
    objects.add_peer("workstation", json!({"owner": "developer@example.com"}))?;
    objects.until_ready(PEER, "workstation")?;
    assert_eq!(status(&admin, "/api/admin/devices/default/workstation/revoke", json!({})), 403);
    assert_eq!(
        status(&admin, "/api/admin/people/revoke", json!({"owner": "Admin@example.com"})),
        409
    );
    let person = json!({"owner": "developer@example.com"});
    let outcome = admin.send("/api/admin/people/revoke", &person)?;
    assert_eq!(
        (outcome["revoked"].as_array().map(Vec::len), &outcome["left"]),
        (Some(3), &json!(["default/workstation"]))
    );
    assert!(!kept_client.pings(SERVER));
    assert_eq!(status(&developer, "/api/devices", new_device()), 403);
    portal.provider.set_claim("developer", "email", json!("renamed@example.com"))?;
    assert_eq!(status(&portal.sign_in("developer")?, "/api/devices", new_device()), 403);

    admin.send("/api/admin/people/unblock", &person)?;
    admin.send(&format!("/api/admin/devices/{kept}/remove"), &json!({}))?;
    let (third, config) = developer.enrol("Third")?;
    let client = connect(&config)?;
    let records =
        portal.pair.gateways[0].json(&format!("history {kept} --event changed"))?["records"].take();
    let change = |record: &Value| {
        format!(
            "{} by {}",
            text(&record["reason"]),
            text(&record["actor"]).trim_end_matches("@example.com")
        )
    };
    let changes: Vec<String> = records
        .as_array()
        .into_iter()
        .flatten()
        .map(change)
        .filter(|one| !one.starts_with("renewed"))
        .collect();
    let by_admin = ["revoked with its owner", "its owner's block was lifted", "removed"]
        .map(|what| format!("{what} by portal:admin"));
    assert_eq!(
        (&*changes[0], &changes[1..4]),
        ("added as Kept by portal:developer", &by_admin[..])
    );

    // A block that is applied by hand ends the devices too, and so does the command's.
    objects.create(BLOCK, "by-hand", json!({"spec": person}))?;
    until_served(&client, false)?;
    assert_eq!(objects.get(PEER, name_of(&third))?["spec"]["disabled"], true);
    let contractor = portal.sign_in("contractor")?;
    wgnode("peer revoke --owner contractor@example.com")?;
    assert_eq!(status(&contractor, "/api/devices", new_device()), 403);
    wgnode("peer revoke --owner admin@example.com")?;
    wait::until("the end of the administrator's rights", PATIENCE, || {
        Ok((status(&admin, "/api/admin/overview", Value::Null) == 403).then_some(()))
    })
}
