//! wgnode is a guest on the node's devices.

use anyhow::Result;
use aya::util::KernelVersion;
use wgnode_lab::site::SERVER;

use crate::{eventually, site_with_alice};

#[test]
fn what_someone_removes_is_put_back() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let (gateway, (device, _)) = (&site.gateway, site.wgnode.device()?);
    let has_tcx = KernelVersion::current()? >= KernelVersion::new(6, 6, 0);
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

    // Without its session the client would wait 15 s before it tried again.
    gateway.run(&format!("ip link del {device}"))?;
    eventually("a new device", || Ok(gateway.run("ip route get 10.8.0.2")?.contains(&device)))?;
    alice.configure(&site.wgnode.config("alice")?)?;
    eventually("the tunnel", || Ok(alice.pings(SERVER[0])))
}
