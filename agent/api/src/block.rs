//! The `WireguardBlock` resource: a person who may enrol no device. Doc comments here are the schema's
//! descriptions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::object::{Object, Spec};
use crate::schema::is_default;

pub type WireguardBlock = Object<BlockSpec>;

impl Spec for BlockSpec {
    type Status = NoStatus;
    const KIND: &'static str = "WireguardBlock";
    const PLURAL: &'static str = "wireguardblocks";
    const COLUMNS: &'static [(&'static str, &'static str, &'static str)] = &[
        ("Owner", ".spec.owner", "string"),
        ("By", ".spec.blockedBy", "string"),
        ("Age", ".metadata.creationTimestamp", "date"),
    ];
}

/// A person whom the portal and wgnode peer refuse, until this object is deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["owner"]))]
pub struct BlockSpec {
    /// The person's email address, in any letter case.
    #[schemars(length(min = 1, max = 254))]
    pub owner: String,
    /// The person's accounts, which stay blocked under another email address.
    #[serde(skip_serializing_if = "is_default")]
    pub accounts: Vec<Account>,
    /// Who has blocked the person.
    #[serde(skip_serializing_if = "is_default")]
    pub blocked_by: String,
}

/// An account at an OpenID Connect provider.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
#[schemars(extend("required" = ["issuer", "subject"]))]
pub struct Account {
    /// The provider's issuer URL.
    pub issuer: String,
    /// The provider's identifier of the person.
    pub subject: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NoStatus {}

fn lower_case(owner: &str) -> impl Iterator<Item = char> {
    owner.trim().chars().flat_map(char::to_lowercase)
}

impl BlockSpec {
    pub fn covers(&self, owner: &str, account: Option<&Account>) -> bool {
        !owner.is_empty() && lower_case(&self.owner).eq(lower_case(owner))
            || account.is_some_and(|account| self.accounts.contains(account))
    }
}
