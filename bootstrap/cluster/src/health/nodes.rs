//! Whether a Node is Ready and can take pods.

use std::cell::Cell;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, NodeCondition};
use keelson_core::{Code, Finding, Progress, Wait};
use keelson_plan::Component;
use kube::ResourceExt;
use tokio::time::Instant;

use super::components::{crash, with_log};
use crate::hosts::{Api, Hosts};
use crate::{Fleet, Machine};

const INSPECT_EVERY: Duration = Duration::from_secs(2);

fn condition<'a>(node: &'a Node, kind: &str) -> Option<&'a NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

pub fn is_ready(node: &Node) -> bool {
    condition(node, "Ready").is_some_and(|ready| ready.status == "True")
}

/// What is wrong with the Node of a host whose kubelet runs.
pub fn judge(name: &str, node: Option<&Node>) -> Option<Finding> {
    let finding = match node {
        Some(node) if is_ready(node) || trouble(node).is_some() => return trouble(node),
        Some(node) => Finding::error(Code::NodeNotReady, "this node is not Ready")
            .evidence(
                condition(node, "Ready")
                    .and_then(|ready| ready.message.as_deref())
                    .unwrap_or("it has no status yet"),
            )
            .remedy("Mend what the kubelet names. `docker logs keelson-kubelet` on the host has more."),
        None => {
            Finding::error(Code::KubeletCannotRegister, "the kubelet runs, and its Node is not registered")
                .evidence(format!("the API has no Node {name}"))
                .remedy("If the Node was deleted, run `keelson up`. Otherwise mend what the kubelet names.")
        }
    };
    Some(finding.host(name))
}

/// What a Node says of itself that keeps pods off it.
fn trouble(node: &Node) -> Option<Finding> {
    let pressure = |kind| {
        let raised = condition(node, kind).filter(|it| it.status == "True")?;
        Some(format!("{kind}: {}", raised.message.as_deref().unwrap_or_default()))
    };
    let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let finding = if let Some(evidence) = pressure("DiskPressure") {
        Finding::error(Code::NodeDiskPressure, "this node is short of disk, so it takes no pods and evicts its own")
            .evidence(evidence)
            .remedy("Free space under /var/lib/kubelet and /var/lib/keelson. The condition clears five minutes later.")
    } else if let Some(evidence) = pressure("MemoryPressure").or_else(|| pressure("PIDPressure")) {
        Finding::error(Code::NodePressure, "this node is short of memory or process ids")
            .evidence(evidence)
            .remedy("Lighten its load.")
    } else if is_ready(node) && !addresses.any(|it| it.type_ == "InternalIP") {
        Finding::error(Code::NodeHasNoAddress, "this node registered with no address, so logs and exec cannot reach it")
            .evidence("its status lists no InternalIP")
            .remedy("Check the kubelet's `node-ip` and `cloud-provider`: with `external`, a cloud controller must give the address.")
    } else {
        return None;
    };
    Some(finding.host(node.name_any()).component(Component::Kubelet.as_str()))
}

async fn fetch<H: Hosts>(fleet: &Fleet<H>, name: &str) -> Result<Option<Node>, String> {
    fleet.ready_api().await.map_err(|why| why.reason)?.node(name).await.map_err(|error| error.text)
}

/// Ready and under no pressure, which a replacement could neither cause nor cure.
pub async fn is_well<H: Hosts>(fleet: &Fleet<H>, name: &str) -> bool {
    fetch(fleet, name).await.is_ok_and(|node| judge(name, node.as_ref()).is_none())
}

pub async fn await_ready<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>) -> Result<(), Finding> {
    let inspected = Cell::new(Instant::now());
    let look = async || {
        let state = match fetch(fleet, machine.name()).await.map(|node| judge(machine.name(), node.as_ref()))
        {
            Ok(None) => return Progress::Done(()),
            Ok(Some(finding)) if matches!(finding.code, Code::NodeNotReady | Code::KubeletCannotRegister) => {
                finding.evidence
            }
            Ok(Some(trouble)) => return Progress::Failed(trouble),
            Err(reason) => reason,
        };
        if inspected.get().elapsed() > INSPECT_EVERY {
            inspected.set(Instant::now());
            for component in Component::NODE {
                if let Ok(Some(crash)) | Err(crash) =
                    Box::pin(crash(fleet, machine, component, i64::MAX)).await
                {
                    return Progress::Failed(crash);
                }
            }
        }
        Progress::Pending(state)
    };
    // The controller manager starts its controllers, some eighty writes, before it gives out pod ranges.
    let wait = Wait::new("the node to be Ready", &fleet.pace, &fleet.events.on(machine.name())).objects(80);
    match wait.until(&look).await {
        Err(finding) if finding.component.is_none() => {
            Err(with_log(finding, machine, Component::Kubelet).await)
        }
        outcome => outcome,
    }
}
