//! Taking over a cluster while it serves.

use keelson_tests::rke::{Client, Layout, RunningRke};
use keelson_tests::{EVERY_ROLE, Host, Lab, eventually};

use super::{DEPLOYER, as_admin, with_token};

/// The names of those that run, and are not keelson's.
fn rkes_containers(host: &Host) -> String {
    host.sh("docker ps --format '{{.Names}}' | sed '/^keelson/d; /^k8s_/d' | sort | xargs")
}

/// Through the API server and a kubelet, to each replica on whichever node, and by name.
#[track_caller]
fn assert_pods_reach_each_other(admin: &Host) {
    admin.kubectl("rollout status deployment/shop --timeout=90s");
    let pages =
        "get pods -l app=shop -o 'jsonpath={range .items[?(@.status.podIP)]}{.status.podIP}:8080 {end}'";
    eventually("pods reach each other", 60, || {
        let targets = format!("{} shop.default.svc.cluster.local:8080", admin.kubectl(pages));
        admin
            .try_kubectl(&format!(
                "exec till-0 -- sh -ec 'for page in {targets}; do wget -qT 2 -O- $page; done'"
            ))
            .result()
    });
    assert_eq!(
        admin.kubectl("get secret shop -o 'go-template={{.data.password | base64decode}}'"),
        "open-sesame"
    );
}

#[test]
#[ignore = "long: make test-full"]
fn a_serving_cluster_is_adopted_given_back_taken_for_good_and_upgraded() {
    const OLD: &str = "1.33.4";
    let (lab, [a, b, c, outside]) = Lab::start(["node1", "node2", "node3", "client9"]);
    a.load_appliance(Some(OLD));
    let nodes = [&a, &b, &c];
    let layout = Layout {
        nodes: &nodes.map(|host| (host, EVERY_ROLE)),
        kubernetes: Some(OLD),
        is_encrypted: true,
        ..Layout::default()
    };
    let rke = RunningRke::start(&lab, &layout);
    a.write("deployer.token", a.kubectl("create token deployer --duration 24h"));
    let under_rke = rkes_containers(&b);
    let assert_old_logins_work = || {
        as_admin(&a, "get nodes").exits(0);
        assert_eq!(with_token(&a, "deployer.token").ok(), DEPLOYER);
    };
    let run = |command: &str| lab.step(&format!("{command}\n{}", a.keelson(command).exits(0).stderr));
    let client = Client::start(&outside, &rke, &nodes);

    run("adopt --yes");
    assert_eq!(nodes.map(rkes_containers), [""; 3]);
    assert_eq!(c.sh("docker ps -aq --filter name=k8s_; wc -l </var/log/starts"), "2");
    assert_old_logins_work();
    assert_pods_reach_each_other(&a);
    a.write("newer.token", a.kubectl("create token deployer --duration 24h"));

    run("adopt --undo --yes");
    assert_eq!(rkes_containers(&b), under_rke);
    assert!(b.containers().is_empty());
    assert_old_logins_work();
    assert_eq!(with_token(&a, "newer.token").ok(), DEPLOYER);
    assert_pods_reach_each_other(&a);

    run("adopt --yes");
    a.keelson("adopt --commit").exits(2).mentions("RKE's kubeconfigs");
    assert_old_logins_work();
    client.stop_writing();
    run("adopt --commit --yes");
    as_admin(&a, "get nodes").exits(1);
    with_token(&a, "deployer.token").exits(1).mentions("Unauthorized");
    let as_rke_node = "--cert rke/kube-node.pem --key rke/kube-node-key.pem";
    assert_ne!(a.api_status(as_rke_node, "/api/v1/namespaces/default/secrets/shop"), "200");
    assert!(!a.try_sh(&format!("curl -sk -m 10 {as_rke_node} https://127.0.0.1:2379/version")).succeeded());
    assert_eq!(
        b.sh("docker ps -aq --filter label=io.rancher.rke.container.name; ls /etc/kubernetes/ssl"),
        ""
    );
    let objects = a.kubectl("get -A daemonsets,secrets,configmaps,clusterrolebindings -o name");
    assert!(
        ["canal", "full-cluster-state", "job-deployer"].iter().all(|name| !objects.contains(name)),
        "{objects}"
    );
    let status = a.keelson("status");
    assert!(!status.exits(0).to_string().contains("RKE"), "{status}");
    a.keelson("up --dry-run").exits(0).mentions("Nothing would change");

    a.load_appliance(None);
    a.write("cluster.yml", format!("{}kubernetes_version: '1.34'\n", rke.cluster_file));
    run("up --yes");
    assert_pods_reach_each_other(&a);
    let seen = client.finish();
    lab.step(&format!(
        "{} requests, {} writes, and at most {:.1} s without the API",
        seen.answered,
        seen.written.len(),
        seen.longest_gap
    ));
    let stored = a.kubectl("get secrets -o name");
    assert!(
        seen.written.len() > 100
            && seen.written.iter().all(|name| stored.lines().any(|line| line == format!("secret/{name}")))
    );
    assert!(seen.answered > 1000 && seen.lost.is_empty(), "{:#?}", seen.lost);
}

