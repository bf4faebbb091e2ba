//! What the last release made goes on under this one.

use std::process::Command;

use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, eventually, run};
use serde_json::json;

/// The state, etcd's data, the snapshots and `recovery.key` of a one-host cluster with the Secret `kept`, as the
/// release of cluster state 1 left them. Its snapshot `frozen` is from before the ConfigMap `later` was made.
const FROZEN_HOST: &[u8] = include_bytes!("host-1.tar.zst");

#[track_caller]
fn assert_secret(host: &Host) {
    assert_eq!(host.kubectl("get secret kept -o jsonpath={.data.key} | base64 -d"), "value");
}

#[test]
fn frozen_host_directories_come_up_with_their_data_and_snapshots() {
    let (lab, [host]) = Lab::start(["node1:loaded"]);
    host.feed("tar --zstd -xC /", FROZEN_HOST).ok();
    host.up(&cluster_file(&[(&host, EVERY_ROLE)]));
    assert_secret(&host);
    host.kubectl("get configmap later");
    assert_eq!(host.try_sh("cat /var/lib/keelson/state/state.json").json()["format"], 2);

    lab.step("its snapshot restores");
    host.keelson("snapshot restore frozen --yes").exits(0);
    assert_secret(&host);
    host.try_kubectl("get configmap later").exits(1).mentions("NotFound");
}

#[test]
#[ignore = "long: make test-full"]
fn a_cluster_of_the_last_release_gets_the_fixes_from_one_up() {
    let (lab, [store, a, b, c, worker]) = Lab::start(["store9", "node1", "node2", "node3", "node4"]);
    let nodes = cluster_file(&[(&a, EVERY_ROLE), (&b, "etcd"), (&c, "etcd"), (&worker, "worker")]);
    a.load_released_appliance(None);
    a.up(&format!("{nodes}services: {{etcd: {{{}}}}}\n", store.serve_bucket()));
    a.kubectl("create secret generic kept --from-literal key=value");
    a.start_pod("near", &a);
    a.start_pod("far", &worker);
    a.keelson("snapshot save --name released").exits(0);
    a.sh("cp kube_config_cluster.yml released.yml");
    let processes = || [&a, &worker].map(|host| host.sh("pgrep -fx 'sleep 1000000'"));
    let pods = processes();
    assert_eq!(a.api_status("", "/version"), "200");

    lab.step("the dry run shows the fixes, and changes nothing");
    a.load_appliance(None);
    let containers = a.containers();
    let plan = a.keelson("up --dry-run");
    for step in
        ["node2: replace etcd", "node1: replace kube-apiserver", "grant the", "write the cluster state"]
    {
        plan.exits(0).mentions(step);
    }
    assert_eq!(a.containers(), containers);

    lab.step(&a.keelson("up").exits(0).stderr);
    assert_eq!(a.keelson("up --dry-run --output json").json()["steps"], json!([]));
    assert_secret(&a);
    assert_eq!(processes(), pods);
    a.kubectl("--kubeconfig released.yml get nodes");
    assert!(!a.kubectl("auth whoami").contains("system:masters"));
    assert_eq!(a.api_status("", "/version"), "401");
    a.kubectl(&format!(
        "exec near -- ping -c 1 -W 5 {}",
        a.kubectl("get pod far -o jsonpath={.status.podIP}")
    ));
    a.kubectl("exec far -- nslookup kubernetes.default.svc.cluster.local");

    lab.step("two founders that boot without their disks found nothing");
    for host in [&b, &c] {
        host.sh("mv /var/lib/keelson/etcd/member /var/lib/unmounted");
        host.restart();
        host.sh("test ! -e /var/lib/keelson/etcd/member");
    }

    lab.step("the old release's snapshot and the log that both releases wrote restore");
    a.keelson("snapshot restore latest --at end --yes").exits(0);
    assert_secret(&a);
    a.keelson("snapshot restore released --yes").exits(0);
    assert_secret(&a);
    eventually("status is content", 60, || a.keelson("status").result());
}

