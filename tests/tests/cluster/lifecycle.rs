//! Life after the first day: nodes join and leave, versions change, and certificates are renewed.

use std::collections::BTreeSet;

use keelson_tests::{EVERY_ROLE, Host, Lab, WORKLOAD_IMAGE, cluster_file, eventually};

const CURL: &str =
    "curl -sS --fail --max-time 10 --cacert /root/ca.pem --cert /root/cert.pem --key /root/key.pem";

/// Leaves a kubeconfig's credentials on `client`, for [`CURL`].
fn hand_credentials(from: &Host, kubeconfig: &str, client: &Host) {
    let config: serde_json::Value =
        serde_json::from_str(&from.sh(&format!("cat {kubeconfig}"))).expect("JSON");
    for (file, pointer) in [
        ("ca", "/clusters/0/cluster/certificate-authority-data"),
        ("cert", "/users/0/user/client-certificate-data"),
        ("key", "/users/0/user/client-key-data"),
    ] {
        let data = config.pointer(pointer).and_then(|data| data.as_str()).expect("credentials");
        client.feed(&format!("base64 -d >/root/{file}.pem"), data).ok();
    }
}

fn names(host: &Host, kind: &str) -> Vec<String> {
    host.kubectl(&format!("get {kind} -o jsonpath={{.items[*].metadata.name}}"))
        .split(' ')
        .map(str::to_owned)
        .collect()
}

#[track_caller]
fn change(lab: &Lab, from: &Host, file: &str, members: u64) {
    from.write("cluster.yml", file);
    lab.step(&from.keelson("up --yes").exits(0).stderr);
    let status = from.keelson("status --output json").exits(0).json();
    assert_eq!(
        (status["etcd_members"].as_u64(), status["etcd_healthy"].as_u64()),
        (Some(members), Some(members))
    );
}

#[test]
#[ignore = "long: make test-full"]
fn a_cluster_grows_loses_a_host_shrinks_and_outlives_its_certificates() {
    let (mut lab, [a, b, c, d, e]) =
        Lab::start(["node1:loaded", "node2:loaded", "node3:loaded", "node4:loaded", "node5:loaded"]);
    a.up(&cluster_file(&[(&a, EVERY_ROLE)]));
    hand_credentials(&a, "kube_config_cluster.yml", &b);
    let _writer = b.spawn(&format!(
        r#"for n in $(seq 3000); do [ ! -e /root/stop ] || break; sleep 0.3
             for server in {} {} {}; do
               {CURL} --connect-timeout 1 -o /dev/null -H 'content-type: application/json' -d "{{\"metadata\": {{\"name\": \"w$n\"}}}}" \
                 https://$server:6443/api/v1/namespaces/default/configmaps && echo w$n >>/root/acknowledged && break
             done || true
           done"#,
        b.address, a.address, c.address
    ));

    lab.step("one node grows to three control planes and two workers");
    let three = [(&a, EVERY_ROLE), (&b, EVERY_ROLE), (&c, EVERY_ROLE)];
    let five = cluster_file(&[&three[..], &[(&d, "worker"), (&e, "worker")]].concat());
    let marked = "hostname_override: node4, labels: {rack: r1}, taints: [{key: ours, effect: NoSchedule}],";
    change(&lab, &a, &five.replace("hostname_override: node4,", marked), 3);
    assert_eq!(names(&a, "nodes -l rack=r1"), ["node4"]);

    lab.step("labels and taints follow the file, and others' stay");
    a.kubectl("label node node4 theirs=1");
    a.kubectl("taint node node4 theirs:NoSchedule");
    a.up(&five);
    let marks = "get node node4 -o jsonpath='{.metadata.labels.rack}/{.metadata.labels.theirs}/{.spec.taints[*].key}'";
    assert_eq!(a.kubectl(marks), "/1/theirs");

    lab.step("removing workers needs consent, keeps to a disruption budget, and ends their credentials");
    hand_credentials(&e, "/run/keelson/files/kubelet/kubeconfig", &e);
    let as_node = format!("{CURL} https://{}:6443/api/v1/services", a.address);
    e.sh(&as_node);
    e.load_workload();
    a.apply(&web(1, "nodeName: node5"));
    a.kubectl("create poddisruptionbudget web --selector app=web --min-available 1");
    a.kubectl("rollout status deployment/web --timeout 60s");
    a.write("cluster.yml", cluster_file(&three) + "upgrade_strategy: {node_drain_input: {timeout: 3}}\n");
    a.keelson("up --output json").exits(2).finding("consent-needed");
    let blocked = a.keelson("up --yes --output json").exits(1).finding("drain-blocked");
    assert!(
        blocked["host"] == "node5" && blocked["evidence"].to_string().contains("disruption budget"),
        "{blocked}"
    );
    a.kubectl("delete deployment,poddisruptionbudget web");
    change(&lab, &a, &cluster_file(&three), 3);
    assert_eq!(names(&a, "nodes"), ["node1", "node2", "node3"]);
    assert!(e.containers().is_empty() && !e.try_sh("test -e /var/lib/kubelet").succeeded());
    e.try_sh(&as_node).exits(22);

    lab.step("the first host is destroyed, and replaced from another with an empty directory");
    for host in [&a, &d, &e] {
        host.destroy();
    }
    let [f] = lab.add(["node6:loaded"]);
    let exported = b.keelson("config export").ok();
    change(&lab, &b, &exported.replace(&a.address, &f.address).replace("node1", "node6"), 3);
    assert_eq!(names(&b, "nodes"), ["node2", "node3", "node6"]);

    lab.step("three control planes shrink to one, and no acknowledged write is lost");
    change(&lab, &b, &cluster_file(&[(&b, EVERY_ROLE)]), 1);
    let acknowledged = b.sh("touch /root/stop; cat /root/acknowledged");
    let stored = BTreeSet::from_iter(names(&b, "configmaps"));
    let lost: Vec<_> = acknowledged.lines().filter(|name| !stored.contains(*name)).collect();
    assert!(
        acknowledged.lines().count() > 100 && lost.is_empty(),
        "of {}, lost {lost:?}",
        acknowledged.lines().count()
    );

    lab.check("the destroyed host's keys are named until they are retired", || retire_lost_keys(&b));

    lab.step("the lone host gets another address");
    let moved = format!("{}0", b.address);
    b.sh(&format!("ip address add {moved}/24 dev eth0"));
    let file =
        cluster_file(&[(&b, EVERY_ROLE)]).replace("user:", &format!("internal_address: {moved}, user:"));
    change(&lab, &b, &file, 1);
    assert_eq!(b.kubectl("get node node2 -o jsonpath={.status.addresses[0].address}"), moved);

    lab.step("certificates expire, and are renewed with the API down");
    b.keelson("cert rotate --valid-for 45s").ok();
    eventually("the certificates expire", 60, || {
        let error = b.try_kubectl("get nodes").stderr;
        if error.contains("certificate has expired") { Ok(()) } else { Err(error) }
    });
    b.keelson("status --output json").exits(1).finding("certificate-expired");
    lab.step(&b.keelson("cert rotate").exits(0).stderr);
    let listed = b.keelson("cert list --output json").json();
    assert!(
        listed["certificates"]
            .as_array()
            .expect("a list")
            .iter()
            .all(|it| it["days_left"].as_i64() > Some(1000))
    );
    b.start_pod("after", &b);
    assert_eq!(b.kubectl("exec after -- echo back"), "back");
}

