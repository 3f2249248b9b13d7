//! New programs take over from old ones whose maps differ.

use std::fs;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::SERVER;
use wgnode_lab::traffic::{self, Transfer, udp};

#[test]
fn an_upgrade_keeps_open_flows_or_says_that_it_cannot_and_is_never_without_policy() -> Result<()> {
    let mut site =
        crate::start(&peer("alice", "egressNetworkPolicies: [{action: Accept, protocol: TCP}]"))?;
    let alice = site.connect("alice")?;
    let transfer = Transfer::gentle(alice.host(), SERVER[0])?;
    let (forbidden, is_done) =
        (site.server.enter(|| Ok(UdpSocket::bind((SERVER[0], 9))?))?, AtomicBool::new(false));
    let sender = udp(alice.host(), 0, (SERVER[0], 9))?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..100_000).take_while(|_| !is_done.load(Relaxed)) {
                sender.send(b"x").ok();
                std::thread::sleep(traffic::patience() / 2000);
            }
        });
        let upgrades = || {
            site.wgnode.restart("--max-flows 1000")?;
            assert_eq!(site.wgnode.json("status")?["gateways"][0]["nat"][0]["capacity"], 1000);
            transfer.advance(100_000)?;
            transfer.finish()?;
            assert!(!site.wgnode.daemon()?.output().contains("reset"));

            // Rename the maps as a release with another layout would have named them.
            let maps = site.wgnode.bpf_dir().join("maps");
            for file in fs::read_dir(&maps)?.collect::<Result<Vec<_>, _>>()? {
                fs::rename(
                    file.path(),
                    maps.join(file.file_name().to_string_lossy().replace("_1", "_0")),
                )?;
            }
            site.wgnode.restart("--max-flows 1000")?;
            assert!(site.wgnode.daemon()?.output().contains("flows were reset"));
            assert!(!maps.join("flows4_0").exists());
            traffic::seen_over_tcp(alice.host(), SERVER[0])
        };
        let outcome = upgrades();
        is_done.store(true, Relaxed);
        outcome
    })?;
    forbidden.set_nonblocking(true)?;
    assert!(forbidden.recv(&mut [0]).is_err() && site.wgnode.drops("alice", "policy")? > 0);
    Ok(())
}
