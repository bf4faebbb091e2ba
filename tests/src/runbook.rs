//! The commands of docs/guides/recovery.md, so that tests run what operators are told to.

/// The arguments of the runbook's `keelson` command that starts with `start`.
#[track_caller]
pub fn runbook(start: &str) -> String {
    let page = include_str!("../../docs/guides/recovery.md").replace("\\\n", "");
    let commands = page.lines().filter_map(|line| line.trim().strip_prefix("keelson "));
    let command = commands.filter(|command| command.starts_with(start)).min_by_key(|command| command.len());
    let command = command.unwrap_or_else(|| panic!("the runbook has no `keelson {start}`"));
    command.split(" # ").next().unwrap_or_default().trim().to_owned()
}
