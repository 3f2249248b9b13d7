use std::collections::HashSet;

use wgnode_api::manifest::Manifest;
use wgnode_core::keys::SecretKey;
use wgnode_core::pool::overlaps;
use wgnode_core::settings::{NetworkSettings, PeerSettings};

use super::*;

const EXAMPLE: &str = include_str!("../../../../deploy/examples/wg0.conf");

fn key(number: u8) -> String {
    SecretKey::from_entropy([number; 32]).expose_base64()
}

fn read(text: &str) -> Result<Imported> {
    import(text, &Target { name: "vpn".to_owned(), namespace: Some("team".to_owned()) })
}

fn manifest(imported: &Imported) -> Manifest {
    Manifest::parse(imported.manifests.as_bytes()).unwrap()
}

fn server(rest: &str) -> String {
    format!("[Interface]\nPrivateKey = {}\nAddress = 10.8.0.1/24\n{rest}", key(1))
}

fn peer(number: u8, allowed_ips: &str) -> String {
    format!("[Peer]\nPublicKey = {}\nAllowedIPs = {allowed_ips}\n", key(number))
}

/// Each peer's name, addresses and routes.
fn peers(imported: &Imported) -> Vec<String> {
    let describe = |peer: &wgnode_api::WireguardPeer| {
        let settings = PeerSettings::parse(&peer.spec).unwrap();
        format!(
            "{} {:?} {}",
            peer.name(),
            settings.addresses,
            [&peer.spec.routes[..], &peer.spec.routes_v6].concat().join(" ")
        )
    };
    manifest(imported).peers.iter().map(|peer| describe(peer).trim().to_owned()).collect()
}

#[test]
fn the_example_keeps_its_keys_addresses_port_and_routes_and_lists_its_commands() {
    let imported = read(EXAMPLE).unwrap();
    let expected = [
        "dana-laptop [10.66.0.2, fd42:66::2]",
        "olli-phone [10.66.0.3, fd42:66::3]",
        "warehouse [10.66.0.1] 192.168.40.0/24",
    ];
    assert_eq!(peers(&imported), expected);
    let all = manifest(&imported);
    let spec = &all.wireguards[0].spec;
    assert_eq!(
        [&spec.peer_cidr, &spec.peer_cidr_v6, &spec.gateway_address],
        ["10.66.0.0/24", "fd42:66::/64", "10.66.0.254"]
    );
    assert_eq!([spec.service_port, spec.agent_listen_port], [Some(41194); 2]);
    assert_eq!(
        (&*all.peers[2].spec.endpoint, &*all.peers[2].id().namespace),
        ("warehouse.example.com:51820", "team")
    );
    let keys = EXAMPLE.lines().filter_map(|line| line.split_once("Key = ")).map(|(_, key)| key);
    assert_eq!(keys.filter(|key| imported.manifests.contains(key)).count(), 5);
    let notes = imported.notes.join("\n");
    assert!(notes.contains("PostUp is not carried over") && !notes.contains("iptables"), "{notes}");
}

#[test]
fn a_file_reads_the_same_in_any_case_spacing_and_line_ending() {
    let clean = read(EXAMPLE).unwrap().manifests;
    let recased = |change: fn(&str) -> String| {
        let line = |line: &str| {
            line.split_once('=')
                .map_or(change(line), |(key, value)| format!("{}={value}", change(key)))
        };
        EXAMPLE.lines().map(line).collect::<Vec<_>>().join("\n")
    };
    for variant in [
        EXAMPLE.replace('\n', "\r\n"),
        recased(str::to_lowercase),
        recased(str::to_uppercase),
        EXAMPLE.replace(" = ", "\t=").replace("\n[", "\n  ["),
        EXAMPLE.replace("/32, ", "/32 # first\nAllowedIPs = "),
        EXAMPLE.replace("ListenPort", "ListenPort = 1\nListenPort"),
    ] {
        assert_eq!(read(&variant).unwrap().manifests, clean, "{variant}");
    }
}