fn retire_lost_keys(host: &Host) {
    let exposed = host.keelson("status --output json").exits(0).finding("keys-exposed");
    assert_eq!(exposed["host"], "node1");
    host.start_pod("client", host);
    host.apply(
        "{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token, \
         metadata: {name: lasting, annotations: {kubernetes.io/service-account.name: default}}}",
    );
    let tokens = || {
        let of_pod = host.kubectl("exec client -- cat /var/run/secrets/kubernetes.io/serviceaccount/token");
        [of_pod, host.kubectl("get secret lasting -o jsonpath={.data.token} | base64 -d")]
    };
    let statuses = |tokens: &[String; 2]| {
        tokens.each_ref().map(|token| host.api_status(&format!("-H 'Authorization: Bearer {token}'"), "/api"))
    };
    host.kubectl("wait secret/lasting --for jsonpath={.data.token} --timeout 60s");
    let old = tokens();
    assert_eq!(statuses(&old), ["200", "200"]);
    let command = keelson_tests::remedy::command(&exposed, "keelson ");
    host.keelson(command.trim_start_matches("keelson ")).exits(0);
    assert_eq!([statuses(&old), statuses(&tokens())], [["401", "401"], ["200", "200"]]);
    assert!(!host.keelson("status --output json").ok().contains("keys-exposed"));
}

fn web(replicas: u32, placement: &str) -> String {
    format!(
        "{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: web}}, spec: {{replicas: {replicas}, \
         selector: {{matchLabels: {{app: web}}}}, template: {{metadata: {{labels: {{app: web}}}}, spec: {{{placement}, \
         terminationGracePeriodSeconds: 1, \
         containers: [{{name: main, image: '{WORKLOAD_IMAGE}', command: [httpd, -f, -p, '80', -h, /etc]}}]}}}}}}}}"
    )
}

