//! With default settings, nothing that a worker holds, a lost disk or a stale file may cost the cluster its data.

use keelson_tests::{EVERY_ROLE, Host, Lab, WORKLOAD_IMAGE, cluster_file, eventually};
use serde_json::{Value, json};

const DATA: &str = "/var/lib/keelson";

fn state_on(host: &Host) -> Value {
    host.try_sh(&format!("cat {DATA}/state/state.json")).json()
}

/// Gives the worker a much newer state in which it is a control plane, and the encryption key is another.
fn plant_state(holder: &Host, worker: &Host) {
    let mut state = state_on(holder);
    state["generation"] = (state["generation"].as_u64().unwrap() + 100).into();
    state["encryption_keys"] = json!([{"name": "planted", "secret": "A".repeat(43) + "="}]);
    state["nodes"][&worker.name]["roles"] = json!(["controlplane", "etcd", "worker"]);
    worker.write(&format!("{DATA}/state/state.json"), state.to_string());
}

/// Gives the worker a sound copy of today's database, at a revision above any that the cluster will reach.
fn plant_database(member: &Host, worker: &Host) {
    member.keelson("snapshot save --name stolen").exits(0);
    let archive = member.sh(&format!("base64 {DATA}/snapshots/stolen.tar.zst"));
    worker.feed("base64 -d | tar --zstd -x snapshot.db", archive).ok();
    worker.sh(&format!(
        "/lab/tools/etcdutl snapshot restore snapshot.db --bump-revision 90000000000 --mark-compacted \
           --data-dir {DATA}/etcd 2>&1"
    ));
}

/// As when the disk under etcd's directory is not mounted.
fn boot_without_etcd_disk(host: &Host) {
    host.sh(&format!("mv {DATA}/etcd /var/lib/unmounted; mkdir {DATA}/etcd"));
    host.restart();
    // Docker has tried every container by the time that it answers.
    assert_eq!(host.sh("docker inspect -f '{{.State.Running}}' keelson-etcd"), "false");
    assert_eq!(host.sh(&format!("ls {DATA}/etcd")), "");
}

/// An addon whose Job appends its version to a file on the host.
fn migration(version: u32, host: &Host) -> String {
    format!(
        "addons: |\n  {{apiVersion: batch/v1, kind: Job, metadata: {{name: migrate, namespace: default}}, \
         spec: {{template: {{spec: {{nodeName: {}, restartPolicy: Never, volumes: [{{name: log, hostPath: {{path: /var/log}}}}], \
         containers: [{{name: main, image: '{WORKLOAD_IMAGE}', command: [sh, -c, 'echo {version} >>/log/migrations'], \
         volumeMounts: [{{name: log, mountPath: /log}}]}}]}}}}}}}}\n",
        host.name
    )
}

#[test]
fn three_members_are_restored_past_a_tampered_worker_a_lost_disk_and_an_edited_flag() {
    let (lab, [store, a, b, c, worker]) =
        Lab::start(["store9", "node1:loaded", "node2:loaded", "node3:loaded", "node4:loaded"]);
    let nodes = cluster_file(&[(&a, EVERY_ROLE), (&b, EVERY_ROLE), (&c, EVERY_ROLE), (&worker, "worker")]);
    let backup = store.serve_bucket();
    a.up(&format!("{nodes}services: {{etcd: {{{backup}}}}}\n"));
    for number in 0..10 {
        a.kubectl(&format!("create secret generic key-{number} --from-literal value={number}"));
    }
    let secrets =
        || a.kubectl("get secrets -o jsonpath='{range .items[*]}{.metadata.uid}={.data.value} {end}'");
    let (before, keys) = (secrets(), state_on(&a)["encryption_keys"].clone());
    a.keelson("snapshot save --name whole").exits(0);
    store.sh("ls /var/lib/minio/bucket/prod/whole.tar.zst.age");

    lab.step("a worker is tampered with, a control plane boots without its etcd disk, and a flag is edited");
    plant_state(&a, &worker);
    worker.write(&format!("{DATA}/restore.json"), "{}");
    boot_without_etcd_disk(&b);
    assert_eq!(a.keelson("status --output json").exits(1).finding("etcd-data-missing")["host"], "node2");
    let flag = "kube-api: {extra_args: {event-ttl: 2h}}";
    a.write("cluster.yml", format!("{nodes}services: {{etcd: {{{backup}}}, {flag}}}\n"));

    lab.step(&a.keelson("snapshot restore latest --yes").exits(0).stderr);
    assert_eq!(secrets(), before);
    for host in [&a, &b, &c] {
        assert_eq!(a.kubectl(&format!("--context local-{} get --raw /readyz", host.name)), "ok");
        host.sh("docker inspect keelson-kube-apiserver | grep -e --event-ttl=2h");
        assert_eq!(state_on(host)["encryption_keys"], keys);
    }
    worker.sh(&format!("test ! -e {DATA}/state"));
    a.keelson("status").exits(0);
}

