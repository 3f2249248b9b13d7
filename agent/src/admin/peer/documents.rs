//! Changes or removes one peer in the text of a manifest file. Every other document keeps its bytes.

use anyhow::{Result, ensure};
use serde_json::Value;
use wgnode_api::manifest::{Manifest, documents};
use wgnode_api::{ObjectId, PeerSpec, Spec};

/// `spec` has the fields to set, with null for those to clear. Without it the peer is removed.
pub fn change(text: &str, id: &ObjectId, spec: Option<&Value>) -> Result<String> {
    let mut changed = String::new();
    for part in split(text) {
        let mut parsed = documents::<Value>(part)?;
        if !change_among(&mut parsed, id, spec) {
            changed.push_str(part);
            continue;
        }
        ensure!(parsed.len() <= 1, "its documents are not separated by lines of ---");
        let mut rewritten = String::from(if part.starts_with("---") { "---\n" } else { "" });
        if let Some(document) = parsed.pop() {
            rewritten
                .extend(part.lines().filter_map(comment).map(|comment| format!("{comment}\n")));
            rewritten += &match part.trim_start().starts_with('{') {
                true => serde_json::to_string_pretty(&document)? + "\n",
                false => serde_saphyr::to_string(&document)?,
            };
            changed +=
                &if part.contains("\r\n") { rewritten.replace('\n', "\r\n") } else { rewritten };
        }
    }
    Manifest::parse(changed.as_bytes())?;
    Ok(changed)
}

/// YAML allows a line that starts with `--- ` nowhere but at the start of a document.
fn split(text: &str) -> Vec<&str> {
    let is_marker =
        |start: &usize| text[start + 3..].chars().next().is_none_or(char::is_whitespace);
    let starts = text.match_indices("\n---").map(|(at, _)| at + 1).filter(is_marker);
    let bounds: Vec<usize> = [0].into_iter().chain(starts).chain([text.len()]).collect();
    bounds.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
}

/// The comment of a line: from a `#` that follows a space, outside quotes.
fn comment(line: &str) -> Option<&str> {
    let starts_one = |before: &str| {
        before.chars().next_back().is_none_or(char::is_whitespace)
            && before.matches('"').count().is_multiple_of(2)
            && before.matches('\'').count().is_multiple_of(2)
    };
    line.match_indices('#').find(|(at, _)| starts_one(&line[..*at])).map(|(at, _)| &line[at..])
}

/// Returns whether the peer was among `objects`, or in a list among them.
fn change_among(objects: &mut Vec<Value>, id: &ObjectId, spec: Option<&Value>) -> bool {
    let mut is_found = false;
    objects.retain_mut(|object| {
        if let Some(Value::Array(items)) = object.get_mut("items") {
            is_found |= change_among(items, id, spec);
        }
        let name = |field: &str| object["metadata"][field].as_str().filter(|name| !name.is_empty());
        let is_it = object["kind"] == PeerSpec::KIND
            && name("name") == Some(&id.name)
            && name("namespace").unwrap_or("default") == id.namespace;
        is_found |= is_it;
        if let (true, Some(Value::Object(changes)), Some(Value::Object(fields))) =
            (is_it, spec, object.get_mut("spec"))
        {
            fields.extend(changes.clone());
            fields.retain(|_, value| !value.is_null());
        }
        !is_it || spec.is_some()
    });
    is_found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const OTHER: &str = "# The printer.\napiVersion:   vpn.wireguard-operator.io/v1alpha1\nkind: WireguardPeer\n\
        metadata: {name: laptop, namespace: other}\nspec: {wireguardRef: vpn}\n";
    const LAPTOP: &str = "---\n# Ada's.\napiVersion: vpn.wireguard-operator.io/v1alpha1\nkind: WireguardPeer\n\
        metadata: {name: laptop, labels: {floor: \"3\", lent: \"no\"}}\nspec:\n  wireguardRef: vpn # the office\n  \
        owner: \"a #1\"\n  privateKeyRef: {secretKeyRef: {name: k, key: k}}\n";

    fn changed(text: &str, spec: Option<Value>) -> String {
        change(text, &ObjectId::new("default", "laptop"), spec.as_ref()).unwrap()
    }

    #[test]
    fn a_change_keeps_the_other_documents_the_other_fields_the_comments_and_the_line_ends() {
        for end in ["\n", "\r\n"] {
            let [other, laptop] = [OTHER, LAPTOP].map(|text| text.replace('\n', end));
            let text = format!("{other}{laptop}---{end}# The end.{end}");
            let after = changed(&text, Some(json!({"disabled": true, "privateKeyRef": null})));
            let start = format!("{other}---{end}# Ada's.{end}# the office{end}apiVersion");
            assert!(
                after.starts_with(&start) && after.ends_with(&format!("---{end}# The end.{end}")),
                "{after}"
            );
            assert_eq!(after.matches('\n').count(), after.matches(end).count());

            let [old, new] = [&text, &after]
                .map(|text| Manifest::parse(text.as_bytes()).unwrap().peers.remove(1));
            let expected = PeerSpec { disabled: true, private_key_ref: <_>::default(), ..old.spec };
            assert_eq!((new.spec, new.metadata, new.fault), (expected, old.metadata, None));
            assert_eq!(changed(&text, None), format!("{other}---{end}# The end.{end}"));
        }
    }

    #[test]
    fn a_peer_in_a_json_list_is_changed_there_and_the_file_stays_json() {
        let items = documents::<Value>(&format!("{OTHER}{LAPTOP}")).unwrap();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        let after =
            |spec| serde_json::from_str::<Value>(&changed(&list, spec)).unwrap()["items"].take();
        assert_eq!(after(Some(json!({"disabled": true})))[1]["spec"]["disabled"], true);
        assert_eq!(after(None), json!([items[0]]));
    }
}
