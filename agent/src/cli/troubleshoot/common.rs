//! The flags that the troubleshooting commands and `plan` share.

use anyhow::Result;

use crate::cli::output::{Format, print, print_json};
use crate::inspect::PeerName;

#[derive(clap::Args)]
pub struct Common {
    /// The namespace of the peer, or of the networks to show
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Ask the gateway on this node, through the cluster's API server
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Use the cluster of your kubeconfig, even if wgnode runs or has run on this machine
    #[arg(long)]
    cluster: bool,
    /// The output format
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "table")]
    pub output: Format,
}

impl Common {
    /// Whether the user has asked for the cluster in place of this machine.
    pub fn is_remote(&self) -> bool {
        self.cluster || self.node.is_some()
    }

    /// Whether `--namespace` admits an object of this namespace.
    pub(super) fn includes(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|wanted| wanted == namespace)
    }

    pub(super) fn peer(&self, text: Option<&str>) -> Result<Option<PeerName>> {
        text.map(|text| PeerName::parse(text, self.namespace.as_deref())).transpose()
    }

    /// Prints `value` as JSON, or else the result of `table`.
    pub(super) fn show(
        &self,
        value: &impl serde::Serialize,
        table: impl FnOnce() -> String,
    ) -> Result<()> {
        if self.output == Format::Json { print_json(value) } else { print(&table()) }
    }
}
