//! The programs for cluster routes. The `control` tier runs them, and that has only the host's kernel.

use anyhow::Result;
use aya::EbpfLoader;
use aya::programs::SchedClassifier;

#[test]
fn every_kernels_verifier_accepts_the_transit_programs() -> Result<()> {
    let object = aya::include_bytes_aligned!("../../ebpf/transit.bpf.o");
    let (mut ebpf, mut loaded) = (EbpfLoader::new().btf(None).load(object)?, 0);
    for (_, program) in ebpf.programs_mut() {
        <&mut SchedClassifier>::try_from(program)?.load()?;
        loaded += 1;
    }
    assert_eq!(loaded, 3);
    Ok(())
}
