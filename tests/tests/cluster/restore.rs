//! Whole-cluster restores.

use std::process::Command;

use keelson_tests::{EVERY_ROLE, Host, Lab, WORKLOAD_IMAGE, cluster_file, eventually, run, runbook};

const DATA: &str = "/var/lib/keelson";

/// Makes a Deployment and a Secret, and gives a service account's token.
fn deploy(host: &Host) -> String {
    host.load_workload();
    host.apply(&format!(
        "{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: web}}, spec: {{selector: {{matchLabels: {{a: b}}}}, \
         template: {{metadata: {{labels: {{a: b}}}}, spec: {{terminationGracePeriodSeconds: 1, \
         containers: [{{name: main, image: '{WORKLOAD_IMAGE}', command: [sleep, '1000000']}}]}}}}}}}}"
    ));
    host.kubectl("create secret generic login --from-literal=word=hunter2");
    host.kubectl("rollout status deployment/web --timeout=90s");
    host.kubectl("create token default")
}

fn assert_back(host: &Host, token: &str) {
    assert_eq!(host.kubectl("get secret login -o 'jsonpath={.data.word}'"), "aHVudGVyMg==");
    eventually("a pod that runs", 120, || {
        host.try_kubectl("exec deployment/web -- echo here").printed("here")
    });
    assert_eq!(host.api_status(&format!("-H 'Authorization: Bearer {token}'"), "/api"), "200");
}

fn assert_told_to_list_again(host: &Host, seen: &str) {
    let watch = format!("get --raw '/api/v1/configmaps?watch=1&timeoutSeconds=5&resourceVersion={seen}'");
    host.try_kubectl(&watch).mentions("too old resource version");
}

/// Kills a restore once it has made `sign` in the data directory.
fn kill_restore_at(host: &Host, sign: &str) {
    kill_restore_when(
        host,
        &format!("find {DATA}/{sign} -maxdepth 0 -cnewer /run/before 2>/dev/null | grep -q ."),
    );
}

fn kill_restore_when(host: &Host, condition: &str) {
    host.sh("touch /run/before");
    let running = host.spawn_keelson("--name restoring", "snapshot restore good --yes");
    host.sh(&format!(
        "until pid=$(docker inspect -f '{{{{.State.Pid}}}}' restoring) && ((pid)) || ((SECONDS > 60)); do sleep 0.01; done
        timeout 60 sh -c 'until {condition}; do sleep 0.01; done'
        ((pid)); kill -KILL $pid
        while docker ps -a | grep -q 'keelson-probe\\|restoring'; do sleep 0.1; done"
    ));
    running.finish().exits(137);
}

