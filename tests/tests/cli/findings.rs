//! docs/findings.md lists exactly the codes that the source can give.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const PAGE: &str = "docs/findings.md";

fn root() -> PathBuf {
    let here = std::env::current_dir().unwrap();
    here.ancestors().find(|directory| directory.join(PAGE).exists()).expect("the repository").into()
}

fn product_sources(directory: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_string_lossy();
        if name.starts_with('.') || ["target", "dist", "tests", "tests.rs"].contains(&&*name) {
            continue;
        }
        if path.is_dir() {
            product_sources(&path, found);
        } else if name.ends_with(".rs") {
            found.push(path);
        }
    }
}

/// The first argument of each constructor outside test modules: `None` where it is no literal.
fn codes_in(source: &str) -> Vec<Option<String>> {
    let mut lines = source.lines().peekable();
    let mut product = String::new();
    while let Some(line) = lines.next() {
        if line == "#[cfg(test)]" && lines.peek().is_some_and(|next| next.ends_with('{')) {
            lines.find(|line| *line == "}");
        } else if !line.trim_start().starts_with("//") {
            product += line;
        }
    }
    let calls =
        ["Finding::error(", "Finding::warning("].into_iter().flat_map(|call| product.split(call).skip(1));
    calls.map(|rest| Some(rest.trim_start().strip_prefix('"')?.split('"').next()?.to_owned())).collect()
}

#[test]
fn only_the_products_own_codes_are_collected() {
    let source = "Finding::error(\n  \"a\", x);\n// Finding::error(\"b\")\n#[cfg(test)]\nmod tests {\n  Finding::error(\"c\")\n}\n\
                  Finding::warning(code)";
    assert_eq!(codes_in(source), [Some("a".to_owned()), None]);
}

#[test]
fn every_code_has_one_row_and_every_row_a_code() {
    let root = root();
    let (mut sources, mut in_source, mut faults) = (Vec::new(), BTreeMap::new(), Vec::new());
    product_sources(&root, &mut sources);
    for path in &sources {
        let place = path.strip_prefix(&root).unwrap().display().to_string();
        for code in codes_in(&fs::read_to_string(path).unwrap()) {
            match code
                .filter(|code| code.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')))
            {
                Some(code) => drop(in_source.insert(code, place.clone())),
                None => faults.push(format!("{place} has a code that is not a kebab-case literal")),
            }
        }
    }
    let page = fs::read_to_string(root.join(PAGE)).unwrap();
    let mut listed = BTreeSet::new();
    for row in page.lines().filter(|line| line.starts_with("| `")) {
        let cells: Vec<_> = row.trim_matches('|').split(" | ").map(str::trim).collect();
        let code = cells[0].trim_matches('`');
        for (is_wrong, what) in [
            (cells.len() != 3 || cells.contains(&""), "needs a cause and a remedy"),
            (!listed.insert(code), "has two rows"),
            (!in_source.contains_key(code), "has a row, and is not in the source"),
        ] {
            faults.extend(is_wrong.then(|| format!("{code} {what}")));
        }
    }
    let unlisted = in_source.iter().filter(|(code, _)| !listed.contains(code.as_str()));
    faults.extend(unlisted.map(|(code, place)| format!("{code} ({place}) has no row")));
    assert!(!listed.is_empty() && faults.is_empty(), "{PAGE}:\n{}", faults.join("\n"));
}
