//! The portal as the chart deploys it: in Chromium, through its API, and under its admission policy.

mod api;
mod confinement;
mod journey;
mod qr;

use anyhow::Result;
use wgnode_lab::client::Client;
use wgnode_lab::cluster::objects::PATIENCE;
use wgnode_lab::cluster::pair::SERVER;
use wgnode_lab::portal::Ports;
use wgnode_lab::wait;

const PORTS: Ports = Ports { portal: 8000, provider: 9000 };

fn until_served(client: &Client, is_served: bool) -> Result<()> {
    let what = if is_served { "the server's answer" } else { "silence" };
    wait::until(what, PATIENCE, || Ok((client.pings(SERVER) == is_served).then_some(())))
}
