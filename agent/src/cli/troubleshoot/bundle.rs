//! `wgnode bundle`: the answers to every question, in one archive. No answer holds a secret, and
//! neither a Secret nor the state file is read.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::common::Common;
use super::doctor;
use super::target::Access;
use crate::inspect::{Question, describe_system};
use crate::node::topology::Topology;

pub async fn run(file: Option<PathBuf>, common: &Common, state_dir: &Path) -> Result<()> {
    // A bundle is needed most when things fail, so an error goes into the archive and does not end it.
    let text = |answer: Result<Value>| {
        format!("{:#}\n", answer.unwrap_or_else(|error| json!({"error": format!("{error:#}")})))
    };
    let findings = doctor::findings(None, false, common, state_dir).await;
    let mut files = BTreeMap::from([(
        "doctor.json".to_owned(),
        text(findings.map(|findings| json!(findings))),
    )]);

    let targets = Access::find(common, state_dir)
        .await?
        .targets(common, state_dir, &mut None)
        .await
        .unwrap_or_default();
    if targets.is_empty() {
        let system = describe_system(&Topology::read()?, None);
        files.extend(system.into_iter().map(|(name, text)| (format!("local/{name}"), text)));
    }
    for target in &targets {
        let questions = [
            ("status", Question::Status { peer: None }),
            ("flows", Question::Flows { peer: None }),
            ("drops", Question::Drops { peer: None }),
            ("resources", Question::Outline),
        ];
        for (name, question) in questions {
            files.insert(
                format!("{}/{name}.json", target.name()),
                text(target.ask(&question).await),
            );
        }
        let system: BTreeMap<String, String> =
            target.ask(&Question::System).await.unwrap_or_default();
        files.extend(
            system.into_iter().map(|(name, text)| (format!("{}/{name}", target.name()), text)),
        );
    }

    let path = file.unwrap_or_else(|| {
        format!("wgnode-bundle-{}.tar.gz", Timestamp::now().strftime("%Y%m%d-%H%M%S")).into()
    });
    write(&path, &files).with_context(|| format!("writing {}", path.display()))?;
    common.show(
        &json!({"file": path.to_string_lossy(), "entries": files.keys().collect::<Vec<_>>()}),
        || {
            format!(
                "wrote {}: {} files, with peers' names and addresses and no secret\n",
                path.display(),
                files.len()
            )
        },
    )
}

fn write(path: &Path, files: &BTreeMap<String, String>) -> std::io::Result<()> {
    let mut archive =
        tar::Builder::new(GzEncoder::new(File::create_new(path)?, Compression::default()));
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("wgnode-bundle/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish().map(drop)
}
