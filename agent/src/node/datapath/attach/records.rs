//! The folder that records what is attached, so that a later process can detach it.
//!
//! Each record is named `<device index>-<program>`: a pinned link for tcx, and an empty folder for a
//! clsact filter. `<device index>-clsact` records that wgnode added the device's qdisc.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::node::uplinks::Program;

const QDISC: &str = "clsact";

/// In the order of removal: a qdisc is removed only once it holds no filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attached {
    /// A program of another release, whose name this one does not know.
    Unknown,
    Program(Program),
    Qdisc,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub what: Attached,
    pub device: u32,
    pub name: String,
}

pub fn program_path(folder: &Path, device: u32, program: Program) -> PathBuf {
    folder.join(format!("{device}-{}", program.name()))
}

pub fn qdisc_path(folder: &Path, device: u32) -> PathBuf {
    folder.join(format!("{device}-{QDISC}"))
}

/// Of the folder's file `names`, the records that `wanted` does not need, in the order of removal.
pub fn unwanted(
    names: impl IntoIterator<Item = String>,
    wanted: &BTreeSet<(u32, Program)>,
) -> Vec<Record> {
    let is_wanted = |record: &Record| match record.what {
        Attached::Unknown => false,
        Attached::Program(program) => wanted.contains(&(record.device, program)),
        Attached::Qdisc => wanted.iter().any(|(device, _)| *device == record.device),
    };
    let mut records: Vec<_> =
        names.into_iter().filter_map(parse).filter(|record| !is_wanted(record)).collect();
    records.sort();
    records
}

fn parse(name: String) -> Option<Record> {
    let (device, what) = name.split_once('-')?;
    let what = match Program::ALL.into_iter().find(|program| program.name() == what) {
        Some(program) => Attached::Program(program),
        None if what == QDISC => Attached::Qdisc,
        None => Attached::Unknown,
    };
    Some(Record { what, device: device.parse().ok()?, name })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn removed(names: &[&str], wanted: &[(u32, Program)]) -> Vec<String> {
        let names = names.iter().map(ToString::to_string);
        unwanted(names, &wanted.iter().copied().collect()).into_iter().map(|r| r.name).collect()
    }

    #[test]
    fn a_qdisc_is_removed_after_its_filters() {
        let names = ["2-clsact", "2-wgn_to_ether", "2-wgn_from_ether"];
        assert_eq!(removed(&names, &[]), ["2-wgn_from_ether", "2-wgn_to_ether", "2-clsact"]);
    }

    #[test]
    fn a_qdisc_stays_while_its_device_has_a_wanted_program() {
        let names = ["2-clsact", "2-wgn_to_ether", "2-wgn_from_ether", "3-clsact"];
        assert_eq!(removed(&names, &[(2, Program::ToEthernet)]), ["2-wgn_from_ether", "3-clsact"]);
    }

    #[test]
    fn another_releases_program_is_removed_and_other_files_are_left_alone() {
        let names = ["2-wgn_old", "notes", "lan-wgn_to_ether"];
        assert_eq!(removed(&names, &[(2, Program::ToEthernet)]), ["2-wgn_old"]);
    }

    #[test]
    fn every_record_that_is_written_is_read_back() {
        let read = |path: PathBuf| parse(path.to_str()?.to_owned()).map(|r| (r.device, r.what));
        for program in Program::ALL {
            let path = program_path(Path::new(""), 7, program);
            assert_eq!(read(path), Some((7, Attached::Program(program))));
        }
        assert_eq!(read(qdisc_path(Path::new(""), 7)), Some((7, Attached::Qdisc)));
    }
}
