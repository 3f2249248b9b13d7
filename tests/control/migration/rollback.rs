//! From a gateway back to the old pod.

use wgnode_lab::process::Daemon;

use super::*;

/// Rolls back, and plays the kubelet that starts the old pod. Returns what the command said.
fn roll_back(site: &Site, old: &Old) -> Result<String> {
    let run = Daemon::spawn("rollback", site.wgnode_command("migrate office --rollback")?)?;
    run.wait_for("waiting for its pod", PATIENCE)?;
    ensure!(slices(old)? == ["office-svc-ipv4"], "the gateway was left before the pod was ready");
    let status = json!({"status": {"replicas": 1, "readyReplicas": 1}});
    old.objects.patch("Deployment", "office-dep/status", status)?;
    ensure!(run.wait(PATIENCE)?.success(), "{}", run.output());

    ensure!(
        old.objects.get("Service", "office-svc")?["spec"] == old.service["spec"],
        "the Service"
    );
    ensure!(
        old.objects.get("Deployment", "office-dep")?["spec"] == old.deployment["spec"],
        "the pod"
    );
    ensure!(slices(old)?.is_empty(), "our slice is still there");
    Ok(run.output())
}

#[test]
fn a_rollback_restores_the_pod_and_the_selector_and_the_network_can_move_again() -> Outcome {
    let site = Site::new()?;
    let (_gateway, old, _controller) = (site.gateway("one")?, office(&site)?, site.controller()?);
    assert!(site.wgnode("migrate office --rollback")?.contains("nothing to do"));
    site.wgnode("migrate office")?;
    let client = site.client_of(old.objects, "office", &old.configs["ann"])?;
    assert!(client.pings(SERVER));
    let before = everything(old.objects)?;
    site.wgnode("migrate office --rollback --dry-run")?;
    assert_eq!(everything(old.objects)?, before);

    assert!(!roll_back(&site, &old)?.contains("warning"));
    until_silent(&client, SERVER)?;
    let network = old.objects.get(NETWORK, "office")?;
    assert!(condition(&network, "Managed")["status"] == "False" && !holds(&network, "Ready"));
    let rolled_back = everything(old.objects)?;
    site.wgnode("migrate office --rollback")?;
    assert_eq!(everything(old.objects)?, rolled_back);

    old.add_endpoints()?;
    site.wgnode("migrate office")?;
    check_migrated(&site, &old)?;
    Ok(())
}

#[test]
fn a_rollback_needs_no_controller_and_names_the_peers_that_the_old_pod_has_wrong() -> Outcome {
    let site = Site::new()?;
    let (_gateway, old, controller) = (site.gateway("one")?, office(&site)?, site.controller()?);
    site.wgnode("migrate office")?;
    old.objects.delete(PEER, "bob")?;
    old.objects.add_peer("new", json!({"wireguardRef": "office"}))?;
    old.objects.until_ready(PEER, "new")?;
    let client = site.client_of(old.objects, "office", &old.configs["ann"])?;
    assert!(client.pings(SERVER));
    controller.kill()?;

    let said = roll_back(&site, &old)?;
    assert!(
        said.contains("admits the revoked keys of bob\n") && said.contains("does not know new\n"),
        "{said}"
    );
    until_silent(&client, SERVER)?;
    Ok(())
}