#[test]
#[ignore = "long: make test-full"]
fn split_roles_under_a_prefix_stand_mixed_through_reboots_and_go_back() {
    let (lab, [plane, member, worker]) = Lab::start(["node1:loaded", "node2:loaded", "node3:loaded"]);
    let nodes = [(&plane, "controlplane, worker"), (&member, "etcd"), (&worker, "worker")];
    let layout = Layout {
        nodes: &nodes,
        prefix_path: "/opt/rke",
        etcd_uid: Some(52034),
        uses_names: true,
        ..Layout::default()
    };
    // etcd has a disk of its own, so its data cannot be moved.
    member
        .sh("mkdir -p /opt/rke/var/lib /var/lib/etcd-disk && ln -s /var/lib/etcd-disk /opt/rke/var/lib/etcd");
    let rke = RunningRke::start(&lab, &layout);
    let under_rke = nodes.map(|(host, _)| rkes_containers(host));
    let canal = || plane.kubectl("-n kube-system get daemonset canal -o jsonpath={.spec}");
    let canal_before = canal();

    lab.check("what blocks is named, and the dry run changes nothing", || {
        let adopt = |file: String| {
            plane.write("cluster.yml", file);
            plane.keelson("adopt --yes --output json")
        };
        plane.keelson("up").exits(1).mentions("keelson adopt --dry-run");
        adopt(rke.cluster_file.replace("prefix_path: /opt/rke/\n", ""))
            .exits(1)
            .mentions("Set it to /opt/rke/");
        adopt(rke.cluster_file.replace("role: [worker]", "role: [etcd, worker]"))
            .exits(1)
            .finding("rke-not-found");
        adopt(format!("{}kubernetes_version: '1.33'\n", rke.cluster_file))
            .exits(1)
            .finding("rke-file-differs");
        plane.write("cluster.yml", &rke.cluster_file);
        let report = plane.keelson("adopt --dry-run");
        lab.step(
            &report.exits(0).mentions("preview").mentions("node3: take over the kubelet and its pods").stdout,
        );
        plane.keelson("adopt").exits(2).mentions("consent-needed");
        member.sh("test ! -e /opt/rke/var/lib/keelson/state");
        assert_eq!(nodes.map(|(host, _)| rkes_containers(host)), under_rke);
    });

    lab.step(
        &plane
            .keelson("adopt --node node3 --yes")
            .exits(0)
            .mentions("RKE still runs the pods of node1, node2")
            .stderr,
    );
    assert_pods_reach_each_other(&plane);
    plane.kubectl("create secret generic later --from-literal key=value");
    plane.keelson("up --output json").exits(1).finding("adoption-unfinished");
    plane.keelson("remove --yes --output json").exits(1).finding("adoption-unfinished");
    plane.keelson("adopt --commit --yes").exits(1).mentions("not taken over yet: node1, node2");

    lab.step("no parked container returns at boot");
    let mixed = nodes.map(|(host, _)| rkes_containers(host));
    assert_eq!(mixed, ["kube-proxy kubelet", "kube-proxy kubelet nginx-proxy", ""]);
    for host in [&member, &worker] {
        host.restart();
    }
    eventually("status is content", 120, || plane.keelson("status").result());
    assert_eq!(nodes.map(|(host, _)| rkes_containers(host)), mixed);
    assert_pods_reach_each_other(&plane);
    lab.check("the doctor knows whose each part is", || {
        plane.keelson("doctor").exits(0);
    });

    lab.step(&plane.keelson("adopt --undo --yes").exits(0).stderr);
    assert_eq!(nodes.map(|(host, _)| rkes_containers(host)), under_rke);
    assert_pods_reach_each_other(&plane);
    assert_eq!(plane.kubectl("get secret later -o jsonpath={.data.key} | base64 -d"), "value");
    assert_eq!(member.sh("find /var/lib/etcd-disk ! -uid 52034; ls /opt/rke/var/lib/keelson"), "snapshots");
    assert_eq!(canal(), canal_before);

    lab.step("the snapshot from before the adoption restores onto an empty host");
    let name = member.sh("cd /opt/rke/var/lib/keelson/snapshots && ls *before-adoption*.tar.zst");
    let snapshot = member.sh(&format!("base64 /opt/rke/var/lib/keelson/snapshots/{name}"));
    let recovery_key = plane.sh("cat recovery.key");
    nodes.iter().for_each(|(host, _)| host.destroy());
    let mut lab = lab;
    let [spare] = lab.add(["node4:loaded"]);
    spare.feed("base64 -d >before.tar.zst", snapshot).ok();
    spare.write("recovery.key", recovery_key);
    spare.write("cluster.yml", keelson_tests::cluster_file(&[(&spare, EVERY_ROLE)]));
    spare.keelson("snapshot restore ./before.tar.zst --yes").exits(0);
    spare.kubectl("get secret shop");
    spare.try_kubectl("-n kube-system get daemonset canal").exits(1).mentions("NotFound");
}
