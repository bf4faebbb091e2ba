//! What a cluster's users notice while it is taken over from RKE. There is no peer.

use keelson_tests::rke::{Client, Layout, RunningRke};
use keelson_tests::{EVERY_ROLE, Lab};

use crate::report;

pub fn run() {
    let (lab, [a, b, c, outside]) = Lab::start(["node1:loaded", "node2:loaded", "node3:loaded", "client9"]);
    let nodes = [&a, &b, &c];
    let rke = RunningRke::start(
        &lab,
        &Layout { nodes: &nodes.map(|host| (host, EVERY_ROLE)), is_encrypted: true, ..Layout::default() },
    );
    let client = Client::start(&outside, &rke, &nodes);
    let adopted = a.keelson("adopt --yes");
    let seen = client.finish();

    let mut last = 0.0;
    for line in
        adopted.exits(0).stderr.lines().filter_map(|line| line.strip_prefix('[')?.strip_suffix(": done"))
    {
        let (time, step) = line.split_once("s] ").expect("a step has its time");
        let time: f64 = time.trim().parse().expect("a time");
        if step.contains("take over") {
            report::figure(step, "s", time - last, None);
        }
        last = time;
    }
    report::figure("the whole command", "s", adopted.took.as_secs_f64(), None);
    report::figure("the longest time without a write to the API", "s", seen.longest_gap, Some(5.0));
    report::figure(&format!("requests lost, of {}", seen.answered), "", seen.lost.len() as f64, Some(0.0));
    let count = |text: String| text.parse::<f64>().expect("a count");
    report::figure(
        "restarts of the pod with a volume",
        "",
        count(c.sh("wc -l </var/log/starts")) - 1.0,
        Some(1.0),
    );
    let made = count(a.kubectl("get events --field-selector reason=Scheduled -o name | grep -c /shop-"));
    report::figure("restarts for each of three replicas", "", made / 3.0 - 1.0, Some(1.0));
}
