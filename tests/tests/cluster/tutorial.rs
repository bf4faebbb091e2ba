use keelson_tests::{Lab, WORKLOAD_IMAGE};

#[test]
#[ignore = "long: make test-full"]
fn the_tutorial_runs_as_it_is_printed() {
    let (_lab, hosts) = Lab::start(["node1:appliance", "node2", "node3"]);
    let page = include_str!("../../../docs/tutorial.md");
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("\n```").unwrap().0);
    let blocks: Vec<_> = blocks.collect();
    let (before, after) =
        blocks.split_at(blocks.iter().position(|block| block.contains("--image=")).unwrap());
    hosts[2].allow_reboot();
    let first_start = hosts[2].sh("cut -d' ' -f22 /proc/1/stat");

    hosts[0].sh(&format!("set -x\n{}", before.join("\n")));
    // The lab has no way to Docker Hub.
    for host in &hosts {
        host.load_workload();
        host.sh(&format!("ctr -a /run/keelson/containerd.sock -n k8s.io images tag {WORKLOAD_IMAGE} docker.io/library/busybox:1.37"));
    }
    let printed = hosts[0].sh(&format!("set -x\nexport PATH=~/bin:$PATH\n{}", after.join("\n")));

    assert_eq!(printed.lines().filter(|line| *line == "Welcome").count(), 2, "{printed}");
    assert!(printed.contains("Alice was refused."), "{printed}");
    assert_ne!(hosts[2].sh("cut -d' ' -f22 /proc/1/stat"), first_start);
    assert_eq!(hosts[0].keelson("status --output json").exits(0).json()["findings"], serde_json::json!([]));
}