#[test]
fn names_come_from_the_comments_of_the_common_scripts() {
    let inside =
        |comment: &str, number| peer(number, "").replacen('\n', &format!("\n{comment}\n"), 1);
    let text = [
        format!("\n### Client Ann\n{}", peer(2, "")),
        format!("# BEGIN_PEER bo_b\n{}# END_PEER bo_b\n", peer(3, "")),
        format!("### begin cy ###\n{}### end cy ###\n", peer(4, "")),
        format!(
            "\n# Client: Dana's iPhone (8f2a1c9e-1111-4222-8333-444455556666)\n{}\n",
            peer(5, "")
        ),
        inside("# peer_eve", 6),
        inside("# friendly_name = no", 7),
        format!("\n# ID: 17\n# Name:   0123\n# Email: f@example.com\n{}", peer(8, "")),
        format!("\n# gone\n#[Peer]\n#PublicKey = {}\n\n{}", key(20), peer(9, "10.8.0.9/32")),
        format!("\n# this one was added last spring\n# {}\n{}", key(21), peer(10, "")),
        format!("\n# ann\n{}", peer(11, "")),
        format!(
            "### begin off ###\n{}",
            peer(12, "").lines().map(|line| format!("#[disabled] {line}\n")).collect::<String>()
        ),
    ];
    let all = manifest(&read(&server(&text.concat())).unwrap()).peers;
    let names: Vec<_> = all.iter().map(|peer| peer.name()).collect();
    assert_eq!(
        names.join(" "),
        "ann bo-b cy dana-s-iphone peer-eve no 0123 peer-10-8-0-9 peer ann-2 off"
    );
    assert_eq!(all.iter().position(|peer| peer.spec.disabled), Some(10));
}

#[test]
fn what_does_not_fit_a_pool_or_a_route_is_listed_and_the_rest_is_kept() {
    let text = [
        peer(2, "10.8.0.2/24, 192.168.0.0/16, 172.16.0.0/24"),
        peer(3, "10.8.0.3/32, 10.8.0.4/32, 192.168.1.0/24, 0.0.0.0/0, 172.17.0.0/24"),
        peer(4, "10.8.0.5/32, 10.8.0.1/32, fd00::5/128"),
        peer(4, "10.8.0.6/32, fd00::6/128, 172.17.0.0/24"),
        peer(5, "10.8.0.7/32")
            .replace(&key(5), &SecretKey::from_entropy([1; 32]).public_key().to_string()),
    ];
    let imported = read(&server(&text.concat())).unwrap();
    let expected = [
        "peer-10-8-0-2 [10.8.0.2] 172.16.0.0/24",
        "peer-10-8-0-3 [10.8.0.3] 192.168.1.0/24",
        "peer-10-8-0-6 [10.8.0.6, fd00::6] 172.17.0.0/24",
    ];
    assert_eq!(peers(&imported), expected);
    for note in [
        "line 4: AllowedIPs 10.8.0.2/24 overlaps the pool, so the peer gets only 10.8.0.2",
        "line 4: AllowedIPs 192.168.0.0/16 is not carried over: it overlaps another peer's",
        "line 7: AllowedIPs 10.8.0.4/32 is not carried over",
        "line 7: AllowedIPs 0.0.0.0/0 is not carried over",
        "line 7: AllowedIPs 172.17.0.0/24 is not carried over",
        "line 13: it replaces the peer at line 10",
        "line 16: the peer is not carried over",
    ] {
        assert!(
            imported.notes.iter().any(|found| found.starts_with(note)),
            "{note}: {:#?}",
            imported.notes
        );
    }
}

#[test]
fn a_bad_file_gets_its_line_and_its_cause_and_no_key_is_shown() {
    let secret = key(7);
    for (text, expected) in [
        (format!("PrivateKey = {secret}"), "line 1: a setting before the first section"),
        (server(&format!("PrivateKey = {secret}x")), "line 4: PrivateKey: not a WireGuard key"),
        (server(&secret), "line 4: not a setting of [Interface]"),
        (server(&format!("Address = 10.8.0.1, {secret}")), "line 4: Address: entry 2"),
        (server("ListenPort = 65536"), "line 4: ListenPort"),
        (server("[Peers]"), "line 4: neither a section"),
        (server("\n[Peer]\nAllowedIPs = 10.8.0.2"), "line 5: this [Peer] has no PublicKey"),
        (server("[Peer]\nPostUp = true"), "line 5: not a setting of [Peer]"),
        (server("[Peer]\nEndpoint = example.com"), "line 5: Endpoint"),
        (server("").replace("Address", "#"), "there is no Address"),
        (String::new(), "there is no PrivateKey"),
        (format!("{{\"server\": {{\n\"address\": \"{secret}\"}}}}"), "line 2: "),
        (format!("{{\"server\": \"{secret}\"}}"), "line 1: expected"),
    ] {
        let error = format!("{:#}", read(&text).unwrap_err());
        assert!(error.starts_with(expected) && !error.contains(&secret[..8]), "{error}");
    }
}

