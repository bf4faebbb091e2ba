//! What a cluster guards with no setting in its file.

use std::collections::BTreeSet;
use std::process::Command;

use keelson_tests::{Host, Lab, Running, eventually};

pub fn check(lab: &Lab, masters: &[&Host], worker: &Host, output_of_up: &str) {
    let admin = masters[0];
    lab.check("servers want their own authority's certificates", || {
        servers_want_their_own_certificates(admin, worker)
    });
    lab.check("a kubelet is only its own node", || a_kubelet_is_only_its_own_node(admin, worker));
    lab.check("the kubeconfig's rights can be taken away", || the_kubeconfig_rests_on_a_binding(admin));
    lab.check("Secrets are encrypted and audited", || secrets_are_encrypted_and_audited(admin, masters));
    lab.check("the aggregation layer is configured", || {
        let settings =
            admin.try_kubectl("-n kube-system get configmap extension-apiserver-authentication -o json");
        assert!(
            settings.json()["data"]["requestheader-client-ca-file"].as_str().unwrap().contains("CERTIFICATE")
        );
    });
    lab.check("a worker has no authority's key", || a_worker_has_no_authority_key(admin, worker));
    lab.check("no secret is shown", || no_secret_is_shown(masters, worker, output_of_up));
}

fn the_kubeconfig_rests_on_a_binding(admin: &Host) {
    admin.kubectl("delete clusterrolebinding keelson:cluster-admins --wait=false");
    eventually("the rights end", 10, || admin.try_kubectl("auth can-i get secrets || true").printed("no"));
    admin.keelson("kubeconfig --output json").exits(1).finding("admins-not-bound");
    admin.keelson("up").exits(0);
    admin.kubectl("get secrets");
}

fn a_worker_has_no_authority_key(admin: &Host, worker: &Host) {
    let master_files = files_of(admin);
    let authorities: BTreeSet<_> = pem_blocks(&master_files, "CERTIFICATE")
        .iter()
        .filter(|certificate| openssl("x509 -noout -text", certificate).contains("CA:TRUE"))
        .map(|certificate| openssl("x509 -noout -pubkey", certificate))
        .collect();
    let authority_keys = |files: &str| {
        let keys = pem_blocks(files, "PRIVATE KEY");
        assert!(!keys.is_empty());
        keys.iter().filter(|key| authorities.contains(&openssl("pkey -pubout", key))).count()
    };
    // Kubernetes's, etcd's and the front proxy's. That they are found here shows that the search works.
    assert_eq!(authority_keys(&master_files), 3);
    assert_eq!(authority_keys(&files_of(worker)), 0);
}

fn no_secret_is_shown(masters: &[&Host], worker: &Host, output_of_up: &str) {
    let admin = masters[0];
    let mut secrets: Vec<_> = pem_blocks(&files_of(admin), "PRIVATE KEY")
        .iter()
        .map(|key| key.lines().nth(2).unwrap().to_owned())
        .collect();
    secrets.push(admin.sh("grep ^AGE-SECRET-KEY- recovery.key"));
    secrets.push(admin.sh(
        r#"grep -ohP '"secret": ?"\K[^"]+' /var/lib/keelson/components/kube-apiserver/*/encryption.json | head -n 1"#,
    ));
    let shown = masters
        .iter()
        .chain([&worker])
        .map(|host| host.sh("for id in $(docker ps -aq); do docker inspect $id; docker logs $id 2>&1; done"));
    for text in shown.chain([output_of_up.to_owned()]) {
        for secret in secrets.iter().map(String::as_str).chain(["PRIVATE KEY-----"]) {
            assert!(!text.contains(secret), "a secret is in a log, an argument or the environment: {secret}");
        }
    }
}

