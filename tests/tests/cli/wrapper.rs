//! The script of `keelson wrapper`, in front of a `docker` that prints its arguments.

use std::fs;
use std::process::Command;

use keelson_tests::{keelson, run};

#[test]
fn paths_outside_the_directory_are_mounted_and_the_images_own_are_not_hidden() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().to_str().unwrap();
    for name in ["work", "my bundles", "keys", "out"] {
        fs::create_dir(directory.path().join(name)).unwrap();
    }
    fs::write(format!("{root}/keelson"), run(keelson().arg("wrapper")).ok()).unwrap();
    fs::write(format!("{root}/docker"), "#!/bin/sh\nprintf '%s\\n' \"$@\"\n").unwrap();
    let script = format!(
        "chmod +x docker; cd work; PATH={root}:$PATH KEELSON_MOUNTS=../keys sh ../keelson up --bundle '../my bundles/a.tar' \
         --trace={root}/out/t.json {root}/out/b /usr/local/x /etc/hostname /healthz '*' -- ../pod {root}/y"
    );
    let printed = run(Command::new("sh")
        .args(["-ec", &script])
        .current_dir(root)
        .env_clear()
        .env("PATH", "/usr/bin:/bin"))
    .ok();
    let printed = printed.replace(root, "@");
    let (options, arguments) = printed.split_once("\nkeelson\n").unwrap();
    let same_place = |line: &&str| {
        line.split_once(':').is_some_and(|(host, inside)| host == inside) && !line.contains("docker.sock")
    };
    let mut mounted: Vec<_> =
        options.lines().filter(same_place).filter_map(|line| line.split(':').next()).collect();
    mounted.sort_unstable();
    assert_eq!(mounted, ["/etc/hostname", "@/keys", "@/my bundles", "@/out"]);
    let expected = "up|--bundle|@/my bundles/a.tar|--trace=@/out/t.json|@/out/b|/usr/local/x|/etc/hostname|/healthz|*|--|../pod|@/y";
    assert_eq!(arguments.replace('\n', "|"), expected);
}
