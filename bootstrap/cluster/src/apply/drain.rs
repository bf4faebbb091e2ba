//! Moves a node's pods away by eviction, which keeps to their disruption budgets.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use keelson_core::{Code, Finding, Progress, units};
use keelson_spec::Drain;
use kube::ResourceExt;
use tokio::time::Instant;

use super::Run;
use crate::each;
use crate::hosts::{Api, ApiError, Platform, Pods};
use crate::pods::{self, controller};

impl<H: Platform> Run<'_, H> {
    pub(super) async fn drain(&self, node: &str) -> Result<(), Finding> {
        self.drain_with(node, &self.fleet.cluster.upgrade.drain_options, must_move).await
    }

    /// For a node whose runtime changes. Every pod there restarts, so one that nothing would make again does so in place.
    pub(super) async fn drain_for_handover(&self, node: &str) -> Result<(), Finding> {
        let options = Drain { delete_local_data: true, ..self.wanted()?.upgrade.drain_options.clone() };
        self.drain_with(node, &options, |pod| must_move(pod) && controller(pod).is_some()).await
    }

    async fn drain_with(&self, node: &str, options: &Drain, moves: fn(&Pod) -> bool) -> Result<(), Finding> {
        self.cordon(node).await?;
        let (started, first_seen) = (Instant::now(), OnceCell::new());
        let look = async || {
            let evicted = match self.fleet.ready_api().await {
                Ok(api) => evict_all(api, node, options, moves, &first_seen).await,
                Err(why) => return Progress::Pending(why.reason),
            };
            match evicted {
                Ok(Left::None) => Progress::Done(()),
                Ok(Left::Protected(pods)) => Progress::Failed(
                    Finding::error(Code::DrainRefused, "draining this node would lose pods or their data")
                        .evidence(pods.join("\n"))
                        .remedy("Move those pods, or allow it with `force` or `delete_local_data` in `upgrade_strategy.node_drain_input`. For `keelson node`, `--force` and `--delete-emptydir-data` do the same."),
                ),
                Ok(Left::Leaving(pods)) if started.elapsed() > options.timeout => Progress::Failed(
                    Finding::error(Code::DrainBlocked, format!("pods are still on this node after {}", units::duration(options.timeout)))
                        .evidence(pods.join("\n"))
                        .remedy("Make room for them elsewhere, loosen their disruption budget, or raise `node_drain_input.timeout`."),
                ),
                Ok(Left::Leaving(pods)) => Progress::Working(format!("{} pods are left", pods.len())),
                Err(error) => Progress::Pending(error.text),
            }
        };
        let drained = self.wait(node, "the node to drain").until(&look).await;
        if drained.is_err() {
            self.uncordon(node).await?;
        }
        drained.map_err(|finding| finding.host(node))
    }

    pub(super) async fn restart_dns(&self) -> Result<(), Finding> {
        let restart = self.through_api(&self.fleet.events, "restart the cluster's DNS", async |api| {
            for pod in api.pods(Pods::OfDns).await? {
                api.delete_pod(&pod, None).await?;
            }
            Ok(())
        });
        restart.await
    }
}

enum Left {
    None,
    /// Each pod, and why it is still there.
    Leaving(Vec<String>),
    Protected(Vec<String>),
}

async fn evict_all(
    api: &impl Api,
    node: &str,
    options: &Drain,
    moves: fn(&Pod) -> bool,
    first_seen: &OnceCell<BTreeSet<Option<String>>>,
) -> Result<Left, ApiError> {
    let mut pods = api.pods(Pods::OnNode(node)).await?;
    // A pod that tolerates the cordon may be made here again, and evicting that one too would never end.
    let uids = first_seen.get_or_init(|| pods.iter().map(Pod::uid).collect());
    pods.retain(|pod| moves(pod) && uids.contains(&pod.uid()));
    let protected =
        pods.iter().filter_map(|pod| Some(format!("{}: {}", pods::name(pod), protection(pod, options)?)));
    let protected: Vec<_> = protected.collect();
    if !protected.is_empty() {
        return Ok(Left::Protected(protected));
    }
    let left =
        each(pods.iter().map(async |pod| format!("{}: {}", pods::name(pod), evict(api, pod, options).await)))
            .await;
    Ok(if left.is_empty() { Left::None } else { Left::Leaving(left) })
}

/// Gives why the pod is still there.
async fn evict(api: &impl Api, pod: &Pod, options: &Drain) -> String {
    if pod.metadata.deletion_timestamp.is_none()
        && let Err(error) = api.evict(pod, options.grace_period).await
    {
        return error.text;
    }
    match pod.finalizers() {
        [] => "terminating".to_owned(),
        finalizers => format!("terminating, with finalizers {}", finalizers.join(", ")),
    }
}

/// A DaemonSet's pod and a static one would come straight back, and a finished one has nothing to lose.
fn must_move(pod: &Pod) -> bool {
    !matches!(controller(pod), Some("DaemonSet" | "Node")) && !pods::has_finished(pod)
}

fn protection(pod: &Pod, options: &Drain) -> Option<&'static str> {
    let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    if pod.metadata.deletion_timestamp.is_some() {
        None
    } else if controller(pod).is_none() && !options.force {
        Some("no controller would make it again")
    } else if volumes.any(|volume| volume.empty_dir.is_some()) && !options.delete_local_data {
        Some("it has data in an emptyDir")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn pods_that_would_be_lost_stay_unless_the_file_allows_it() {
        let careful =
            Drain { force: false, delete_local_data: false, grace_period: None, timeout: Default::default() };
        let bold = Drain { force: true, delete_local_data: true, ..careful.clone() };
        let pod = |value: Value| serde_json::from_value::<Pod>(value).unwrap();
        let owned_by = |kind| json!({"metadata": {"ownerReferences": [{"kind": kind, "controller": true}]}});
        let mut with_data = owned_by("ReplicaSet");
        with_data["spec"] = json!({"volumes": [{"emptyDir": {}}]});
        for pod in [json!({}), with_data].map(pod) {
            assert!(
                must_move(&pod) && protection(&pod, &careful).is_some() && protection(&pod, &bold).is_none()
            );
        }
        assert_eq!(protection(&pod(owned_by("ReplicaSet")), &careful), None);
        assert!(
            !must_move(&pod(owned_by("DaemonSet")))
                && !must_move(&pod(json!({"status": {"phase": "Succeeded"}})))
        );
    }
}
