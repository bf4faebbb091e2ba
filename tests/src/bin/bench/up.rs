//! `up` beside kubeadm, on like hosts and with the same system images.

use keelson_tests::{EVERY_ROLE, Lab, cluster_file};

use crate::measure::median;
use crate::report;

const ROUNDS: usize = 3;

pub fn run() {
    topology("three control planes", 3, 0.5);
    topology("one control plane, two workers", 1, 0.7);
}

fn topology(title: &str, control_planes: usize, target: f64) {
    let roles = if control_planes == 1 { "worker" } else { EVERY_ROLE };
    let start = |hosts| {
        let (lab, [first, second, third]) = Lab::start(hosts);
        first.write("cluster.yml", cluster_file(&[(&first, EVERY_ROLE), (&second, roles), (&third, roles)]));
        (lab, first)
    };
    let seconds = |outcome: keelson_tests::Outcome| outcome.exits(0).took.as_secs_f64();

    let rounds = [(); ROUNDS].map(|()| {
        let peer = kubeadm(control_planes);
        let (_lab, first) = start(["node1:loaded", "node2:loaded", "node3:loaded"]);
        first.sh("sync");
        [peer, seconds(first.keelson("up")), seconds(first.keelson("up"))]
    });
    eprintln!("kubeadm, up and second up in each round: {rounds:.1?}");
    let [peer, fresh, again] = [0, 1, 2].map(|column| median(rounds.map(|round| round[column]).into()));
    report::ratio(&format!("{title}: up"), "s", fresh, peer, Some(target));
    report::ratio(&format!("{title}: second up"), "s", again, peer, Some(0.1));

    let (_lab, first) = start(["node1:appliance", "node2", "node3"]);
    let memory = first.spawn("/lab/guest/peak-memory up");
    let took = seconds(first.spawn_keelson("--name up", "up").finish());
    report::figure(&format!("{title}: up from empty hosts"), "s", took, None);
    let kib: f64 = memory.finish().ok().parse().expect("a number");
    report::figure(&format!("{title}: its peak resident memory"), "MiB", kib / 1024.0, Some(150.0));
}

/// Seconds until every node is Ready and DNS is available.
fn kubeadm(control_planes: usize) -> f64 {
    let (lab, [first, ..]) = Lab::start(["node1:appliance", "node2:appliance", "node3:appliance"]);
    lab.script(&["kubeadm-prepare", "node1", "node2", "node3"]).ok();
    // Loading the images leaves writes pending, which would slow etcd.
    first.sh("sync");
    let outcome = lab.script(&["kubeadm", &control_planes.to_string(), "node1", "node2", "node3"]);
    outcome.exits(0).took.as_secs_f64()
}
