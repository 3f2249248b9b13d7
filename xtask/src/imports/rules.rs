//! Decides which imports are not allowed.

use std::collections::BTreeSet;

use super::scan::{Import, SourceFile};

/// The top-level modules of the `wgnode` crate, highest layer first. A module may import from its
/// own layer and from those below. Every module that is not listed is in a layer below all of these.
const LAYERS: [&[&str]; 5] = [
    &["cli"],
    &["admin", "agent", "controller", "portal", "route_agent", "standalone"],
    &["inspect"],
    &["failover"],
    &["kube", "node", "telemetry"],
];

/// The imports from whose target other imports lead back to their source.
pub fn in_cycles(imports: &[Import]) -> Vec<&Import> {
    let leads_back = |first: &&Import| {
        let (mut reached, mut pending) = (BTreeSet::new(), vec![&first.to]);
        while let Some(file) = pending.pop() {
            let next = imports.iter().filter(|import| import.from == *file);
            pending.extend(next.map(|import| &import.to).filter(|to| reached.insert(*to)));
        }
        reached.contains(&first.from)
    };
    imports.iter().filter(leads_back).collect()
}

/// The imports whose target is in a higher layer than their source.
pub fn against_layers(imports: &[Import]) -> Vec<&Import> {
    // The crate root has no depth, which sorts above every layer.
    let depth = |file: &SourceFile| {
        let top_level = file.module.first()?.as_str();
        Some(LAYERS.iter().take_while(|layer| !layer.contains(&top_level)).count())
    };
    imports.iter().filter(|import| depth(&import.to) < depth(&import.from)).collect()
}

#[cfg(test)]
mod tests {
    use super::super::scan::tests::{arrows, imports_of};
    use super::*;

    #[test]
    fn only_the_imports_that_form_a_cycle_are_reported() {
        let imports = imports_of(&[
            ("main.rs", "mod a; mod b; mod c; mod d; use a::A;"),
            ("a.rs", "use crate::b::B;"),
            ("b.rs", "use crate::c::C;"),
            ("c.rs", "use crate::{a::A, d::D};"),
            ("d.rs", ""),
        ]);
        assert_eq!(arrows(in_cycles(&imports)), ["a.rs > b.rs", "b.rs > c.rs", "c.rs > a.rs"]);
    }

    #[test]
    fn a_parent_and_its_child_can_form_a_cycle() {
        let cycle = |parent| {
            let imports = imports_of(&[("main.rs", parent), ("a.rs", "use super::Shared;")]);
            arrows(in_cycles(&imports))
        };
        assert_eq!(cycle("mod a; pub use a::A;"), ["a.rs > main.rs", "main.rs > a.rs"]);
        assert_eq!(cycle("mod a;"), [""; 0]);
    }

    #[test]
    fn a_module_may_import_its_own_layer_and_lower_ones_only() {
        for (from, to, is_allowed) in [
            ("cli", "agent", true),
            ("agent", "text", true),
            ("kube", "node", true),
            ("standalone", "cli", false),
            ("inspect", "controller", false),
            ("node", "inspect", false),
            ("text", "node", false),
        ] {
            let imports = imports_of(&[
                ("main.rs", &format!("mod {from}; mod {to}; use {from}::X;")),
                (&format!("{from}/mod.rs"), "mod inner;"),
                (&format!("{from}/inner.rs"), &format!("use crate::{to}::X;")),
                (&format!("{to}.rs"), ""),
            ]);
            assert_eq!(against_layers(&imports).is_empty(), is_allowed, "{from} > {to}");
        }
    }
}
