//! What a node's pods need to run on under another runtime, and the proof that they do.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use keelson_core::node::Handover;
use keelson_core::{Code, Finding, Progress, units};
use kube::ResourceExt;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::network::FLANNEL_SETS;
use crate::apply::Run;
use crate::hosts::{Api, Host, Kind, Platform, Pods};
use crate::{Machine, pods};

/// Each look lists every pod.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What worked before a node was moved.
#[derive(Debug, Default)]
pub(super) struct Expected {
    /// Those that must have a Ready pod on the node, as `namespace/name`.
    daemon_sets: BTreeSet<String>,
    /// By the UID of each other controller with a pod on the node, or of a pod that has none: how many were not Ready.
    unready: BTreeMap<String, usize>,
}

fn daemon_set(pod: &Pod) -> Option<String> {
    let owner = pods::owner(pod).filter(|owner| owner.kind == "DaemonSet")?;
    Some(format!("{}/{}", pod.namespace().unwrap_or_default(), owner.name))
}

fn group(pod: &Pod) -> String {
    pods::owner(pod).map(|owner| owner.uid.clone()).or_else(|| pod.uid()).unwrap_or_default()
}

fn is_flannels(daemon_set: &str) -> bool {
    daemon_set.strip_prefix("kube-system/").is_some_and(|name| FLANNEL_SETS.contains(&name))
}

fn unready_by_group(all: &[Pod]) -> BTreeMap<String, Vec<&Pod>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for pod in all.iter().filter(|pod| pods::is_live(pod) && !pods::is_ready(pod)) {
        groups.entry(group(pod)).or_default().push(pod);
    }
    groups
}

impl Expected {
    fn of(all: &[Pod], node: &str) -> Self {
        let (mut expected, unready) = (Self::default(), unready_by_group(all));
        for pod in all
            .iter()
            .filter(|pod| pods::node(pod) == Some(node) && pods::is_live(pod) && pods::is_ready(pod))
        {
            if let Some(name) = daemon_set(pod) {
                expected.daemon_sets.insert(name);
            } else {
                expected.unready.insert(group(pod), unready.get(&group(pod)).map_or(0, Vec::len));
            }
        }
        expected
    }

    pub fn network_alone(&self) -> Self {
        Self {
            daemon_sets: self.daemon_sets.iter().filter(|name| is_flannels(name)).cloned().collect(),
            unready: BTreeMap::new(),
        }
    }

    /// Each pod that is missing, and why.
    fn unmet(&self, all: &[Pod], node: &str) -> Vec<String> {
        let describe = |pod: &Pod| format!("{}: {}", pods::name(pod), pods::why_unready(pod));
        let here = || all.iter().filter(|pod| pods::node(pod) == Some(node) && pods::is_live(pod));
        let daemons = self.daemon_sets.iter().filter_map(|name| {
            match here().find(|pod| daemon_set(pod).as_ref() == Some(name)) {
                Some(pod) => (!pods::is_ready(pod)).then(|| describe(pod)),
                None => Some(format!("{name}: the DaemonSet has no pod here")),
            }
        });
        let mut groups = unready_by_group(all);
        groups.retain(|group, unready| self.unready.get(group).is_some_and(|before| unready.len() > *before));
        daemons.chain(groups.into_values().flatten().map(describe)).collect()
    }
}

/// Wherever a workload's template has them.
fn images_in(value: &Value, images: &mut BTreeSet<String>) {
    images.extend(value["image"].as_str().map(str::to_owned));
    let inner = value
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values())
        .chain(value.as_array().into_iter().flatten());
    inner.for_each(|inner| images_in(inner, images));
}

