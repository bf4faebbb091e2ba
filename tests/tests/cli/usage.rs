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
