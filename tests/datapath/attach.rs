//! wgnode shares the node's devices with other tools, and restores what they remove.

use anyhow::Result;
use aya::programs::{SchedClassifier, TcAttachType};
use wgnode_lab::site::SERVER;
use wgnode_tests::programs::Programs;

use crate::{eventually, site_with_alice};

#[test]
fn what_someone_removes_is_put_back() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let (gateway, (device, _)) = (&site.gateway, site.wgnode.device()?);
    let has_tcx = wgnode_tests::has_tcx()?;
    let has_filter = || {
        Ok::<_, anyhow::Error>(
            gateway.run("tc filter show dev lan egress")?.contains("wgn_to_ether"),
        )
    };
    assert_eq!(has_filter()?, !has_tcx, "clsact is for kernels without tcx");
    assert!(alice.pings(SERVER[0]));

    if has_tcx {
        let links = std::fs::read_dir(site.wgnode.bpf_dir().join("links"))?;
        links.into_iter().try_for_each(|link| std::fs::remove_file(link?.path()))?;
    } else {
        gateway.run("tc qdisc del dev lan clsact")?;
    }
    gateway.run(&format!("ip route del 10.8.0.0/24 dev {device}"))?;
    gateway.run(&format!("ip -6 address flush dev {device} scope global"))?;
    eventually("the repair", || Ok(alice.pings(SERVER[0]) && alice.pings(SERVER[1])))?;

    // Deleting the device ends the session, and the client would wait 15 s before a new handshake.
    gateway.run(&format!("ip link del {device}"))?;
    eventually("a new device", || Ok(gateway.run("ip route get 10.8.0.2")?.contains(&device)))?;
    alice.configure(&site.wgnode.config("alice")?)?;
    eventually("the tunnel", || Ok(alice.pings(SERVER[0])))
}

#[test]
fn other_tc_programs_keep_running_and_one_that_gets_in_front_is_noticed() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let tc = |line: &str, program: &str| {
        wgnode_lab::process::run(
            site.gateway.command("tc").args(line.split(' ')).args([program, "da"]),
        )
    };
    let (drops_all, passes_all) = ("1,6 0 0 2", "1,6 0 0 4294967295");
    site.gateway.run("tc qdisc add dev lan clsact").ok();
    for hook in ["ingress", "egress"] {
        tc(&format!("filter add dev lan {hook} prio 9 bpf bytecode"), drops_all)?;
        assert!(!alice.pings(SERVER[0]), "{hook}");
        site.gateway.run(&format!("tc filter del dev lan {hook} prio 9"))?;
        eventually("an answer", || Ok(alice.pings(SERVER[0])))?;
    }

    let says =
        |text| eventually(text, || Ok(site.wgnode.json("doctor")?.to_string().contains(text)));
    if !wgnode_tests::has_tcx()? {
        tc("filter add dev lan ingress prio 1 handle 5 bpf bytecode", passes_all)?;
        return says("wgn_from_ether on lan was removed or displaced");
    }
    let mut foreign = Programs::load(&["wgn_from_ip"])?;
    site.gateway.enter(|| foreign.attach_first("wgn_from_ip", "lan"))?;
    says("wgn_from_ether on lan was removed or displaced")?;
    let (_, order) =
        site.gateway.enter(|| Ok(SchedClassifier::query_tcx("lan", TcAttachType::Ingress)?))?;
    assert!(
        order
            .iter()
            .filter_map(|program| program.name_as_str())
            .eq(["wgn_from_ether", "wgn_from_ip"])
    );
    assert!(alice.pings(SERVER[0]));
    Ok(())
}
