//! Moving a network from a gateway back to wireguard-operator's pod.

use wgnode_lab::process::Daemon;

use super::*;

/// Runs a rollback, marks the old pod ready as a kubelet would, and returns the command's output.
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
fn a_rollback_restores_the_old_pod_with_or_without_a_controller_and_can_be_undone() -> Outcome {
    let site = Site::new()?;
    let (_gateway, old, controller) = (site.gateway("one")?, office(&site)?, site.controller()?);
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

    old.objects.delete(PEER, "bob")?;
    let client = site.client_of(old.objects, "office", &old.configs["ann"])?;
    assert!(client.pings(SERVER));
    controller.kill()?;
    let said = roll_back(&site, &old)?;
    assert!(said.contains("admits the revoked keys of bob\n"), "{said}");
    until_silent(&client, SERVER)?;
    Ok(())
}
