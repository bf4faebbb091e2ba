//! Rows of a Markdown table. A missed target is printed as one, and does not fail the run.

use crate::measure::median;

pub fn heading() {
    println!("| measure | keelson | peer | ratio | target |\n| --- | --- | --- | --- | --- |");
}

/// keelson's figure beside the peer's. `target` is the highest ratio that passes.
pub fn ratio(measure: &str, unit: &str, ours: f64, peer: f64, target: Option<f64>) {
    let ratio = ours / peer;
    let target = target.map(|target| format!("{target}×, {}", verdict(ratio, target))).unwrap_or_default();
    println!("| {measure} | {ours:.2} {unit} | {peer:.2} {unit} | {ratio:.2}× | {target} |");
}

/// A figure with no peer. `limit` is the highest that passes.
pub fn figure(measure: &str, unit: &str, ours: f64, limit: Option<f64>) {
    let limit = limit.map(|limit| format!("{limit} {unit}, {}", verdict(ours, limit))).unwrap_or_default();
    println!("| {measure} | {ours:.2} {unit} | | | {limit} |");
}

fn verdict(value: f64, highest: f64) -> &'static str {
    if value <= highest { "met" } else { "MISSED" }
}

/// The medians of rounds, each of which has our figure and the peer's.
pub fn medians(measure: &str, unit: &str, rounds: &[[f64; 2]], target: Option<f64>) {
    eprintln!("{measure}, ours and the peer in each round: {rounds:.1?}");
    let [ours, peer] = [0, 1].map(|column| median(rounds.iter().map(|round| round[column]).collect()));
    ratio(measure, unit, ours, peer, target);
}
