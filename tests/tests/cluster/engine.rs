//! What the simulator assumes of real hosts, and the ways out that only they can show.

use std::time::Duration;

use keelson_cluster::{Access, Fleet, Live};
use keelson_core::Events;
use keelson_pki::{Keys, SystemKeys};
use keelson_tests::{EVERY_ROLE, Host, Lab, WORKLOAD_IMAGE, cluster_file, eventually, remedy};
use serde_json::json;

const STATE: &str = "/var/lib/keelson/state/state.json";
const DATABASE: &str = "/var/lib/keelson/etcd/member/snap/db";

/// From this process, over SSH, with the key that the lab's hosts share.
#[test]
fn a_real_host_keeps_the_contract() {
    let (_lab, [host]) = Lab::start(["node1:loaded"]);
    let host = &host;
    host.up(&cluster_file(&[(host, EVERY_ROLE)]));
    let directory = tempfile::tempdir().unwrap();
    let key = json!(host.sh("cat ~/.ssh/id_ed25519") + "\n");
    let file =
        cluster_file(&[(host, EVERY_ROLE)]).replace("user: deploy", &format!("user: deploy, ssh_key: {key}"));
    let open = async || {
        let (cluster, events) =
            (keelson_spec::read(file.as_bytes(), &[]).cluster.unwrap(), Events::discard());
        let hosts = Live::new(&cluster, directory.path().join("cluster.yml"), Vec::new(), &events).unwrap();
        Box::pin(Fleet::open(hosts, cluster, file.clone().into_bytes(), Access::Read, events)).await.unwrap()
    };
    tokio::runtime::Runtime::new().unwrap().block_on(Box::pin(async {
        let (fleet, other) = (open().await, open().await);
        assert_eq!(fleet.missing_hosts(), []);
        keelson_simulator::contract::check(&fleet, &other).await;
        tokio::join!(fleet.close(), other.close());
    }));
}

/// The member is replaced only with consent, and its data is kept.
fn assert_replaced(from: &Host, member: &Host) {
    from.keelson("up --output json")
        .exits(2)
        .mentions(&format!("set aside the etcd data of {}", member.name));
    from.keelson("up --yes").exits(0);
    member.sh("ls /var/lib/keelson/etcd/removed-*/snap/db");
    assert_eq!(from.keelson("status --output json").exits(0).json()["etcd_healthy"], 3);
}

#[test]
fn drift_and_damage_are_named_and_have_a_way_out() {
    let (lab, [a, b, c]) = Lab::start(["node1:loaded", "node2:loaded", "node3:loaded"]);
    a.up(&cluster_file(&[(&a, EVERY_ROLE)]));

    lab.check("a lone founder that has lost its files founds nothing", || {
        let member = "/var/lib/keelson/etcd/member";
        a.sh(&format!("docker stop keelson-etcd; mv {member} /var/lib/aside; mkdir -p {member}/wal; docker start keelson-etcd; sleep 2"));
        let refused = a.keelson("up --output json");
        let logs = a.sh(&format!("docker stop keelson-etcd >/dev/null; ls {member}/wal"));
        a.sh(&format!("rm -r {member}; mv /var/lib/aside {member}; docker start keelson-etcd"));
        refused.exits(1).finding("etcd-quorum-lost");
        assert_eq!(logs, "");
    });

    let file = cluster_file(&[(&a, EVERY_ROLE), (&b, "etcd, worker"), (&c, "etcd")]);
    a.write("cluster.yml", &file);
    lab.check("status says that the file is not applied", || {
        a.keelson("status --output json").exits(1).finding("cluster-differs");
    });
    lab.step(&a.up(&file).stderr);

    lab.check("status says that a label, an addon, a backup or a right is not applied", || {
        let addon = "addons: '{apiVersion: v1, kind: ConfigMap, metadata: {name: a, namespace: default}}'\n";
        a.write(
            "more.yml",
            file.replace("node3,", "node3, labels: {rack: r1},")
                + addon
                + "services: {etcd: {snapshot: false}}",
        );
        a.kubectl("delete clusterrolebinding keelson:cluster-admins");
        let differing = a.keelson("status --config more.yml");
        a.keelson("up").exits(0);
        for difference in
            ["node3 has other labels", "`up` would install addon", "its snapshots", "lack their rights"]
        {
            differing.exits(1).mentions(difference);
        }
    });

    lab.check("a deleted Node comes back as its kubelet would register it", || {
        let registration = "get node node2 -o jsonpath='{.metadata.labels} {.spec.podCIDR} {.spec.taints}'";
        // The node controller lifts its own taint some seconds after a node is Ready.
        let before = eventually("only the file's taints are left", 30, || {
            let seen = a.kubectl(registration);
            if seen.contains("node.kubernetes.io/not-ready") { Err(seen) } else { Ok(seen) }
        });
        a.kubectl("delete node node2");
        a.keelson("up").exits(0);
        eventually("it is as before", 30, || a.try_kubectl(registration).printed(&before));
        b.load_workload();
        a.apply(&format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: pinned}}, spec: {{nodeSelector: {{kubernetes.io/hostname: node2}}, \
             containers: [{{name: main, image: '{WORKLOAD_IMAGE}', command: [sleep, '1000']}}]}}}}"
        ));
        a.kubectl("wait --for=condition=Ready --timeout=90s pod/pinned");
    });

    lab.check("a kubelet that exits after it has reported is put back, and the roll stops", || {
        let flags = "services: {kubelet: {extra_args: {cpu-manager-policy: static, reserved-cpus: 0}}}\n";
        a.write("late.yml", file.clone() + flags);
        let others = [&b, &c].map(Host::containers);
        a.keelson("up --config late.yml --output json")
            .exits(1)
            .mentions("checkpoint")
            .finding("rolled-back");
        assert_eq!([&b, &c].map(Host::containers), others);
        a.keelson("up").exits(0);
    });

    lab.check("a member with other data than the rest is named and replaced", || {
        a.kubectl("create configmap marked --from-literal v=MARKED-VALUE");
        b.sh(&format!(
            "sleep 1; docker stop -t 5 keelson-etcd
             for at in $(grep -abo MARKED-VALUE {DATABASE} | cut -d: -f1); do
               printf ROTTEN | dd of={DATABASE} bs=1 seek=$at conv=notrunc status=none
             done
             docker start keelson-etcd"
        ));
        eventually("the members are compared", 60, || {
            let said = a.keelson("status --output json").stdout;
            if said.contains("etcd-diverged") { Ok(()) } else { Err(said) }
        });
        let diverged = a.keelson("status --output json").exits(1).finding("etcd-diverged");
        assert!(diverged["remedy"].as_str().unwrap().contains("the data of node2"), "{diverged}");
        assert_replaced(&a, &b);
        assert_eq!(a.kubectl("get configmap marked -o jsonpath={.data.v}"), "MARKED-VALUE");
    });

    lab.check("a member whose database is corrupt is named and replaced", || {
        c.sh(&format!(
            "docker stop -t 1 keelson-etcd
             dd if=/dev/urandom of={DATABASE} bs=4096 seek=2 count=400 conv=notrunc status=none
             docker start keelson-etcd; sleep 3"
        ));
        assert_eq!(a.keelson("status --output json").exits(1).finding("etcd-data-damaged")["host"], "node3");
        assert_replaced(&a, &c);
    });
}

