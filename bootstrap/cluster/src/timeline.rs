//! Where a command's time went.

use std::collections::BTreeMap;
use std::time::Duration;

use keelson_plan::goals::{Awaited, DoneStep};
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

    pub(crate) fn note_round(&mut self, began: Duration, done: &[DoneStep]) {
        if self.spans.is_empty() {
            let what = "connect, check the hosts and plan".to_owned();
            self.spans.push(Span { phase: "checks", node: None, what, began: Duration::ZERO, ended: began });
        }
        self.spans.extend(done.iter().map(|it| Span {
            phase: phase(&it.step),
            node: it.step.node().map(str::to_owned),
            what: it.step.to_string(),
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

    /// In the order in which they began.
    pub fn phases(&self) -> Vec<Phase> {
        let mut phases = BTreeMap::new();
        for Span { phase: name, began, ended, .. } in &self.spans {
            let phase = phases.entry(name).or_insert(Phase { name, began: *began, ended: *ended });
            (phase.began, phase.ended) = (phase.began.min(*began), phase.ended.max(*ended));
        }
        let mut phases: Vec<_> = phases.into_values().collect();
        phases.sort_by_key(|phase| phase.began);
        phases
    }

    /// From the last span backwards: each waited for the one that ended last before it began.
    fn critical_path(&self) -> Vec<&Span> {
        let mut by_end: Vec<_> = self.spans.iter().collect();
        by_end.sort_by_key(|span| span.ended);
        let mut path: Vec<&Span> = Vec::new();
        for span in by_end.into_iter().rev() {
            if path.last().is_none_or(|next| span.ended <= next.began) {
                path.push(span);
            }
        }
        path
    }

    /// In the Trace Event Format, which Perfetto opens. Each host is a process, and the critical path another.
    pub fn trace(&self) -> Value {
        let critical = self.critical_path().into_iter().map(|span| ("critical path", span));
        let all = self.spans.iter().map(|span| (span.node.as_deref().unwrap_or("cluster"), span));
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
        let start = |node: &str, component, began, ended| DoneStep {
            step: Step::Start { node: node.into(), component },
            began: at(began),
            ended: at(ended),
        };
        let mut timeline = Timeline::starting_now();
        timeline.note_round(
            at(1),
            &[
                start("a", Component::Etcd, 0, 2),
                start("b", Component::Etcd, 0, 3),
                start("a", Component::ApiServer, 3, 9),
            ],
        );
        let path: Vec<_> = timeline.critical_path().iter().map(|span| span.what.as_str()).collect();
        assert_eq!(path, ["a: start kube-apiserver", "b: start etcd", "connect, check the hosts and plan"]);
        assert_eq!(timeline.phases()[1], Phase { name: "etcd", began: at(1), ended: at(4) });
    }
}
