//! Cases that the direct path could get wrong. Each runs without it, with it, and with it under
//! short conntrack timeouts.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::client::Client;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, Transfer, exchange, udp};
use wgnode_tests::{add_service, eventually, refusal, tcp_from, until_direct};

const SERVICE: [u8; 4] = [10, 31, 0, 7];

struct Lab {
    site: Site,
    alice: Client,
    is_direct: bool,
}

impl Lab {
    fn warm_up(&self, port: u16, mut keep_busy: impl FnMut() -> Result<()>) -> Result<()> {
        if self.is_direct {
            return until_direct(&self.site, port, keep_busy);
        }
        (0..50).try_for_each(|_| keep_busy())?;
        assert!(!self.site.wgnode.goes_direct(port)?);
        Ok(())
    }

    fn echoing(&self, port: u16, to: IpAddr) -> Result<UdpSocket> {
        let socket = udp(self.alice.host(), port, (to, ECHO))?;
        self.warm_up(port, || Ok(exchange(&socket, b"x").map(drop)?)).map(|()| socket)
    }
}

/// Runs `case` in all three setups. Its assertions describe what the kernel's path alone does.
fn on_each_path(case: impl Fn(&Lab) -> Result<()> + Sync) -> Result<()> {
    let run = |(is_direct, is_short): (bool, bool)| {
        let site = Site::start(
            &(site::network(&format!("directPath: {is_direct}")) + &peer("alice", "")),
        )?;
        site.watch_forwarding()?;
        add_service(&site, "10.31.0.7")?;
        site.gateway.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0")?;
        for timeout in [
            "udp_timeout",
            "udp_timeout_stream",
            "tcp_timeout_unacknowledged",
            "tcp_timeout_max_retrans",
        ]
        .iter()
        .filter(|_| is_short)
        {
            site.gateway.sysctl(&format!("net.netfilter.nf_conntrack_{timeout}"), "3")?;
        }
        case(&Lab { alice: site.connect("alice")?, site, is_direct })
    };
    std::thread::scope(|scope| {
        let ways = [(false, true), (true, false), (true, true)]
            .map(|way| (way, scope.spawn(move || run(way))));
        ways.into_iter().try_for_each(|(way, thread)| {
            thread.join().unwrap().map_err(|error| error.context(format!("direct, short: {way:?}")))
        })
    })
}

#[test]
fn a_flow_survives_a_new_neighbour_a_new_route_and_an_oversize_packet() -> Result<()> {
    on_each_path(|lab @ Lab { site, alice, .. }| {
        // The transfers fill queues, which costs datagrams, so the warm-up comes before them.
        let socket = lab.echoing(4000, SERVER[0])?;
        let transfers = [SERVER[0], SERVER[1], SERVICE.into()]
            .map(|to| Transfer::start(alice.host(), to).unwrap());
        transfers.iter().try_for_each(|transfer| transfer.advance(2 << 20))?;
        site.server.run("ip link set eth0 address 02:00:00:00:00:99")?;
        site.gateway.run("ip neigh flush dev lan")?;
        site.gateway.run(&format!("ip route add {} dev lan mtu 1000", SERVER[0]))?;
        eventually("the route's MTU to reach the client", || {
            exchange(&socket, &[0; 1300]).ok();
            Ok(alice.host().run(&format!("ip route get {}", SERVER[0]))?.contains("mtu 1000"))
        })?;
        eventually("a large echo", || Ok(exchange(&socket, &[7; 1300])? == [7; 1300]))?;
        transfers.into_iter().try_for_each(|transfer| {
            transfer.advance(500_000).and_then(|()| transfer.finish().map(drop))
        })
    })
}

#[test]
fn errors_and_fragmented_replies_reach_a_busy_flow() -> Result<()> {
    on_each_path(|lab| {
        for (port, to) in [(4000, SERVER[0]), (4001, SERVER[1]), (4002, SERVICE.into())] {
            let socket = lab.echoing(port, to)?;
            socket.set_read_timeout(Some(traffic::patience() / 4))?;
            eventually("a fragmented echo", || Ok(exchange(&socket, &[7; 4000])? == [7; 4000]))?;
            let tool = if to.is_ipv4() { "iptables" } else { "ip6tables" };
            lab.site.server.run(&format!("{tool} -A INPUT -p udp -j REJECT"))?;
            eventually("the error", || {
                Ok(exchange(&socket, b"x")
                    .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused))
            })?;
            lab.site.server.run(&format!("{tool} -F INPUT"))?;
        }
        Ok(())
    })
}

