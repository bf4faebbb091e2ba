//! RKE's snapshot, on empty hosts.

use keelson_tests::rke::{Rke, Vintage};
use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, eventually};
use serde_json::{Value, json};

use super::{DEPLOYER, as_admin, with_token};

/// Takes the snapshots and RKE's credentials to `new`, and ends the old cluster.
fn carry_over(rke: &Rke, new: &Host) {
    let old = rke.host;
    let stored = "get secret deployer -o 'go-template={{.data.token | base64decode}}'";
    new.write("stored.token", eventually("a token", 30, || old.try_kubectl(stored).result()));
    new.write("bound.token", old.kubectl("create token deployer --duration 24h"));
    rke.save_snapshots();
    let files = "with-state.zip without-state.zip cluster.rkestate -C /etc/kubernetes/ssl kube-node.pem kube-node-key.pem kube-ca.pem";
    new.feed("base64 -d | tar -x", old.sh(&format!("tar -c {files} | base64"))).ok();
    new.write("rke.kubeconfig", old.sh("cat kube_config_cluster.yml").replace(&old.address, &new.address));
    old.destroy();
}

fn assert_succeeded(host: &Host) {
    let password = "get secret shop -o 'go-template={{.data.password | base64decode}}'";
    assert_eq!(as_admin(host, password).ok(), "open-sesame");
    for token in ["stored.token", "bound.token"] {
        assert_eq!(with_token(host, token).ok(), DEPLOYER);
    }
    assert_eq!(host.kubectl("get nodes -l rack=north -o name"), "node/node1");
    host.try_kubectl("get node lost").exits(1).mentions("NotFound");
    let system = host.kubectl("-n kube-system get deployments,daemonsets,secrets,configmaps,pods -o name");
    for word in ["canal", "autoscaler", "full-cluster-state"] {
        assert!(!system.contains(word), "{system}");
    }
    let front_proxies =
        host.kubectl("-n kube-system get configmap extension-apiserver-authentication -o yaml");
    assert!(!front_proxies.contains("kube-apiserver-proxy-client"), "{front_proxies}");

    // Under RKE, any node's certificate read every Secret and opened etcd.
    let as_rke_node = "--cert kube-node.pem --key kube-node-key.pem";
    assert_eq!(host.api_status(as_rke_node, "/api/v1/namespaces/default/secrets/shop"), "403");
    assert!(
        !host.try_sh(&format!("curl -sk -m 10 {as_rke_node} https://127.0.0.1:2379/version")).succeeded()
    );
    let keys = host.sh("cat /var/lib/keelson/components/kube-apiserver/*/encryption*");
    assert!(keys.contains("secretbox") && !keys.contains("aescbc"));
    host.keelson("status").exits(0).mentions("keys that RKE had");
}

#[test]
fn rkes_zip_is_restored_onto_an_empty_host_with_its_identity_and_secrets() {
    let (lab, [old, host]) = Lab::start(["node9", "node1:loaded"]);
    let rke = Rke::start(&old, Vintage::Encrypted);
    carry_over(&rke, &host);
    let file = cluster_file(&[(&host, EVERY_ROLE)]);

    lab.check("what cannot work is refused, and the host stays empty", || {
        let restore = |words: &str| host.keelson(&format!("snapshot restore {words} --yes --output json"));
        let with_edited_state = |edit: &dyn Fn(&mut Value)| {
            let mut half = rke.state["currentState"].clone();
            edit(&mut half);
            host.write("edited.rkestate", json!({"currentState": half}).to_string());
            restore("with-state.zip --rkestate edited.rkestate")
        };
        host.write(
            "cluster.yml",
            format!("{file}services: {{kube-controller: {{cluster_cidr: 10.44.0.0/16}}}}"),
        );
        restore("with-state.zip").exits(2).finding("rke-file-differs");
        host.write("cluster.yml", file.replace("node1", "lost"));
        restore("with-state.zip").exits(2).mentions("another machine's Node").mentions(&old.address);
        host.write("cluster.yml", &file);
        restore("without-state.zip").exits(1).finding("rke-state-missing");
        with_edited_state(&|half| half["encryptionConfig"] = json!(""))
            .exits(1)
            .finding("rke-state-mismatch");
        let other_ca =
            rke.state["currentState"]["certificatesBundle"]["kube-apiserver-requestheader-ca"].clone();
        with_edited_state(&|half| half["certificatesBundle"]["kube-ca"] = other_ca.clone())
            .exits(1)
            .finding("rke-state-mismatch");
        // As from before an upgrade, and by way of Windows.
        host.sh(r"sed 's/v1\.[0-9]*\./v1.28./; s/$/\r/' cluster.rkestate | iconv -t UTF-16 >stale.rkestate");
        host.keelson("snapshot restore without-state.zip --rkestate stale.rkestate --dry-run")
            .exits(0)
            .mentions("daemonsets/canal")
            .mentions("delete Node lost");
        host.sh("test ! -e recovery.key && test ! -e /var/lib/keelson/state");
        assert!(host.containers().is_empty());
    });

    lab.step("the restore");
    host.write("cluster.yml", &file);
    eprintln!("{}", host.keelson("snapshot restore with-state.zip --yes").exits(0));
    host.load_workload();
    assert_succeeded(&host);
    host.kubectl("rollout status deployment/shop --timeout=120s");
    assert_eq!(host.kubectl("get pods -l app=shop -o 'jsonpath={.items[*].spec.nodeName}'"), "node1");
    let before = host.containers();
    host.keelson("up").exits(0);
    assert_eq!(host.containers(), before);
}

#[test]
#[ignore = "long: make test-full"]
fn a_restored_rke_cluster_is_restored_again_and_sheds_rkes_keys() {
    let (lab, [old, first, second]) = Lab::start(["node9", "node1:loaded", "node2:loaded"]);
    carry_over(&Rke::start(&old, Vintage::Plain), &first);
    first.write("cluster.yml", cluster_file(&[(&first, EVERY_ROLE), (&second, "worker")]));
    eprintln!("{}", first.keelson("snapshot restore without-state.zip --yes").exits(0));
    assert_succeeded(&first);

    lab.step("a rehearsal is run again");
    first.kubectl("delete secret shop");
    first.keelson("snapshot restore with-state.zip --yes").exits(1).mentions("snapshot-unauthenticated");
    first.keelson("snapshot restore with-state.zip --allow-unverified --yes").exits(0);
    assert_succeeded(&first);

    lab.step("the rotation that the warning names");
    first.keelson("cert rotate --ca --service-account-key --yes").exits(0);
    as_admin(&first, "get nodes").exits(1);
    for token in ["stored.token", "bound.token"] {
        with_token(&first, token).exits(1).mentions("Unauthorized");
    }
    let status = first.keelson("status");
    assert!(!status.exits(0).to_string().contains("keys-exposed"), "{status}");
    first.kubectl("get secret shop");
}
