//! Events on standard error: a live line for each host on a terminal, plain lines otherwise.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use keelson_core::{Event, Finding};

use crate::session::print_line;

/// In a log, a host that is quiet for this long has its status written out.
const STATUS_INTERVAL: Duration = Duration::from_secs(5);
/// More live lines than this would scroll a terminal.
const MOST_LIVE_LINES: usize = 20;

pub struct Progress {
    started: Instant,
    terminal: Option<MultiProgress>,
    shown: Mutex<Shown>,
}

#[derive(Default)]
struct Shown {
    live: BTreeMap<String, ProgressBar>,
    last_line: BTreeMap<String, Instant>,
    warnings: Vec<Finding>,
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
                if let Some(line) = shown.live.remove(&host) {
                    line.finish_and_clear();
                }
                self.log(&mut shown, host, &text);
            }
            Event::Status { host, text } => self.status(&mut shown, host.unwrap_or_default(), text),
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
