//! What only the API can tell: its servers, the Nodes and the addons.

use keelson_core::{Code, Finding};
use keelson_plan::Component;
use serde_json::Value;

use super::components::listed_machines;
use super::{Look, PATIENCE, count, in_time};
use crate::api::{self, Api, condition, text};
use crate::{Machine, Site, diagnose, each};

/// The API servers, the Nodes and the addons.
pub(super) async fn through_the_api(site: &Site) -> (Look, Look, Look) {
    let behind = async {
        match tokio::time::timeout(PATIENCE, site.ready_api()).await {
            Ok(Ok(api)) => tokio::join!(
                in_time("the Node list", nodes(site, api)),
                in_time("the addons' pods", addons(site, api))
            ),
            _ => Default::default(),
        }
    };
    let (servers, (nodes, addons)) = tokio::join!(in_time("the API servers", servers(site)), behind);
    (servers, nodes, addons)
}

async fn servers(site: &Site) -> Look {
    let mut asking = Vec::new();
    for machine in listed_machines(site) {
        asking.extend(
            site.api_on(machine.name()).map(|api| async move { (machine.name(), api.ready().await) }),
        );
    }
    let total = asking.len();
    let unready: Vec<_> = each(asking)
        .await
        .into_iter()
        .filter_map(|(name, ready)| Some((name, ready.err()?.reason)))
        .collect();
    if unready.len() == total {
        let reason = unready.first().map_or("no control-plane host answered", |(_, reason)| reason);
        return Look::failed(diagnose::why_no_api(site, reason).await);
    }
    let finding = |(name, reason): (&str, String)| {
        Finding::error(Code::ApiNotReady, "this API server is not ready, though another is")
            .host(name)
            .component(Component::ApiServer.as_str())
            .evidence(reason)
            .remedy("See `docker logs keelson-kube-apiserver` on the host.")
    };
    Look::new(format!("{} ready", count(total, "server")), unready.into_iter().map(finding))
}

async fn nodes(site: &Site, api: &Api) -> Look {
    let registered = match api.list("/api/v1/nodes").await {
        Ok(registered) => registered,
        Err(error) => return Look::failed(error.finding("list the Nodes")),
    };
    let mut looks = Vec::new();
    for machine in listed_machines(site) {
        looks.push(node(machine, registered.iter().find(|node| node["metadata"]["name"] == machine.name())));
    }
    Look::new(
        format!("{} Ready, under no pressure", count(looks.len(), "node")),
        each(looks).await.into_iter().flatten(),
    )
}

async fn node(machine: &Machine, node: Option<&Value>) -> Option<Finding> {
    let finding = match node.map(|node| (node, diagnose::node_trouble(node))) {
        Some((_, Some(trouble))) => return Some(trouble),
        Some((node, None)) if api::is_ready(node) => return None,
        Some((node, None)) => Finding::error(Code::NodeNotReady, "this node is not Ready")
            .evidence(condition(node, "Ready").map_or("it has no status", |ready| text(&ready["message"])))
            .remedy("Mend what the kubelet names. `docker logs keelson-kubelet` on the host has more."),
        None => Finding::error(
            Code::KubeletCannotRegister,
            "the kubelet runs, and its Node is not registered",
        )
        .evidence(format!("the API has no Node {}", machine.name()))
        .remedy(
            "Mend what the kubelet names. If the Node was deleted, `docker restart keelson-kubelet` there.",
        ),
    };
    Some(diagnose::with_log(finding.host(machine.name()), machine, Component::Kubelet).await)
}

async fn addons(site: &Site, api: &Api) -> Look {
    match keelson_addons::troubles(&api.client, crate::selinux::enforcing(site)).await {
        Ok(findings) => Look::new("applied, and their pods run", findings),
        Err(finding) => Look::failed(finding),
    }
}
