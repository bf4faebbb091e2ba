//! Moves a node's pods away by eviction, which keeps to their disruption budgets.

use std::time::Instant;

use http::Method;
use keelson_core::{Code, Finding, Progress, units};
use keelson_spec::Drain;
use serde_json::{Value, json};

use super::Run;
use crate::api::{Api, ApiError, absent_as_none, items, text};
use crate::each;

impl Run<'_> {
    pub(super) async fn drain(&self, node: &str) -> Result<(), Finding> {
        let options = &self.wanted.upgrade.drain_options;
        self.cordon(node).await?;
        let started = Instant::now();
        let look = async || {
            let evicted = match self.site.ready_api().await {
                Ok(api) => evict_all(api, node, options).await,
                Err(reason) => return Progress::Pending(reason),
            };
            match evicted {
                Ok(Left::None) => Progress::Done(()),
                Ok(Left::Protected(pods)) => Progress::Failed(
                    Finding::error(Code::DrainRefused, "draining this node would lose pods or their data")
                        .evidence(pods.join("\n"))
                        .remedy("Move those pods, or allow it with `force` or `delete_local_data` in `upgrade_strategy.node_drain_input`."),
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
}

enum Left {
    None,
    /// Each pod, and why it is still there.
    Leaving(Vec<String>),
    Protected(Vec<String>),
}

async fn evict_all(api: &Api, node: &str, options: &Drain) -> Result<Left, ApiError> {
    let mut pods = api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")).await?;
    pods.retain(must_move);
    let name =
        |pod: &Value| format!("{}/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]));
    let protected =
        pods.iter().filter_map(|pod| Some(format!("{}: {}", name(pod), protection(pod, options)?)));
    let protected: Vec<_> = protected.collect();
    if !protected.is_empty() {
        return Ok(Left::Protected(protected));
    }
    let left =
        each(pods.iter().map(async |pod| format!("{}: {}", name(pod), evict(api, pod, options).await))).await;
    Ok(if left.is_empty() { Left::None } else { Left::Leaving(left) })
}

/// Gives why the pod is still there.
async fn evict(api: &Api, pod: &Value, options: &Drain) -> String {
    let metadata = &pod["metadata"];
    if metadata["deletionTimestamp"].is_null() {
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/eviction",
            text(&metadata["namespace"]),
            text(&metadata["name"])
        );
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": metadata["name"]},
            "deleteOptions": {"gracePeriodSeconds": options.grace_period.map(|period| period.as_secs())},
        });
        if let Err(error) = absent_as_none(api.send(Method::POST, &path, Some(&eviction)).await) {
            return error.text;
        }
    }
    match Vec::from_iter(items(&metadata["finalizers"]).map(text)).join(", ") {
        finalizers if finalizers.is_empty() => "terminating".to_owned(),
        finalizers => format!("terminating, with finalizers {finalizers}"),
    }
}

fn controller(pod: &Value) -> Option<&str> {
    items(&pod["metadata"]["ownerReferences"])
        .find(|owner| owner["controller"] == true)
        .map(|owner| text(&owner["kind"]))
}

/// A DaemonSet's pod and a static one would come straight back, and a finished one has nothing to lose.
fn must_move(pod: &Value) -> bool {
    !matches!(controller(pod), Some("DaemonSet" | "Node"))
        && !matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
}

fn protection(pod: &Value, options: &Drain) -> Option<&'static str> {
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        None
    } else if controller(pod).is_none() && !options.force {
        Some("no controller would make it again")
    } else if items(&pod["spec"]["volumes"]).any(|volume| volume["emptyDir"].is_object())
        && !options.delete_local_data
    {
        Some("it has data in an emptyDir")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_that_would_be_lost_stay_unless_the_file_allows_it() {
        let careful =
            Drain { force: false, delete_local_data: false, grace_period: None, timeout: Default::default() };
        let bold = Drain { force: true, delete_local_data: true, ..careful.clone() };
        let owned_by = |kind| json!({"metadata": {"ownerReferences": [{"kind": kind, "controller": true}]}});
        let mut with_data = owned_by("ReplicaSet");
        with_data["spec"] = json!({"volumes": [{"emptyDir": {}}]});
        for pod in [json!({}), with_data] {
            assert!(
                must_move(&pod) && protection(&pod, &careful).is_some() && protection(&pod, &bold).is_none()
            );
        }
        assert_eq!(protection(&owned_by("ReplicaSet"), &careful), None);
        assert!(!must_move(&owned_by("DaemonSet")) && !must_move(&json!({"status": {"phase": "Succeeded"}})));
    }
}
