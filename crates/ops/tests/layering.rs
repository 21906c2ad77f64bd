//! Checks the direction of the dependencies between crates, and between the modules of the two largest crates.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// What each node depends on directly.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn crates_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_below(&path));
        } else {
            files.push(path);
        }
    }
    files
}

/// Returns a chain of dependencies from one node to another, or back to itself.
fn path_between(graph: &Graph, from: &str, to: &str) -> Option<String> {
    let mut seen = BTreeSet::new();
    let mut unvisited = vec![(from, from.to_owned())];
    while let Some((node, path)) = unvisited.pop() {
        for next in graph.get(node).into_iter().flatten() {
            let path = format!("{path} -> {next}");
            if next == to {
                return Some(path);
            }
            if seen.insert(next) {
                unvisited.push((next, path));
            }
        }
    }
    None
}

fn leading_name(text: &str) -> String {
    text.trim_start()
        .chars()
        .take_while(|c| c.is_alphanumeric() || *c == '_')
        .collect()
}

/// The first name of each path that starts with `prefix`. In `crate::{a::{B, C}, d}` those are `a` and `d`.
fn names_after(prefix: &str, code: &str) -> Vec<String> {
    let mut names = Vec::new();
    for rest in code.split(prefix).skip(1) {
        if !rest.starts_with('{') {
            names.push(leading_name(rest));
            continue;
        }
        let mut depth = 0;
        for (index, character) in rest.char_indices() {
            match character {
                '{' => depth += 1,
                '}' => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                break;
            }
            if depth == 1 && matches!(character, '{' | ',') {
                names.push(leading_name(&rest[index + 1..]));
            }
        }
    }
    names
}

/// Comments and tests may refer to anything.
fn without_comments_and_tests(source: &str) -> String {
    let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines: Vec<&str> = product
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect();
    lines.join("\n")
}

fn module_graph(crate_folder: &str) -> Graph {
    let source_folder = crates_folder().join(crate_folder).join("src");
    let mut graph = Graph::new();
    for file in files_below(&source_folder) {
        if file.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let relative = file
            .strip_prefix(&source_folder)
            .unwrap()
            .with_extension("");
        let mut path: Vec<&str> = relative.iter().map(|part| part.to_str().unwrap()).collect();
        path.retain(|part| !["mod", "lib"].contains(part));
        if path.is_empty() || path.contains(&"tests") {
            continue;
        }
        let code = without_comments_and_tests(&fs::read_to_string(&file).unwrap());
        let mut imported = names_after("crate::", &code);
        imported.extend(names_after(&"super::".repeat(path.len()), &code));
        imported.retain(|name| name != path[0]);
        graph
            .entry(path[0].to_owned())
            .or_default()
            .extend(imported);
    }
    graph
}

/// Each crate of the workspace, without its dev-dependencies.
fn crate_graph() -> Graph {
    let mut graph = Graph::new();
    for file in files_below(&crates_folder())
        .iter()
        .filter(|file| file.ends_with("Cargo.toml"))
    {
        let manifest = fs::read_to_string(file).unwrap();
        let name = manifest
            .lines()
            .find_map(|line| line.strip_prefix("name = "))
            .unwrap();
        let dependencies = graph.entry(name.trim_matches('"').to_owned()).or_default();
        let mut is_dependency = false;
        for line in manifest.lines() {
            if line.starts_with('[') {
                is_dependency = line == "[dependencies]" || line.ends_with(".dependencies]");
            } else if is_dependency && line.starts_with("windlass") {
                dependencies.insert(line.split(['.', ' ']).next().unwrap().to_owned());
            }
        }
    }
    graph
}

#[test]
fn no_two_top_level_modules_import_each_other() {
    for crate_folder in ["ops", "agent"] {
        let graph = module_graph(crate_folder);
        let imports = graph
            .values()
            .flatten()
            .filter(|name| graph.contains_key(*name));
        assert!(
            imports.count() > 0,
            "no imports were found in {crate_folder}"
        );
        let cycles: Vec<String> = graph
            .keys()
            .filter_map(|module| path_between(&graph, module, module))
            .collect();
        assert!(
            cycles.is_empty(),
            "{crate_folder} has import cycles:\n{}",
            cycles.join("\n")
        );
    }
}

#[test]
fn no_provider_depends_on_the_operations_and_those_do_not_depend_on_the_agent() {
    let graph = crate_graph();
    assert!(path_between(&graph, "windlass", "windlass-provider").is_some());
    assert_eq!(path_between(&graph, "windlass-ops", "windlass-agent"), None);
    for entry in fs::read_dir(crates_folder().join("providers")).unwrap() {
        let provider = format!("windlass-{}", entry.unwrap().file_name().display());
        assert!(
            graph.contains_key(&provider),
            "{provider} is not the name of its folder's crate"
        );
        assert_eq!(path_between(&graph, &provider, "windlass-ops"), None);
        assert_eq!(path_between(&graph, "windlass-ops", &provider), None);
    }
}

#[test]
fn an_import_cycle_is_found_through_grouped_imports() {
    let imports = |code| names_after("crate::", code).into_iter().collect();
    let graph = Graph::from([
        ("a".to_owned(), imports("use crate::{other::{X, c}, b::Y};")),
        ("b".to_owned(), imports("crate::a::run()")),
        ("c".to_owned(), imports("use crate::a;")),
    ]);
    assert_eq!(
        path_between(&graph, "a", "a").as_deref(),
        Some("a -> b -> a")
    );
    assert_eq!(path_between(&graph, "c", "c"), None);
}
