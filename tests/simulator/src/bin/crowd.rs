//! `crowd HOSTS` prints, as JSON, what the commands cost on so many simulated hosts. `bench` runs it.

#![allow(clippy::print_stdout)]

use serde_json::json;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let hosts = std::env::args().nth(1).and_then(|text| text.parse().ok()).expect("a number of hosts");
    let costs = keelson_simulator::crowd::costs(hosts).await.into_iter().map(|cost| {
        json!({
            "command": cost.command,
            "seconds": cost.took.as_secs_f64(),
            "computing": cost.computing.as_secs_f64(),
            "modelling": cost.traffic.modelling.as_secs_f64(),
            "calls": cost.traffic.calls,
            "most_at_once": cost.traffic.most_at_once,
        })
    });
    println!("{}", json!(Vec::from_iter(costs)));
}
