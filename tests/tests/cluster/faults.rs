//! Faults injected into real hosts: each must give the right finding first, and soon.

use std::time::Duration;

use jiff::Timestamp;
use keelson_tests::{EVERY_ROLE, Host, Lab, Outcome, cluster_file, eventually, remedy};
use serde_json::Value;

const SOON: Duration = Duration::from_secs(20);
const RELOAD_SSHD: &str = "kill -HUP $(cat /run/sshd.pid)";

/// The first finding, which must have this code and host, and hold this text.
#[track_caller]
fn first(outcome: &Outcome, code: &str, host: &Host, text: &str) -> Value {
    let finding = outcome.json()["findings"][0].clone();
    assert!(
        finding["code"] == code && finding["host"] == host.name.as_str(),
        "expected {code} on {} from {outcome}",
        host.name
    );
    assert!(finding.to_string().contains(text), "expected {text:?} in {finding}");
    assert!(finding["evidence"] != "" && finding["remedy"] != "", "{finding}");
    outcome.exits(if finding["severity"] == "error" { 1 } else { 0 });
    finding
}

/// Runs `check` or `doctor` on `from`.
#[track_caller]
fn names(from: &Host, command: &str, code: &str, host: &Host, text: &str) -> Value {
    let outcome = from.keelson(&format!("{command} --output json"));
    assert!(outcome.took < SOON, "too slow: {outcome}");
    first(&outcome, code, host, text)
}

/// The lab's hosts share one disk and its load, so that warning says nothing of them.
fn is_quiet(outcome: &Outcome) -> Result<(), String> {
    let report = outcome.json();
    let findings = report["findings"].as_array().expect("findings");
    let quiet = outcome.succeeded() && findings.iter().all(|finding| finding["code"] == "etcd-disk-slow");
    if quiet { Ok(()) } else { Err(outcome.to_string()) }
}

fn reject(host: &Host, matching: &str) {
    let rules = format!(
        "table inet fault {{\n chain c {{\n type filter hook input priority -10\n {matching} reject with tcp reset\n }}\n}}\n"
    );
    host.feed("nft -f -", rules).ok();
}

