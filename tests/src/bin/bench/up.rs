//! `up` beside kubeadm, on like hosts and with the same system images.

use std::time::Duration;

use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file};

use crate::measure::{Usage, seconds, usage};
use crate::report;

const ROUNDS: usize = 5;
const OLDER: &str = "1.33.4";
const NEWER: &str = "1.34.3";
/// A node gets so long to calm down, and is then watched for as long again.
const IDLE_SECONDS: u32 = 60;
const THREE: [&str; 3] = ["node1", "node2", "node3"];
const LOADED: [&str; 4] = ["node1:loaded", "node2:loaded", "node3:loaded", "node4:loaded"];

/// `up`: three control planes.
pub fn control_planes() {
    let rounds = [(); ROUNDS].map(|()| {
        let peer = kubeadm(&prepared().0, 3);
        let (_lab, hosts) = Lab::start([LOADED[0], LOADED[1], LOADED[2]]);
        [[up(&hosts, EVERY_ROLE), peer], [up(&hosts, EVERY_ROLE), peer]]
    });
    report::medians("three control planes", "s", &rounds.map(|round| round[0]), Some(0.4));
    report::medians("a second up of those", "s", &rounds.map(|round| round[1]), Some(0.1));
    from_empty_hosts(EVERY_ROLE);
}

/// `up-workers`: one control plane with two workers, then a third, and what that one costs while it is idle.
pub fn workers() {
    let mut idle = Vec::new();
    let rounds: [_; ROUNDS] = std::array::from_fn(|round| {
        let mut watch = |host: &Host| idle.extend((round == 0).then(|| idle_usage(host)));
        let (peer, peer_adds) = {
            let (lab, [.., added]) = prepared();
            let times = (kubeadm(&lab, 1), seconds(&lab.script(&["kubeadm-join", "node1", "node4"])));
            watch(&added);
            times
        };
        let (_lab, hosts) = Lab::start(LOADED);
        let times = [
            [up(&hosts[..3], "worker"), peer],
            [up(&hosts[..3], "worker"), peer],
            [up(&hosts, "worker"), peer_adds],
        ];
        watch(&hosts[3]);
        times
    });
    report::medians("one control plane, two workers", "s", &rounds.map(|round| round[0]), Some(0.6));
    report::medians("a second up of those", "s", &rounds.map(|round| round[1]), Some(0.1));
    report::medians("adding a worker", "s", &rounds.map(|round| round[2]), Some(0.5));
    report_idle(&idle[1], &idle[0]);
    from_empty_hosts("worker");
}

/// `upgrade`: one control plane and two workers go up by a minor version. The new images are on the hosts.
pub fn upgrade() {
    let peer = || {
        let (lab, _) = prepared();
        lab.script(&[&["kubeadm-older", OLDER], &THREE[..]].concat()).ok();
        kubeadm(&lab, 1);
        seconds(&lab.script(&[&["kubeadm-upgrade"], &THREE[..]].concat()))
    };
    let ours = || {
        let (_lab, hosts) = Lab::start([LOADED[0], LOADED[1], LOADED[2]]);
        let first = &hosts[0];
        first.sh("docker tag keelson newer");
        first.load_appliance(Some(OLDER));
        up(&hosts, "worker");
        first.sh(&format!("docker tag newer keelson; echo 'kubernetes_version: {NEWER}' >>cluster.yml"));
        first.keelson("bundle load").exits(0);
        first.sh("sync");
        seconds(&first.keelson("up --yes"))
    };
    report::medians("an upgrade of three hosts", "s", &[(); ROUNDS].map(|()| [ours(), peer()]), Some(0.5));
}

/// Seconds for `up`. The first host has every role, and the others these.
fn up(hosts: &[Host], roles: &str) -> f64 {
    write_file(hosts, roles);
    seconds(&hosts[0].keelson("up"))
}

fn write_file(hosts: &[Host], roles: &str) {
    let nodes = [(&hosts[0], EVERY_ROLE)].into_iter().chain(hosts[1..].iter().map(|host| (host, roles)));
    hosts[0].write("cluster.yml", cluster_file(&Vec::from_iter(nodes)));
    hosts[0].sh("sync");
}

fn from_empty_hosts(roles: &str) {
    let (_lab, hosts) = Lab::start(["node1:appliance", "node2", "node3"]);
    write_file(&hosts, roles);
    let memory = hosts[0].spawn("/lab/guest/peak-memory up");
    report::figure(
        "up from empty hosts",
        "s",
        seconds(&hosts[0].spawn_keelson("--name up", "up").finish()),
        None,
    );
    let kib: f64 = memory.finish().ok().parse().expect("a number");
    report::figure("its peak resident memory", "MiB", kib / 1024.0, Some(150.0));
}

/// Hosts that have kubeadm's runtime and images.
fn prepared() -> (Lab, [Host; 4]) {
    let (lab, hosts) =
        Lab::start(["node1:appliance", "node2:appliance", "node3:appliance", "node4:appliance"]);
    lab.script(&[&["kubeadm-prepare"], &THREE[..], &["node4"]].concat()).ok();
    (lab, hosts)
}

/// Seconds until the first three hosts are Ready and DNS is available.
fn kubeadm(lab: &Lab, control_planes: usize) -> f64 {
    // Loading the images leaves writes pending, which would slow etcd.
    lab.script(&["on", "node1", "sync"]).ok();
    seconds(&lab.script(&[&["kubeadm", &control_planes.to_string()], &THREE[..]].concat()))
}

fn idle_usage(host: &Host) -> Vec<Usage> {
    std::thread::sleep(Duration::from_secs(IDLE_SECONDS.into()));
    usage(host, IDLE_SECONDS)
}

fn report_idle(ours: &[Usage], peer: &[Usage]) {
    let is_dockers = |it: &Usage| {
        it.command.contains("dockerd") || it.command.contains("/run/docker/containerd/containerd.toml")
    };
    let is_nodes = |it: &Usage| {
        let programs = ["kubelet", "kube-proxy", "containerd", "pause"];
        it.is_agent() || (!is_dockers(it) && programs.iter().any(|program| it.command.contains(program)))
    };
    for (what, unit, figure) in [
        ("memory", "MiB", (|it| it.mebibytes) as fn(&Usage) -> f64),
        ("processor", "% of a core", |it| it.percent_of_a_core),
    ] {
        let sum = |all: &[Usage], counts: &dyn Fn(&Usage) -> bool| {
            all.iter().filter(|it| counts(it)).map(figure).sum()
        };
        report::ratio(
            &format!("an idle worker's {what}"),
            unit,
            sum(ours, &is_nodes),
            sum(peer, &is_nodes),
            None,
        );
        report::figure("of that, the agent's", unit, sum(ours, &Usage::is_agent), None);
        report::figure("Docker's, besides", unit, sum(ours, &is_dockers), None);
    }
}