#[test]
fn a_restore_brings_back_what_was_deleted_and_cannot_make_things_worse() {
    let (lab, [host]) = Lab::start(["node1:loaded"]);
    let file = cluster_file(&[(&host, EVERY_ROLE)]);
    // etcd has a disk of its own, as its guides advise.
    host.sh(&format!("mkdir -p {DATA}/etcd && mount -t tmpfs -o size=2g,mode=700 tmpfs {DATA}/etcd"));
    host.up(&file);
    let token = deploy(&host);
    host.keelson("etcd snapshot-save --name good").exits(0);
    // The snapshot's Secrets are now under a key that the cluster has dropped.
    host.keelson("cert rotate --encryption-key").exits(0);
    host.kubectl("delete deployment/web secret/login");
    let seen = host.kubectl("create configmap later -o 'jsonpath={.metadata.resourceVersion}'");

    lab.step("refusals leave the cluster untouched");
    let started = || host.sh("docker inspect -f '{{.State.StartedAt}}' keelson-etcd keelson-kube-apiserver");
    let before = started();
    refusals(&host);
    let plan = host.keelson("snapshot restore good --dry-run --output json").exits(0).json();
    let of = |kind: &str| {
        plan["changes"].as_array().unwrap().iter().find(|it| it["kind"] == kind).unwrap().clone()
    };
    assert!(of("secrets")["returned"] == 1 && of("configmaps")["lost"] == 1, "{plan}");
    assert_eq!(started(), before);

    lab.step("a swap that fails returns by itself");
    host.write(
        "broken.yml",
        format!("{file}services: {{etcd: {{extra_args: {{heartbeat-interval: soon}}}}}}\n"),
    );
    host.keelson("snapshot restore good --config broken.yml --yes --output json")
        .exits(1)
        .finding("restore-taken-back");
    eventually("the old data", 60, || host.try_kubectl("get configmap later").result());

    lab.step("killed in the middle of the swap, and undone");
    kill_restore_at(&host, "etcd/before-*/member");
    host.keelson("up --output json").exits(1).finding("restore-unfinished");
    for unasked in ["good", "--undo"] {
        host.keelson(&format!("snapshot restore {unasked} --output json")).exits(2).finding("consent-needed");
        host.sh(&format!("test -e {DATA}/restore.json"));
    }
    host.keelson("snapshot restore --undo --yes").exits(0);
    host.kubectl("get configmap later");

    lab.step("killed while staging, stopping, starting and converging, and finished");
    for sign in ["etcd/staged", "restore.json", "etcd/before-*/member"] {
        kill_restore_at(&host, sign);
    }
    kill_restore_when(&host, "docker logs restoring 2>&1 | grep -q \"serves the restored data\"");
    eprintln!("{}", host.keelson("etcd snapshot-restore --name good --yes").exits(0));
    assert_back(&host, &token);
    assert_told_to_list_again(&host, &seen);
    assert!(!host.try_kubectl("get configmap later").succeeded());

    lab.step("undo, and one object from the snapshot");
    host.keelson(&format!("{} --yes", runbook("snapshot restore --undo"))).exits(0);
    host.kubectl("get configmap later");
    assert!(!host.try_kubectl("get secret login").succeeded());
    host.apply(&host.keelson("snapshot extract good secret/login").ok());
    assert_eq!(host.kubectl("get secret login -o 'jsonpath={.data.word}'"), "aHVudGVyMg==");

    lab.step("too little disk");
    let before = started();
    host.sh(&format!(
        "mount -o remount,size=$(($(df --output=used {DATA}/etcd | tail -n 1) + 100000))k {DATA}/etcd"
    ));
    host.keelson("snapshot restore good --yes --output json").exits(1).finding("restore-no-space");
    assert_eq!(started(), before);

    lab.step("what a killed restore had staged does not count against the room");
    host.sh(&format!(
        "cd {DATA}/etcd; mount -o remount,size=$(($(df --output=used . | tail -n 1) + 500000))k .
        mkdir -p staged; fallocate -l 400M staged/left"
    ));
    host.keelson("snapshot restore good --output json").exits(2).finding("consent-needed");
}

