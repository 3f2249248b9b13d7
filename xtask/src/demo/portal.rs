//! `cargo xtask demo portal`: a cluster with the portal, which a browser on this machine can open.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, Signal, signal};
use wgnode_lab::client::Client;
use wgnode_lab::cluster::pair::SERVER;
use wgnode_lab::portal::{ACCOUNTS, Deployment, Ports, Proxy, install};
use wgnode_lab::traffic::{self, ECHO};

use super::output::{indented, step};

const LONGEST_RUN: Duration = Duration::from_secs(2 * 3600);
const TICK: Duration = Duration::from_millis(250);

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn show() -> Result<()> {
    catch(&[Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP])?;
    let listeners = [listen()?, listen()?];
    let ports = Ports {
        portal: listeners[0].local_addr()?.port(),
        provider: listeners[1].local_addr()?.port(),
    };
    step(
        "Starting an API server and installing the chart, in network namespaces with no route out",
    );
    let cluster = install(ports)?;
    step("Starting the controller, two gateways, an OIDC provider and two replicas of the portal");
    let portal = Deployment::start(&cluster, ports)?;
    let forward = |listener: TcpListener| {
        let address = listener.local_addr()?;
        Proxy::start(listener, cluster.0.netns(), vec![address])
    };
    let proxies = listeners.into_iter().map(forward).collect::<Result<Vec<_>>>()?;

    step("Enrolling a laptop for developer@example.com, and connecting a stock client with it");
    let connect = |config: &str| Client::connect(&portal.pair.office()?, config);
    let mut clients = vec![connect(&portal.sign_in("developer")?.enrol("Laptop")?.1)?];

    step(&format!("Open {} and sign in as any of these", portal.url));
    for (subject, groups) in ACCOUNTS {
        indented(&format!("{:24}{}", format!("{subject}@example.com"), groups.join(", ")));
    }
    println!();
    indented(
        "Your own devices cannot reach these gateways. To connect another stock client, type the",
    );
    indented("path of a config that you have downloaded. An empty line or Ctrl-C ends the demo.");

    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let started = Instant::now();
    while !IS_INTERRUPTED.load(Relaxed) && started.elapsed() < LONGEST_RUN {
        match lines.recv_timeout(TICK) {
            Ok(line) if line.trim().is_empty() => break,
            Ok(path) => match std::fs::read_to_string(path.trim())
                .context("reading it")
                .and_then(|config| connect(&config))
            {
                Ok(client) => {
                    indented(&format!("It runs as {}.", client.addresses()[0]));
                    clients.push(client);
                }
                Err(error) => indented(&format!("That did not work: {error:#}")),
            },
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => std::thread::sleep(TICK),
        }
        // A revoked client gets nothing through, which is no fault of the demo.
        clients.iter().for_each(|client| _ = send_some(client, started.elapsed()));
    }
    drop((clients, proxies, portal));
    drop(cluster);
    step("The namespaces, the cluster and the demo's keys are gone");
    Ok(())
}

fn listen() -> Result<TcpListener> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?)
}

/// Sends up to 20 datagrams for the server to echo, in slow waves, so that the chart has a shape.
fn send_some(client: &Client, elapsed: Duration) -> Result<()> {
    let socket = traffic::udp(client.host(), 0, (SERVER, ECHO))?;
    let count = 11.0 + 9.0 * (elapsed.as_secs_f64() / 8.0).sin();
    Ok((0..count as u32).try_for_each(|_| socket.send(&[0; 1000]).map(drop))?)
}

/// So that the folders with keys are removed, which the kernel would not do.
pub fn catch(signals: &[Signal]) -> Result<()> {
    extern "C" fn note(_: libc::c_int) {
        IS_INTERRUPTED.store(true, Relaxed);
    }
    for one in signals {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(*one, SigHandler::Handler(note)) }?;
    }
    Ok(())
}