impl<H: Platform> Run<'_, H> {
    async fn all_pods(&self) -> Result<Vec<Pod>, Finding> {
        self.through_api(&self.fleet.events, "list the pods", async |api| api.pods(Pods::All).await).await
    }

    /// `with_flannel` says whether the node is to run that afterwards, where keelson's network replaces it.
    pub(super) async fn expect_pods(&self, node: &str, with_flannel: bool) -> Result<Expected, Finding> {
        let mut expected = Expected::of(&self.all_pods().await?, node);
        if self.fleet.cluster.network.built_in.is_some() {
            expected.daemon_sets.retain(|name| !is_flannels(name));
            let sets = if with_flannel { self.flannel_sets().await? } else { Vec::new() };
            expected.daemon_sets.extend(sets.iter().map(|(name, _)| format!("kube-system/{name}")));
        }
        Ok(expected)
    }

    pub(super) async fn await_pods(&self, node: &str, expected: &Expected) -> Result<(), Finding> {
        let (began, timeout) = (Instant::now(), self.wanted()?.upgrade.drain_options.timeout);
        let look = async || {
            match self.all_pods().await.map(|all| expected.unmet(&all, node)) {
            Err(finding) => Progress::Failed(finding),
            Ok(unmet) if unmet.is_empty() => Progress::Done(()),
            Ok(unmet) if began.elapsed() > timeout => Progress::Failed(
                Finding::error(Code::PodsNotBack, format!("pods are not Ready {} after this node was moved", units::duration(timeout)))
                    .host(node)
                    .evidence(unmet.join("\n"))
                    .remedy("Mend them, or raise `upgrade_strategy.node_drain_input.timeout`. The same command goes on without them."),
            ),
            Ok(unmet) => {
                sleep(LOOK_EVERY).await;
                Progress::Working(format!("{} pods are not Ready", unmet.len()))
            }
        }
        };
        Box::pin(self.wait(node, "the pods to come back").floor(timeout * 2).until(&look)).await
    }

    /// Of all that the cluster's workloads name, those that the host's Docker has.
    pub(super) async fn copy_images(&self, machine: &Machine<H>) -> Result<(), Finding> {
        let mut images = BTreeSet::new();
        self.all_pods().await?.iter().for_each(|pod| images_in(&serde_json::json!(pod.spec), &mut images));
        for kind in [Kind::DEPLOYMENTS, Kind::STATEFUL_SETS, Kind::DAEMON_SETS, Kind::CRON_JOBS] {
            let workloads = self
                .through_api(&self.fleet.events, "list the workloads", async |api| api.objects(kind).await)
                .await?;
            workloads.iter().for_each(|workload| images_in(&workload["spec"], &mut images));
        }
        self.events(machine.name()).status("copying the pods' images from Docker");
        let handover = Handover::CopyImages {
            docker_socket: machine.node.docker_socket.clone(),
            images: images.into_iter().collect(),
        };
        machine.host.hand_over(&machine.data_dir, &handover).await
    }

    /// Once the kubelet is stopped, so that none starts again under it. Their Services drop them during the `pause`.
    pub(super) async fn end_daemon_pods(&self, node: &str, pause: Duration) -> Result<(), Finding> {
        let end = self.through_api(&self.fleet.events, "end the DaemonSets' pods", async |api| {
            for pod in api.pods(Pods::OnNode(node)).await?.iter().filter(|pod| daemon_set(pod).is_some()) {
                api.delete_pod(pod, None).await?;
            }
            Ok(())
        });
        end.await?;
        sleep(pause).await;
        Ok(())
    }

    /// After a control plane has restarted, its lease takes a while to pass on. Until then, no Service drops an evicted pod.
    pub(in crate::apply) async fn await_controllers(&self) -> Result<(), Finding> {
        let renewal = async || {
            let lease = Kind::LEASES.in_system("kube-controller-manager");
            let lease = self
                .through_api(&self.fleet.events, "read the controllers' lease", async |api| {
                    api.object(lease).await
                })
                .await?;
            Ok::<_, Finding>(lease.map(|lease| lease["spec"]["renewTime"].clone()))
        };
        let Some(first) = renewal().await? else { return Ok(()) };
        let look = async || match renewal().await {
            Ok(now) if now.as_ref() == Some(&first) => Progress::Pending("none holds the lease".to_owned()),
            Ok(_) => Progress::Done(()),
            Err(finding) => Progress::Failed(finding),
        };
        let lease = Duration::from_secs(self.state()?.tuning.leader_lease().duration.into());
        Box::pin(
            keelson_core::Wait::new("a controller manager", &self.fleet.pace, &self.fleet.events)
                .floor(lease * 3)
                .until(&look),
        )
        .await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(name: &str, kind: &str, owner: &str, node: &str, is_ready: bool) -> Pod {
        let owners =
            json!([{"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": owner, "controller": true}]);
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "message": "no image"});
        let metadata = json!({"namespace": "a", "name": name, "ownerReferences": owners});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"nodeName": node, "containers": []}, "status": {"conditions": [ready]}})).unwrap()
    }

    #[test]
    fn only_what_worked_before_has_to_work_afterwards() {
        let broken = pod("broken", "ReplicaSet", "old", "n1", false);
        let before = [
            pod("web-1", "ReplicaSet", "web", "n1", true),
            pod("logs-1", "DaemonSet", "logs", "n1", true),
            broken.clone(),
        ];
        let expected = Expected::of(&before, "n1");
        assert!(expected.unmet(&before, "n1").is_empty());

        let after = [
            pod("web-2", "ReplicaSet", "web", "n2", false),
            pod("logs-2", "DaemonSet", "logs", "n2", true),
            broken,
        ];
        assert_eq!(
            expected.unmet(&after, "n1"),
            ["a/logs: the DaemonSet has no pod here", "a/web-2: no image"]
        );
    }
}
