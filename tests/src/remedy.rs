//! The commands in a finding's remedy, so that tests run what operators are told to.

use serde_json::Value;

use crate::Host;

fn text(finding: &Value) -> &str {
    finding["remedy"].as_str().unwrap_or_else(|| panic!("{finding} has no remedy"))
}

/// What stands in backticks, in its order.
pub fn commands(finding: &Value) -> Vec<String> {
    text(finding).split('`').skip(1).step_by(2).map(str::to_owned).collect()
}

/// The one in backticks that starts with `start`.
#[track_caller]
pub fn command(finding: &Value, start: &str) -> String {
    let found = commands(finding).into_iter().find(|command| command.starts_with(start));
    found.unwrap_or_else(|| panic!("there is no `{start}` in the remedy of {finding}"))
}

/// Runs the indented lines, each on the host that the heading above it names.
#[track_caller]
pub fn follow(finding: &Value, hosts: &[Host]) {
    let mut on = None;
    for line in text(finding).lines() {
        match line.strip_prefix("  ") {
            Some(command) => {
                let host: &Host = on.unwrap_or_else(|| panic!("no host is named in {finding}"));
                host.sh(command);
            }
            None => on = hosts.iter().find(|host| line.starts_with(&format!("On {}, ", host.name))),
        }
    }
}
