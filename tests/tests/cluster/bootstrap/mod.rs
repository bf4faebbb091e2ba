//! From hosts with only Docker and sshd to a working cluster, and back.

pub mod footprint;
mod killed;
mod refusals;
mod rke_keys;
mod security;
mod workload;

use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, eventually};
use serde_json::json;

use self::footprint::Footprint;

#[test]
fn three_hosts_with_every_role_work_and_outlive_faults() {
    let (mut lab, [first, second, third]) = Lab::start(["node1:appliance", "node2", "node3"]);
    let mut nodes = vec![(&first, EVERY_ROLE), (&second, EVERY_ROLE), (&third, EVERY_ROLE)];
    let masters = [&first, &second, &third];

    first.write("cluster.yml", cluster_file(&nodes));
    lab.check("hosts that do not answer are not taken for empty ones", || {
        let before = Footprint::of(&first);
        refusals::assert_unreachable_hosts_are_named(&first, &[&second, &third]);
        before.assert_unchanged();
    });

    lab.step("up, and a second one at the same time");
    let running = first.spawn_keelson("--name first-up", "up");
    eventually("the first run has changed a host", 180, || {
        second.try_sh("ls /var/lib/keelson/state/*").result()
    });
    // Paused, so that it cannot finish before the second has asked.
    first.sh("docker pause first-up");
    let refused = first.keelson("up --output json");
    first.sh("docker unpause first-up");
    refused.exits(1).finding("cluster-locked");
    let created = running.finish();
    created.exits(0);
    assert!(!created.stderr.contains('\x1b'), "terminal codes without a terminal: {created}");

    lab.check("three members, three API servers, three Ready nodes", || {
        assert_ready(&first, &masters);
        for host in masters {
            assert_eq!(first.kubectl(&format!("--context local-{} get --raw /readyz", host.name)), "ok");
            let peers = "curl -s 127.0.0.1:2381/metrics | grep -c '^etcd_network_active_peers.* 1$'";
            assert_eq!(host.sh(peers), "2", "{}'s etcd has not two peers", host.name);
        }
    });

    lab.check("a second up changes nothing", || {
        assert_converged(&first, &masters);
    });

    lab.step("an old worker joins");
    let [worker] = lab.add(["node4:loaded:bookworm"]);
    nodes.push((&worker, "worker"));
    first.up(&cluster_file(&nodes));

    workload::start(&first, &third, &worker);

    lab.check("workloads", || {
        workload::assert_works(&first, &third, &worker);
    });

    security::check(&lab, &masters, &worker, &created.to_string());

    lab.step("without a control-plane host, the API and the worker's pods go on");
    let client = workload::process_of_client(&worker);
    // The one that the worker talks to most is the one to lose, unless the server pod is there.
    let talks_to = |host: &&Host| worker.sh(&format!("ss -Htn dst {}:6443", host.address)).lines().count();
    let lost = [&first, &second].into_iter().max_by_key(talks_to).unwrap();
    let kubeconfig = first.sh("cat kube_config_cluster.yml");
    third.write("kube_config_cluster.yml", kubeconfig);
    third.kubectl("config use-context local-node3");
    lost.stop();
    eventually("the API takes a write", 60, || {
        third.try_kubectl("--request-timeout 5s label --overwrite node node4 outage=yes").result()
    });
    third.start_pod("during-outage", &worker);
    workload::await_traffic(&third, 90);
    assert_eq!(workload::process_of_client(&worker), client);

    lab.step("after every host is restarted, the cluster returns by itself");
    let alive = ["node1", "node2", "node3", "node4"].into_iter().filter(|name| *name != lost.name);
    lab.script(&["stop"].into_iter().chain(alive).collect::<Vec<_>>()).ok();
    lab.script(&["boot", "node1", "node2", "node3", "node4"]).ok();
    workload::await_traffic(&first, 180);
    eventually("status is content", 120, || first.keelson("status").result());
    assert_ready(&first, &[&first, &second, &third, &worker]);
}

