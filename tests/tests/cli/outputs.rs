//! A file that is named for an output.

use std::fs;
use std::os::unix::fs::symlink;

use keelson_tests::{keelson, run};

#[test]
fn an_output_replaces_no_other_kind_of_file_and_is_refused_before_any_work() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    let attempt =
        |command: &str, file: &str| run(keelson().current_dir(&directory).args(command.split(' ')).arg(file));
    fs::write(path("recovery.key"), "the only copy").unwrap();
    fs::write(path("empty"), "").unwrap();
    symlink("empty", path("link")).unwrap();
    fs::create_dir(path("directory")).unwrap();
    for command in ["up --trace", "doctor --report", "bundle create --out"] {
        attempt(command, "recovery.key").exits(2).mentions("a file that is not a");
        attempt(command, "link").exits(2).mentions("a link or a device");
        attempt(command, "directory").exits(2).mentions("a link or a device");
        attempt(command, "recovery.key/").exits(2).mentions("Not a directory");
        attempt(command, "absent/file").exits(2).mentions("absent is not a directory");
    }
    assert_eq!(fs::read_to_string(path("recovery.key")).unwrap(), "the only copy");

    // These get as far as the cluster file, which is absent.
    fs::write(path("earlier.json"), r#"{"traceEvents":[]}"#).unwrap();
    for file in ["new.json", "empty", "earlier.json"] {
        attempt("up --trace", file).exits(2).mentions("cluster.yml");
    }
}
