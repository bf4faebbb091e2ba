//! Events on standard error: a live line for each host on a terminal, plain lines otherwise.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use keelson_core::{Event, Finding, units};

use crate::session::print_line;

/// In a log, a host that is quiet for this long has its status written out.
const STATUS_INTERVAL: Duration = Duration::from_secs(5);
/// More live lines than this would scroll a terminal.
const MOST_LIVE_LINES: usize = 20;

/// The words give way first, so that it fits 80 columns.
const BAR: &str = "{prefix}{wide_msg} [{bar:12}] {total_bytes:>10} {bytes_per_sec:>12} {eta:>3} left";
/// A wait reports the same transfer in words, which must not take turns with its bar.
const BAR_STAYS: Duration = Duration::from_secs(1);

pub struct Progress {
    started: Instant,
    terminal: Option<MultiProgress>,
    shown: Mutex<Shown>,
}

#[derive(Default)]
struct Shown {
    live: BTreeMap<String, ProgressBar>,
    /// The hosts whose live line is a bar, and when that last moved.
    bars: BTreeMap<String, Instant>,
    last_line: BTreeMap<String, Instant>,
    warnings: Vec<Finding>,
}

impl Shown {
    fn clear(&mut self, host: &str) {
        self.bars.remove(host);
        if let Some(line) = self.live.remove(host) {
            line.finish_and_clear();
        }
    }
}

impl Progress {
    pub fn new() -> Self {
        let terminal = std::io::stderr().is_terminal().then(MultiProgress::new);
        let terminal = terminal.filter(|terminal| !terminal.is_hidden());
        Self { started: Instant::now(), terminal, shown: Mutex::default() }
    }

    pub fn show(&self, event: Event) {
        let mut shown = self.shown.lock().unwrap_or_else(PoisonError::into_inner);
        match event {
            Event::Warning(finding) if shown.warnings.contains(&finding) => {}
            Event::Warning(finding) => {
                self.suspend(|| print_line(std::io::stderr(), &finding.to_string()));
                shown.warnings.push(finding);
            }
            Event::Step { host, text } => {
                let host = host.unwrap_or_default();
                shown.clear(&host);
                self.log(&mut shown, host, &text);
            }
            Event::Status { host, text } => {
                let host = host.unwrap_or_default();
                match shown.bars.get(&host) {
                    Some(moved) if moved.elapsed() < BAR_STAYS => return,
                    Some(_) => shown.clear(&host),
                    None => {}
                }
                self.status(&mut shown, host, text);
            }
            Event::Transfer { host, what, done, total } => {
                self.transfer(&mut shown, host.unwrap_or_default(), what, done, total)
            }
        }
    }

    fn log(&self, shown: &mut Shown, host: String, text: &str) {
        let line = format!("[{:6.1}s] {}{text}", self.started.elapsed().as_secs_f64(), prefix(&host));
        self.suspend(|| print_line(std::io::stderr(), &line));
        shown.last_line.insert(host, Instant::now());
    }

    fn status(&self, shown: &mut Shown, host: String, text: String) {
        let Some(terminal) = &self.terminal else {
            if shown.last_line.get(&host).unwrap_or(&self.started).elapsed() >= STATUS_INTERVAL {
                self.log(shown, host, &text);
            }
            return;
        };
        if !shown.live.contains_key(&host) && shown.live.len() < MOST_LIVE_LINES {
            let style = ProgressStyle::with_template("{spinner} {prefix}{wide_msg} {elapsed}")
                .unwrap_or_else(|_| ProgressStyle::default_spinner());
            let line = terminal.add(ProgressBar::new_spinner().with_style(style).with_prefix(prefix(&host)));
            line.enable_steady_tick(Duration::from_millis(120));
            shown.live.insert(host.clone(), line);
        }
        if let Some(line) = shown.live.get(&host) {
            line.set_message(text);
        }
    }

    fn transfer(&self, shown: &mut Shown, host: String, what: String, done: u64, total: u64) {
        if self.terminal.is_none() {
            return self.status(
                shown,
                host,
                format!("{what}: {} of {}", units::bytes(done), units::bytes(total)),
            );
        }
        let is_same =
            shown.bars.contains_key(&host) && shown.live.get(&host).is_some_and(|bar| bar.message() == what);
        if !is_same {
            shown.clear(&host);
            self.status(shown, host.clone(), what);
        }
        let Some(bar) = shown.live.get(&host) else { return };
        bar.set_length(total);
        bar.set_position(done);
        if !is_same {
            let style = ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
            bar.set_style(style.progress_chars("=> "));
        }
        shown.bars.insert(host, Instant::now());
    }

    /// Runs something that writes to the terminal, with the live lines out of its way.
    pub fn suspend<T>(&self, write: impl FnOnce() -> T) -> T {
        match &self.terminal {
            Some(terminal) => terminal.suspend(write),
            None => write(),
        }
    }

    /// Clears the live lines, and gives the warnings that were shown.
    pub fn finish(&self) -> Vec<Finding> {
        let shown = std::mem::take(&mut *self.shown.lock().unwrap_or_else(PoisonError::into_inner));
        shown.live.values().for_each(ProgressBar::finish_and_clear);
        shown.warnings
    }
}

fn prefix(host: &str) -> String {
    if host.is_empty() { String::new() } else { format!("{host}: ") }
}
