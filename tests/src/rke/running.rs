//! A whole cluster, in containers with RKE's names. `tests/lab/guest/rke` has what runs on the hosts.

use super::keys::{ENCRYPTION, Keys};
use crate::{Host, Lab, eventually};

#[derive(Default)]
pub struct Layout<'a> {
    /// With their roles. The first gets the kubeconfig.
    pub nodes: &'a [(&'a Host, &'a str)],
    /// `None` is the lab's own version.
    pub kubernetes: Option<&'a str>,
    pub is_encrypted: bool,
    pub prefix_path: &'a str,
    pub etcd_uid: Option<u32>,
    /// Hosts know each other by name, and etcd does not listen on the loopback.
    pub uses_names: bool,
}

pub struct RunningRke {
    keys: Keys,
    /// For keelson.
    pub cluster_file: String,
}

impl RunningRke {
    /// With CoreDNS, the replicated application `shop` on node port 30080, and `till`, whose volume is on the last node.
    pub fn start(lab: &Lab, layout: &Layout) -> Self {
        let (hosts, admin) = (Vec::from_iter(layout.nodes.iter().map(|(host, _)| *host)), layout.nodes[0].0);
        let programs = lab.script(&["rke-tools", layout.kubernetes.unwrap_or_default()]).ok();
        let (keys, ssl) = (Keys::make(&hosts), format!("{}/etc/kubernetes/ssl", layout.prefix_path));
        let address = |host: &Host| if layout.uses_names { host.name.clone() } else { host.address.clone() };
        let with = |role: &'static str| {
            layout.nodes.iter().filter(move |(_, roles)| roles.contains(role)).map(|(host, _)| *host)
        };
        let members =
            Vec::from_iter(with("etcd").map(|host| format!("{}={}", host.name, address(host)))).join(" ");
        let planes = Vec::from_iter(with("controlplane").map(|host| host.address.clone()));

        let mut cluster_file =
            format!("ssh_key_path: ~/.ssh/id_ed25519\nprefix_path: {}/\nnodes:\n", layout.prefix_path);
        let mut starting = Vec::new();
        for (host, roles) in layout.nodes {
            let Host { name, address: ip } = host;
            cluster_file += &format!(
                "  - {{address: {ip}, internal_address: {}, hostname_override: {name}, user: deploy, role: [{roles}]}}\n",
                address(host)
            );
            keys.copy(host, "kube-ca.pem kube-node* kube-proxy*", &ssl);
            if roles.contains("etcd") {
                keys.copy(host, "kube-etcd*", &ssl);
            }
            if roles.contains("controlplane") {
                keys.copy(
                    host,
                    "kube-ca-key.pem kube-apiserver* kube-service* kube-controller* kube-scheduler*",
                    &ssl,
                );
                host.write(&format!("{ssl}/encryption.yaml"), ENCRYPTION);
            }
            starting.push(host.spawn(&format!(
                "NODE={name} ADDRESS={} ROLES='{roles}' MEMBERS='{members}' PLANES='{}' PROGRAMS={programs} PREFIX={} \
                 ETCD_UID={} ENCRYPT={} LISTEN={} /lab/guest/rke/up",
                address(host),
                planes.join(" "),
                layout.prefix_path,
                layout.etcd_uid.map(|uid| uid.to_string()).unwrap_or_default(),
                if layout.is_encrypted { "yes" } else { "" },
                if layout.uses_names { ip } else { "" },
            )));
        }
        starting.into_iter().for_each(|start| drop(start.finish().ok()));

        keys.copy(admin, "kube-ca.pem kube-admin* kube-node*", "rke");
        admin.sh(&format!(
            "k='/lab/tools/kubectl --kubeconfig kube_config_cluster.yml config'
            $k set-cluster local --server https://{}:6443 --certificate-authority rke/kube-ca.pem --embed-certs
            $k set-credentials local --client-certificate rke/kube-admin.pem --client-key rke/kube-admin-key.pem --embed-certs
            $k set-context local --cluster local --user local && $k use-context local
            cp kube_config_cluster.yml rke.kubeconfig",
            planes[0]
        ));
        eventually("RKE's API server", 120, || admin.try_kubectl("get --raw /readyz").result());
        let objects = include_str!("running.yaml").replace("PREFIX", layout.prefix_path);
        admin.apply(&objects.replace("LAST_NODE", &hosts[hosts.len() - 1].name));
        for (host, roles) in layout.nodes {
            let labels = String::from_iter(
                roles.split(", ").map(|role| format!(" node-role.kubernetes.io/{role}=true")),
            );
            eventually("the Node", 90, || {
                admin.try_kubectl(&format!("label node {}{labels}", host.name)).result()
            });
        }
        admin.kubectl("wait --for=condition=Ready --timeout=120s nodes --all");
        // Only now, so that the replicas are spread.
        admin.kubectl("scale deployment/shop --replicas 3");
        for workload in ["-n kube-system deployment/coredns", "deployment/shop", "statefulset/till"] {
            admin.kubectl(&format!("rollout status --timeout=120s {workload}"));
        }
        admin.write("cluster.yml", &cluster_file);
        Self { keys, cluster_file }
    }

    pub(super) fn give_login_to(&self, host: &Host) {
        self.keys.copy(host, "kube-admin*", ".");
    }
}
