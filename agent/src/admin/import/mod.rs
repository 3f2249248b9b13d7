//! Turns a plain WireGuard server into manifests. It does no I/O, and no error or note quotes a line,
//! which may hold a key.
//!
//! `wg_quick` and `wg_easy` read a file into a `server`. `addresses` fits that to wgnode's pools, and
//! `manifests` writes it.

mod addresses;
mod manifests;
mod names;
mod server;
#[cfg(test)]
mod tests;
mod wg_easy;
mod wg_quick;

use anyhow::Result;

pub use self::manifests::Target;
pub use self::names::resource_name;

#[derive(Debug)]
pub struct Imported {
    pub manifests: String,
    /// What is not carried over, and what is left for the user to set.
    pub notes: Vec<String>,
}

pub fn import(text: &str, target: &Target) -> Result<Imported> {
    let read = if text.trim_start().starts_with('{') { wg_easy::read } else { wg_quick::read };
    let mut notes = Vec::new();
    let server = read(text, &mut notes)?;
    let layout = addresses::lay_out(&server, &mut notes)?;
    let manifests = manifests::write(&server, &layout, target, &mut notes)?;
    Ok(Imported { manifests, notes })
}
