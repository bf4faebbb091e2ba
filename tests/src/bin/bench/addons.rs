//! An addon of 100 ConfigMaps and a Job on throttled disks: the deadline given and the time needed.

use keelson_tests::manifests::{bulk, namespace, stalling, yaml};
use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file};

use crate::report;

const MAPS: usize = 100;
/// Writes a second, where 0 is no cap, and whether kubectl is timed too: at 10 it needs five minutes.
const THROTTLES: [(u32, bool); 4] = [(0, true), (100, true), (30, true), (10, false)];

pub fn run() {
    let (_lab, [node]) = Lab::start(["node1:loaded"]);
    let nodes = cluster_file(&[(&node, EVERY_ROLE)]);
    node.up(&nodes);
    node.load_workload();

    node.write("cluster.yml", format!("{nodes}addons_include: [stall.yaml]\n"));
    node.write("stall.yaml", yaml(&[stalling("default")]));
    let stall = node.keelson("addons apply --output json");
    stall.exits(1).finding("stalled");
    report::figure("a stall on a healthy disk is called", "s", stall.took.as_secs_f64(), Some(60.0));

    let mut rows = Vec::new();
    for (iops, with_peer) in THROTTLES {
        node.slow_disk(iops);
        let throttle = if iops == 0 { "none".to_owned() } else { format!("{iops} IOPS") };
        // Without consent the earlier addons stay, so nothing is deleted meanwhile.
        let file = write_addon(&node, &format!("ours-{iops}"));
        node.write("cluster.yml", format!("{nodes}addons_include: [{file}]\n"));
        let outcome = node.keelson("addons apply --output json");
        let result = outcome.exits(0).json();
        let mut addons = result["addons"].as_array().into_iter().flatten();
        let timing = &addons.find(|addon| addon["name"] == file).expect("the addon is listed")["timing"];
        let [latency, given, needed] = ["commit_seconds", "deadline_seconds", "needed_seconds"]
            .map(|key| timing[key].as_f64().expect("a timing"));
        let verdict = if given >= needed { "met" } else { "MISSED" };
        rows.push(format!(
            "| {throttle} | {:.0} ms | {given:.0} s | {needed:.1} s | {verdict} |",
            latency * 1e3
        ));
        if with_peer {
            let measure = format!("the command beside kubectl apply and wait, throttle {throttle}");
            report::ratio(&measure, "s", outcome.took.as_secs_f64(), kubectl(&node, iops), None);
        }
    }
    println!("\n| throttle | measured latency | deadline given | time needed | deadline not below it |");
    println!("| --- | --- | --- | --- | --- |\n{}", rows.join("\n"));
}

fn write_addon(node: &Host, name: &str) -> String {
    let file = format!("{name}.yaml");
    node.write(&file, yaml(&[vec![namespace(name)], bulk(name, MAPS, "1")].concat()));
    file
}

fn kubectl(node: &Host, iops: u32) -> f64 {
    let name = format!("peer-{iops}");
    let file = write_addon(node, &name);
    let steps = [
        format!("apply --server-side -f {file}"),
        format!("wait -n {name} --for=condition=Complete --timeout=10m job/last"),
    ];
    steps.iter().map(|step| node.try_kubectl(step).exits(0).took.as_secs_f64()).sum()
}