#[test]
#[ignore = "long: make test-full"]
fn an_upgrade_and_an_authority_rotation_fail_no_request() {
    let (lab, [a, b, c]) = Lab::start(["node1:appliance", "node2", "node3"]);
    a.load_appliance(Some("1.33.4"));
    let file = cluster_file(&[(&a, EVERY_ROLE), (&b, "controlplane, worker"), (&c, "worker")]);
    a.up(&file);
    let versions = || a.kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}");
    assert_eq!(versions(), "v1.33.4 v1.33.4 v1.33.4");
    [&a, &b, &c].into_iter().for_each(Host::load_workload);
    a.apply(&web(2, "restartPolicy: Always"));
    a.kubectl("create service clusterip web --tcp 80");
    a.kubectl("create secret generic kept --from-literal key=value");
    a.kubectl("rollout status deployment/web --timeout 60s");
    let pods =
        || a.kubectl("get pods -A -o jsonpath='{range .items[*]}{.metadata.uid}{..restartCount} {end}'");
    let service = format!(
        "curl -sSf -m 5 -o /dev/null http://{}/hostname",
        a.kubectl("get service web -o jsonpath={.spec.clusterIP}")
    );
    eventually("the Service answers", 30, || c.try_sh(&service).result());
    // A client like a pod's: a token, and the authority as it was when it started.
    hand_credentials(&a, "kube_config_cluster.yml", &c);
    a.kubectl("create clusterrolebinding client --clusterrole view --serviceaccount default:default");
    c.write("/root/header", format!("Authorization: Bearer {}", a.kubectl("create token default")));
    let api = "curl -sSf -m 30 -o /dev/null --cacert /root/ca.pem -H @/root/header https://127.0.0.1:6443/api/v1/namespaces/default";
    let steady = |request: &str| {
        c.spawn(&format!(
            "for _ in $(seq 3000); do [ ! -e /root/stop ] || break; sleep 0.3
               if {request} || {{ sleep 1; {request}; }}; then echo ok; else echo \"FAILED $(date +%T)\"; fi
             done"
        ))
    };
    let (clients, pods_before) = ([steady(&service), steady(api)], pods());

    lab.step("a newer appliance alone changes nothing");
    a.load_appliance(None);
    assert_eq!(a.keelson("up --dry-run --output json").json()["steps"], serde_json::json!([]));

    lab.step("an upgrade with a flag that crashes the API server stops at the first host and puts it back");
    let newer = format!("{file}kubernetes_version: v1.34.3\n");
    a.write(
        "cluster.yml",
        format!("{newer}services: {{kube-api: {{extra_args: {{no-such-flag: true}}}}}}\n"),
    );
    a.keelson("up --output json").exits(2).finding("consent-needed");
    let id = |host: &Host| host.sh("docker inspect -f '{{.Id}} {{.State.Status}}' keelson-kube-apiserver");
    let (first, others) = (id(&a), b.containers());
    let failed = a.keelson("up --yes --output json");
    let cause = &failed.exits(1).json()["findings"][0];
    assert!(
        cause["code"] == "component-crashed" && cause["host"] == "node1" && cause["line"] == 7,
        "{failed}"
    );
    failed.mentions("unknown flag: --no-such-flag").finding("rolled-back");
    assert_eq!((id(&a), b.containers()), (first, others));

    lab.step("the upgrade");
    change(&lab, &a, &newer, 1);
    eventually("every kubelet is new", 20, || {
        (versions() == "v1.34.3 v1.34.3 v1.34.3").then_some(()).ok_or_else(versions)
    });
    let list = a.keelson("snapshot list");
    list.exits(0).mentions("before-upgrade");

    lab.step("the snapshot from before it says which version it needs");
    let name = list.stdout.split_whitespace().find(|word| word.starts_with("before-upgrade")).unwrap();
    let containers = a.containers();
    let refused = a.keelson(&format!("snapshot restore {name} --yes --output json"));
    refused.exits(1).mentions("needs Kubernetes 1.33").finding("snapshot-needs-version");
    assert_eq!(a.containers(), containers);

    lab.step("the authorities and the encryption key are replaced");
    a.sh("cp kube_config_cluster.yml old.yml");
    lab.step(&a.keelson("cert rotate --ca").exits(0).stderr);
    a.try_kubectl("--kubeconfig old.yml get nodes").exits(1);
    lab.step(&a.keelson("cert rotate --encryption-key").exits(0).stderr);
    assert_eq!(a.kubectl("get secret kept -o jsonpath={.data.key} | base64 -d"), "value");

    c.sh("touch /root/stop");
    for client in clients {
        let outcome = client.finish();
        assert!(outcome.stdout.lines().count() > 50 && !outcome.stdout.contains("FAILED"), "{outcome}");
    }
    assert_eq!(pods(), pods_before);
}
