//! A file as people really save it reads the same as a clean one, and a mistake is named.

use wgnode_api::manifest::{MAX_BYTES, Manifest};
use wgnode_api::{PeerSpec, WireguardPeer, WireguardSpec};

const HEAD: &str = "apiVersion: vpn.wireguard-operator.io/v1alpha1\n";

fn clean() -> String {
    format!(
        "{HEAD}kind: Wireguard\nmetadata:\n  name: vpn\nspec:\n  mtu: \"1280\"\n---\n\
         {HEAD}kind: WireguardPeer\nmetadata:\n  name: laptop\nspec:\n  wireguardRef: vpn\n"
    )
}

fn specs(bytes: &[u8]) -> (Vec<WireguardSpec>, Vec<PeerSpec>) {
    let manifest = Manifest::parse(bytes).unwrap();
    assert!(manifest.wireguards.iter().all(|object| object.fault.is_none()));
    assert!(manifest.peers.iter().all(|object| object.fault.is_none()));
    (
        manifest.wireguards.into_iter().map(|o| o.spec).collect(),
        manifest.peers.into_iter().map(|o| o.spec).collect(),
    )
}

fn peer_with(spec: &str) -> WireguardPeer {
    let text = format!(
        "{HEAD}kind: WireguardPeer\nmetadata: {{name: a}}\nspec: {{wireguardRef: vpn, {spec}}}"
    );
    Manifest::parse(text.as_bytes()).unwrap().peers.remove(0)
}

