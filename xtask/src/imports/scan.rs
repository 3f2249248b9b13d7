//! Finds which source files of a crate import which.
//!
//! A file imports the file of the last module in each path that it names, in a `use` or in code.
//! Re-exports are not followed: `use super::X` imports the parent, wherever `X` is defined. The scan
//! reads tokens rather than a syntax tree, so it also sees the paths in a macro's arguments.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use proc_macro2::{Delimiter, Spacing, TokenStream, TokenTree};

/// The segments of a Rust path. For a module they start at the crate root, whose own path is empty.
type Segments = Vec<String>;
/// The paths that a module names, each with the name that it is bound to if it is in a `use`.
type Paths = Vec<(Segments, Option<String>)>;
/// Returns the text of a file, if the file exists.
type Read<'a> = &'a dyn Fn(&Path) -> Option<String>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceFile {
    pub path: PathBuf,
    pub module: Segments,
}

#[derive(Debug)]
pub struct Import {
    pub from: SourceFile,
    pub to: SourceFile,
    /// The first path in `from` that leads to `to`, for messages.
    pub written: String,
}

struct Module {
    /// The file that holds the module. An inline module shares its parent's.
    file: SourceFile,
    paths: Paths,
}

struct Scanner<'a> {
    read: Read<'a>,
    modules: BTreeMap<Segments, Module>,
}

/// Every import between two files of the crate whose `lib.rs` or `main.rs` is `root`, once each.
/// Items under `#[cfg(test)]` are left out.
pub fn imports(root: &Path, read: Read) -> Result<Vec<Import>> {
    let mut scanner = Scanner { read, modules: BTreeMap::new() };
    scanner.add_file(&[], &[root.to_owned()], root.parent().unwrap_or(root))?;
    let mut found = BTreeMap::new();
    for (name, module) in &scanner.modules {
        for (path, _) in &module.paths {
            let target = scanner.resolve(name, path).filter(|to| **to != module.file);
            if let Some(to) = target {
                found.entry((module.file.clone(), to.clone())).or_insert_with(|| path.join("::"));
            }
        }
    }
    Ok(found.into_iter().map(|((from, to), written)| Import { from, to, written }).collect())
}

impl Scanner<'_> {
    /// Adds the first of `candidates` that exists. `folder` holds the files of the module's children.
    fn add_file(&mut self, name: &[String], candidates: &[PathBuf], folder: &Path) -> Result<()> {
        let found = candidates.iter().find_map(|path| Some((path.clone(), (self.read)(path)?)));
        let (path, text) = found.with_context(|| format!("cannot read any of {candidates:?}"))?;
        let tokens = text.parse().map_err(|_| anyhow!("cannot parse {}", path.display()))?;
        self.add_module(name, &SourceFile { path, module: name.to_vec() }, tokens, folder)
    }

    fn add_module(
        &mut self,
        name: &[String],
        file: &SourceFile,
        tokens: TokenStream,
        folder: &Path,
    ) -> Result<()> {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let (mut rest, mut own_tokens) = (&tokens[..], Vec::new());
        loop {
            rest = match skip_test_items(rest) {
                [] => break,
                [TokenTree::Ident(word), TokenTree::Ident(child), body, rest @ ..]
                    if word == "mod" =>
                {
                    let folder = folder.join(child.to_string());
                    let child = [name, &[child.to_string()]].concat();
                    if let TokenTree::Group(body) = body {
                        self.add_module(&child, file, body.stream(), &folder)?;
                    } else {
                        let candidates = [folder.with_extension("rs"), folder.join("mod.rs")];
                        self.add_file(&child, &candidates, &folder)?;
                    }
                    rest
                }
                [token, rest @ ..] => {
                    own_tokens.push(token.clone());
                    rest
                }
            };
        }
        let mut paths = Vec::new();
        collect_paths(&own_tokens, &[], false, &mut paths);
        self.modules.insert(name.to_vec(), Module { file: file.clone(), paths });
        Ok(())
    }

    /// The file of the last module in `path`, which is written in the module `scope`.
    fn resolve(&self, scope: &[String], path: &[String]) -> Option<&SourceFile> {
        let (first, rest) = path.split_first()?;
        // After `use crate::node`, the path `node::maps::X` stands for `crate::node::maps::X`.
        let used = self.modules[scope].paths.iter().find(|(_, name)| name.as_ref() == Some(first));
        let is_child = self.modules.contains_key(&[scope, &path[..1]].concat());
        let start = used.filter(|_| !is_child).map_or(&path[..1], |(full, _)| full);
        let mut current = scope.to_vec();
        for segment in start.iter().chain(rest) {
            let child = [&current[..], std::slice::from_ref(segment)].concat();
            current = match segment.as_str() {
                "crate" => Vec::new(),
                "self" => current,
                "super" => current.split_last()?.1.to_vec(),
                _ if self.modules.contains_key(&child) => child,
                _ => break,
            };
        }
        self.modules.get(&current).map(|module| &module.file)
    }
}