fn refusals(host: &Host) {
    let refused = |words: &str, code| {
        host.keelson(&format!("snapshot restore {words} --yes --output json")).exits(1).finding(code)
    };
    host.sh(&format!(
        "head -c 9000 {DATA}/snapshots/good.tar.zst >cut.tar.zst
        mkdir forged && cd forged && tar --zstd -xf {DATA}/snapshots/good.tar.zst
        sed -i 's/\"key_id\": \"./\"key_id\": \"x/; s/\"cluster_id\": \"/&x/' manifest.json
        tar --zstd -cf ../forged.tar.zst snapshot.db state.json manifest.json"
    ));
    // A forger can end it with a checksum too: a skippable zstd frame of 32 bytes.
    host.sh(r#"printf "$(echo 5b2a4d1820000000$(sha256sum forged.tar.zst | cut -c-64) | sed 's/../\\x&/g')" >>forged.tar.zst"#);
    host.keelson("snapshot restore cut.tar.zst --yes").exits(1).mentions("truncated");
    refused("./forged.tar.zst", "snapshot-unauthenticated");
    refused("./forged.tar.zst --allow-unverified", "snapshot-of-other-cluster");
    refused("latest --at 2001-01-01T00:00:00Z", "outside-window");
    let chain = format!("cd $(ls -d {DATA}/snapshots/changes/*/ | tail -n 1)");
    eventually("three segments", 30, || host.try_sh(&format!("{chain}; [ $(ls | wc -l) -ge 3 ]")).result());
    host.sh(&format!("{chain}; mkdir /root/lost; mv $(ls | sed -n 2p) /root/lost"));
    refused("latest --at end", "changes-missing");
    host.sh(&format!("{chain}; mv /root/lost/* ."));
    host.keelson("snapshot restore good --output json").exits(2).finding("consent-needed");
}

#[test]
#[ignore = "long: make test-full"]
fn three_lost_hosts_are_restored_from_the_bucket_onto_three_others_of_which_two_are_then_lost() {
    let (mut lab, [store, a, b, c]) = Lab::start(["store9", "node1:loaded", "node2:loaded", "node3:loaded"]);
    let endpoint = format!("http://{}:9000", store.address);
    let backup = format!("services: {{etcd: {{{}}}}}\n", store.serve_bucket());
    a.up(&(cluster_file(&[(&a, EVERY_ROLE), (&b, "etcd"), (&c, "etcd")]) + &backup));
    let token = deploy(&a);
    let last: i64 =
        a.kubectl("create configmap last -o 'jsonpath={.metadata.resourceVersion}'").parse().unwrap();
    eventually("the last change in the bucket", 60, || {
        let stored = store.sh("ls /var/lib/minio/bucket/prod/changes/*/ 2>/dev/null | cut -d- -f2 | grep '^[0-9]*$' | sort | tail -n 1");
        if stored.parse().is_ok_and(|revision: i64| revision >= last) { Ok(()) } else { Err(stored) }
    });
    let [key, kubeconfig] =
        ["recovery.key", "kube_config_cluster.yml"].map(|file| a.sh(&format!("cat {file}")));
    let old_address = a.address.to_string();

    lab.step("all hosts are lost");
    [a, b, c].iter().for_each(Host::destroy);
    let [d, e, f] = lab.add(["node4:loaded", "node5:loaded", "node6:loaded"]);
    d.write("recovery.key", key);
    let variables = format!(
        "-e AWS_ENDPOINT_URL={endpoint} -e AWS_REGION=us-east-1 -e AWS_EC2_METADATA_DISABLED=true \
         -e AWS_ACCESS_KEY_ID=tester -e AWS_SECRET_ACCESS_KEY=not-a-real-secret"
    );
    d.spawn_keelson(&variables, &runbook("config export")).finish().exits(0);
    assert!(d.sh("cat old.yml").contains(&old_address));
    d.write("cluster.yml", cluster_file(&[(&d, EVERY_ROLE), (&e, "etcd"), (&f, "etcd")]) + &backup);
    eprintln!("{}", d.keelson(&format!("{} --yes", runbook("snapshot restore latest --at end"))).exits(0));
    d.write("kube_config_cluster.yml", kubeconfig.replace(&old_address, &d.address.to_string()));
    d.load_workload();
    assert_eq!(d.kubectl("get nodes -o name"), "node/node4\nnode/node5\nnode/node6");
    d.kubectl("get configmap last");
    assert_told_to_list_again(&d, &last.to_string());

    lab.step("a wrong key leaves the running cluster untouched");
    let before = d.containers();
    d.write("wrong.key", run(&mut Command::new("age-keygen")).ok());
    let wrong = "snapshot restore latest --from s3://bucket/prod --identity wrong.key --yes --output json";
    d.spawn_keelson(&variables, wrong).finish().exits(1).finding("wrong-key");
    assert_eq!(d.containers(), before);

    lab.step("two of three members are lost");
    d.kubectl("create configmap newest");
    [e, f].iter().for_each(Host::destroy);
    d.write("cluster.yml", cluster_file(&[(&d, EVERY_ROLE)]) + &backup);
    eprintln!("{}", d.keelson(&format!("{} --yes", runbook("etcd recover"))).exits(0));
    assert_eq!(d.kubectl("get nodes -o name"), "node/node4");
    d.kubectl("get configmap newest");
    assert_back(&d, &token);
}

#[test]
#[ignore = "long: make test-full"]
fn addons_are_applied_after_restoring_fifty_thousand_objects_onto_a_throttled_disk() {
    let (_lab, [host]) = Lab::start(["node1:loaded"]);
    let file = cluster_file(&[(&host, EVERY_ROLE)]);
    host.up(&file);
    // Straight into etcd, as JSON, which the API server reads too: through the API this would take minutes.
    host.sh(&format!(
        r#"cd {DATA}/components/kube-apiserver/*/
        flag() {{ docker inspect keelson-kube-apiserver | sed -n "s|.*--etcd-$1=.*/\([^\"]*\)\".*|\1|p" | head -n 1; }}
        etcd="--endpoints https://127.0.0.1:2379 --cacert $(flag cafile) --cert $(flag certfile) --key $(flag keyfile)"
        for batch in $(seq 400); do
          {{ echo
            seq -f "c$batch-%g" 125 | sed 's|.*|put /registry/configmaps/default/& {{"apiVersion":"v1","kind":"ConfigMap","metadata":{{"name":"&","namespace":"default","uid":"&"}}}}|'
            echo; echo
          }} | /lab/tools/etcdctl $etcd txn >/dev/null || exit 1
        done"#
    ));
    host.keelson("snapshot save --name large").exits(0);
    let addon =
        "addons: |\n  apiVersion: v1\n  kind: ConfigMap\n  metadata: {name: new, namespace: kube-public}\n";
    host.write("cluster.yml", file + addon);
    host.slow_disk(100);
    let restore = host.keelson("snapshot restore large --yes");
    eprintln!("{}", restore.exits(0).mentions("addons-differ"));
    host.keelson("up").exits(0);
    host.kubectl("get configmap new --namespace kube-public");
    host.kubectl("get configmap c400-125");
}
