use fastrand::Rng;
use keelson_spec::{Cluster, Role};

use crate::world::{World, cluster};

fn any_cluster(random: &mut Rng, dead: Option<u8>) -> Cluster {
    const ROLES: [&str; 7] = [
        "worker",
        "etcd",
        "controlplane",
        "etcd, worker",
        "controlplane, worker",
        "controlplane, etcd",
        crate::world::ALL,
    ];
    loop {
        let mut nodes = Vec::new();
        for host in (1..=5).filter(|host| Some(*host) != dead) {
            nodes.extend((random.u8(..4) > 0).then(|| (host, ROLES[random.usize(..ROLES.len())])));
        }
        if Role::ALL.iter().all(|role| nodes.iter().any(|(_, roles)| roles.contains(role.as_str()))) {
            let flag = |service: &str, random: &mut Rng| {
                format!("  {service}: {{extra_args: {{v: {}}}}}\n", random.u8(..2))
            };
            let services: String =
                ["etcd", "kube-api", "kubelet"].map(|service| flag(service, random)).concat();
            return cluster(&nodes, &format!("services:\n{services}"));
        }
    }
}

/// The world itself asserts that no step loses quorum or the API, or breaks the version skew.
#[test]
fn from_any_cluster_to_any_other_cut_off_anywhere_it_converges_and_keeps_quorum() {
    for seed in 0..150 {
        println!("seed {seed}");
        let random = &mut Rng::with_seed(seed);
        let mut world = World::new();
        let first = any_cluster(random, None);
        while !world.up(&first, random.usize(..25), random).unwrap() {}
        world.assert_matches(&first);

        // A host dies, where etcd and the API can do without it.
        let victim = random.u8(1..=5);
        let others = |role| first.nodes_with(role).filter(|node| node.name != format!("n{victim}")).count();
        let spare =
            others(Role::Etcd) * 2 > first.nodes_with(Role::Etcd).count() && others(Role::ControlPlane) > 0;
        let dead = (spare && random.bool()).then_some(victim);
        world.dead.extend(dead.map(|host| format!("n{host}")));
        if random.bool() {
            world.version = "1.34.3";
        }
        let second = any_cluster(random, dead);
        let mut runs = 0;
        while !world.up(&second, random.usize(..10), random).unwrap() {
            runs += 1;
            assert!(runs < 200, "no run gets further");
        }
        world.assert_matches(&second);
    }
}
