//! A command's time and memory.

use std::process::Command;
use std::time::Duration;

use keelson_tests::{Host, Outcome, Running, run};

#[derive(Debug, Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// The highest resident size seen of the process itself, without its children.
    pub mebibytes: f64,
}

/// Runs a command that must succeed, after what earlier ones wrote has reached the disk.
pub fn measure(command: &mut Command) -> Cost {
    measure_with_output(command).0
}

pub fn measure_with_output(command: &mut Command) -> (Cost, Outcome) {
    run(&mut Command::new("sync")).ok();
    let (mut running, mut peak) = (Running::start(command), 0.0);
    while !running.has_ended() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", running.id())).unwrap_or_default();
        let kibibytes =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        peak = kibibytes.and_then(|text| text.parse().ok()).unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(10));
    }
    let outcome = running.finish();
    (Cost { seconds: seconds(&outcome), mebibytes: peak / 1024.0 }, outcome)
}

/// The median time, and the highest memory.
pub fn typical(costs: Vec<Cost>) -> Cost {
    let mebibytes = costs.iter().map(|cost| cost.mebibytes).fold(0.0, f64::max);
    Cost { seconds: median(costs.iter().map(|cost| cost.seconds).collect()), mebibytes }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Of a command that must have succeeded.
pub fn seconds(outcome: &Outcome) -> f64 {
    outcome.exits(0).took.as_secs_f64()
}

/// A process on a lab host, over some time.
pub struct Usage {
    pub percent_of_a_core: f64,
    pub mebibytes: f64,
    pub command: String,
}

impl Usage {
    pub fn is_agent(&self) -> bool {
        self.command.contains(" node agent ")
    }
}

pub fn usage(host: &Host, seconds: u32) -> Vec<Usage> {
    let of_line = |line: &str| {
        let mut words = line.split_whitespace();
        let mut number = || words.next()?.parse::<f64>().ok();
        let (percent_of_a_core, mebibytes) = (number()?, number()? / 1024.0);
        Some(Usage { percent_of_a_core, mebibytes, command: Vec::from_iter(words).join(" ") })
    };
    host.sh(&format!("/lab/guest/idle-cost {seconds}")).lines().filter_map(of_line).collect()
}
