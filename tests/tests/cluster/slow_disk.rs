//! Waits on a throttled etcd disk, each beside a fixed limit that the same work misses.

use keelson_tests::manifests::{bulk, yaml};
use keelson_tests::{EVERY_ROLE, Host, Lab, Running, cluster_file, eventually};

const IOPS: u32 = 10;
/// For each version of the addon, enough ConfigMaps to need over 90 s. Changing one is cheaper than making it.
const MAPS: [usize; 2] = [400, 580];
const FIXED_LIMIT: u64 = 45;

#[test]
#[ignore = "long: make test-full"]
fn a_slow_disk_is_waited_for() {
    let (lab, [node]) = Lab::start(["node1:loaded"]);
    node.write("bulk.yaml", "");
    node.slow_disk(30);
    node.up(&(cluster_file(&[(&node, EVERY_ROLE)]) + "addons_include: [bulk.yaml]\n"))
        .mentions("disk is slow");

    lab.step("the timeouts and leases that follow the measurement do not flap");
    node.slow_disk(0);
    let containers = node.containers();
    node.keelson("up").exits(0);
    assert_eq!(node.containers(), containers);
    node.load_workload();

    lab.step("the throttle starts in the middle of the wait");
    let run = start(&node, 0);
    // Without its namespace nothing of the addon is written, so the throttle meets all of the work.
    eventually("the deadline is given", 30, || run.output().find(": deadline").ok_or_else(|| run.output()));
    node.slow_disk(IOPS);
    node.kubectl("create namespace bulk");
    let (installing, told) = finish(&node, run, 0);
    assert!(told.matches(": deadline").count() > 1, "the deadline did not move: {told}");

    lab.step("the disk is slow from the start, and the Job is replaced");
    let (replacing, told) = finish(&node, start(&node, 1), 1);
    assert!(told.contains("replacing Job bulk/last"), "{told}");
    assert!(installing > 90.0 && replacing > 90.0, "the disk was not slow enough to prove anything");
    assert_eq!(node.containers(), containers, "a component lost its lease");
}

fn start(node: &Host, version: usize) -> Running {
    node.write("bulk.yaml", yaml(&bulk("bulk", MAPS[version], &version.to_string())));
    node.spawn_keelson("", "addons apply --output json")
}

/// Gives the seconds that the addon needed, and what the run printed as it went.
fn finish(node: &Host, run: Running, version: usize) -> (f64, String) {
    // The control polls for the same work every five seconds, as RKE does.
    let get =
        format!("/lab/tools/kubectl --kubeconfig kube_config_cluster.yml get -n bulk -l version={version}");
    let maps = MAPS[version];
    let done = format!(
        "[ $({get} configmaps -o name | wc -l) = {maps} ] && {get} jobs --no-headers | grep -q Complete"
    );
    node.write("control.sh", format!("until {done}; do sleep 5; done\n"));
    let control = || node.try_sh(&format!("timeout {FIXED_LIMIT} bash control.sh"));
    control().exits(124);

    let outcome = run.finish();
    outcome.exits(0).mentions(&format!("| ran {version}"));
    control().exits(0);
    let report = outcome.json();
    let addon =
        report["addons"].as_array().unwrap().iter().find(|addon| addon["name"] == "bulk.yaml").unwrap();
    let [needed, given] =
        ["needed_seconds", "deadline_seconds"].map(|key| addon["timing"][key].as_f64().unwrap());
    eprintln!("{}needed {needed:.0} s, and was given {given:.0} s", outcome.stderr);
    assert!(given >= needed, "{outcome}");
    (needed, outcome.stderr)
}
