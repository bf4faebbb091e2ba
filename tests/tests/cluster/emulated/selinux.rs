//! SELinux, enforcing Debian's policy, and firewalld.

use keelson_tests::manifests::{pod_of, yaml};
use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, remedy};
use serde_json::json;

use super::{
    SHARED, assert_own_tools_work, assert_survives_a_reboot, deploy_application, follow_refusal, inside,
    keelson, mount_shared, on_node,
};
use crate::bootstrap::footprint::Footprint;

const OWN_LABEL: &str = r#"tr -d "\000" </proc/self/attr/current"#;

#[test]
#[ignore = "long: make test-full"]
fn a_host_with_selinux_and_firewalld_confines_pods_and_is_left_unharmed() {
    let (lab, hosts) = Lab::start(["node1:selinux:loaded", "node2:loaded"]);
    let [machine, worker] = &hosts;
    let file = cluster_file(&[(machine, EVERY_ROLE), (worker, "worker")]);

    lab.step("up refuses, and prints the commands");
    machine.sh("systemctl enable --now firewalld");
    let manual = include_str!("../../../../docs/reference/hosts.md").lines();
    manual
        .filter(|line| line.contains("/root/docker_home.cil"))
        .for_each(|command| drop(machine.sh(command)));
    machine.write("cluster.yml", &file);
    follow_refusal(&hosts, &["firewall-blocks-pods", "selinux-denies"]);

    lab.step("up");
    let before = Footprint::of(machine);
    keelson(machine, "up").exits(0);
    hosts.iter().for_each(Host::load_workload);

    lab.step("a Job's denial is blamed on SELinux only when that is the cause");
    machine.write("cluster.yml", format!("{file}addons_include: [job.yaml]\n"));
    a_denied_job_is_named(&hosts);
    deploy_application(&hosts);
    lab.check("pods are confined and kept apart", || assert_pods_are_kept_apart(machine));

    lab.step("a reboot stops pods in good order, and the cluster comes back");
    assert_survives_a_reboot(machine);
    assert_eq!(machine.sh("getenforce"), "Enforcing");

    lab.step("remove leaves the host as it was");
    keelson(machine, "remove --yes").exits(0);
    before.assert_unchanged();
    assert_own_tools_work(machine, "firewall-cmd --reload; firewall-cmd --add-port=8080/tcp");
}

fn a_denied_job_is_named(hosts: &[Host; 2]) {
    let machine = &hosts[0];
    machine.sh(&format!("mkdir {SHARED}; echo text >{SHARED}/file"));
    let mut job = on_node("Job", "reader", &format!("cat {SHARED}/file"), machine);
    mount_shared(&mut job);
    pod_of(&mut job)["securityContext"] = json!({"runAsUser": 1000});
    machine.write("job.yaml", yaml(&[job]));
    remedy::follow(&keelson(machine, "addons apply").exits(1).finding("addon-selinux-denied"), hosts);

    machine.sh(&format!("chmod 600 {SHARED}/file"));
    keelson(machine, "addons apply").exits(1).finding("addon-permission-denied");
    machine.sh(&format!("chmod 644 {SHARED}/file"));
    keelson(machine, "addons apply").exits(0);
}

fn assert_pods_are_kept_apart(machine: &Host) {
    let mut keeper = on_node("Deployment", "keeper", "echo kept >/own/file; sleep 1000000", machine);
    mount_shared(&mut keeper);
    let pod = pod_of(&mut keeper);
    pod["securityContext"] = json!({"seLinuxOptions": {"level": "s0:c7,c8"}});
    pod["volumes"].as_array_mut().unwrap().push(json!({"name": "own", "emptyDir": {}}));
    pod["containers"][0]["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "own", "mountPath": "/own"}));
    machine.apply(&keeper.to_string());
    assert_eq!(inside(machine, "keeper", OWN_LABEL), "system_u:system_r:container_t:s0:c7,c8");
    let other = inside(machine, "web", OWN_LABEL);
    assert!(other.contains(":container_t:s0:c") && !other.ends_with(":c7,c8"), "{other}");

    // The file keeps its label where both pods see it.
    machine.sh(&format!("cp -a /var/lib/kubelet/pods/*/volumes/*empty-dir/own/file {SHARED}/kept"));
    let read = format!("cat {SHARED}/kept 2>&1 || true");
    assert_eq!(inside(machine, "keeper", &read), "kept");
    assert!(inside(machine, "web", &read).ends_with("Permission denied"));
    machine.kubectl("delete deployment keeper");
}
