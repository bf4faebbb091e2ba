//! A control plane alone, as plain processes, and the snapshots that RKE would take of it. Its pods never run.

use serde_json::{Map, Value, json};

use super::keys::{ENCRYPTION, Keys};
use crate::{Host, WORKLOAD_IMAGE, eventually};

const KUBECTL: &str = "/lab/tools/kubectl --kubeconfig kube_config_cluster.yml";
const SSL: &str = "/etc/kubernetes/ssl";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Vintage {
    /// Secrets are encrypted, and the state is in one of them.
    Encrypted,
    /// Secrets are plain, and the state is in a ConfigMap.
    Plain,
}

pub struct Rke<'a> {
    pub host: &'a Host,
    pub state: Value,
}

impl<'a> Rke<'a> {
    /// Its Nodes are `lost` and `node1`. `kubectl` on the host then uses RKE's kubeconfig.
    pub fn start(host: &'a Host, vintage: Vintage) -> Self {
        Keys::make(&[host]).copy(host, "*.pem", SSL);
        start_servers(host, vintage);
        let version = host.sh("/lab/tools/kube-apiserver --version | grep -o 'v1[.0-9]*'");
        let rke = Self { host, state: state(host, vintage, &version) };
        host.write("cluster.rkestate", format!("{:#}", rke.state));
        let objects = include_str!("bare.yaml").replace("WORKLOAD_IMAGE", WORKLOAD_IMAGE);
        host.apply(&objects.replace("ADDRESS", &host.address).replace("KUBERNETES", &version));
        let kind = if vintage == Vintage::Plain { "configmap" } else { "secret generic" };
        host.kubectl(&format!(
            "-n kube-system create {kind} full-cluster-state --from-file full-cluster-state=cluster.rkestate"
        ));
        let pod = eventually("the application's pod", 60, || {
            host.try_kubectl("get pods -l app=shop -o 'jsonpath={.items[0].metadata.name}'").result()
        });
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": "lost"}});
        host.feed(&format!("{KUBECTL} create -f -"), binding.to_string()).ok();
        for selector in ["k8s-app=canal", "k8s-app=kube-dns"] {
            let first =
                format!("-n kube-system get pods -l {selector} -o 'jsonpath={{.items[0].metadata.name}}'");
            eventually(selector, 60, || host.try_kubectl(&first).result());
        }
        eventually("the root CA", 60, || {
            host.try_kubectl("-n kube-system get configmap kube-root-ca.crt").result()
        });
        rke
    }

    /// Writes `with-state.zip` and `without-state.zip`. Their members' names start with a slash, as RKE's do.
    pub fn save_snapshots(&self) {
        self.host.sh(&format!(
            "/lab/tools/etcdctl --endpoints https://127.0.0.1:2379 --cacert {SSL}/kube-ca.pem \
               --cert {SSL}/kube-node.pem --key {SSL}/kube-node-key.pem snapshot save snapshot
            python3 - <<'END'
import zipfile
database = ('/backup/snapshot', 'snapshot')
state = ('/etc/kubernetes/snapshot.rkestate', 'cluster.rkestate')
for name, members in [('with-state.zip', [database, state]), ('without-state.zip', [database])]:
    with zipfile.ZipFile(name, 'w') as archive:
        for member, source in members:
            archive.writestr(zipfile.ZipInfo(member), open(source, 'rb').read(), zipfile.ZIP_DEFLATED)
END"
        ));
    }
}

fn start_servers(host: &Host, vintage: Vintage) {
    host.write(&format!("{SSL}/encryption.yaml"), ENCRYPTION);
    let encryption =
        if vintage == Vintage::Encrypted { "--encryption-provider-config=encryption.yaml" } else { "" };
    host.sh(&format!(
        "{KUBECTL} config set-cluster local --server https://{}:6443 --certificate-authority {SSL}/kube-ca.pem --embed-certs
        {KUBECTL} config set-credentials kube-admin-local --embed-certs \
          --client-certificate {SSL}/kube-admin.pem --client-key {SSL}/kube-admin-key.pem
        {KUBECTL} config set-context local --cluster local --user kube-admin-local
        {KUBECTL} config use-context local
        cd {SSL}
        /lab/tools/etcd --name=etcd-lost --data-dir=/var/lib/etcd --client-cert-auth --trusted-ca-file=kube-ca.pem \
          --listen-client-urls=https://127.0.0.1:2379 --advertise-client-urls=https://127.0.0.1:2379 \
          --cert-file=kube-etcd.pem --key-file=kube-etcd-key.pem >/var/log/etcd.log 2>&1 </dev/null &
        /lab/tools/kube-apiserver --advertise-address={0} --etcd-servers=https://127.0.0.1:2379 --etcd-prefix=/registry \
          --etcd-cafile=kube-ca.pem --etcd-certfile=kube-node.pem --etcd-keyfile=kube-node-key.pem \
          --tls-cert-file=kube-apiserver.pem --tls-private-key-file=kube-apiserver-key.pem --client-ca-file=kube-ca.pem \
          --authorization-mode=Node,RBAC --anonymous-auth=false --allow-privileged --service-cluster-ip-range=10.43.0.0/16 \
          --requestheader-client-ca-file=kube-apiserver-requestheader-ca.pem --requestheader-username-headers=X-Remote-User \
          --requestheader-allowed-names=kube-apiserver-proxy-client --service-account-issuer=rke --api-audiences=unknown \
          --service-account-key-file=kube-service-account-token-key.pem {encryption} \
          --service-account-signing-key-file=kube-service-account-token-key.pem >/var/log/api.log 2>&1 </dev/null &",
        host.address
    ));
    eventually("RKE's API server", 120, || host.try_kubectl("get --raw /readyz").result());
    host.sh(&format!(
        "/lab/tools/kube-controller-manager --kubeconfig kube_config_cluster.yml --root-ca-file={SSL}/kube-ca.pem \
          --allocate-node-cidrs --cluster-cidr=10.42.0.0/16 --service-cluster-ip-range=10.43.0.0/16 \
          --service-account-private-key-file={SSL}/kube-service-account-token-key.pem >/var/log/controllers.log 2>&1 </dev/null &"
    ));
}

fn state(host: &Host, vintage: Vintage, version: &str) -> Value {
    let entry = |name: &str| {
        let [certificate, key] =
            ["", "-key"].map(|ending| host.sh(&format!("cat {SSL}/{name}{ending}.pem")) + "\n");
        (name.to_owned(), json!({"name": name, "certificatePEM": certificate, "keyPEM": key, "config": ""}))
    };
    let names = [
        "kube-ca",
        "kube-apiserver-requestheader-ca",
        "kube-apiserver",
        "kube-service-account-token",
        "kube-node",
    ];
    let mut half = json!({
        "rkeConfig": {
            "kubernetesVersion": format!("{version}-rancher1-1"),
            "systemImages": {"kubernetes": format!("rancher/hyperkube:{version}-rancher1")},
            "network": {"plugin": "canal"},
            "services": {
                "kubeApi": {"serviceClusterIpRange": "10.43.0.0/16"},
                "kubeController": {"clusterCidr": "10.42.0.0/16"},
                "kubelet": {"clusterDomain": "cluster.local", "clusterDnsServer": "10.43.0.10"},
            },
        },
        "certificatesBundle": Map::from_iter(names.map(entry)),
    });
    if vintage == Vintage::Encrypted {
        half["encryptionConfig"] = json!(ENCRYPTION);
    }
    json!({"desiredState": half, "currentState": half})
}
