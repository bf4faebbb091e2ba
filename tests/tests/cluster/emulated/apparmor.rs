//! AppArmor and ufw, as Ubuntu and Debian have them; and what only systemd or a kernel of one's own can show.

use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, eventually, remedy};

use super::{
    PATIENCE, SHARED, assert_application_works, assert_own_tools_work, assert_survives_a_reboot,
    deploy_application, follow_refusal, inside, keelson,
};
use crate::bootstrap::footprint::Footprint;

#[test]
#[ignore = "long: make test-full"]
fn a_host_with_apparmor_and_ufw_runs_a_cluster_and_is_left_unharmed() {
    let (lab, hosts) = Lab::start(["node1:apparmor:loaded", "node2:loaded"]);
    let [machine, worker] = &hosts;
    let file = cluster_file(&[(machine, EVERY_ROLE), (worker, "worker")]);
    lab.check("the commands for systemd and swap work", || mend_a_careless_clone(machine, worker));

    lab.step("up refuses, and prints the commands");
    machine.sh(&format!("mkdir {SHARED}; ufw allow 22/tcp; ufw --force enable"));
    machine.write("cluster.yml", &file);
    follow_refusal(&hosts, &["firewall-blocks-pods"]);

    lab.step("up");
    let before = Footprint::of(machine);
    keelson(machine, "up").exits(0);
    hosts.iter().for_each(Host::load_workload);
    deploy_application(&hosts);
    assert_eq!(inside(machine, "web", "cat /proc/self/attr/current"), "cri-containerd.apparmor.d (enforce)");

    lab.step("pods outlive a restart of Docker");
    let server = machine.sh("pgrep -x httpd");
    machine.sh("systemctl restart docker");
    assert_application_works(machine);
    assert_eq!(machine.sh("pgrep -x httpd"), server);

    lab.step("a reboot stops pods in good order, and the cluster comes back");
    assert_survives_a_reboot(machine);

    lab.step("remove leaves the host as it was");
    keelson(machine, "remove --yes").exits(0);
    before.assert_unchanged();
    assert_own_tools_work(machine, "ufw reload; ufw status | grep -x 'Status: active'");
}

/// A worker is enough for this, and the control plane in a container is quicker.
#[test]
#[ignore = "long: make test-full"]
fn remove_takes_what_kube_proxy_made_in_ipvs_mode() {
    let (_lab, [plane, machine]) = Lab::start(["node1:loaded", "node2:apparmor:loaded"]);
    let before = Footprint::of(&machine);
    let alone = cluster_file(&[(&plane, EVERY_ROLE)]);
    plane.up(&alone);
    plane.write(
        "cluster.yml",
        cluster_file(&[(&plane, EVERY_ROLE), (&machine, "worker")])
            + "services: {kubeproxy: {extra_args: {proxy-mode: ipvs}}}\n",
    );
    keelson(&plane, "up").exits(0);
    eventually("it has virtual servers", PATIENCE, || machine.try_sh("grep ^TCP /proc/net/ip_vs").result());
    keelson(&plane, "remove --yes").exits(0);
    before.assert_unchanged();
}

/// `check` runs on the worker, so that the machine is reached by SSH.
fn mend_a_careless_clone(machine: &Host, worker: &Host) {
    let nodes = cluster_file(&[(worker, "worker"), (machine, EVERY_ROLE)]);
    worker.write("cluster.yml", nodes + "services: {kubelet: {fail_swap_on: true}}\n");
    worker.write("/etc/machine-id", machine.sh("cat /etc/machine-id"));
    machine.sh(&format!(
        "hostnamectl set-hostname {}
        fallocate -l 16M /swap; chmod 600 /swap; mkswap /swap; swapon /swap
        systemctl disable --now docker.socket docker",
        worker.name
    ));
    let stopped = keelson(worker, "check").exits(1).finding("docker-stopped");
    machine.sh(remedy::command(&stopped, "sudo ").trim_start_matches("sudo "));

    let faults =
        [("swap-on", "swapoff"), ("duplicate-hostname", "hostnamectl"), ("duplicate-machine-id", "rm ")];
    let found = keelson(worker, "check");
    for (code, start) in faults {
        machine.sh(&remedy::command(&found.exits(1).finding(code), start));
    }
    machine.reboot();
    let mended = keelson(worker, "check");
    assert!(faults.iter().all(|(code, _)| !mended.exits(0).stdout.contains(code)), "{mended}");
}
