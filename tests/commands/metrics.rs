//! A real Prometheus, with the dashboard's queries and the alerts that the chart ships.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use wgnode_lab::manifest::{self, key, peer};
use wgnode_lab::process::{self, Daemon};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::tools::PROMETHEUS;
use wgnode_lab::traffic::{Probe, fetch, udp};
use wgnode_lab::{paths, wait};

const METRICS: &str = "http://127.0.0.1:9586/metrics";

fn shipped(file: &str) -> std::path::PathBuf {
    paths::workspace().join("deploy/chart/files").join(file)
}

#[test]
fn prometheus_scrapes_it_every_dashboard_query_has_data_and_an_alert_notices_a_fault() -> Result<()>
{
    let rules = "egressNetworkPolicies: [{action: Accept, to: {port: 7}}]";
    let site = Site::start(
        &(site::network("")
            + &peer("alice", rules)
            + &peer("bob", &format!("publicKey: {}", key("bob")))),
    )?;
    let (alice, folder) = (site.connect("alice")?, tempfile::tempdir()?);
    let _probe = Probe::start(alice.host(), SERVER[0])?;
    let text = fetch(&site.gateway, METRICS)?;
    let bobs = |line: &&str| line.starts_with("wireguard_") && line.contains(&key("bob"));
    assert_eq!(text.lines().filter(bobs).count(), 3, "{text}");
    process::run_with_input(PROMETHEUS.command("promtool")?.args(["check", "metrics"]), &text)?;
    process::run(
        PROMETHEUS.command("promtool")?.args(["check", "rules"]).arg(shipped("alerts.yaml")),
    )?;

    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [shipped("alerts.yaml")],
        "scrape_configs": [{"job_name": "wgnode", "static_configs": [{"targets": ["127.0.0.1:9586"]}]}],
    });
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    let mut command = PROMETHEUS.command("prometheus")?;
    command.current_dir(&folder).args([
        "--config.file=config.json",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let prometheus = site.gateway.enter(|| Daemon::spawn("prometheus", command))?;
    let rejected = udp(alice.host(), 0, (SERVER[0], 9))?;
    let has_data = |query: &str| {
        prometheus.wait_until(query, Duration::from_secs(60), || {
            rejected.send(b"x").ok();
            let mut curl = site.gateway.command("curl");
            let answer = process::json(curl.args([
                "-s",
                "--noproxy",
                "*",
                "127.0.0.1:9090/api/v1/query",
                "--data-urlencode",
                &format!("query={query}"),
            ]))?;
            ensure!(
                answer["data"]["result"][0]["value"][1]
                    .as_str()
                    .is_some_and(|value| value != "NaN"),
                "{answer}"
            );
            Ok(Some(()))
        })
    };
    let dashboard: Value =
        serde_json::from_str(&std::fs::read_to_string(shipped("dashboard.json"))?)?;
    let targets = dashboard["panels"]
        .as_array()
        .into_iter()
        .flatten()
        .flat_map(|panel| panel["targets"].as_array().into_iter().flatten());
    let queries: Vec<&str> = targets.filter_map(|target| target["expr"].as_str()).collect();
    assert!(queries.len() > 10);
    queries.iter().try_for_each(|query| has_data(&query.replace("$__rate_interval", "1m")))?;

    has_data("absent(ALERTS)")?;
    site.gateway.run("iptables -P FORWARD DROP")?;
    has_data(r#"ALERTS{alertname="WgnodeNetworkUnhealthy"}"#)
}

#[test]
fn a_scrape_that_no_one_reads_holds_up_neither_a_change_nor_the_next_scrape() -> Result<()> {
    let crowd: String =
        (0..1000).map(|n| peer(&format!("p{n}"), &format!("publicKey: {}", key(n)))).collect();
    let site = Site::start(&(manifest::network("vpn", "peerCIDR: 10.8.0.0/16") + &crowd))?;
    // With these buffers, a scrape of about 500 kB cannot be sent unless it is read.
    for buffer in ["net.ipv4.tcp_rmem", "net.ipv4.tcp_wmem"] {
        site.gateway.sysctl(buffer, "4096 65536 65536")?;
    }
    let mut stalled = site.gateway.enter(|| Ok(TcpStream::connect("127.0.0.1:9586")?))?;
    stalled.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    // Returns once the answer has begun.
    stalled.peek(&mut [0])?;
    site.wgnode.reload("late.yaml", &peer("late", ""))?;
    wait::until("the next scrape", Duration::from_secs(60), || {
        Ok((fetch(&site.gateway, METRICS)?.matches("\nwireguard_sent_bytes_total").count() == 1001)
            .then_some(()))
    })
}
