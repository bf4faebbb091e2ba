//! What the manual says of itself is true.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use keelson_tests::{run, tool};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn every_command_of_the_tutorial_and_the_guides_is_tested_or_says_that_it_is_not() {
    let tests = files_under(&repository().join("tests/tests"))
        .into_iter()
        .filter_map(|file| fs::read_to_string(file).ok());
    let tests = String::from_iter(tests);
    let mut pages = files_under(&repository().join("docs/guides"));
    pages.push(repository().join("docs/tutorial.md"));
    let mut faults = Vec::new();
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        let (lines, mut is_fenced) = (Vec::from_iter(text.lines()), false);
        for (place, line) in lines.iter().enumerate() {
            is_fenced ^= line.trim().starts_with("```");
            let is_fine = if line.trim() == "```sh" {
                let name = lines[place - 1]
                    .trim()
                    .strip_prefix("<!-- tested by ")
                    .and_then(|it| it.strip_suffix(" -->"));
                name.map_or(lines[place + 1].trim() == "# Not run by a test.", |name| {
                    tests.contains(&format!("fn {name}()"))
                })
            } else {
                is_fenced || !line.starts_with("    keelson ")
            };
            faults.extend((!is_fine).then(|| format!("{}:{}", page.display(), place + 1)));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_link_between_pages_leads_to_a_file() {
    let mut pages = files_under(&repository().join("docs"));
    pages.extend(
        ["README.md", "ARCHITECTURE.md", "CONTRIBUTING.md", "CHANGELOG.md", "SECURITY.md"]
            .map(|name| repository().join(name)),
    );
    let mut broken = Vec::new();
    for page in pages.iter().filter(|page| page.extension().is_some_and(|it| it == "md")) {
        let text = fs::read_to_string(page).unwrap();
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        let missing =
            targets.filter(|target| !target.contains("://") && !page.parent().unwrap().join(target).exists());
        broken.extend(missing.map(|target| format!("{}: {target}", page.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn promtool_accepts_the_alert_rules_and_their_tests_pass() {
    for args in [["check", "rules", "alerts.yml"], ["test", "rules", "alerts.test.yml"]] {
        run(Command::new(tool("promtool")).args(args).current_dir(repository().join("monitoring")))
            .exits(0)
            .mentions("SUCCESS");
    }
}
