//! Hosts that `up` must leave alone.

use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, remedy};
use serde_json::Value;

use super::footprint::Footprint;

/// Runs `up`, and gives the finding with which it refuses `host`.
#[track_caller]
fn refusal(admin: &Host, code: &str, host: &Host) -> Value {
    let outcome = admin.keelson("up --output json");
    assert!(!outcome.succeeded(), "{outcome}");
    let finding = outcome.finding(code);
    assert_eq!(finding["host"], host.name.as_str(), "{outcome}");
    assert!(finding["remedy"].as_str().is_some_and(|remedy| !remedy.is_empty()), "{outcome}");
    finding
}

#[track_caller]
fn assert_tells(finding: &Value, text: &str) {
    assert!(finding.to_string().contains(text), "{text:?} is not in {finding:#}");
}

pub fn assert_unreachable_hosts_are_named(admin: &Host, hosts: &[&Host]) {
    for host in hosts {
        host.sh("kill $(</run/sshd.pid); while ss -Hltn sport 22 | grep -q .; do sleep 0.05; done");
    }
    let outcome = admin.keelson("up --output json");
    for host in hosts {
        host.sh("/usr/sbin/sshd -E /var/log/sshd.log");
    }
    let report = outcome.exits(1).json();
    for host in hosts {
        let finding =
            report["findings"].as_array().unwrap().iter().find(|it| it["host"] == host.name.as_str());
        let finding = finding.unwrap_or_else(|| panic!("{} is not named by {outcome}", host.name));
        assert_eq!(finding["code"], "ssh-refused");
        assert_tells(finding, &host.address);
    }
}

/// RKE's images are not to be had, so these are its containers' names and labels, and its files.
pub fn assert_rke_host_is_refused(admin: &Host, host: &Host) {
    host.sh("docker load -qi /lab/share/busybox.tar
        for name in kubelet kube-proxy nginx-proxy; do
          docker run -d --net=host --name $name -l io.rancher.rke.container.name=$name localhost/lab/busybox:1 sleep 1000
        done
        mkdir -p /etc/kubernetes/ssl
        touch /etc/kubernetes/ssl/{kube-ca.pem,kubecfg-kube-node.yaml}");
    let before = Footprint::of(host);
    assert_tells(&refusal(admin, "foreign-installation", host), "rke remove");
    before.assert_unchanged();
    host.sh("docker rm -f kubelet kube-proxy nginx-proxy; rm -r /etc/kubernetes");
}

/// `taken` is a cluster of its own, and `admin` is empty.
pub fn assert_other_clusters_host_is_refused(admin: &Host, taken: &Host) {
    let (empty, containers) = (Footprint::of(admin), taken.containers());
    admin.write(
        "cluster.yml",
        cluster_file(&[(admin, EVERY_ROLE), (taken, "worker")]) + "cluster_name: other\n",
    );
    assert_tells(&refusal(admin, "foreign-cluster", taken), "keelson remove");
    empty.assert_unchanged();

    // Nor does the other cluster's teardown touch it.
    admin.keelson("remove --yes --output json").finding("foreign-cluster");
    assert_eq!(taken.containers(), containers);
    assert_eq!(taken.kubectl("get nodes -o name"), format!("node/{}", taken.name));
}

#[test]
#[ignore = "long: make test-full"]
fn a_host_that_runs_kubeadm_is_refused_and_goes_on() {
    let (lab, [admin, taken]) = Lab::start(["node1:appliance", "node2:appliance"]);
    lab.script(&["kubeadm-prepare", "node2"]).ok();
    lab.script(&["kubeadm", "1", "node2"]).ok();
    let empty = Footprint::of(&admin);
    let processes = || taken.sh("pgrep -x 'etcd|kubelet|kube-apiserver|coredns'");
    let before = processes();

    admin.write("cluster.yml", cluster_file(&[(&admin, EVERY_ROLE), (&taken, "worker")]));
    let reset = remedy::command(&refusal(&admin, "foreign-installation", &taken), "kubeadm reset");
    empty.assert_unchanged();
    assert!(!taken.try_sh("ls /var/lib/keelson").succeeded());

    lab.step("remove does not take kubeadm's things for ours");
    admin.keelson("remove --yes");
    assert_eq!(processes(), before);
    taken.sh("ls /var/lib/kubelet/config.yaml /etc/cni/net.d/peer.conflist; nft list table ip kube-proxy");

    lab.step("once it is reset, it is no longer taken for kubeadm's");
    taken.feed(&format!("/lab/tools/{reset} --cri-socket unix:///run/peer/containerd.sock"), "y\n").ok();
    let checked = admin.keelson("check --output json");
    assert!(!checked.stdout.contains("foreign-installation"), "{checked}");
}

#[test]
#[ignore = "long: make test-full"]
fn two_clusters_of_one_name_are_not_mixed() {
    let (_lab, [one, two]) = Lab::start(["node1:loaded", "node2:loaded"]);
    for host in [&one, &two] {
        host.up(&cluster_file(&[(host, EVERY_ROLE)]));
    }
    let before = [one.containers(), two.containers()];
    one.write("cluster.yml", cluster_file(&[(&one, EVERY_ROLE), (&two, "worker")]));
    refusal(&one, "foreign-cluster", &two);
    assert_eq!([one.containers(), two.containers()], before);
}