#[test]
fn preflight_names_each_fault_of_fresh_hosts() {
    let (lab, [one, two, three]) = Lab::start(["node1:appliance", "node2", "node3"]);
    let file = cluster_file(&[(&one, EVERY_ROLE), (&two, "etcd"), (&three, "etcd, worker")]);
    one.write("cluster.yml", &file);
    let check = |code, host, text| names(&one, "check", code, host, text);
    let passes = || is_quiet(&one.keelson("check --output json")).unwrap();

    lab.step("healthy hosts give no finding, and are left as they were");
    passes();
    assert_eq!(two.try_sh("ls -d /var/lib/keelson /var/lib/kubelet /run/keelson*").stdout, "");

    lab.step("closed ports");
    for (host, hook, matching, text) in [
        (&three, "output", "tcp dport 6443", "TCP 6443 (the API server) is dropped from node3 to node1"),
        (&three, "input", "tcp dport 10250", "TCP 10250 (the kubelet) is dropped from node1 to node3"),
        (&two, "input", "tcp dport 2380", "TCP 2380 (etcd's peers) is dropped from node1, node3 to node2"),
        (&two, "input", "udp dport 8472", "UDP 8472 (the pod network) is dropped from node1, node3 to node2"),
    ] {
        host.drop_packets(hook, matching);
        check("port-dropped", host, text);
        host.pass_packets();
    }
    reject(&two, "tcp dport 2379");
    check("port-refused", &two, "TCP 2379");
    two.pass_packets();

    lab.step("a path that loses large packets");
    two.drop_packets("input", "meta l4proto udp meta length > 1400");
    let lower =
        remedy::command(&check("path-mtu", &two, "only 1400 bytes"), "ip link").replace("DEVICE", "eth0");
    for host in [&one, &two, &three] {
        host.sh(&lower);
    }
    passes();
    two.pass_packets();

    lab.step("several faults are all reported in one pass, and can be waived");
    two.sh("/usr/sbin/sshd -p 10250 -o PidFile=/run/other.pid; mkdir /var/lib/kubelet; mount -t tmpfs -o size=20m tmpfs /var/lib/kubelet
            fallocate -l 19M /var/lib/kubelet/filler");
    three.sh(&format!(
        "docker network create --subnet 10.42.7.0/24 clash; echo 127.0.0.1 localhost >/etc/hosts; echo {} node3 >>/etc/hosts",
        one.address
    ));
    let outcome = one.keelson("check --output json");
    first(&outcome, "range-overlap", &three, "10.42.7.0/24");
    for (code, host, text) in [
        ("port-in-use", "node2", "sshd"),
        ("disk-pressure", "node2", "1.0 MiB"),
        ("name-resolves-elsewhere", "node3", &one.address),
    ] {
        let finding = outcome.finding(code);
        assert!(finding["host"] == host && finding["evidence"].to_string().contains(text), "{finding}");
    }
    one.write("cluster.yml", format!("{file}waived_checks: [range-overlap, port-in-use, disk-pressure]\n"));
    assert_eq!(one.keelson("check --output json").exits(0).finding("port-in-use")["severity"], "warning");
    one.write("cluster.yml", &file);
    two.sh("kill $(cat /run/other.pid); umount /var/lib/kubelet");
    three.sh("docker network rm clash; echo 127.0.0.1 localhost >/etc/hosts");

    lab.step("a slow disk is a warning, with its measurement");
    two.slow_disk(10);
    let outcome = one.keelson("check --output json");
    let report = outcome.exits(0).json();
    let slow = report["findings"].as_array().unwrap().iter().find(|finding| finding["host"] == "node2");
    assert!(
        slow.is_some_and(
            |slow| slow["code"] == "etcd-disk-slow" && slow["message"].to_string().contains(" ms")
        ),
        "{outcome}"
    );
    two.slow_disk(0);

    lab.step("SSH");
    two.sh("mv /home/deploy/.ssh /home/deploy/.ssh-away");
    check("ssh-login-refused", &two, "deploy");
    two.sh("mv /home/deploy/.ssh-away /home/deploy/.ssh; gpasswd -d deploy docker");
    two.sh(remedy::command(&check("docker-permission", &two, "docker group"), "sudo ")
        .trim_start_matches("sudo "));
    // The engine is the host's first process, so it is its socket that goes, as when it stops.
    two.sh("mv /run/docker.sock /run/docker.away");
    check("docker-stopped", &two, "/var/run/docker.sock");
    two.sh("mv /run/docker.away /run/docker.sock");
    one.sh(&format!("ssh-keyscan -t ed25519 {} >~/.ssh/known_hosts", two.address));
    two.sh(&format!("rm /etc/ssh/ssh_host_ed25519_key*; ssh-keygen -q -N '' -t ed25519 -f /etc/ssh/ssh_host_ed25519_key; {RELOAD_SSHD}"));
    one.sh(&remedy::command(&check("ssh-host-key-changed", &two, "known_hosts line"), "ssh-keygen"));
    one.keelson("check").exits(0);
    two.drop_packets("input", "tcp dport 22");
    check("ssh-dropped", &two, &two.address);
}

fn freeze(component: &str) -> String {
    format!("kill -STOP $(docker inspect -f '{{{{.State.Pid}}}}' keelson-{component})")
}

fn kubelet_settings(host: &Host) -> String {
    let settings = host.sh(
        "cat /run/keelson/files/kubelet/kubelet.json; docker inspect -f '{{json .Args}}' keelson-kubelet",
    );
    // Each has its own name, address and certificate.
    let without_serial: Vec<_> = settings.split(',').filter(|part| !part.contains("--cert-dir")).collect();
    without_serial.join(",").replace(&host.name, "NAME").replace(&host.address, "ADDRESS")
}

#[test]
#[ignore = "long: make test-full"]
fn doctor_names_each_fault_of_a_standing_cluster() {
    let (lab, [plane, here, late]) = Lab::start(["node1:loaded", "node2:loaded", "node3:loaded"]);
    let file = cluster_file(&[(&plane, "controlplane, etcd"), (&here, "worker"), (&late, "worker")]);
    here.write(
        "cluster.yml",
        format!("{file}services: {{kube-api: {{extra_env: [PLANTED=planted-in-env]}}}}\n"),
    );
    let doctor = |code, host, text| names(&here, "doctor", code, host, text);
    let healthy =
        || eventually("doctor finds nothing", 60, || is_quiet(&here.keelson("doctor --output json")));

    lab.step("one broken worker is named and left out, behind a proxy and an sshd that forwards nothing");
    plane.sh(&format!("echo 'DisableForwarding yes' >/etc/ssh/sshd_config.d/strict.conf; {RELOAD_SSHD}"));
    let count = "table inet proxy {\n counter seen {}\n chain c {\n type filter hook output priority 0\n tcp dport 3128 counter name seen\n }\n}\n";
    here.feed("nft -f -", count).ok();
    let proxy = "-e HTTPS_PROXY=http://127.0.0.1:3128 -e HTTP_PROXY=http://127.0.0.1:3128 -e ALL_PROXY=http://127.0.0.1:3128";
    late.drop_packets("output", "tcp dport 6443");
    first(&here.spawn_keelson(proxy, "up --output json").finish(), "port-dropped", &late, "TCP 6443");
    here.kubectl("wait --for=condition=Ready --timeout=1s node/node1 node/node2");

    lab.step("once mended, it gets the settings that the first worker got");
    late.pass_packets();
    here.spawn_keelson(proxy, "up --output json").finish().exits(0).finding("proxy-captures-cluster");
    here.try_sh("nft list counter inet proxy seen").mentions("packets 0 ");
    assert_eq!(kubelet_settings(&late), kubelet_settings(&here));
    healthy();

    lab.step("the network");
    for (hook, matching, code, text) in [
        ("output", "tcp dport 6443", "port-dropped", "TCP 6443"),
        ("input", "tcp dport 10250", "port-dropped", "TCP 10250"),
        ("input", "udp dport 8472", "pod-traffic-blocked", "UDP 8472"),
        ("input", "meta l4proto udp meta length > 1400", "path-mtu", "only 1400 bytes"),
    ] {
        late.drop_packets(hook, matching);
        let finding = doctor(code, &late, text);
        late.pass_packets();
        assert_eq!(finding["severity"], "error");
    }

    lab.step("a rewritten resolv.conf");
    late.sh(&format!(
        "cp /etc/resolv.conf /root/resolv.conf; echo nameserver {} >/etc/resolv.conf",
        plane.address
    ));
    let changed = here.keelson("doctor --output json").finding("resolver-changed");
    assert!(
        changed["host"] == "node3" && changed["evidence"].to_string().contains(&plane.address),
        "{changed}"
    );
    late.sh("cat /root/resolv.conf >/etc/resolv.conf");

    lab.step("a kubelet that does not run");
    late.sh("docker stop keelson-kubelet");
    doctor("component-crashed", &late, "kubelet");
    late.sh("docker start keelson-kubelet");

    lab.step("a deleted Node, and an agent that hangs");
    // A kubelet that is still starting would register again by itself.
    eventually("the kubelet has started", 60, || {
        late.try_sh("docker logs --since $(docker inspect -f '{{.State.StartedAt}}' keelson-kubelet) keelson-kubelet 2>&1 \
            | grep 'Finished populating'").result()
    });
    here.kubectl("delete node node3");
    let unregistered = here.keelson("doctor --output json").finding("kubelet-cannot-register");
    assert_eq!(remedy::command(&unregistered, "keelson"), "keelson up");
    here.keelson("up").exits(0);
    healthy();
    late.sh(&freeze("agent"));
    let silent = here.keelson("doctor --output json").finding("agent-silent");
    late.sh(&remedy::command(&silent, "docker restart"));
    healthy();

    lab.step("an etcd that hangs");
    plane.sh(&freeze("etcd"));
    let unknown = here.keelson("up --output json").exits(1).finding("etcd-state-unknown");
    plane.sh(&remedy::command(&unknown, "docker restart"));
    healthy();

    lab.step("disk pressure");
    late.sh("docker stop keelson-kubelet; cp -a /var/lib/kubelet/pki /root/pki; mount -t tmpfs -o size=20m tmpfs /var/lib/kubelet
             cp -a /root/pki /var/lib/kubelet/; fallocate -l 19M /var/lib/kubelet/filler; docker start keelson-kubelet");
    doctor("disk-pressure", &late, "nodefs.available<10%");
    let pressure = "get node node3 -o 'jsonpath={.status.conditions[?(@.type==\"DiskPressure\")].status}'";
    eventually("the kubelet sees it too", 60, || here.try_kubectl(pressure).printed("True"));
    late.sh("rm /var/lib/kubelet/filler");
    doctor("node-disk-pressure", &late, "DiskPressure");

    lab.step("with etcd down, etcd is named and not the API, and a report can still be written");
    plane.sh("docker stop keelson-etcd");
    assert_eq!(doctor("component-crashed", &plane, "etcd")["component"], "etcd");
    here.keelson("doctor --report cluster.yml --output json").exits(2).finding("report-path");
    here.keelson("doctor --report report.tar.gz").exits(1);
    here.try_sh("tar -tf report.tar.gz").mentions("hosts/node1/etcd.log").mentions("hosts/node3/kubelet.log");
    let report = here.sh("tar -xOf report.tar.gz");
    let state: Value = serde_json::from_str(&plane.sh("cat /var/lib/keelson/state/state.json")).unwrap();
    let encryption_key = state["encryption_keys"][0]["secret"].as_str().unwrap();
    for secret in ["planted-in-env", "PRIVATE KEY", "AGE-SECRET-KEY", encryption_key] {
        assert!(!report.contains(secret), "the report holds {secret}");
    }
    assert!(report.contains("PLANTED=<removed>"));
}

/// A fault of a component is visible from when its container is made, and any other from the start of the run.
#[track_caller]
fn assert_named_soon(outcome: &Outcome, hosts: [&Host; 2]) {
    let finding = &outcome.json()["findings"][0];
    let age = || {
        let host = hosts.into_iter().find(|host| finding["host"] == host.name.as_str())?;
        let inspect =
            format!("docker inspect -f '{{{{.Created}}}}' keelson-{}", finding["component"].as_str()?);
        let made: Timestamp = host.try_sh(&inspect).result().ok()?.parse().ok()?;
        Some(Timestamp::now().duration_since(made).unsigned_abs())
    };
    assert!(outcome.took < SOON || age().is_some_and(|age| age < SOON), "too slow: {outcome}");
}

#[test]
#[ignore = "long: make test-full"]
fn up_names_the_setting_or_the_worker_at_fault() {
    let (lab, [plane, worker]) = Lab::start(["node1:loaded", "node2:loaded"]);
    let alone = cluster_file(&[(&plane, EVERY_ROLE)]);
    let up = |file: String| {
        plane.write("cluster.yml", file);
        let outcome = plane.keelson("up --output json");
        assert_named_soon(&outcome, [&plane, &worker]);
        outcome
    };
    let both = cluster_file(&[(&plane, EVERY_ROLE), (&worker, "worker")]);

    plane.write(
        "/etc/audit/policy.yaml",
        "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: 'level: Metadata'\n",
    );
    for (service, flag, code, text) in [
        ("kube-api", "oidc-ca-file: /etc/audit/absent.crt", "flag-file-missing", "/etc/audit/absent.crt"),
        ("kubelet", "cgroup-driver: systemd", "cgroup-driver", "systemd is not running"),
        ("kube-api", "no-such-flag: true", "component-crashed", "unknown flag: --no-such-flag"),
        (
            "kube-api",
            "audit-policy-file: /etc/audit/policy.yaml",
            "component-crashed",
            "cannot unmarshal string",
        ),
        ("kube-api", "etcd-servers: https://127.0.0.1:2399", "api-cannot-reach-etcd", "127.0.0.1:2399"),
    ] {
        lab.step(flag);
        let services = format!(
            "services:\n  {service}:\n    extra_binds: [/etc/audit:/etc/audit:ro]\n    extra_args:\n      {flag}\n"
        );
        let outcome = up(format!("{alone}{services}"));
        assert!(!outcome.stdout.contains("rollback-failed"), "it went back to what never worked: {outcome}");
        let finding = first(&outcome, code, &plane, text);
        assert_eq!(finding["line"], alone.lines().count() + 5, "{finding}");
    }

    lab.step("a worker whose kubelet never starts");
    worker.write("/var/lib/kubelet/cpu_manager_state", "damaged");
    let outcome = up(both.clone());
    first(&outcome, "component-crashed", &worker, "kubelet");
    assert_eq!(outcome.json()["findings"][1], Value::Null, "one fault is one finding");
    plane.kubectl("wait --for=condition=Ready --timeout=1s node/node1");

    lab.step("a worker that cannot register");
    plane.apply(
        "{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: closed}, spec: {\
         matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [nodes]}]}, \
         validations: [{expression: 'false', message: no new nodes}]}}\n---\n\
         {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: closed}, \
         spec: {policyName: closed, validationActions: [Deny]}}",
    );
    plane.kubectl("delete node node2");
    let new_node = "echo '{\"apiVersion\": \"v1\", \"kind\": \"Node\", \"metadata\": {\"name\": \"x\"}}'";
    eventually("the policy holds", 30, || {
        let tried = plane.try_kubectl(&format!("create --dry-run=server -f <({new_node})"));
        tried.stderr.contains("no new nodes").then_some(()).ok_or_else(|| tried.to_string())
    });
    worker.sh("rm /var/lib/kubelet/cpu_manager_state; docker restart keelson-kubelet");
    first(&up(both.clone()), "kubelet-cannot-register", &worker, "no new nodes");
    eventually("the kubelet has tried", 30, || {
        worker.try_sh("docker logs keelson-kubelet 2>&1 | grep 'no new nodes'").result()
    });
    names(&plane, "doctor", "kubelet-cannot-register", &worker, "no new nodes");

    lab.step("a worker that registers with no address");
    plane.kubectl("delete validatingadmissionpolicybinding closed");
    eventually("the policy is gone", 30, || {
        plane.try_kubectl(&format!("create --dry-run=server -f <({new_node})")).result()
    });
    plane.up(&format!("{both}services: {{kubelet: {{extra_args: {{node-ip: {}}}}}}}\n", plane.address));
    // keelson makes a Node with its address, so this needs one that the kubelet makes.
    plane.kubectl("delete node node2");
    worker.sh("docker restart keelson-kubelet");
    eventually("it is Ready", 30, || plane.try_kubectl("wait --for=condition=Ready node/node2").result());
    names(&plane, "doctor", "node-has-no-address", &worker, "InternalIP");
    names(&plane, "up", "node-has-no-address", &worker, "InternalIP");
}
