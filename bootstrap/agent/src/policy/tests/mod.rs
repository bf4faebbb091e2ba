//! Holds the generated rules against the specification, on seeded random clusters.
//!
//! The two sides share no code: [`specification`] reads Kubernetes' objects, and [`machine`] reads the text
//! that would be given to `nft`.

mod machine;
mod specification;
mod world;

use std::net::Ipv4Addr;

use self::machine::Machine;
use self::world::{NODES, World};
use super::Table;

#[derive(Debug, Clone, Copy)]
struct Packet {
    from: Ipv4Addr,
    to: Ipv4Addr,
    /// As Kubernetes spells it, or `ICMP`.
    protocol: &'static str,
    port: u16,
}

const SEEDS: u64 = 150;

fn packets(addresses: &[Ipv4Addr]) -> Vec<Packet> {
    let mut packets = Vec::new();
    for (&from, &to) in addresses.iter().flat_map(|from| addresses.iter().map(move |to| (from, to))) {
        for protocol in ["TCP", "UDP", "SCTP"] {
            packets.extend((79..=83).map(|port| Packet { from, to, protocol, port }));
        }
        packets.push(Packet { from, to, protocol: "ICMP", port: 0 });
    }
    packets
}

/// A packet meets the rules of the node that it leaves and of the node that it reaches.
fn delivered(machines: &[Machine], packet: Packet) -> bool {
    machines.iter().enumerate().all(|(node, machine)| {
        let on_bridge = |address| world::range(node).contains(&address);
        machine.forwards(packet, on_bridge(packet.from), on_bridge(packet.to))
    })
}

/// The machines go from each world to the next by the same scripts as a kernel would.
fn load(machines: &mut [Machine], world: &World) {
    for (node, machine) in machines.iter_mut().enumerate() {
        machine.run(&super::table(&world.objects(), &world.local(node)).script(&machine.outline()));
    }
}

#[test]
fn the_rules_allow_exactly_what_the_specification_does() {
    let mut machines: [Machine; NODES] = Default::default();
    let mut verdicts = [0, 0];
    for seed in 0..SEEDS {
        let world = World::random(seed);
        load(&mut machines, &world);
        for packet in packets(&world.addresses()) {
            let expected = specification::allows(&world, packet);
            let policies = || serde_json::to_string_pretty(&world.policies).unwrap();
            assert_eq!(
                delivered(&machines, packet),
                expected,
                "seed {seed}: {packet:?} under {}",
                policies()
            );
            verdicts[usize::from(expected)] += 1;
        }
    }
    assert!(
        verdicts.iter().all(|count| *count * 5 > verdicts[0] + verdicts[1]),
        "too one-sided: {verdicts:?}"
    );
}

#[test]
fn an_address_without_a_known_pod_is_shut_whatever_the_policies_and_statuses_say() {
    for seed in 0..20 {
        let world = World::random(seed);
        let mut local = world.local(0);
        // One has no sandbox any more, and another's pod is not known yet.
        let (gone, _) = local.attached.pop_first().unwrap();
        let (unknown, _) = local.attached.pop_first().unwrap();
        local.attached.insert(unknown, "not listed yet".into());
        let mut machines = [Machine::default()];
        machines[0].run(&super::table(&world.objects(), &local).script(""));
        for packet in packets(&world.addresses()) {
            if [gone, unknown].iter().any(|shut| [packet.from, packet.to].contains(shut)) {
                assert!(!delivered(&machines, packet), "seed {seed}: {packet:?}");
            }
        }
    }
}

#[test]
fn before_anything_is_known_only_the_pods_traffic_is_stopped() {
    let mut machine = Machine::default();
    machine.run(&Table::default().script(""));
    let packet = Packet { from: [10, 42, 0, 3].into(), to: [10, 42, 1, 3].into(), protocol: "TCP", port: 80 };
    assert!(!machine.forwards(packet, true, false) && !machine.forwards(packet, false, true));
    assert!(machine.forwards(packet, false, false));
}

#[test]
fn canaries_reach_each_other_and_the_dns_port_under_any_policy() {
    let mut world = World::random(1);
    let deny = serde_json::json!({"metadata": {"namespace": "kube-system"}, "spec": {"podSelector": {}}});
    world.policies = vec![serde_json::from_value(deny).unwrap()];
    world.pods[0].metadata.namespace = Some("kube-system".into());
    world.pods[0].metadata.labels = Some([("k8s-app".into(), "kube-dns".into())].into());
    let mut machines: [Machine; NODES] = Default::default();
    load(&mut machines, &world);
    let (dns, from) = (world.addresses()[0], world::canary(1));
    assert!(delivered(&machines, Packet { from, to: world::canary(0), protocol: "TCP", port: 7 }));
    assert!(delivered(&machines, Packet { from, to: dns, protocol: "UDP", port: 53 }));
    assert!(!delivered(&machines, Packet { from, to: dns, protocol: "UDP", port: 54 }));
    assert!(!delivered(&machines, Packet { from: world.addresses()[1], to: dns, protocol: "UDP", port: 53 }));
}
