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

/// Nothing is sent to this address.
const OWN_SERVER: &str = "192.0.2.1:80";

#[test]
#[ignore = "long: make test-full"]
fn the_hosts_own_virtual_server_outlasts_kube_proxy() {
    let (_lab, [plane, machine]) = Lab::start(["node1:loaded", "node2:apparmor:loaded"]);
    machine.sh(&format!("ipvsadm -A -t {OWN_SERVER}"));
    plane.write("cluster.yml", cluster_file(&[(&plane, EVERY_ROLE), (&machine, "worker")]));
    keelson(&plane, "up").exits(0);
    machine.sh(&format!("ipvsadm -L -t {OWN_SERVER}"));
}

/// The machine is alone, since the kernel under a container may lack IPVS.
#[test]
#[ignore = "long: make test-full"]
fn in_ipvs_mode_only_kube_proxys_virtual_servers_are_removed() {
    let (_lab, [machine]) = Lab::start(["node1:apparmor:loaded"]);
    machine.sh(&format!("ipvsadm -A -t {OWN_SERVER}"));
    let (before, file) = (Footprint::of(&machine), cluster_file(&[(&machine, EVERY_ROLE)]));
    let up = |flags: &str| {
        machine.write("cluster.yml", format!("{file}services: {{kubeproxy: {{extra_args: {{{flags}}}}}}}\n"));
        keelson(&machine, "up")
    };
    up("proxy-mode: ipvs").exits(1).finding("proxy-mode-harmful");
    up("proxy-mode: ipvs, ipvs-exclude-cidrs: 192.0.2.0/24").exits(0);
    eventually("it serves the API", PATIENCE, || machine.try_sh("ipvsadm -L -t 10.43.0.1:443").result());
    keelson(&machine, "remove --yes").exits(0);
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