#[test]
fn one_control_plane_with_two_workers_comes_of_killed_runs_and_is_removed_without_trace() {
    let (lab, [master, worker, old]) = Lab::start(["node1:appliance", "node2", "node3:bookworm"]);
    let hosts = [&master, &worker, &old];
    let file = include_str!("wizard.yml")
        .replace("MASTER", &master.address)
        .replace("WORKER", &worker.address)
        .replace("OLD", &old.address);
    master.write("cluster.yml", &file);
    let before = hosts.map(Footprint::of);

    lab.check("a dry run shows steps, and changes nothing", || {
        let plan = master.keelson("up --dry-run --output json");
        assert!(!plan.exits(0).json()["steps"].as_array().unwrap().is_empty(), "{plan}");
        before.iter().for_each(Footprint::assert_unchanged);
    });

    lab.check("one of RKE's hosts stops the run", || {
        refusals::assert_rke_host_is_refused(&master, &old);
        before.iter().for_each(Footprint::assert_unchanged);
    });

    killed::kill_up_at_each_stage(&lab, hosts);

    lab.step("run again, it finishes");
    killed::assert_up_finishes(&master, &old);
    assert_ready(&master, &hosts);
    assert_converged(&master, &hosts);
    workload::start(&master, &worker, &old);
    workload::await_traffic(&master, 30);

    lab.check("the file's ranges and domain hold", || {
        assert!(master.kubectl("get pod web -o jsonpath={.status.podIP}").starts_with("10.200."));
        master
            .keelson("kubectl exec client -- nslookup web.default.svc.lab.test")
            .exits(0)
            .mentions("10.100.");
    });

    lab.check("the old worker's runtime loads none of its host's libraries", || {
    let libraries = old.sh("for pid in $(pgrep -x 'containerd|containerd-shim|kubelet'); do \
         if [[ $(readlink /proc/$pid/exe) == */keelson/* ]]; then grep -o '/.*\\.so.*' /proc/$pid/maps; fi; done");
    assert!(libraries.matches("libc.so").count() >= 3, "{libraries}");
    assert!(libraries.lines().all(|path| path.starts_with("/var/lib/keelson/runtime/")), "{libraries}");
    });

    lab.check("pods outlive the containerd and kubelet containers", || {
        let client = workload::process_of_client(&old);
        let replaced = old.containers();
        old.sh("docker rm -f keelson-containerd keelson-kubelet");
        assert_eq!(workload::process_of_client(&old), client);
        master.keelson("up").exits(0);
        for name in ["keelson-containerd", "keelson-kubelet"] {
            assert_ne!(old.containers()[name], replaced[name]);
        }
        workload::await_traffic(&master, 30);
        assert_eq!(workload::process_of_client(&old), client);
        master.kubectl("delete pod client --timeout 60s");
        assert_eq!(workload::process_of_client(&old), "");
    });

    lab.check("a worker that does not answer stays in the cluster", || {
        refusals::assert_unreachable_hosts_are_named(&master, &[&worker]);
        assert_ready(&master, &hosts);
    });

    lab.check("a snapshot is saved", || {
        master.keelson("snapshot save --name kept").exits(0);
    });

    lab.step("remove asks first, leaves nothing, and keeps snapshots");
    master.keelson("remove --output json").finding("consent-needed");
    assert_eq!(master.kubectl("get --raw /readyz"), "ok");
    killed::assert_remove_finishes(hosts);
    before.iter().for_each(Footprint::assert_unchanged);
    master.sh("ls /var/lib/keelson/snapshots/*kept* recovery.key");
}

