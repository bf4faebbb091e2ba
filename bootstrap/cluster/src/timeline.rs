//! Where a command's time went.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use keelson_plan::goals::Awaited;
use keelson_plan::{Component, Step};
use serde_json::{Value, json};
use tokio::time::Instant;

pub struct Timeline {
    start: Instant,
    spans: Vec<Span>,
}

#[derive(Debug, Clone, PartialEq)]
struct Span {
    phase: &'static str,
    node: Option<String>,
    what: String,
    began: Duration,
    ended: Duration,
}

/// A step that was run. Its times count from the start of its round.
pub(crate) struct Attempt {
    pub step: Step,
    pub began: Duration,
    pub ended: Duration,
    pub has_failed: bool,
}

/// From its first step's start to its last one's end. Phases overlap.
#[derive(Debug, PartialEq)]
pub struct Phase {
    pub name: &'static str,
    pub began: Duration,
    pub ended: Duration,
}

impl Timeline {
    pub(crate) fn starting_now() -> Self {
        Self { start: Instant::now(), spans: Vec::new() }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn note_round(&mut self, began: Duration, attempts: &[Attempt]) {
        self.spans.extend(attempts.iter().map(|it| Span {
            phase: phase(&it.step),
            node: it.step.node().map(str::to_owned),
            what: if it.has_failed { format!("{}: failed", it.step) } else { it.step.to_string() },
            began: began + it.began,
            ended: began + it.ended,
        }));
    }

    pub(crate) fn note_wait(&mut self, began: Duration, awaited: Awaited) {
        let (phase, what) = match awaited {
            Awaited::Health => ("proof", "see that the cluster works"),
            Awaited::EtcdKnown | Awaited::Election(_) => ("etcd", "wait for etcd"),
            Awaited::TokenOverlap(_) => ("nodes", "let pods read their new tokens"),
            Awaited::Return => ("nodes", "wait for a reboot"),
        };
        self.spans.push(Span { phase, node: None, what: what.to_owned(), began, ended: self.elapsed() });
    }

    /// The checks come first. They are all there is of a run that they refused.
    fn all_spans(&self) -> Vec<Span> {
        let ended = self.spans.iter().map(|span| span.began).min().unwrap_or_else(|| self.elapsed());
        let what = "connect, check the hosts and plan".to_owned();
        let checks = Span { phase: "checks", node: None, what, began: Duration::ZERO, ended };
        std::iter::once(checks).chain(self.spans.iter().cloned()).collect()
    }

    /// In the order in which they began.
    pub fn phases(&self) -> Vec<Phase> {
        let mut phases = BTreeMap::new();
        for Span { phase: name, began, ended, .. } in self.all_spans() {
            let phase = phases.entry(name).or_insert(Phase { name, began, ended });
            (phase.began, phase.ended) = (phase.began.min(began), phase.ended.max(ended));
        }
        let mut phases: Vec<_> = phases.into_values().collect();
        phases.sort_by_key(|phase| phase.began);
        phases
    }

    /// In the Trace Event Format, which Perfetto opens. Each host is a process, and the critical path another.
    pub fn trace(&self) -> Value {
        let spans = self.all_spans();
        let critical = critical_path(&spans).into_iter().map(|span| ("critical path", span));
        let all = spans.iter().map(|span| (span.node.as_deref().unwrap_or("cluster"), span));
        let (mut events, mut processes) = (Vec::new(), BTreeMap::new());
        for (id, (name, span)) in critical.chain(all).enumerate() {
            let count = processes.len();
            let pid = *processes.entry(name).or_insert(count + 1);
            // Asynchronous events may overlap without nesting.
            for (kind, time) in [("b", span.began), ("e", span.ended)] {
                events.push(json!({"name": span.what, "cat": span.phase, "ph": kind, "id": id, "pid": pid, "tid": pid, "ts": time.as_secs_f64() * 1e6}));
            }
        }
        events.extend(processes.iter().map(
            |(name, pid)| json!({"name": "process_name", "ph": "M", "pid": pid, "args": {"name": name}}),
        ));
        json!({ "traceEvents": events })
    }
}

/// Whether the file begins as [`Timeline::trace`] does.
pub fn is_trace(path: &Path) -> bool {
    const START: &[u8] = br#"{"traceEvents":"#;
    let mut start = [0; START.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == START
}

/// From the last span backwards: each waited for the one that ended last before it began.
fn critical_path(spans: &[Span]) -> Vec<&Span> {
    let mut by_end: Vec<_> = spans.iter().collect();
    by_end.sort_by_key(|span| span.ended);
    let mut path: Vec<&Span> = Vec::new();
    for span in by_end.into_iter().rev() {
        if path.last().is_none_or(|next| span.ended <= next.began) {
            path.push(span);
        }
    }
    path
}

fn phase(step: &Step) -> &'static str {
    let of_component = |component: &Component| match component {
        Component::Etcd => "etcd",
        Component::Snapshots => "snapshots",
        _ if Component::CONTROL_PLANE.contains(component) => "control plane",
        _ => "nodes",
    };
    match step {
        Step::SendImages { .. } => "images",
        Step::WriteState { .. } | Step::RemoveState { .. } => "state",
        Step::CreateEtcd { .. }
        | Step::RecordEstablished
        | Step::JoinEtcd { .. }
        | Step::MoveMember { .. }
        | Step::RewriteMembers
        | Step::RemoveMember { .. }
        | Step::Swap(_) => "etcd",
        Step::Start { component, .. } => of_component(component),
        Step::Replace { components, .. } | Step::Stop { components, .. } => {
            components.first().map_or("nodes", of_component)
        }
        Step::GrantAccess | Step::RewriteSecrets | Step::ReissueTokens => "control plane",
        Step::Snapshot => "snapshots",
        Step::ApplyAddons { .. } | Step::RestartDns => "addons",
        _ => "nodes",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_critical_path_leaves_out_what_ran_beside_it_and_phases_span_their_steps() {
        let at = Duration::from_secs;
        let start = |node: &str, component, began, ended| Attempt {
            step: Step::Start { node: node.into(), component },
            began: at(began),
            ended: at(ended),
            has_failed: false,
        };
        let mut timeline = Timeline::starting_now();
        timeline.note_round(
            at(1),
            &[
                start("a", Component::Etcd, 0, 2),
                start("b", Component::Etcd, 0, 3),
                Attempt { has_failed: true, ..start("a", Component::ApiServer, 3, 9) },
            ],
        );
        let path: Vec<_> =
            critical_path(&timeline.all_spans()).iter().map(|span| span.what.clone()).collect();
        assert_eq!(
            path,
            ["a: start kube-apiserver: failed", "b: start etcd", "connect, check the hosts and plan"]
        );
        assert_eq!(timeline.phases()[1], Phase { name: "etcd", began: at(1), ended: at(4) });
    }

    #[test]
    fn a_run_without_steps_has_its_checks_in_a_trace_that_is_recognised() {
        let trace = Timeline::starting_now().trace();
        assert_eq!(trace["traceEvents"][0]["cat"], "checks");
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, trace.to_string()).unwrap();
        assert!(is_trace(file.path()));
    }
}
