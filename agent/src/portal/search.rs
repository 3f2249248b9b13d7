//! Selects one page of the administrators' list of devices.

use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;

use super::device::{Device, DeviceView, State};

const PAGE_SIZE: usize = 25;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    /// Words, each of which must be in a device's names, owner, addresses or labels.
    text: String,
    network: Option<ObjectId>,
    state: Option<State>,
    /// From 0. One past the end gives the last.
    page: usize,
}

#[derive(Serialize)]
pub struct Page<'a> {
    devices: Vec<DeviceView<'a>>,
    total: usize,
    page: usize,
    pages: usize,
}

impl Search {
    /// The devices come in the order of their owners and names.
    pub fn run<'a>(
        &self,
        all: impl Iterator<Item = &'a Device>,
        view: impl Fn(&'a Device) -> DeviceView<'a>,
    ) -> Page<'a> {
        let text = self.text.to_lowercase();
        let has_words = |device: &Device| {
            let labels = device.labels.iter().map(|(key, value)| format!("{key}={value}"));
            let parts =
                [&device.name, &device.id.name, &device.owner].into_iter().chain(&device.addresses);
            let all = parts.cloned().chain(labels).collect::<Vec<_>>().join(" ").to_lowercase();
            text.split_whitespace().all(|word| all.contains(word))
        };
        let mut found: Vec<&Device> = all
            .filter(|device| self.network.as_ref().is_none_or(|network| *network == device.network))
            .filter(|device| self.state.is_none_or(|state| state == view(device).state))
            .filter(|device| text.is_empty() || has_words(device))
            .collect();
        found.sort_by_key(|device| (device.owner.is_empty(), &device.owner, &device.name));
        let (total, pages) = (found.len(), found.len().div_ceil(PAGE_SIZE).max(1));
        let page = self.page.min(pages - 1);
        Page {
            devices: found.into_iter().skip(page * PAGE_SIZE).take(PAGE_SIZE).map(view).collect(),
            total,
            page,
            pages,
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_search_of_ten_thousand_devices_gives_one_page_and_counts_the_rest() {
        let device = |number: usize| {
            let metadata = json!({"name": format!("d{number:05}"), "labels": {"floor": (number % 10).to_string()}});
            let network = if number < 100 { "lab" } else { "vpn" };
            let spec = json!({"wireguardRef": network, "owner": format!("user{:04}@example.com", number / 4), "disabled": number == 9});
            Device::of(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
        };
        let all: Vec<Device> = (0..10_000).rev().map(device).collect();
        let found = |search: Value| {
            let search: Search = serde_json::from_value(search).unwrap();
            let page =
                json!(search.run(all.iter(), |device| device.view(None, Timestamp::UNIX_EPOCH)));
            json!([
                page["total"],
                page["page"],
                page["devices"].as_array().unwrap().len(),
                page["devices"][0]["name"]
            ])
        };
        assert_eq!(found(json!({"page": 2})), json!([10_000, 2, 25, "d00050"]));
        assert_eq!(found(json!({"page": usize::MAX})), json!([10_000, 399, 25, "d09975"]));
        assert_eq!(found(json!({"text": "USER0003 floor=4"})), json!([1, 0, 1, "d00014"]));
        assert_eq!(
            found(json!({"network": "default/lab", "state": "revoked"})),
            json!([1, 0, 1, "d00009"])
        );
        assert_eq!(found(json!({"text": "nobody", "page": 3})), json!([0, 0, 0, null]));
    }
}
