//! Hosts with a kernel of their own: systemd, cgroup v2, a security module and a firewall. Each is the control
//! plane of a worker in a container.

mod apparmor;
mod selinux;

use keelson_tests::manifests::{pod_of, workload};
use keelson_tests::{Host, Outcome, eventually, remedy};
use serde_json::{Value, json};

/// In seconds. An emulated processor is some twenty times slower than the real one.
const PATIENCE: u64 = 600;
const LONGEST_RUN: u64 = 3000;
/// On the host, and in the pods that mount it.
const SHARED: &str = "/srv/shared";

fn keelson(host: &Host, arguments: &str) -> Outcome {
    let mut run = host.spawn_keelson("", &format!("{arguments} --output json"));
    eventually("keelson has ended", LONGEST_RUN, || {
        run.has_ended().then_some(()).ok_or_else(|| run.output())
    });
    run.finish()
}

/// `up` refuses with these findings before it changes anything, and their commands are run.
fn follow_refusal(hosts: &[Host; 2], codes: &[&str]) {
    let refusal = keelson(&hosts[0], "up");
    for code in codes {
        refusal.exits(1).finding(code);
    }
    assert!(hosts[0].containers().is_empty(), "{refusal}");
    refusal.json()["findings"].as_array().unwrap().iter().for_each(|finding| remedy::follow(finding, hosts));
}

fn on_node(kind: &str, name: &str, script: &str, node: &Host) -> Value {
    let mut object = workload(kind, "default", name, script);
    pod_of(&mut object)["nodeName"] = node.name.clone().into();
    object
}

fn mount_shared(workload: &mut Value) {
    let pod = pod_of(workload);
    pod["volumes"] = json!([{"name": "shared", "hostPath": {"path": SHARED}}]);
    pod["containers"][0]["volumeMounts"] = json!([{"name": "shared", "mountPath": SHARED}]);
}

/// What a script prints in the Deployment's pod, as soon as that runs.
#[track_caller]
fn inside(admin: &Host, name: &str, script: &str) -> String {
    let exec = format!("exec deployment/{name} -- sh -c '{script}'");
    eventually(&exec, PATIENCE, || admin.try_kubectl(&exec).result())
}

/// Starts `web` on the machine and `client` on the worker. `web` leaves a file when the kubelet stops it.
fn deploy_application([machine, worker]: &[Host; 2]) {
    let serve = "echo served >/tmp/index.html; trap exit TERM; httpd -p 8080 -h /tmp; sleep 1000000 & wait";
    let mut web = on_node("Deployment", "web", serve, machine);
    mount_shared(&mut web);
    let pod = pod_of(&mut web);
    pod["terminationGracePeriodSeconds"] = 30.into();
    pod["containers"][0]["resources"] = json!({"limits": {"memory": "64Mi"}});
    pod["containers"][0]["lifecycle"] =
        json!({"preStop": {"exec": {"command": ["touch", format!("{SHARED}/stopped")]}}});
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
        "spec": {"selector": {"name": "web"}, "ports": [{"port": 80, "targetPort": 8080}]},
    });
    let items = [web, service, on_node("Deployment", "client", "sleep 1000000", worker)];
    machine.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    assert_application_works(machine);
}

/// By the Service's name, from another node and from its own pod.
fn assert_application_works(machine: &Host) {
    for from in ["client", "web"] {
        assert_eq!(inside(machine, from, "wget -qO- -T 20 web.default.svc.cluster.local"), "served");
    }
    assert_eq!(inside(machine, "web", "cat /sys/fs/cgroup/memory.max"), (64 << 20).to_string());
}

fn assert_survives_a_reboot(machine: &Host) {
    machine.sh(&format!("test ! -e {SHARED}/stopped"));
    machine.reboot();
    machine.sh(&format!("test -e {SHARED}/stopped"));
    assert_application_works(machine);
    eventually("doctor finds no error", PATIENCE, || keelson(machine, "doctor").result());
}

fn assert_own_tools_work(machine: &Host, firewall: &str) {
    machine.sh(firewall);
    machine.sh("nft list ruleset; systemctl is-active docker containerd");
    assert_eq!(machine.sh("systemctl --failed --plain --no-legend"), "");
    machine.sh("docker run --rm keelson --version");
}
