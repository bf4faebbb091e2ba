//! What an operator does after the first day, on one cluster under `profile: cis`.

mod access;
mod cis;
mod maintenance;
mod monitoring;

use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, eventually};
use serde_json::Value;

#[test]
#[ignore = "long: make test-full"]
fn a_hardened_cluster_is_scraped_shared_and_rebooted_without_a_pause() {
    let (lab, [a, b, c, worker]) = Lab::start(["node1:appliance", "node2", "node3", "node4:appliance"]);
    let nodes = cluster_file(&[(&a, EVERY_ROLE), (&b, EVERY_ROLE), (&c, EVERY_ROLE), (&worker, "worker")]);
    worker.write("cluster.yml", nodes + "profile: cis\nexpose_metrics: true\ningress: {provider: traefik}\n");
    worker.keelson("up --trace trace.json").exits(0).mentions("PHASE");
    let trace: Value = serde_json::from_str(&worker.sh("cat trace.json")).unwrap();
    assert!(
        trace["traceEvents"].as_array().unwrap().iter().any(|event| event["args"]["name"] == "critical path")
    );

    lab.check("each automated item of the benchmark", || cis::holds(&worker, &a));
    lab.check("a stock Prometheus scrapes every component", || monitoring::is_scraped(&worker, &a));
    lab.check("people get in, and are shut out", || access::is_given_and_revoked(&worker));
    lab.check("nodes are drained and rebooted", || maintenance::loses_nothing(&worker, [&a, &b, &c]));
    lab.check("etcd's data comes back under its own account", || {
        worker.keelson("snapshot save --name hardened").exits(0);
        worker.keelson("snapshot restore hardened --yes").exits(0);
        cis::etcd_has_its_own_account(&b);
    });

    lab.step("with the first host off");
    a.stop();
    worker.keelson("kubectl get nodes").exits(0).mentions("node4");
    worker.keelson("node reboot node2 --yes --output json").exits(1).finding("quorum-at-risk");
    let mut watch = worker.spawn_keelson("--name watch", "status --watch --output json");
    eventually("two looks", 120, || {
        (watch.output().matches("\"healthy\":false").count() >= 2).then_some(()).ok_or(watch.output())
    });
    assert!(!watch.has_ended());
    worker.sh("docker rm -f watch");
    b.sh("docker stop -t 1 keelson-etcd keelson-kube-apiserver");
    logs_need_no_api(&worker);
}

fn logs_need_no_api(operator: &Host) {
    let lines = |args: &str| operator.keelson(&format!("logs {args}")).ok().lines().count();
    assert_eq!(lines("node2 etcd --tail 3"), 3);
    assert!(lines("node2 etcd --since 1s") < lines("node2 etcd --since 1h"));
    let all = operator.keelson("logs kube-apiserver --tail 1");
    all.exits(1).mentions("node2: ").mentions("node3: ").mentions("node1");
    operator.keelson("logs node4 etcd").exits(1).mentions("has no container");
    let follow = operator.spawn_keelson("--name follow", "logs node3 etcd --follow --tail 0 --output json");
    eventually("a new line", 90, || {
        follow.output().contains("{\"node\":\"node3\"").then_some(()).ok_or(follow.output())
    });
    operator.sh("docker rm -f follow");
}
