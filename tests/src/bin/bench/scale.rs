//! How the planner and `up` grow with the number of hosts. The peer is the smaller case, scaled up.

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Instant;

use keelson_images::{KubernetesVersion, Role, SystemImages};
use keelson_plan::state::{Inputs, Recovery};
use keelson_plan::{HostSeen, HostTraits, Seen, State, Wanted, plan};
use keelson_tests::{EVERY_ROLE, Lab, Outcome, cluster_file};

use crate::measure::measure_with_output;
use crate::report;

pub fn run() {
    let (small, large) = (planner(100), planner(1000));
    report::figure("certificates, containers and plan for 100 nodes", "ms", small, None);
    report::ratio("the same for 1,000, beside ten times that", "ms", large, small * 10.0, Some(1.0));

    let three = up(["node1:appliance", "node2", "node3"]);
    let twelve = up([
        "node1:appliance",
        "node2",
        "node3",
        "node4",
        "node5",
        "node6",
        "node7",
        "node8",
        "node9",
        "node10",
        "node11",
        "node12",
    ]);
    let measures =
        [("up from empty hosts", "s"), ("peak resident memory", "MiB"), ("most SSH connections a peer", "")];
    for (index, (measure, unit)) in measures.into_iter().enumerate() {
        report::figure(&format!("3 hosts: {measure}"), unit, three[index], None);
        match unit {
            "" => report::figure(&format!("12 hosts: {measure}"), unit, twelve[index], Some(2.0)),
            _ => report::ratio(
                &format!("12 hosts: {measure}, beside four times that"),
                unit,
                twelve[index],
                three[index] * 4.0,
                Some(1.0),
            ),
        }
    }
}

/// `thousand`: the engine on simulated hosts. Both sizes run at once, since they mostly wait.
pub fn simulated() {
    let program = std::env::current_exe().expect("our own path").with_file_name("crowd");
    let run = |hosts: &str| measure_with_output(Command::new(&program).arg(hosts));
    let [(few, of_few), (many, of_many)] = std::thread::scope(|scope| {
        ["100", "1000"].map(|hosts| scope.spawn(move || run(hosts))).map(|it| it.join().expect("it succeeds"))
    });
    let commands = |outcome: Outcome| outcome.json().as_array().expect("a list").clone();
    for (few, many) in commands(of_few).iter().zip(commands(of_many)) {
        for (field, what, unit, target) in [
            ("seconds", "time", "s", Some(10.0)),
            ("modelling", "of that, the model's own", "s", None),
            ("computing", "keelson's processor time", "s", Some(10.0)),
            ("calls", "calls", "", Some(10.0)),
            ("most_at_once", "most calls at once", "", None),
        ] {
            let [many_value, few_value] = [&many, few].map(|costs| costs[field].as_f64().expect("a number"));
            let measure =
                format!("{}, 1,000 hosts beside 100: {what}", many["command"].as_str().expect("a name"));
            report::ratio(&measure, unit, many_value, few_value, target);
        }
    }
    report::ratio("peak memory, with the model's", "MiB", many.mebibytes, few.mebibytes, Some(10.0));
}

/// Milliseconds from a parsed file to the plan for empty hosts: the best of five.
fn planner(count: u32) -> f64 {
    let address = |node: u32| Ipv4Addr::from_bits(Ipv4Addr::new(192, 168, 0, 1).to_bits() + node);
    let node = |node| {
        let roles = if node < 3 { EVERY_ROLE } else { "worker" };
        format!("- {{address: {}, hostname_override: n{node}, user: u, role: [{roles}]}}\n", address(node))
    };
    let file = format!(
        "services: {{kube-controller: {{cluster_cidr: 10.128.0.0/12}}}}\nnodes:\n{}",
        String::from_iter((0..count).map(node))
    );
    let cluster = keelson_spec::read(file.as_bytes(), &[]).cluster.expect("a valid file");
    let names = || cluster.nodes.iter().map(|node| node.name.clone());
    let inputs = Inputs {
        cluster: &cluster,
        applied_file: Default::default(),
        addresses: names().zip((0..).map(address)).collect(),
        images: SystemImages::new(
            KubernetesVersion::new(1, 34, 3),
            Role::ALL.map(|role| (role, role.to_string())),
        ),
        image_digests: Default::default(),
        application_images: Default::default(),
        tuning: Default::default(),
        host_keys: Default::default(),
        now: 1_800_000_000,
        keys: &keelson_pki::SystemKeys,
    };
    let recovery = Recovery { recipient: String::new(), mac_key: Default::default(), confirmed: false };
    let founded = State::create(&inputs, recovery).expect("a state");
    let traits = names().map(|name| (name, HostTraits::default())).collect();
    let seen = Seen { hosts: names().map(|name| (name, HostSeen::default())).collect(), ..Seen::default() };
    let once = |_| {
        let start = Instant::now();
        let wanted = Wanted::render(&cluster, &founded.follow(&inputs).expect("a state"), &traits)
            .expect("containers");
        assert!(plan(&wanted, &seen).expect("a plan").steps().count() > cluster.nodes.len() * 5);
        start.elapsed().as_secs_f64() * 1e3
    };
    (0..5).map(once).fold(f64::MAX, f64::min)
}

/// Seconds, MiB, and SSH connections for each peer, for one control plane and its workers.
fn up<const N: usize>(hosts: [&str; N]) -> [f64; 3] {
    let (_lab, hosts) = Lab::start(hosts);
    let first = &hosts[0];
    let roles = hosts.iter().map(|host| (host, if host.name == first.name { EVERY_ROLE } else { "worker" }));
    first.write("cluster.yml", cluster_file(&Vec::from_iter(roles)));
    let memory = first.spawn("/lab/guest/peak-memory up");
    let connections =
        first.spawn("for _ in $(seq 900); do ss -Htn state established dport = :22 | wc -l; sleep 1; done");
    let seconds = first.spawn_keelson("--name up", "up").finish().exits(0).took.as_secs_f64();
    let kib: f64 = memory.finish().ok().parse().expect("a number");
    let most =
        connections.output().lines().filter_map(|count| count.parse::<u32>().ok()).max().expect("a count");
    [seconds, kib / 1024.0, f64::from(most) / (N - 1) as f64]
}
