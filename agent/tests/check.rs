//! `wgnode check`, which needs no root.

use std::process::Command;

const EXAMPLE: &str = include_str!("../../deploy/examples/vpn.yaml");

/// Checks a folder with these files, and returns the exit code and all that was printed.
fn check(files: &[(&str, &str)]) -> (Option<i32>, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_wgnode"));
    let output = command
        .args(["check", "-f", "."])
        .env_remove("WGNODE_STATE_DIR")
        .current_dir(&folder)
        .output()
        .unwrap();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), files.len(), "check writes nothing");
    (output.status.code(), String::from_utf8([output.stderr, output.stdout].concat()).unwrap())
}

fn peer(name: &str, fields: &str) -> String {
    format!(
        "---\n{{apiVersion: vpn.wireguard-operator.io/v1alpha1, kind: WireguardPeer, metadata: {{name: {name}}}, spec: {{{fields}}}}}\n"
    )
}

#[test]
fn the_example_passes_beside_files_that_are_not_manifests() {
    let files = [("vpn.yaml", EXAMPLE), ("notes.txt", "["), (".vpn.yaml", "[")];
    assert_eq!(check(&files), (Some(0), "ok: 1 network, 1 peer\n".to_owned()));
}

#[test]
fn every_mistake_is_listed_with_file_object_field_and_cause() {
    let rules: Vec<String> = (0..200)
        .map(|n| format!("{{action: Accept, to: {{ip: 10.0.{n}.0/24, port: {}}}}}, {{action: Accept, to: {{port: {}}}}}", 1000 + n, 2000 + 2 * n))
        .collect();
    let peers = [
        peer("lost", "wireguardRef: vnp"),
        peer("gateway", "wireguardRef: vpn, address: 10.8.0.1"),
        peer("ping", "wireguardRef: vpn, egressNetworkPolicies: [{protocol: ICMP, to: {port: 8}}]"),
        peer("laptop", "wireguardRef: vpn, disabled: true"),
        peer(
            "complex",
            &format!("wireguardRef: vpn, egressNetworkPolicies: [{}]", rules.join(",")),
        ),
    ];
    let (code, said) = check(&[("a.yaml", EXAMPLE), ("b.yml", &peers.concat())]);
    let mut lines: Vec<&str> = said.lines().collect();
    lines.sort_unstable();
    assert_eq!(code, Some(1));
    assert_eq!(
        lines,
        [
            "error: ./a.yaml: WireguardPeer default/laptop: metadata.name: defined again in ./b.yml, with another spec",
            "error: ./b.yml: WireguardPeer default/complex: spec.egressNetworkPolicies: the rules need more than 16384 table entries: use fewer prefixes or ports",
            "error: ./b.yml: WireguardPeer default/gateway: spec.address: 10.8.0.1 is the gateway's, or an end of the pool 10.8.0.0/24",
            "error: ./b.yml: WireguardPeer default/lost: spec.wireguardRef: there is no Wireguard \"vnp\" in this namespace",
            "error: ./b.yml: WireguardPeer default/ping: spec.egressNetworkPolicies[0].to.port: ICMP has no ports",
        ]
    );
}

#[test]
fn a_folder_without_a_network_or_a_peer_does_not_pass() {
    let (code, said) = check(&[("a.yaml", "apiVersion: v1\nkind: Service\n")]);
    assert_eq!(
        (code, said.as_str()),
        (Some(1), "error: the manifests hold no Wireguard and no WireguardPeer\n")
    );
}

#[test]
fn a_mounted_config_map_is_read_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    std::fs::create_dir(path("..2030_01_01")).unwrap();
    std::fs::write(path("..2030_01_01/vpn.yaml"), EXAMPLE).unwrap();
    std::os::unix::fs::symlink("..2030_01_01", path("..data")).unwrap();
    std::os::unix::fs::symlink("..data/vpn.yaml", path("vpn.yaml")).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_wgnode"))
        .args(["check", "-f"])
        .arg(folder.path())
        .output()
        .unwrap();
    assert_eq!(
        (&output.stdout[..], &output.stderr[..]),
        (&b"ok: 1 network, 1 peer\n"[..], &b""[..])
    );
}
