//! Why a pod does not run, and when that counts as something that time will not cure. No I/O.

use std::time::Duration;

use keelson_core::{Code, Finding};
use serde_json::Value;

use crate::json::Fields;
use crate::object::Id;
use crate::selinux::DeniedMount;

/// Taints that a node loses by itself as it starts.
const STARTUP_TAINTS: [&str; 4] = ["not-ready", "network-unavailable", "uninitialized", "agent-not-ready"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Image,
    Unschedulable,
    /// Admission or a quota keeps the controller from making pods.
    Refused,
    /// A missing Secret or ConfigMap, a volume or a sandbox.
    Setup,
    Crash,
    /// A container was denied one of its own volumes.
    Denied,
}

impl Kind {
    /// How long it has to last, once its prerequisites are ready. It covers the kubelet's first retry.
    pub fn patience(self) -> Duration {
        Duration::from_secs(match self {
            Self::Denied => 0,
            Self::Unschedulable => 5,
            Self::Image | Self::Crash | Self::Refused => 10,
            Self::Setup => 25,
        })
    }

    /// Whether something else that is still coming up could cure it.
    pub fn may_depend_on_others(self) -> bool {
        matches!(self, Self::Refused | Self::Setup | Self::Crash)
    }

    /// Whether the kubelet backs off from it, for up to five minutes after it is cured.
    pub fn backs_off(self) -> bool {
        !matches!(self, Self::Unschedulable | Self::Refused)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Cause {
    pub kind: Kind,
    pub node: Option<String>,
    /// The same from look to look.
    pub summary: String,
    pub evidence: String,
    pub denied: Option<Box<DeniedMount>>,
}

impl Cause {
    pub fn new(kind: Kind, pod: &Value, summary: String, detail: &str) -> Self {
        let node = pod["spec"]["nodeName"].as_str().map(str::to_owned);
        Self { kind, node, summary, evidence: format!("{}: {detail}", place(pod)), denied: None }
    }

    /// The kubelet ran out of time for a sandbox or a volume, as it does on a starved host.
    pub fn is_timeout(&self) -> bool {
        self.kind == Kind::Setup
            && ["deadline exceeded", "timed out"].iter().any(|it| self.evidence.contains(it))
    }

    pub fn finding(&self, id: &Id) -> Finding {
        let message = format!("{id}: {}", self.summary);
        let finding = match self.kind {
            Kind::Image => Finding::error(Code::AddonImageAbsent, message).remedy(
                "Check the image's name. Without a registry, add it by `keelson bundle create --image` and load \
                 that bundle; the pull policy must not be Always.",
            ),
            Kind::Unschedulable => Finding::error(Code::AddonUnschedulable, message)
                .remedy("Change the pod's selector, tolerations or requests, or the nodes' labels and taints."),
            Kind::Refused => Finding::error(Code::AddonPodRefused, message)
                .remedy("Change the pod template, or the policy, quota or service account that the evidence names."),
            Kind::Setup => Finding::error(Code::AddonPodSetup, message)
                .remedy("Provide what the evidence names. If it is the node's network, run `keelson doctor`."),
            Kind::Crash => Finding::error(Code::AddonCrashLoop, message)
                .remedy("Mend what the log shows, and run the command again."),
            Kind::Denied => Finding::error(Code::AddonPermissionDenied, message)
                .remedy("Make the file's owner and mode fit the pod's runAsUser or fsGroup."),
        };
        Finding { host: self.node.clone(), ..finding.evidence(&self.evidence) }
    }
}

pub(crate) fn place(pod: &Value) -> String {
    match pod.text("/spec/nodeName") {
        "" => format!("pod {}", pod.name()),
        node => format!("pod {} on {node}", pod.name()),
    }
}

pub(crate) fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    pod.list("/status/initContainerStatuses").iter().chain(pod.list("/status/containerStatuses"))
}

/// Why the nodes cannot be judged yet. One that is lost, and so of unknown state, is not starting.
pub(crate) fn nodes_starting(nodes: &[Value]) -> Option<String> {
    if nodes.is_empty() {
        return Some("no node has registered".into());
    }
    nodes.iter().filter(|node| node.condition("Ready", "Unknown").is_none()).find_map(|node| {
        if let Some(unready) = node.condition("Ready", "False") {
            return Some(format!("node {} is not Ready: {}", node.name(), unready.text("/message")));
        }
        let mut taints = node.list("/spec/taints").iter().map(|taint| taint.text("/key"));
        let taint =
            taints.find(|key| STARTUP_TAINTS.contains(&key.rsplit('/').next().unwrap_or_default()))?;
        Some(format!("node {} still has the taint {taint}", node.name()))
    })
}

/// What keeps a pod from starting, as far as its status and its latest event show.
pub(crate) fn before_start(pod: &Value, latest_event: Option<&Value>, nodes: &[Value]) -> Option<Cause> {
    if let Some(reason) = unschedulable(pod, nodes) {
        // The scheduler counts taints without naming them.
        let nodes: String = nodes.iter().take(10).map(|node| format!("\n{}", describe_node(node))).collect();
        return Some(Cause::new(
            Kind::Unschedulable,
            pod,
            "no node can take its pod".into(),
            &(reason + &nodes),
        ));
    }
    for container in containers(pod) {
        let (reason, message) =
            (container.text("/state/waiting/reason"), container.text("/state/waiting/message"));
        let (kind, summary) = match reason {
            "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
                (Kind::Image, format!("the image {} is absent and was not pulled", container.text("/image")))
            }
            "CreateContainerConfigError" | "CreateContainerError" => {
                (Kind::Setup, format!("container {} cannot be created", container.text("/name")))
            }
            _ => continue,
        };
        return Some(Cause::new(kind, pod, summary, &format!("{reason}: {message}")));
    }
    let event = latest_event?;
    let summary = match event.text("/reason") {
        "FailedMount" => "a volume cannot be mounted",
        "FailedCreatePodSandBox" | "NetworkNotReady" => "its pod's sandbox cannot be made",
        _ => return None,
    };
    Some(Cause::new(Kind::Setup, pod, summary.into(), event.text("/message")))
}

