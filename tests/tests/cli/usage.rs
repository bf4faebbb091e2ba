use keelson_tests::{keelson, run};

#[test]
fn the_version_is_the_workspaces() {
    // The image's assembly reads this line too.
    assert_eq!(run(keelson().arg("--version")).ok(), concat!("keelson ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn an_unknown_command_is_bad_usage() {
    run(keelson().arg("launch")).exits(2).mentions("launch");
}

#[test]
fn bash_completes_commands_with_the_printed_script() {
    let script = run(keelson().args(["completion", "bash"])).ok();
    let complete =
        "COMP_WORDS=(keelson node reb) COMP_CWORD=2; _keelson keelson reb node; echo \"${COMPREPLY[@]}\"";
    let mut bash = std::process::Command::new("bash");
    let completed =
        keelson_tests::Running::with_input(&mut bash, format!("{script}\n{complete}\n").as_bytes());
    assert_eq!(completed.finish().ok(), "reboot");
}