fn servers_want_their_own_certificates(admin: &Host, worker: &Host) {
    for part in ["certificate", "key"] {
        admin.kubectl(&format!(
            "config view --raw -o jsonpath='{{.users[0].user.client-{part}-data}}' | base64 -d >/tmp/admin.{part}"
        ));
    }
    let as_admin = "--cert /tmp/admin.certificate --key /tmp/admin.key";
    let status = |credentials: &str, host: &Host, rest: &str| {
        let curl = "curl -sk -m 10 -o /dev/null -w '%{http_code}'";
        admin.try_sh(&format!("{curl} {credentials} https://{}:{rest}", host.address)).stdout
    };
    for path in ["api/v1/secrets", "version"] {
        assert_eq!(status("", admin, &format!("6443/{path}")), "401");
    }
    assert_eq!(status("", admin, "6443/readyz"), "200");
    assert_eq!(status(as_admin, admin, "6443/api/v1/secrets"), "200");
    assert_eq!(status("", worker, "10250/pods"), "401");
    // etcd has an authority of its own, so it ends the handshake with Kubernetes's administrator too.
    let as_member = admin.sh(
        "cd /var/lib/keelson/components/etcd/*/; key=$(ls *.key | head -n 1); echo --cert $PWD/${key%.key}.crt --key $PWD/$key",
    );
    assert_eq!(status(&as_member, admin, "2379/version"), "200");
    for rest in ["2379/version", "2380/version"] {
        assert_eq!([status("", admin, rest), status(as_admin, admin, rest)], ["000", "000"]);
    }
    admin.sh("docker inspect keelson-kube-apiserver | grep -e --kubelet-certificate-authority=");
}

fn a_kubelet_is_only_its_own_node(other: &Host, node: &Host) {
    let kubectl = |args: &str| {
        node.try_sh(&format!("/lab/tools/kubectl --kubeconfig /run/keelson/files/kubelet/kubeconfig {args}"))
    };
    let user = kubectl("auth whoami -o jsonpath='{.status.userInfo.username}'").ok();
    assert_eq!(user, format!("system:node:{}", node.name));
    kubectl("get secrets -A").exits(1).mentions("Forbidden");
    kubectl(&format!("label node {} taken=yes", other.name)).exits(1).mentions("Forbidden");
    // Only NodeRestriction forbids this one.
    let promotion = format!("label node {} node-restriction.kubernetes.io/trusted=yes", node.name);
    kubectl(&promotion).exits(1).mentions("not allowed to modify labels");
}

fn secrets_are_encrypted_and_audited(admin: &Host, masters: &[&Host]) {
    admin.kubectl("create secret generic audited --from-literal word=hidden-marker");
    admin.kubectl("create configmap plain --from-literal word=visible-marker");
    eventually("etcd's files hold the ConfigMap", 10, || {
        admin.try_sh("grep -rl visible-marker /var/lib/keelson/etcd").result()
    });
    admin.try_sh("grep -rl hidden-marker /var/lib/keelson/etcd /var/log").exits(1);
    eventually("an audit log has the Secret", 15, || {
        let logged =
            |host: &&Host| host.try_sh(r#"grep -rq '"name":"audited"' /var/log/kube-audit"#).succeeded();
        masters.iter().any(logged).then_some(()).ok_or("no log has it")
    });
}

/// The text of every file that keelson put on the host, with JSON's line breaks and kubeconfigs' base64 undone.
fn files_of(host: &Host) -> String {
    host.sh(r"find /var/lib/keelson /var/lib/kubelet/pki /etc/cni -regextype egrep \
          -regex '/var/lib/keelson/(containerd|etcd|images|runtime|snapshots)' -prune -o -type f -exec awk 1 {} + >/tmp/all
        sed 's/\\n/\n/g' /tmp/all
        for encoded in $(grep -aoE 'LS0tLS1CRUdJT[A-Za-z0-9+/=]+' /tmp/all); do base64 -d <<<$encoded; done")
}

fn pem_blocks(text: &str, kind: &str) -> BTreeSet<String> {
    let block = |rest: &str| {
        let label = rest.split_once("-----")?.0;
        let end = format!("-----END {label}-----");
        let inside = rest.split_once(&end)?.0;
        label.ends_with(kind).then(|| format!("-----BEGIN {inside}{end}\n"))
    };
    text.split("-----BEGIN ").filter_map(block).collect()
}

fn openssl(args: &str, input: &str) -> String {
    Running::with_input(Command::new("openssl").args(args.split(' ')), input.as_bytes()).finish().ok()
}