fn refusal(text: &str) -> String {
    Manifest::parse(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn every_way_of_saving_reads_the_same() {
    let expected = (
        vec![WireguardSpec { mtu: "1280".into(), ..Default::default() }],
        vec![PeerSpec { wireguard_ref: "vpn".into(), ..Default::default() }],
    );
    let clean = clean();
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect::<Vec<u8>>()
    };
    let object = |kind: &str, spec: &str| {
        format!(
            r#"{{"apiVersion": "vpn.wireguard-operator.io/v1alpha1", "kind": "{kind}", "metadata": {{"name": "x", "creationTimestamp": null}}, "spec": {spec}, "status": {{"status": "ready"}}}}"#
        )
    };
    let items = [
        object("Wireguard", r#"{"mtu": "1280"}"#),
        object("WireguardPeer", r#"{"wireguardRef": "vpn"}"#),
    ];
    let variants: [(&str, Vec<u8>); 10] = [
        ("clean", clean.clone().into()),
        ("a byte order mark", format!("\u{feff}{clean}").into()),
        ("CRLF", clean.replace('\n', "\r\n").into()),
        ("UTF-16 LE", utf16(u16::to_le_bytes)),
        ("UTF-16 BE", utf16(u16::to_be_bytes)),
        ("no final newline", clean.trim_end().into()),
        ("a number for the MTU", clean.replace("\"1280\"", "1280").into()),
        ("nulls", format!("{clean}  address:\n  downloadSpeed: null\n").into()),
        (
            "empty and foreign documents",
            format!("---\n# nothing\n---\n{clean}---\napiVersion: v1\nkind: Service\n---\n").into(),
        ),
        (
            "a JSON list",
            format!(
                "{{\"apiVersion\": \"v1\", \"kind\": \"List\",\n\t\"items\": [{}]}}",
                items.join(",")
            )
            .into(),
        ),
    ];
    for (name, bytes) in variants {
        assert_eq!(specs(&bytes), expected, "{name}");
    }
}

#[test]
fn what_wireguard_operator_stores_for_unset_fields_is_read() {
    let peer = peer_with(
        "privateKeyRef: {secretKeyRef: {name: '', key: ''}}, downloadSpeed: {}, uploadSpeed: {}",
    );
    assert_eq!(
        (peer.fault, peer.spec),
        (None, PeerSpec { wireguard_ref: "vpn".into(), ..Default::default() })
    );
    let bare = format!("{HEAD}kind: Wireguard\nmetadata: {{name: vpn}}");
    assert_eq!(specs(bare.as_bytes()).0, [WireguardSpec::default()]);
}

#[test]
fn a_mistake_in_a_field_is_that_objects_fault_and_quotes_no_value() {
    for (spec, fault) in [
        ("AllowedIPs: 10.0.0.0/8", "spec.AllowedIPs: unknown field: did you mean allowedIPs?"),
        (
            "egressNetworkPolicies: [{to: {prot: 1}}]",
            "spec.egressNetworkPolicies.0.to.prot: unknown field: did you mean port?",
        ),
        ("colour: blue", "spec.colour: unknown field"),
        ("privateKeyRef: c2VjcmV0", "spec.privateKeyRef: expected a map"),
        ("disabled: perhaps", "spec.disabled: expected a boolean"),
        (
            "egressNetworkPolicies: [{to: {port: http}}]",
            "spec.egressNetworkPolicies[0].to.port: expected a whole number",
        ),
    ] {
        let peer = peer_with(spec);
        assert_eq!(peer.fault.unwrap().to_string(), format!("{fault} (line 4)"));
        assert_eq!(peer.spec.wireguard_ref, "vpn", "it keeps its place in the network");
    }
}

#[test]
fn a_stored_object_that_does_not_fit_the_types_does_not_end_a_watch() {
    let stored = r#"{"metadata": {"name": "a"}, "spec": {"wireguardRef": "vpn", "egressNetworkPolicies": [{"to": {"port": 99999999999}}]}}"#;
    let peer: WireguardPeer = serde_json::from_str(stored).unwrap();
    assert_eq!(peer.fault.unwrap().field, "spec.egressNetworkPolicies[0].to.port");
}

#[test]
fn a_file_that_cannot_be_trusted_is_refused_with_the_cause() {
    let clean = clean();
    let bomb: String = (1..30)
        .map(|n| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(",")))
        .collect();
    for (text, cause) in [
        (clean.replace("vpn.wireguard-operator.io", "vpn.example.com"), "former group"),
        (clean.replace("kind: WireguardPeer", "kind: WireGuardPeer"), "document 2: kind"),
        (clean.replace("v1alpha1", "v1"), "needs vpn.wireguard-operator.io/v1alpha1"),
        (clean.replace("laptop", "\"lap\\ntop\""), r#""lap\ntop" is not a Kubernetes name"#),
        (format!("{clean}  wireguardRef: other\n"), "line 14"),
        ("[Interface]\nPrivateKey = c2VjcmV0\n".to_owned(), "line 2"),
        (format!("a0: &a0 x\n{bomb}"), "line"),
        ("[".repeat(10_000), "line 1"),
        (" ".repeat(MAX_BYTES + 1), "larger than the limit of 32 MiB"),
    ] {
        let said = refusal(&text);
        assert!(said.contains(cause) && !said.contains("c2VjcmV0"), "{cause}: {said}");
    }
}

#[test]
fn a_secrets_plain_entries_win_over_its_encoded_ones() {
    let text = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\ndata: {a: b25l, b: b25l, c: '!'}\nstringData: {b: two}";
    let secret = Manifest::parse(text.as_bytes()).unwrap().secrets.remove(0);
    assert_eq!(secret.entries.into_values().collect::<Vec<_>>(), [&b"one"[..], b"two", b""]);
}

#[test]
fn a_mistake_has_its_line_in_a_list_and_after_empty_documents_in_any_encoding() {
    let text = "---\n---\n# nothing\n---\nkind: List\nitems:\n- apiVersion: v1\n  kind: ConfigMap\n\
        - apiVersion: vpn.wireguard-operator.io/v1alpha1\n  kind: WireguardPeer\n  metadata: {name: a}\n  spec:\n    \
        wireguardRef: vpn\n    egressNetworkPolicies:\n    - {}\n    - to:\n        endport: 1\n";
    let utf16: Vec<u8> = format!("\u{feff}{}", text.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [text.as_bytes(), &utf16] {
        let fault = Manifest::parse(bytes).unwrap().peers.remove(0).fault.unwrap();
        assert_eq!(fault.cause, "unknown field: did you mean endPort? (line 17)");
    }
    let former = refusal(&text.replace("vpn.wireguard-operator.io", "vpn.example.com"));
    assert!(former.ends_with("write vpn.wireguard-operator.io/v1alpha1 (line 9)"), "{former}");
}

#[test]
fn a_peer_whose_labels_cannot_be_read_is_refused() {
    let labelled = |labels: &str| {
        let metadata = format!("metadata: {{name: a, labels: {labels}}}");
        let text = format!("{HEAD}kind: WireguardPeer\n{metadata}\nspec: {{wireguardRef: vpn}}");
        Manifest::parse(text.as_bytes()).unwrap().peers.remove(0)
    };
    let peer = labelled("{floor: 3, guest: true, team: web}");
    assert!(peer.fault.is_none());
    let values: Vec<_> = peer.metadata.labels.unwrap().into_values().collect();
    assert_eq!(values, ["3", "true", "web"]);

    for labels in ["[web]", "web", "{team: [web]}", "{release: 1.10}"] {
        let fault = labelled(labels).fault.expect(labels).to_string();
        assert!(fault.contains("metadata.labels"), "{fault}");
    }
}