/// Collects the paths in `tokens`. Within the braces of `use a::{b, c}`, `prefix` is `a`.
fn collect_paths(mut tokens: &[TokenTree], prefix: &[String], mut in_use: bool, paths: &mut Paths) {
    loop {
        tokens = match skip_test_items(tokens) {
            [] => return,
            // `pub(in crate::a)` names a module without importing it.
            [TokenTree::Ident(word), TokenTree::Group(group), rest @ ..]
                if word == "pub" && group.to_string().starts_with("(in ") =>
            {
                rest
            }
            [TokenTree::Ident(word), rest @ ..] if word == "use" => {
                in_use = true;
                rest
            }
            [TokenTree::Ident(first), rest @ ..] => {
                read_path([prefix, &[first.to_string()]].concat(), rest, in_use, paths)
            }
            [TokenTree::Group(group), rest @ ..] => {
                collect_paths(&inside(group), prefix, in_use, paths);
                rest
            }
            // A path that starts with `::` is in another crate. Its empty segment matches no module.
            all if after_colons(all).is_some() => {
                read_path(vec![String::new()], all, in_use, paths)
            }
            [token, rest @ ..] => {
                in_use &= token.to_string() != ";";
                rest
            }
        };
    }
}

/// Reads the rest of a path that starts with `path`, records it, and returns the tokens after it.
fn read_path<'a>(
    mut path: Segments,
    mut tokens: &'a [TokenTree],
    in_use: bool,
    paths: &mut Paths,
) -> &'a [TokenTree] {
    while let Some([TokenTree::Ident(segment), rest @ ..]) = after_colons(tokens) {
        path.push(segment.to_string());
        tokens = rest;
    }
    let (name, rest) = match (after_colons(tokens), tokens) {
        (Some([TokenTree::Group(group), rest @ ..]), _) => {
            collect_paths(&inside(group), &path, true, paths);
            return rest;
        }
        // A glob, or generic arguments.
        (Some(rest), _) => (None, rest),
        (_, [TokenTree::Ident(word), name, rest @ ..]) if in_use && word == "as" => {
            (Some(name.to_string()), rest)
        }
        _ if in_use => (path.iter().rfind(|segment| *segment != "self").cloned(), tokens),
        // A single word outside a `use` is a keyword, a local name, or one that a `use` brought in.
        _ if path.len() == 1 => return tokens,
        _ => (None, tokens),
    };
    paths.push((path, name));
    rest
}

fn inside(group: &proc_macro2::Group) -> Vec<TokenTree> {
    group.stream().into_iter().collect()
}

/// The tokens after a leading `::`, if there is one.
fn after_colons(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let [TokenTree::Punct(one), TokenTree::Punct(two), rest @ ..] = tokens else { return None };
    (one.as_char() == ':' && one.spacing() == Spacing::Joint && two.as_char() == ':')
        .then_some(rest)
}

