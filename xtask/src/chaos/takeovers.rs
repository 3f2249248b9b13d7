//! The faults after which a standby has a network. Its client cannot start a handshake meanwhile, so it
//! comes back only if the new gateway wakes it.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::Value;
use wgnode_lab::cluster::lan_address;
use wgnode_lab::cluster::objects::{NETWORK, PATIENCE, text};
use wgnode_lab::cluster::pair::{FLOATING, MASQUERADE, is_ready_standby, network_in};
use wgnode_lab::traffic::{self, ECHO};
use wgnode_lab::{paths, process, wait};

use super::faults::{Fault, fault};
use super::gateways::NODES;
use super::testbed::{FLOATING_NETWORK, NETWORKS, SERVER, Testbed};

const UNDROP: &str = "iptables -F INPUT; iptables -F OUTPUT";

pub const ALL: [Fault; 5] = [
    fault(2, "the gateways cannot reach each other", |testbed, rng| {
        let script =
            "iptables -A INPUT -s $standby -j DROP; iptables -A OUTPUT -d $standby -j DROP";
        take_over(testbed, pick(rng), Cause::Script(script, UNDROP))
    }),
    fault(2, "nothing gets from the active gateway to the standby", |testbed, rng| {
        take_over(
            testbed,
            pick(rng),
            Cause::Script("iptables -A OUTPUT -d $standby -j DROP", UNDROP),
        )
    }),
    fault(1, "the active agent is paused", |testbed, rng| {
        take_over(
            testbed,
            pick(rng),
            Cause::Script("kill -STOP $(cat pid)", "kill -CONT $(cat pid)"),
        )
    }),
    fault(2, "the active gateway is cut off, and returns", |testbed, _| {
        let script = "iptables -A INPUT -i eth0 -j DROP; iptables -A OUTPUT -o eth0 -j DROP";
        take_over(testbed, FLOATING_NETWORK, Cause::Script(script, UNDROP))
    }),
    fault(3, "each network is moved on purpose", |testbed, _| {
        NETWORKS.into_iter().try_for_each(|network| take_over(testbed, network, Cause::Command))
    }),
];

enum Cause {
    /// What to run on the holder before the takeover, and after it.
    Script(&'static str, &'static str),
    Command,
}

fn pick(rng: &mut Rng) -> &'static str {
    NETWORKS[rng.usize(..NETWORKS.len())]
}

fn take_over(testbed: &mut Testbed, network: &str, cause: Cause) -> Result<()> {
    NETWORKS.iter().try_for_each(|network| testbed.bystanders.allow_loss(network))?;
    let (testbed, user) = (&*testbed, testbed.bystanders.user(network));
    let holder = text(&testbed.objects().get(NETWORK, network)?["status"]["gateway"]).to_owned();
    let (standby, last_octet) =
        NODES.into_iter().find(|(node, _)| *node != holder).context("no standby")?;
    let handshakes_when_ready = || {
        let status = ask(testbed, standby, "status")?["gateways"][0]["failover"].take();
        ensure!(is_ready_standby(&status, network, &holder), "it has {status}");
        Ok(network_in(&status, network).and_then(|one| one["handshakes"].as_u64()))
    };
    let before = wait::until("the standby to be ready", PATIENCE, handshakes_when_ready)?;
    // Restarts of both agents may have lost the index of the client's present session.
    user.client.configure(&user.config).and_then(|()| user.reconnect())?;
    let has_learned = || Ok(handshakes_when_ready()?.filter(|count| *count > before));
    wait::until("the standby to learn of the new session", PATIENCE, has_learned)?;
    let connection = traffic::tcp(user.client.host(), (SERVER, ECHO))?;
    traffic::echo(&connection)?;
    wait::until("the standby to have the connection", PATIENCE, || {
        let port = format!(":{}\"", connection.local_addr()?.port());
        Ok((network != FLOATING_NETWORK
            || ask(testbed, standby, "flows")?.to_string().contains(&port))
        .then_some(()))
    })?;

    user.client.hold_initiations(true)?;
    let run = |script| {
        testbed.gateways.run_on(&holder, &format!("standby={}; {script}", lan_address(last_octet)))
    };
    match cause {
        Cause::Script(before, _) => run(before)?,
        Cause::Command => process::run(&mut testbed.plane.wgnode(&format!("failover {network}"))?)?,
    };
    testbed.objects().until(NETWORK, network, |found| found["status"]["gateway"] == standby)?;
    let is_back = || {
        let is_answered = user.client.pings(SERVER);
        let networks =
            ask(testbed, standby, &format!("status {network}-user"))?["gateways"][0]["networks"]
                .take();
        Ok((is_answered && networks[0]["peers"][0]["state"] == "connected").then_some(()))
    };
    wait::until("the new gateway to wake the client", PATIENCE, is_back)?;
    if let Cause::Script(_, after) = cause {
        run(after)?;
    }
    if network == FLOATING_NETWORK {
        // A gateway that returns draws packets to itself until it learns of the new term.
        wait::until("the former gateway to let go of the addresses", PATIENCE, || {
            let held = run("ip address show")?;
            let has = |address| held.contains(&format!(" {address}/"));
            Ok((!has(FLOATING) && !has(MASQUERADE)).then_some(()))
        })?;
        connection.set_read_timeout(Some(PATIENCE))?;
        traffic::echo(&connection).context("the connection from before the takeover")?;
    }
    user.client.hold_initiations(false)?;
    testbed.bystanders.user(NETWORKS[0]).reconnect()?;
    testbed.reconnect_victim()
}

fn ask(testbed: &Testbed, node: &str, question: &str) -> Result<Value> {
    let script = format!("'{}' --state-dir=state {question} -o json", paths::wgnode()?.display());
    Ok(serde_json::from_str(&testbed.gateways.run_on(node, &script)?)?)
}
