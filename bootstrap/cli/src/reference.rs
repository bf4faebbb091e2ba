//! The manual's reference of commands is made from their definitions.

use std::path::{Path, PathBuf};

use clap::{Arg, Command, CommandFactory};

use crate::Cli;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn row(arg: &Arg) -> String {
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let takes_value = arg.get_action().takes_values();
    let values: Vec<_> = arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    let defaults: Vec<_> = arg.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
    if takes_value && !values.is_empty() {
        help += &format!(" [one of: {}]", values.join(", "));
    }
    if takes_value && !defaults.is_empty() {
        help += &format!(" [default: {}]", defaults.join(","));
    }
    if let Some(variable) = arg.get_env() {
        help += &format!(" [variable: {}]", variable.display());
    }
    format!("| `{}` | {} |\n", arg.to_string().replace('|', "\\|"), help.trim().replace('|', "\\|"))
}

fn options<'a>(args: impl Iterator<Item = &'a Arg>) -> String {
    let shown =
        args.filter(|arg| !arg.is_hide_set() && !["help", "version"].contains(&arg.get_id().as_str()));
    match String::from_iter(shown.map(row)) {
        rows if rows.is_empty() => rows,
        rows => format!("\n| argument | meaning |\n| --- | --- |\n{rows}"),
    }
}

fn sections(command: &Command, name: &str) -> String {
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    let section = |it: &Command| {
        let name = format!("{name} {}", it.get_name());
        let about = it.get_about().map(ToString::to_string).unwrap_or_default();
        match it.has_subcommands() {
            true => sections(it, &name),
            false => format!(
                "\n## {name}\n\n{about}.\n{}",
                options(it.get_arguments().filter(|arg| !arg.is_global_set()))
            ),
        }
    };
    shown.map(section).collect()
}

#[test]
fn the_reference_of_commands_is_current() {
    let mut cli = Cli::command();
    cli.build();
    let page = format!(
        "# Commands\n\nThis page is generated from the commands' definitions. Every command takes these options:\n{}{}",
        options(cli.get_arguments()),
        sections(&cli, "keelson")
    );
    let path = repository().join("docs/reference/commands.md");
    if std::env::var_os("KEELSON_BLESS").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == page,
        "it is stale; run this test with KEELSON_BLESS=1"
    );
}