/// Skips each leading item that is marked `#[cfg(test)]`. An item ends with `;` or with its body.
fn skip_test_items(mut tokens: &[TokenTree]) -> &[TokenTree] {
    while let [TokenTree::Punct(mark), TokenTree::Group(attribute), item @ ..] = tokens
        && mark.as_char() == '#'
        && attribute.stream().to_string().replace(' ', "") == "cfg(test)"
    {
        let end = item.iter().position(|token| match token {
            TokenTree::Punct(mark) => mark.as_char() == ';',
            TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
            _ => false,
        });
        tokens = end.map_or(&[], |end| &item[end + 1..]);
    }
    tokens
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// The imports of a crate with these files, whose root is `main.rs`.
    pub fn imports_of(files: &[(&str, &str)]) -> Vec<Import> {
        let read = |path: &Path| {
            let file = files.iter().find(|(name, _)| Path::new(name) == path);
            file.map(|(_, text)| (*text).to_owned())
        };
        imports(Path::new("main.rs"), &read).unwrap()
    }

    pub fn arrows<'a>(imports: impl IntoIterator<Item = &'a Import>) -> Vec<String> {
        let arrow = |Import { from, to, .. }: &Import| {
            format!("{} > {}", from.path.display(), to.path.display())
        };
        imports.into_iter().map(arrow).collect()
    }

    /// The imports of `p/a.rs` when it holds `code`.
    fn imported_by(code: &str) -> Vec<String> {
        let parent = "mod a; mod b;";
        let files = [("main.rs", "mod p;"), ("p/mod.rs", parent), ("p/a.rs", code), ("p/b.rs", "")];
        imports_of(&files).iter().map(|import| import.to.path.display().to_string()).collect()
    }

    #[test]
    fn a_sibling_is_imported_however_its_path_is_written() {
        for code in [
            "use crate::p::b::B;",
            "use super::b;",
            "use super::{b::{self, B as Other}};",
            "use {super::b::B, std::fmt};",
            "use self::super::b::*;",
            "fn f(b: Vec<super::b::B>) {}",
            "fn f() { use super::b::B; }",
            "fn f() { super::b::g::<u8>() }",
            "fn f() { println!(\"{}\", crate::p::b::B); }",
            "mod inner { use super::super::b::B; }",
            "#[cfg(test)] mod tests {} use super::b::B;",
        ] {
            assert_eq!(imported_by(code), ["p/b.rs"], "{code}");
        }
    }

    #[test]
    fn a_path_through_an_imported_module_is_followed() {
        for code in ["use crate::p; type T = p::b::B;", "use crate::p as q; type T = q::b::B;"] {
            assert_eq!(imported_by(code), ["p/b.rs", "p/mod.rs"], "{code}");
        }
    }

    #[test]
    fn test_code_comments_visibility_and_other_crates_are_no_imports() {
        for code in [
            "#[cfg(test)] mod tests { use crate::p::b::B; }",
            "#[cfg(test)] mod tests;",
            "impl A { #[cfg(test)] fn f(_: super::b::B) {} }",
            "/// See [`super::b::B`].\nconst A: &str = \"super::b::B\";",
            "pub(in crate::p) struct A; pub(super) struct B;",
            "use b::B; use anyhow::anyhow;",
        ] {
            assert_eq!(imported_by(code), [""; 0], "{code}");
        }
    }

    #[test]
    fn a_leading_double_colon_names_another_crate_and_not_the_child_of_that_name() {
        let root = "mod kube; use ::kube::Api; use ::kube::{A, B}; fn f(_: ::kube::Client) {}";
        assert_eq!(arrows(&imports_of(&[("main.rs", root), ("kube.rs", "")])), [""; 0]);
    }

    #[test]
    fn a_missing_file_is_an_error_that_names_it() {
        let read = |path: &Path| (path == "main.rs").then(|| "mod gone;".to_owned());
        let error = imports(Path::new("main.rs"), &read).unwrap_err();
        assert!(error.to_string().contains("gone.rs"), "{error}");
    }
}