fn unschedulable(pod: &Value, nodes: &[Value]) -> Option<String> {
    let node = pod.text("/spec/nodeName");
    if !node.is_empty() {
        return nodes.iter().all(|known| known.name() != node).then(|| format!("there is no node {node}"));
    }
    let verdict =
        pod.condition("PodScheduled", "False").filter(|found| found["reason"] == "Unschedulable")?;
    let message = verdict.text("/message");
    // A volume is being provisioned, another pod is awaited, or room is being made.
    let may_pass = ["unbound immediate PersistentVolumeClaims", "pod affinity rules"];
    let passes = may_pass.iter().any(|part| message.contains(part)) || pod.has("/status/nominatedNodeName");
    (!passes).then(|| message.to_owned())
}

fn describe_node(node: &Value) -> String {
    let taint = |taint: &Value| format!("{}:{}", taint.text("/key"), taint.text("/effect"));
    let taints: Vec<_> = node.list("/spec/taints").iter().map(taint).collect();
    let taints =
        if taints.is_empty() { "no taints".to_owned() } else { format!("taints {}", taints.join(", ")) };
    let (cpu, memory) = (node.text("/status/allocatable/cpu"), node.text("/status/allocatable/memory"));
    format!("node {}: {cpu} CPUs, {memory}, {taints}", node.name())
}

/// A container that has ended badly and is not running now.
pub(crate) struct Exit<'a> {
    pub pod: &'a Value,
    pub container: &'a str,
    pub restarts: u64,
    ended: &'a Value,
}

pub(crate) fn exit(pod: &Value) -> Option<Exit<'_>> {
    // A server that exits with 0 is started again like any other.
    let is_server = |container: &Value| {
        pod["spec"]["restartPolicy"] == "Always" && pod.list("/status/containerStatuses").contains(container)
    };
    containers(pod).filter(|container| !container.has("/state/running")).find_map(|container| {
        let ended = container.pointer("/state/terminated").or(container.pointer("/lastState/terminated"))?;
        let restarts = container.count("/restartCount");
        (ended["exitCode"] != 0 || is_server(container)).then(|| Exit {
            pod,
            container: container.text("/name"),
            restarts,
            ended,
        })
    })
}

impl Exit<'_> {
    /// `log` is the end of the container's log. The termination message stands in for it.
    pub fn cause(&self, log: &str) -> Cause {
        let (container, ended) = (self.container, self.ended);
        let log = if log.trim().is_empty() { ended.text("/message") } else { log }.trim_end();
        let detail = format!(
            "container {container} exited with {} ({})\n{log}",
            ended["exitCode"],
            ended.text("/reason")
        );
        match self.denied_mount(log) {
            Some(denied) => {
                let mount = mount_path(&denied.mount);
                let summary = format!("container {container} is denied permission on its volume at {mount}");
                Cause {
                    denied: Some(Box::new(denied)),
                    ..Cause::new(Kind::Denied, self.pod, summary, &detail)
                }
            }
            None => {
                Cause::new(Kind::Crash, self.pod, format!("container {container} keeps failing"), &detail)
            }
        }
    }

    /// Only a denial among the last words counts: an earlier one was survived.
    fn denied_mount(&self, log: &str) -> Option<DeniedMount> {
        let mut specs = self.pod.list("/spec/containers").iter().chain(self.pod.list("/spec/initContainers"));
        let spec = specs.find(|spec| spec["name"] == self.container)?;
        let denials =
            log.lines().rev().take(5).filter(|line| line.to_lowercase().contains("permission denied"));
        let denials: Vec<_> = denials.collect();
        let below = |mount: &str| {
            let named = denials.iter().find_map(|line| path_below(line, mount));
            let works_in = path_below(spec.text("/workingDir"), mount).filter(|_| !denials.is_empty());
            named.or(works_in).filter(|_| !mount.is_empty())
        };
        let named =
            spec.list("/volumeMounts").iter().filter_map(|mount| Some((mount, below(mount_path(mount))?)));
        // One mount may lie inside another.
        let (mount, below) = named.max_by_key(|(mount, _)| mount_path(mount).len())?;
        Some(DeniedMount {
            pod: self.pod.clone(),
            container: spec.clone(),
            mount: mount.clone(),
            below: below.to_owned(),
        })
    }
}