fn wg_easy() -> String {
    let client = |number: u8, name: &str, is_enabled: bool| {
        let public_key = SecretKey::from_entropy([number; 32]).public_key().to_string();
        serde_json::json!({"name": name, "address": format!("10.8.0.{number}"), "privateKey": key(number),
            "publicKey": public_key, "preSharedKey": key(number + 100), "enabled": is_enabled,
            "expiredAt": is_enabled.then_some("2030-01-31T23:59:59.000Z"), "createdAt": "2024-01-01T00:00:00.000Z"})
    };
    let clients =
        serde_json::json!({"b": client(2, "Dana's Mac", true), "a": client(3, "Ω", false)});
    format!(
        "{:#}",
        serde_json::json!({"server": {"privateKey": key(1), "address": "10.8.0.1"}, "clients": clients})
    )
}

#[test]
fn wg_easys_clients_keep_their_keys_and_stay_disabled_or_expire() {
    let imported = read(&wg_easy()).unwrap();
    assert_eq!(peers(&imported), ["dana-s-mac [10.8.0.2]", "peer-10-8-0-3 [10.8.0.3]"]);
    let [first, second] = &manifest(&imported).peers[..] else { panic!() };
    assert_eq!(
        (first.spec.disabled, &*first.spec.expires_at, second.spec.disabled),
        (false, "2030-01-31T23:59:59Z", true)
    );
    assert!([1, 2, 3, 102, 103].iter().all(|number| imported.manifests.contains(&key(*number))));
}

#[test]
fn any_damaged_file_is_refused_or_gives_manifests_that_are_valid_together() {
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    let samples = [EXAMPLE.to_owned(), wg_easy()];
    let pieces = [
        "", "#", "=", ",", "/0", "/8", "/31", "\n", "\0", "é", "::", ".255", "[Peer]\n", "\"", "1",
        "0",
    ];
    for round in 0..600 {
        let mut lines: Vec<String> =
            samples[usize::from(round % 4 == 0)].lines().map(str::to_owned).collect();
        for _ in 0..random.usize(1..4) {
            let (one, other) = (random.usize(..lines.len()), random.usize(..lines.len()));
            let at = lines[one].floor_char_boundary(random.usize(..=lines[one].len()));
            match random.u8(..4) {
                0 => lines.swap(one, other),
                1 => lines.insert(one, lines[other].clone()),
                2 => lines[one].truncate(at),
                _ => lines[one].insert_str(at, pieces[random.usize(..pieces.len())]),
            }
        }
        let text = lines.join("\n");
        let Ok(imported) = read(&text) else { continue };
        let all = manifest(&imported);
        let network = NetworkSettings::parse(&all.wireguards[0].spec).unwrap();
        let (mut names, mut addresses) =
            (HashSet::new(), network.reserved().collect::<HashSet<_>>());
        let mut prefixes: Vec<_> = network.pools.iter().map(|pool| pool.prefix()).collect();
        for peer in &all.peers {
            let settings = PeerSettings::parse(&peer.spec).unwrap();
            assert!(peer.fault.is_none() && names.insert(peer.name()), "{text}");
            assert!(settings.addresses.iter().all(|address| addresses.insert(*address)), "{text}");
            let is_free = |route: &_| prefixes.iter().all(|other| !overlaps(*other, *route));
            assert!(settings.routes.iter().all(is_free), "{text}");
            prefixes.extend(settings.routes);
        }
        accepted += 1;
    }
    assert!((100..550).contains(&accepted), "{accepted}");
}
