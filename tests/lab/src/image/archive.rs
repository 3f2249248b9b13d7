//! The archive format of `docker save`, which containerd, Docker and kind all load.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::architecture::Architecture;

/// An image of one layer. Its files are sorted by path, so that equal content gives equal bytes.
pub(super) struct Image {
    pub files: BTreeMap<PathBuf, Entry>,
    pub entrypoint: &'static [&'static str],
    pub architecture: Architecture,
}

pub(super) enum Entry {
    Folder { mode: u32 },
    File { mode: u32, content: Vec<u8> },
    Link { target: &'static str },
}

pub(super) fn write(image: &Image, tag: &str, output: &Path) -> Result<()> {
    let tag = with_version(tag)?;
    let layer = layer(image)?;
    let layer_digest = digest(&layer);
    let config = serde_json::to_vec(&json!({
        "architecture": image.architecture.to_string(),
        "os": "linux",
        "created": "1970-01-01T00:00:00Z",
        "config": {
            "Entrypoint": image.entrypoint,
            "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"],
        },
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{layer_digest}")]},
    }))?;
    let (config_name, layer_name) = (format!("{}.json", digest(&config)), layer_digest + ".tar");
    let manifest = serde_json::to_vec(&json!([
        {"Config": config_name, "RepoTags": [tag], "Layers": [layer_name]}
    ]))?;

    let files = [("manifest.json", manifest), (&config_name, config), (&layer_name, layer)]
        .map(|(name, content)| (Path::new(name), Entry::File { mode: 0o644, content }));
    let archive = pack(files.iter().map(|(path, entry)| (*path, entry)))?;
    output
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(output, archive))
        .with_context(|| format!("cannot write {}", output.display()))
}

/// Writes the image's files into a folder.
pub(super) fn unpack(image: &Image, folder: &Path) -> Result<()> {
    let layer = layer(image)?;
    let mut archive = tar::Archive::new(&*layer);
    archive.set_preserve_permissions(true);
    archive.unpack(folder).with_context(|| format!("cannot write {}", folder.display()))
}

fn layer(image: &Image) -> Result<Vec<u8>> {
    pack(image.files.iter().map(|(path, entry)| (path.as_path(), entry)))
}

/// A tar archive in which root owns everything and no entry has a date.
fn pack<'a>(entries: impl Iterator<Item = (&'a Path, &'a Entry)>) -> Result<Vec<u8>> {
    let mut builder = Builder::new(Vec::new());
    for (path, entry) in entries {
        let mut header = Header::new_gnu();
        let (kind, mode, content): (_, _, &[u8]) = match entry {
            Entry::Folder { mode } => (EntryType::Directory, *mode, &[]),
            Entry::File { mode, content } => (EntryType::Regular, *mode, content),
            Entry::Link { target } => {
                header.set_link_name(target)?;
                (EntryType::Symlink, 0o777, &[])
            }
        };
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(content.len().try_into()?);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        builder.append_data(&mut header, path, content)?;
    }
    Ok(builder.into_inner()?)
}

/// `docker load` refuses a name without a version, where `docker build` would add `latest`.
fn with_version(tag: &str) -> Result<String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:".contains(c);
    ensure!(
        tag.chars().all(allowed) && !tag.split(['/', ':']).any(str::is_empty),
        "{tag:?} is not an image name such as wgnode:dev"
    );
    // A colon before the last slash sets a registry's port.
    let has_version = tag.rsplit('/').next().is_some_and(|name| name.contains(':'));
    Ok(if has_version { tag.to_owned() } else { format!("{tag}:latest") })
}

fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_without_a_version_means_latest() {
        assert_eq!(with_version("wgnode:dev").unwrap(), "wgnode:dev");
        assert_eq!(with_version("localhost:5000/wgnode").unwrap(), "localhost:5000/wgnode:latest");
        assert!(with_version("wgnode:").is_err() && with_version("wg node").is_err());
    }
}