#[test]
fn a_server_behind_a_service_can_speak_first_after_a_long_idle() -> Result<()> {
    on_each_path(|lab| {
        let listener = lab.site.server.enter(|| Ok(TcpListener::bind((SERVER[0], 9))?))?;
        let mut client = tcp_from(lab.alice.host(), 5000, (SERVICE, 9).into())?;
        let (mut server, _) = listener.accept()?;
        server.set_read_timeout(Some(traffic::patience()))?;
        let mut talk = || {
            server.write_all(b"?").and_then(|()| client.read_exact(&mut [0]))?;
            Ok(client.write_all(b"!").and_then(|()| server.read_exact(&mut [0]))?)
        };
        lab.warm_up(5000, &mut talk)?;
        // Stay idle for longer than the shortened conntrack timeouts.
        std::thread::sleep(Duration::from_secs(6));
        talk()
    })
}

#[test]
fn one_source_port_reaches_a_service_and_its_pod_and_a_new_endpoint_is_followed() -> Result<()> {
    on_each_path(|lab| {
        for (port, order) in
            [(4000, [SERVICE.into(), SERVER[0]]), (4001, [SERVER[0], SERVICE.into()])]
        {
            let socket = lab.alice.host().enter(|| Ok(UdpSocket::bind(("0.0.0.0", port))?))?;
            socket.set_read_timeout(Some(traffic::patience()))?;
            let both = || {
                order.into_iter().try_for_each(|to: IpAddr| {
                    socket.send_to(b"x", (to, ECHO))?;
                    assert_eq!(socket.recv_from(&mut [0])?.1, (to, ECHO).into());
                    Ok(())
                })
            };
            lab.warm_up(port, both)?;
            (0..500).try_for_each(|_| both())?;
        }

        // kube-proxy flushes the UDP entries of an endpoint that has gone.
        let socket = lab.echoing(4002, SERVICE.into())?;
        socket.set_read_timeout(Some(traffic::patience() / 8))?;
        lab.site.gateway.run(&format!(
            "iptables -t nat -I PREROUTING -p udp -d 10.31.0.7 -j DNAT --to {}:80",
            SERVER[0]
        ))?;
        lab.site.gateway.run("conntrack -D --orig-dst 10.31.0.7")?;
        eventually("the new endpoint", || Ok(exchange(&socket, b"x")? != b"x"))?;
        lab.warm_up(4002, || traffic::seen_over_udp(&socket).map(drop))
    })
}

#[test]
fn the_firewall_decides_about_replies_new_connections_and_open_flows() -> Result<()> {
    on_each_path(|lab @ Lab { site, alice, .. }| {
        for (port, rule) in [(4000, "--sport"), (4001, "--dport")] {
            let socket = lab.echoing(port, SERVICE.into())?;
            site.firewall(&format!("-I FORWARD 2 -p udp {rule} 7 -j DROP"))?;
            socket.set_read_timeout(Some(traffic::patience() / 8))?;
            eventually("the rule to take effect", || {
                Ok((0..3).all(|_| exchange(&socket, b"x").is_err()))
            })?;
            site.firewall("-D FORWARD 2")?;
        }
        let connect = || tcp_from(alice.host(), 5000, (SERVER[0], ECHO).into());
        let stream = connect()?;
        lab.warm_up(5000, || traffic::echo(&stream))?;
        site.firewall("-I FORWARD 2 -p tcp -m conntrack --ctstate NEW -j REJECT")?;
        traffic::echo(&stream)?;
        eventually("the offload to end", || Ok(!site.wgnode.goes_direct(5000)?))?;
        drop(stream);
        assert_eq!(refusal(connect()), Some(ErrorKind::ConnectionRefused));
        Ok(())
    })
}