#[test]
#[ignore = "long: make test-full"]
fn a_ca_that_has_expired_is_named_and_replaced() {
    const CA_LIFETIME: i64 = 20 * 365 * 86_400;
    const LEFT: i64 = 75;
    let (lab, [host, worker]) = Lab::start(["node1:loaded", "node2:loaded"]);
    host.up(&cluster_file(&[(&host, EVERY_ROLE), (&worker, "worker")]));
    host.kubectl("create secret generic kept --from-literal key=value");

    lab.step("the cluster runs on CAs that are about to expire");
    let end = jiff::Timestamp::now().as_second() + LEFT;
    let mut state = host.try_sh(&format!("cat {STATE}")).json();
    for ca in ["kubernetes_authority", "etcd_authority", "front_proxy_authority"] {
        state[ca]["signer"] = json!(SystemKeys.ca(ca, end - CA_LIFETIME).unwrap());
    }
    host.write(STATE, state.to_string());
    for host in [&host, &worker] {
        host.sh("docker rm -f $(docker ps -q --filter name=keelson- | grep -v $(docker ps -q --filter name=containerd))");
    }
    host.keelson("up").exits(0);
    std::thread::sleep(Duration::from_secs((end + 1 - jiff::Timestamp::now().as_second()).max(0) as u64));

    let expired = host.keelson("cert rotate --output json").exits(1).finding("certificate-expired");
    lab.step(
        &host.keelson(remedy::command(&expired, "keelson ").trim_start_matches("keelson ")).exits(0).stderr,
    );
    host.keelson("status").exits(0);
    assert_eq!(host.kubectl("get secret kept -o jsonpath={.data.key} | base64 -d"), "value");
}

#[test]
#[ignore = "long: make test-full"]
fn a_cluster_is_created_grown_upgraded_rotated_restored_recovered_and_removed() {
    let (lab, [a, b, c]) = Lab::start(["node1:appliance", "node2", "node3"]);
    let secrets = || a.kubectl("get secrets -o jsonpath={.items[*].metadata.name}");
    // Its dry run changes nothing, and names what it will do.
    let run = |command: &str, planned: &str| {
        let before = [&a, &b, &c].map(Host::containers);
        a.keelson(&format!("{command} --dry-run")).exits(0).mentions(planned);
        assert_eq!([&a, &b, &c].map(Host::containers), before);
        lab.step(&a.keelson(&format!("{command} --yes")).exits(0).stderr);
    };
    a.load_appliance(Some("1.33.4"));
    a.up(&cluster_file(&[(&a, EVERY_ROLE)]));
    a.kubectl("create secret generic early");

    let three = cluster_file(&[(&a, EVERY_ROLE), (&b, EVERY_ROLE), (&c, EVERY_ROLE)]);
    a.write("cluster.yml", &three);
    run("up", "node3: join etcd");

    a.load_appliance(None);
    a.write("cluster.yml", three + "kubernetes_version: v1.34.3\n");
    run("up", "take a snapshot");
    a.keelson("snapshot save --name upgraded").exits(0);

    run("cert rotate --all-keys", "finish the rotation of the service-account key");
    a.kubectl("create secret generic late");
    run("snapshot restore upgraded", "start etcd at revision");
    assert_eq!(secrets(), "early");
    run("snapshot restore --undo", "start etcd at revision");
    assert_eq!(secrets(), "early late");

    lab.step("two members lose their data");
    for host in [&b, &c] {
        host.sh("docker rm -f keelson-etcd; rm -r /var/lib/keelson/etcd/member");
    }
    lab.step(&a.keelson("etcd recover --yes").exits(0).stderr);
    assert_eq!(secrets(), "early late");
    a.keelson("status").exits(0);

    run("remove", "node2: remove keelson's containers and data");
    assert!([&a, &b, &c].iter().all(|host| host.containers().is_empty()));
}
