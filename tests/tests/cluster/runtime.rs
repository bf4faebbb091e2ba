//! The runtime on one host whose Docker has settings of its own.

use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, eventually};
use serde_json::json;

#[test]
fn the_runtime_follows_the_file_and_the_host() {
    let (lab, [node]) = Lab::start(["node1:loaded"]);
    let daemon = json!({"no-new-privileges": true});
    node.write("/etc/docker/daemon.json", daemon.to_string());
    node.restart();

    node.up(&cluster_file(&[(&node, EVERY_ROLE)]));
    node.start_pod("plain", &node);

    lab.check("pods do not inherit Docker's no-new-privileges", || {
        assert_eq!(node.kubectl("exec plain -- grep NoNewPrivs /proc/self/status"), "NoNewPrivs:\t0");
    });

    lab.check("container metrics have names", || {
        eventually("the pod's container is named", 60, || {
            let metrics =
                node.try_kubectl("get --raw /api/v1/nodes/node1/proxy/metrics/cadvisor").result()?;
            let labels = [r#"container="main""#, r#"pod="plain""#, r#"image="localhost/lab/busybox:1""#];
            let is_named = metrics.lines().any(|line| labels.iter().all(|label| line.contains(label)));
            if is_named { Ok(()) } else { Err(format!("no line has {labels:?}")) }
        });
    });

    lab.check("shims are outside containerd's container, and containerd ends with it", || {
        assert_only_containerd_ends_with_its_container(&node);
    });
}

fn assert_only_containerd_ends_with_its_container(node: &Host) {
    let container = node.sh("docker inspect -f '{{.Id}}' keelson-containerd");
    let shims = "pgrep -f '[s]him-runc-v2 -namespace k8s.io'";
    let running = node.sh(shims);
    for shim in running.lines() {
        let groups = node.sh(&format!("cat /proc/{shim}/cgroup"));
        // runc 1.2 and later kill the whole group of version 2, whose line starts with 0.
        assert!(!groups.lines().any(|line| line.starts_with("0::") && line.contains(&container)), "{groups}");
    }
    for verb in ["stop", "kill"] {
        let containerd = eventually("containerd runs", 30, || {
            node.try_sh("pgrep -of '^/run/keelson/runtime/.*/containerd --config'").result()
        });
        node.sh(&format!("docker {verb} keelson-containerd"));
        eventually("containerd has ended", 10, || {
            node.try_sh(&format!("test ! -e /proc/{containerd}/exe")).result()
        });
        node.sh("docker start keelson-containerd");
    }
    let surviving = node.sh(shims);
    assert!(running.lines().all(|shim| surviving.lines().any(|it| it == shim)), "{running} / {surviving}");
}
