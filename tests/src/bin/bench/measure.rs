//! A command's time and memory.

use std::process::Command;
use std::time::Duration;

use keelson_tests::{Running, run};

#[derive(Debug, Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// The highest resident size seen of the process itself, without its children.
    pub mebibytes: f64,
}

/// Runs a command that must succeed, after what earlier ones wrote has reached the disk.
pub fn measure(command: &mut Command) -> Cost {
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
    outcome.ok();
    Cost { seconds: outcome.took.as_secs_f64(), mebibytes: peak / 1024.0 }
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