#[test]
fn a_lone_control_plane_is_not_misled_by_its_worker_its_disk_or_a_stale_file() {
    let (lab, [host, worker]) = Lab::start(["node1:loaded", "node2:loaded"]);
    let file = cluster_file(&[(&host, EVERY_ROLE), (&worker, "worker")]);

    lab.step("a first run that fails late has recorded that etcd holds data");
    host.write(
        "cluster.yml",
        format!("{file}addons: '{{apiVersion: v1, kind: ConfigMap, metadata: {{name: a}}, typo: 1}}'\n"),
    );
    host.keelson("up --output json").exits(1).finding("addons-pending");
    assert_eq!(state_on(&host)["established"], true);
    worker.load_workload();
    host.write("cluster.yml", file.clone() + &migration(1, &worker));
    host.keelson("up --yes").exits(0);
    host.kubectl("create secret generic login --from-literal word=hunter2");
    let assert_secret =
        || assert_eq!(host.kubectl("get secret login -o jsonpath={.data.word}"), "aHVudGVyMg==");

    lab.check("a worker's state is not believed", || {
        plant_state(&host, &worker);
        let before = state_on(&host);
        host.keelson("up").exits(0);
        assert_eq!(state_on(&host), before);
        assert_secret();
    });

    lab.check("a worker's changed host key is refused, and not recorded for the next run", || {
        let reload = "kill -HUP $(</run/sshd.pid); sleep 1";
        worker.sh(&format!(
            "mkdir /root/keys; mv /etc/ssh/ssh_host_* /root/keys; ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key; {reload}"
        ));
        let runs = [(); 2].map(|()| host.keelson("up --output json"));
        worker.sh(&format!("mv /root/keys/* /etc/ssh; {reload}"));
        for run in runs {
            run.exits(1).finding("ssh-host-key-changed");
        }
    });

    lab.step("a restore leaves the addons as the snapshot has them");
    host.keelson("snapshot save --name good").exits(0);
    let migrated = file.clone() + &migration(2, &worker);
    host.up(&migrated);
    let differing =
        host.keelson("snapshot restore good --yes --output json").exits(0).finding("addons-differ");
    assert!(differing["evidence"].as_str().unwrap().contains("update addon"), "{differing}");
    assert_eq!(worker.sh("cat /var/log/migrations"), "1\n2");

    lab.check("recovery removes no node unasked", || {
        host.sh("docker stop -t 1 keelson-snapshots");
        host.write("stale.yml", cluster_file(&[(&host, EVERY_ROLE)]));
        let before = worker.containers();
        host.keelson("etcd recover --config stale.yml").exits(0).mentions("nothing to recover");
        host.sh(&format!("cd {DATA}/etcd/before-*; touch unfinished"));
        host.keelson("etcd recover --config stale.yml --output json").exits(2).finding("consent-needed");
        assert_eq!(worker.containers(), before);
        host.keelson("etcd recover").exits(0);
        assert_eq!(worker.sh("cat /var/log/migrations"), "1\n2");
    });

    lab.check("a restore with a flag that crashes the API server ends with the API serving", || {
        host.write(
            "bad.yml",
            format!("{file}services: {{kube-api: {{extra_args: {{no-such-flag: true}}}}}}\n"),
        );
        let failed = host.keelson("snapshot restore good --config bad.yml --yes --output json");
        failed.exits(1).mentions("no-such-flag").finding("rolled-back");
        assert_secret();
        host.keelson("etcd recover").exits(0);
        host.sh(&format!("! ls {DATA}/etcd/*/unfinished"));
    });

    lab.check("a journal that a newcomer brings takes nothing from the cluster", || {
        let journal = json!({"format": 1, "kept": "before-1", "members": ["node1", "node2"], "revision": 1, "founds": true});
        worker.write(&format!("{DATA}/restore.json"), journal.to_string());
        host.write("promoted.yml", cluster_file(&[(&host, EVERY_ROLE), (&worker, "etcd, worker")]));
        let before = (state_on(&host), host.containers());
        host.keelson("snapshot restore absent --config promoted.yml --yes").exits(1);
        worker.sh(&format!("test ! -e {DATA}/restore.json"));
        assert_eq!((state_on(&host), host.containers()), before);
    });

    lab.check("a restore does not move etcd off the only host with its data", || {
        host.write("moved.yml", cluster_file(&[(&host, "controlplane, worker"), (&worker, "etcd")]));
        let refused = host.keelson("snapshot restore good --config moved.yml --yes --output json");
        refused.exits(1).finding("restore-needs-members");
    });

    lab.check("recovery takes no database from a worker", || {
        plant_database(&host, &worker);
        host.kubectl("create configmap newer");
        host.sh("docker stop keelson-etcd");
        host.keelson("etcd recover --yes").exits(0);
        host.kubectl("get configmap newer");
    });

    lab.step("booted without its disk, etcd founds nothing, and neither does up");
    host.write("cluster.yml", file.clone() + &migration(1, &worker));
    boot_without_etcd_disk(&host);
    host.keelson("status --output json").exits(1).finding("etcd-data-missing");
    host.keelson("up --output json").exits(1).finding("etcd-quorum-lost");
    host.sh(&format!("rmdir {DATA}/etcd; mv /var/lib/unmounted {DATA}/etcd"));
    host.keelson("up").exits(0);
    eventually("the data is served", 30, || host.try_kubectl("get configmap newer").result());
    assert_secret();

    lab.step("with the only state damaged, a restore brings it back, and the worker stays");
    host.sh(&format!("truncate -s 1000 {DATA}/state/state.json"));
    host.keelson("up --output json").exits(1).finding("state-damaged");
    eventually("the sidecar has refused to save it", 30, || {
        host.try_sh("docker logs keelson-snapshots 2>&1 | grep 'state.json is damaged'").result()
    });
    host.keelson("snapshot restore latest --at end --yes").exits(0);
    host.kubectl("get configmap/newer node/node2");
    assert_secret();
}