fn mount_path(mount: &Value) -> &str {
    mount.text("/mountPath").trim_end_matches('/')
}

/// The rest of a path in `line` that is `directory` or lies below it.
fn path_below<'a>(line: &'a str, directory: &str) -> Option<&'a str> {
    let words = line.split(|letter: char| letter.is_whitespace() || "'\"`‘’:,=()[]".contains(letter));
    words
        .filter_map(|word| word.strip_prefix(directory))
        .find(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A pod that shows no cause, in words that change only when it does.
pub(crate) fn describe(pod: &Value, latest_event: Option<&Value>) -> String {
    let waiting =
        containers(pod).map(|container| container.text("/state/waiting/reason")).find(|r| !r.is_empty());
    let state = match (pod.condition("PodScheduled", "False"), waiting, pod.text("/status/phase")) {
        (Some(verdict), ..) => verdict.text("/message"),
        (None, Some(reason), _) => reason,
        (None, None, "Running") if pod.condition("Ready", "True").is_none() => "running but not ready",
        (None, None, phase) => phase,
    };
    match latest_event.filter(|event| event["type"] == "Warning") {
        // The message is left out: a probe's may differ every time.
        Some(event) if event["reason"] == "Unhealthy" => format!("{}: {state}, a probe fails", place(pod)),
        Some(event) => format!("{}: {state} ({})", place(pod), event.text("/reason")),
        None => format!("{}: {state}", place(pod)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::object::Object;
    use crate::object::tests::body;

    fn node(ready: &str, taint: &str) -> Value {
        json!({
            "metadata": {"name": "a"}, "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        })
    }

    fn pod(state: Value) -> Value {
        json!({
            "metadata": {"name": "p"},
            "spec": {"nodeName": "a", "containers": [{"name": "c", "volumeMounts": [{"mountPath": "/etc/config"}]}]},
            "status": {"containerStatuses": [{"name": "c", "image": "i:1", "state": state}]},
        })
    }

    fn unscheduled(message: &str) -> Value {
        let verdict =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        json!({"status": {"conditions": [verdict]}})
    }

    #[test]
    fn nodes_that_start_excuse_and_lost_ones_do_not() {
        assert!(nodes_starting(&[]).is_some());
        assert!(nodes_starting(&[node("False", "x")]).is_some());
        assert!(nodes_starting(&[node("True", "node.cilium.io/agent-not-ready")]).is_some());
        assert_eq!(
            nodes_starting(&[node("True", "gpu"), node("Unknown", "node.kubernetes.io/not-ready")]),
            None
        );
    }

    #[test]
    fn an_unschedulable_pod_names_the_taints_unless_it_awaits_a_volume() {
        let nodes = [node("True", "node.kubernetes.io/disk-pressure")];
        let cause = before_start(&unscheduled("1 node(s) had untolerated taint(s)"), None, &nodes).unwrap();
        assert!(cause.kind == Kind::Unschedulable && cause.evidence.contains("disk-pressure:NoSchedule"));
        assert_eq!(
            before_start(&unscheduled("pod has unbound immediate PersistentVolumeClaims"), None, &nodes),
            None
        );
    }

    #[test]
    fn a_pull_and_its_back_off_are_one_cause() {
        let [first, later] = ["ErrImagePull", "ImagePullBackOff"].map(|reason| {
            before_start(&pod(json!({"waiting": {"reason": reason}})), None, &[node("True", "x")]).unwrap()
        });
        assert_eq!((first.kind, first.summary), (Kind::Image, later.summary));
    }

    #[test]
    fn a_denial_counts_only_on_a_path_of_a_volume() {
        let pod = pod(json!({"terminated": {"exitCode": 1}}));
        let id = Object::new(body("batch/v1", "Job", "n", "j"), None).id;
        let cause = exit(&pod).unwrap().cause("cat: can't open '/etc/config/a.yaml': Permission denied\n");
        assert_eq!(cause.finding(&id).code.as_str(), "addon-permission-denied");
        assert_eq!(cause.denied.unwrap().below, "/a.yaml");
        assert_eq!(exit(&pod).unwrap().cause("/etc/configured: Permission denied").kind, Kind::Crash);
        assert_eq!(exit(&pod).unwrap().cause("ERROR: permission denied for table users").kind, Kind::Crash);
    }

    #[test]
    fn a_container_that_runs_or_succeeded_has_not_crashed() {
        assert!(exit(&pod(json!({"running": {}}))).is_none());
        assert!(exit(&pod(json!({"terminated": {"exitCode": 0}}))).is_none());
    }
}
