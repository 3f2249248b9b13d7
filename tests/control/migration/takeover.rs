//! Moving a network from wireguard-operator's pod to a gateway.

use wgnode_lab::process::Daemon;

use super::*;

#[test]
fn two_networks_move_one_at_a_time_and_keep_all_that_their_clients_know() -> Outcome {
    let site = Site::new()?;
    let (_gateway, office) = (site.gateway("one")?, office(&site)?);
    let spec = json!({"peerCIDR": "10.8.0.0/24", "serviceType": "NodePort"});
    let lab = Old::create(site.objects("other"), "lab", spec, &["cat"])?;
    let (audit, _controller) = (site.audit(), site.controller()?);
    for old in [&office, &lab] {
        let network =
            old.objects.until(NETWORK, old.name, |n| !condition(n, "Managed").is_null())?;
        assert!(
            text(&condition(&network, "Managed")["message"]).contains("run: wgnode migrate -n")
        );
        assert_eq!(network["status"]["message"], "VPN is active!");
    }
    let written = writes_after_a_pause(&audit)?;
    assert!(
        written.iter().all(|r| ["wireguards/status", "events"].contains(&&*r.resource)),
        "{written:?}"
    );

    let before = [everything(office.objects)?, everything(lab.objects)?];
    let said = site.wgnode("migrate office --dry-run")?;
    assert!(said.contains("can be migrated") && !said.contains("warning"), "{said}");
    assert_eq!(everything(office.objects)?, before[0]);

    site.wgnode("migrate office")?;
    check_migrated(&site, &office)?;
    assert_eq!(everything(lab.objects)?, before[1]);
    site.wgnode("migrate -n other lab")?;
    check_migrated(&site, &lab)?;

    let migrated = everything(office.objects)?;
    assert!(site.wgnode("migrate office")?.contains("nothing to do"));
    assert_eq!(everything(office.objects)?, migrated);
    Ok(())
}

#[test]
fn the_old_pod_serves_until_a_gateway_is_ready_and_never_again() -> Outcome {
    let site = Site::new()?;
    let old = office(&site)?;
    // With a timeout of 0, the command looks once.
    let refusal = || site.wgnode("migrate office --timeout 0").unwrap_err().to_string();
    assert!(refusal().contains("is wgnode installed?"));
    let _controller = site.controller()?;
    old.objects.until_reason(NETWORK, "office", "NoGateway")?;
    let said = refusal();
    assert!(
        said.contains("the old pod still serves") && said.contains("there is no gateway"),
        "{said}"
    );
    assert_eq!(old.objects.get("Service", "office-svc")?, old.service);
    assert_eq!(old.objects.get("Deployment", "office-dep")?, old.deployment);
    assert_eq!(slices(&old)?, ["office-svc-x7k2p"]);

    let _gateway = site.gateway("one")?;
    site.wgnode("migrate office")?;
    check_migrated(&site, &old)?;

    // The network stays wgnode's and follows its Secrets, even if the old Deployment is created again.
    let labels = &old.deployment["metadata"]["labels"];
    let again = json!({"metadata": {"labels": labels}, "spec": old.deployment["spec"]});
    old.objects.create("Deployment", "office-dep", again)?;

    let (private, public) = key_pair()?;
    old.objects.put_secret("ann-peer", json!({"privateKey": private}))?;
    old.objects.until(PEER, "ann", |peer| peer["spec"]["publicKey"] == public && is_ready(peer))?;
    assert!(site.client_of(old.objects, "office", &old.objects.config("ann")?)?.pings(SERVER));
    Ok(())
}

#[test]
fn a_migration_that_is_killed_after_each_of_its_writes_is_finished_by_the_next() -> Outcome {
    let site = Site::new()?;
    let (_gateway, old, _controller) = (site.gateway("one")?, office(&site)?, site.controller()?);
    let control = &site.plane().control;
    let tap = Tap::open(control, control.kubeconfig())?;
    let mut kills = 0;
    // A rerun repeats some writes that change nothing. When a run has made no progress, the next one
    // is allowed one more write.
    let mut allowed = 1;
    loop {
        let before = everything(old.objects)?;
        tap.allow_writes(allowed);
        let mut command = wgnode(control.netns(), tap.kubeconfig())?;
        command.args(["migrate", "office"]);
        let run = Daemon::spawn("migrate", command)?;
        let has_ended = || run.output().contains("wgnode serves");
        run.wait_until("a write too many", PATIENCE, || {
            Ok((tap.has_held_back() || has_ended()).then_some(()))
        })?;
        if has_ended() {
            break;
        }
        run.kill()?;
        kills += 1;
        allowed = if everything(old.objects)? == before { allowed + 1 } else { 1 };
    }
    assert!(kills >= 7, "{kills}");
    check_migrated(&site, &old)?;
    Ok(())
}