/// How many members the database of this host's etcd takes for learners. Defragmenting drops what it once held.
fn stored_learners(host: &Host) -> String {
    host.sh("rm -rf /var/lib/copy; mkdir -p /var/lib/copy/member/snap
        docker pause keelson-etcd >/dev/null
        cp /var/lib/keelson/etcd/member/snap/db /var/lib/copy/member/snap/
        docker unpause keelson-etcd >/dev/null
        /lab/tools/etcdutl defrag --data-dir /var/lib/copy >&2
        { grep -aoF '\"isLearner\":true' /var/lib/copy/member/snap/db || true; } | wc -l")
}

#[test]
#[ignore = "long: make test-full"]
fn a_cluster_of_the_last_release_gets_the_new_agent_and_then_the_newest_parts_under_running_pods() {
    let (lab, [a, b, c]) = Lab::start(["node1", "node2", "node3"]);
    a.load_released_appliance(Some("1.33.4"));
    a.up(&cluster_file(&[(&a, EVERY_ROLE)]));
    let nodes = cluster_file(&[(&a, EVERY_ROLE), (&b, "etcd, worker"), (&c, "etcd")]);
    a.up(&nodes);
    a.start_pod("near", &a);
    a.start_pod("far", &b);
    let processes = || [&a, &b].map(|host| host.sh("pgrep -fx 'sleep 1000000'"));
    let pods = processes();
    assert_eq!(stored_learners(&a), "2");
    let image =
        |component: &str| b.sh(&format!("docker inspect -f '{{{{.Config.Image}}}}' keelson-{component}"));
    let (kubelet, sidecar) = (image("kubelet"), image("snapshots"));

    lab.step("with no change of Kubernetes, the agent and the sidecar are this release's");
    a.load_appliance(None);
    lab.step(&a.up(&nodes).stderr);
    assert_eq!(image("kubelet"), kubelet);
    assert_ne!(image("snapshots"), sidecar);
    let agent = b.sh(&format!("docker run --rm --net=none {} --version", image("agent")));
    assert_eq!(agent, a.keelson("--version").ok());

    lab.step("etcd 3.6 is refused while the promotions are not stored");
    let containers = a.containers();
    let out_of_reach = "system_images: {etcd: 'site.invalid/etcd:v3.6.14'}\nwaived_checks: [image-absent]\n";
    a.write("cluster.yml", format!("{nodes}{out_of_reach}"));
    a.keelson("up --yes").exits(1).mentions("etcd 3.5.26 or a later patch");
    assert_eq!(a.containers(), containers);

    lab.step("the upgrade replaces every part");
    a.write("cluster.yml", format!("{nodes}kubernetes_version: '1.34'\n"));
    lab.step(&a.keelson("up --yes").exits(0).stderr);
    assert_eq!(processes(), pods);
    assert_eq!([&a, &b, &c].map(stored_learners), ["0"; 3]);
    eventually("the nodes report containerd 2", 30, || {
        a.try_kubectl("get nodes -o wide | grep -c containerd://2").printed("3")
    });
    a.start_pod("new", &b);
    a.kubectl(&format!(
        "exec near -- ping -c 1 -W 5 {}",
        a.kubectl("get pod new -o jsonpath={.status.podIP}")
    ));
    a.kubectl("exec far -- nslookup kubernetes.default.svc.cluster.local");
    a.kubectl("delete pod far --timeout 60s");
    let status = a.keelson("status --output json").exits(0).json();
    assert_eq!(status["parts"], a.keelson("version --output json").json()["parts"]);
}

/// Kills the command as soon as the shell condition holds.
fn cut_off(host: &Host, command: &str, when: &str) {
    let running = host.spawn_keelson("--name cut", command);
    host.sh(&format!("timeout 120 bash -c 'until {when}; do sleep 0.02; done'; docker kill cut"));
    assert!(!running.finish().succeeded());
}

#[test]
#[ignore = "long: make test-full"]
fn a_rotation_and_a_restore_that_the_last_release_left_half_done_are_finished() {
    const DATA: &str = "/var/lib/keelson";
    let (lab, [host]) = Lab::start(["node1"]);
    let state = || host.try_sh(&format!("cat {DATA}/state/state.json")).json();
    host.load_released_appliance(None);
    host.up(&cluster_file(&[(&host, EVERY_ROLE)]));
    host.kubectl("create secret generic kept --from-literal key=value");
    host.keelson("snapshot save --name released").exits(0);
    host.kubectl("create configmap later");
    let before = state();

    lab.step("that release is cut off in a rotation, and then in a restore");
    let is_signing = format!("grep -q authority_rotation.*signing {DATA}/state/state.json");
    cut_off(&host, "cert rotate --ca --yes", &is_signing);
    cut_off(
        &host,
        "snapshot restore released --yes",
        &format!("ls -d {DATA}/etcd/before-*/member >/dev/null 2>&1"),
    );
    host.sh(&format!("test -e {DATA}/restore.json"));

    host.load_appliance(None);
    host.keelson("up --output json").exits(1).finding("restore-unfinished");
    lab.step(&host.keelson("snapshot restore released --yes").exits(0).stderr);
    assert_secret(&host);
    host.try_kubectl("get configmap later").exits(1).mentions("NotFound");
    let after = state();
    let signer = "/kubernetes_authority/signer/serial";
    assert_eq!(after["authority_rotation"], json!(null));
    assert_ne!(after.pointer(signer), before.pointer(signer));

    lab.step("the undo returns to the data that the old release had moved aside");
    host.keelson("snapshot restore --undo --yes").exits(0);
    host.kubectl("get configmap later");
    assert_secret(&host);
}

#[test]
#[ignore = "long: make test-full"]
fn a_bundle_that_the_last_release_made_is_verified_and_installed() {
    const IMAGE: &str = "site.invalid/old:1";
    let (_lab, [host]) = Lab::start(["node1"]);
    host.load_released_appliance(None);
    host.write("cluster.yml", cluster_file(&[(&host, EVERY_ROLE)]));
    host.sh(&format!("tar -cC /lab/tools busybox | docker import - {IMAGE}"));
    let keys = tempfile::tempdir().unwrap();
    run(Command::new("minisign").args(["-G", "-W", "-p", "site.pub", "-s", "site.key"]).current_dir(&keys))
        .ok();
    for name in ["site.pub", "site.key"] {
        host.write(name, std::fs::read(keys.path().join(name)).unwrap());
    }
    host.keelson(&format!("bundle create --out old.tar --image {IMAGE} --sign-key site.key")).exits(0);
    host.sh(&format!("docker rmi {IMAGE}"));

    host.load_appliance(None);
    host.keelson("up --bundle old.tar --public-key site.pub").exits(0);
    host.kubectl(&format!("run old --image {IMAGE} --command -- /busybox sleep 1000"));
    host.kubectl("wait --for=condition=Ready --timeout=60s pod/old");
    host.keelson("status").exits(0);
}
