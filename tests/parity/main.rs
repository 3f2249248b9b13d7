//! The datapath beside what it replaces, and beside itself. These send too much for an emulated kernel.

mod crowd;
mod oracle;
mod paths;