#[test]
fn a_single_node_needs_no_file_and_is_not_taken_by_another_cluster() {
    let (lab, [host, other]) = Lab::start(["node1:loaded", "node2:appliance"]);

    lab.check("a dry run writes no file, and names the node as Docker names its host", || {
        let docker_run = "docker run --rm -v /var/run/docker.sock:/var/run/docker.sock -v $PWD:/cluster";
        host.try_sh(&format!("{docker_run} keelson up --single-node --dry-run"))
            .exits(0)
            .mentions("node1: start");
        assert_eq!(host.sh("ls -A"), "");
    });

    lab.step("up --single-node, on a terminal, in a user's directory");
    host.sh("chown deploy . && rm ~/.ssh/id_ed25519");
    host.spawn_keelson("-t -e TERM=xterm", "up --single-node").finish().exits(0).mentions("\x1b[");
    assert_ready(&host, &[&host]);

    lab.check("its files are the user's, and its DNS works", || {
        assert_eq!(host.sh("stat -c '%a %U' kube_config_cluster.yml recovery.key"), "600 deploy\n600 deploy");
        host.start_pod("idle", &host);
        host.kubectl("exec idle -- nslookup kubernetes.default.svc.cluster.local");
    });

    lab.check("status, kubeconfig, kubectl and wrapper", || {
        host.keelson("status").exits(0).mentions("node1");
        host.sh("rm kube_config_cluster.yml");
        host.keelson("kubeconfig").exits(0);
        assert_eq!(host.kubectl("get nodes -o name"), "node/node1");
        assert_eq!(host.keelson("kubectl get nodes -o name").ok(), "node/node1");
        host.write("/usr/local/bin/keelson", host.keelson("wrapper").ok() + "\n");
        assert_eq!(host.sh("chmod +x /usr/local/bin/keelson; keelson kubectl get pods -o name"), "pod/idle");
    });

    lab.check("another cluster's file names this host", || {
        refusals::assert_other_clusters_host_is_refused(&other, &host)
    });
    lab.check("the keys that RKE's users fill in take effect", || {
        rke_keys::assert_filled_in_keys_take_effect(&host)
    });
}

#[test]
#[ignore = "long: make test-full"]
fn roles_split_over_hosts_behind_a_bastion() {
    let (lab, [bastion, etcd, master, worker]) =
        Lab::start(["node1:appliance", "node2:bookworm", "node3", "node4"]);
    let hosts = [&etcd, &master, &worker];

    lab.step("keelson runs on a host outside the cluster; one sshd forwards nothing");
    worker.sh("echo DisableForwarding yes >/etc/ssh/sshd_config.d/strict.conf; kill -HUP $(</run/sshd.pid)");
    // Only the bastion's sshd, which runs as the user, gets through.
    let addresses = hosts.map(|host| host.address.as_str()).join(", ");
    bastion.drop_packets("output", &format!("ip daddr {{ {addresses} }} tcp flags syn meta skuid root"));
    let mut file = cluster_file(&[(&etcd, "etcd"), (&master, "controlplane"), (&worker, "worker")]);
    file += &format!("bastion_host: {{address: {}, user: deploy}}\n", bastion.address);
    bastion.up(&file);
    assert_converged(&bastion, &hosts);
    bastion.pass_packets();

    lab.step("each host runs its role's containers alone");
    assert_ready(&bastion, &hosts);
    let runs =
        |host: &Host| ["keelson-etcd", "keelson-kube-apiserver"].map(|it| host.containers().contains_key(it));
    assert_eq!(hosts.map(runs), [[true, false], [false, true], [false, false]]);
    assert!(bastion.containers().is_empty());
    workload::start(&bastion, &master, &worker);
    workload::assert_works(&bastion, &master, &worker);
}

/// `up` has just claimed it, so there is no waiting here.
#[track_caller]
fn assert_ready(admin: &Host, hosts: &[&Host]) {
    let seen = admin.kubectl(
        r#"get nodes -o jsonpath='{range .items[*]}{.metadata.name}={.status.conditions[?(@.type=="Ready")].status} {end}'"#,
    );
    assert_eq!(seen, hosts.iter().map(|host| format!("{}=True", host.name)).collect::<Vec<_>>().join(" "));
}

#[track_caller]
fn assert_converged(admin: &Host, hosts: &[&Host]) {
    let containers = || hosts.iter().map(|host| host.containers()).collect::<Vec<_>>();
    let before = containers();
    let plan = admin.keelson("up --dry-run --output json");
    assert_eq!(plan.exits(0).json()["steps"], json!([]), "{plan}");
    admin.keelson("up").exits(0);
    assert_eq!(containers(), before);
}
