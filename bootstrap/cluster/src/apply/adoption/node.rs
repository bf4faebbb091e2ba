//! The kubelet, kube-proxy, the pod network and the pods. The Node object stays, with its pod range.

use std::time::Duration;

use keelson_core::node::{Handover, KUBELET_DIR, RUN_DIR};
use keelson_core::{Failure, Finding, Progress};
use keelson_plan::Component;
use keelson_plan::state::{NodePart, rke_container};

use super::{is_started, remove_own};
use crate::apply::Run;
use crate::health::{network, nodes, starting};
use crate::hosts::{Api, Host, Hosts, Platform};
use crate::{Machine, each};

/// On the containers that cri-dockerd makes for pods.
const POD_LABEL: &str = "io.kubernetes.docker.type";
/// For those that a drain does not move.
const POD_STOP_SECONDS: i32 = 30;
const STOP_SECONDS: i32 = 5;
/// Until the other nodes have stopped sending traffic to a pod that was told to end.
const ENDPOINTS_FOLLOW: Duration = Duration::from_secs(2);

impl<H: Platform> Run<'_, H> {
    pub(super) async fn take_node(&self, machine: &Machine<H>) -> Result<(), Failure> {
        let node = machine.name();
        let expected = self.expect_pods(node, false).await?;
        let mut is_rkes = machine.status(Component::Kubelet).await?.is_none();
        for name in NodePart::Pods.rke_containers(&machine.node) {
            is_rkes |= is_started(machine, name).await?;
        }
        if is_rkes {
            self.start_own(machine, &[Component::Containerd]).await?;
            self.copy_images(machine).await?;
            self.empty_node(machine, is_started(machine, rke_container::KUBELET).await?).await?;
            self.set_flannel_aside(node).await?;
            remove_own(machine, &[Component::Agent, Component::Kubelet, Component::Proxy]).await?;
            machine.park(rke_container::KUBELET, STOP_SECONDS).await?;
            self.end_daemon_pods(node, ENDPOINTS_FOLLOW).await?;
            remove_pods_in_docker(machine).await?;
            park_all(machine).await?;
            let (kubelet_root, replaces_network) =
                (rkes_kubelet_root(machine).await?, self.fleet.cluster.network.built_in.is_some());
            machine
                .host
                .hand_over(&machine.data_dir, &Handover::FromRke { kubelet_root, replaces_network })
                .await?;
        }
        self.announce_tunnel(node).await?;
        self.start_own(machine, &Component::NODE).await?;
        self.await_settled(machine, &Component::NODE).await?;
        nodes::await_ready(self.fleet, machine).await?;
        self.prove_network(machine, false).await?;
        self.uncordon(node).await?;
        self.await_pods(node, &expected).await?;
        Ok(self.prove_network(machine, self.fleet.cluster.dns.built_in).await?)
    }

    pub(super) async fn give_node_back(&self, machine: &Machine<H>) -> Result<(), Finding> {
        let node = machine.name();
        let expected = self.expect_pods(node, true).await?;
        let has_own_kubelet = machine.status(Component::Kubelet).await?.is_some();
        // Otherwise the takeover had not got so far, or this has got past it, and the pods here are RKE's.
        let is_keelsons = has_own_kubelet || !is_started(machine, rke_container::KUBELET).await?;
        if is_keelsons {
            self.empty_node(machine, has_own_kubelet).await?;
            remove_own(machine, &[Component::Kubelet]).await?;
            self.end_daemon_pods(node, ENDPOINTS_FOLLOW).await?;
        }
        remove_own(machine, &Component::NODE).await?;
        let mut old_lease = None;
        if is_keelsons {
            park_all(machine).await?;
            if machine.host.exists(&machine.path("runtime")).await? {
                machine
                    .host
                    .hand_over(
                        &machine.data_dir,
                        &Handover::ToRke { kubelet_root: rkes_kubelet_root(machine).await? },
                    )
                    .await?;
            }
            old_lease = starting::lease(self.fleet, node).await.ok().flatten();
        }
        for path in [machine.path("runtime"), machine.path("containerd"), RUN_DIR.to_owned()] {
            machine.host.remove(&path).await?;
        }
        self.let_flannel_back(node).await?;
        for name in NodePart::Pods.rke_containers(&machine.node) {
            machine.unpark(name).await?;
        }
        let has_reported = async || match starting::lease(self.fleet, node).await {
            Ok(lease) if lease != old_lease && nodes::is_well(self.fleet, node).await => Progress::Done(()),
            Ok(_) => Progress::Pending("its Node is not Ready".to_owned()),
            Err(why) => Progress::Pending(why),
        };
        self.unpark(machine, rke_container::KUBELET, has_reported).await?;
        self.unpark_quiet(machine, rke_container::PROXY).await?;
        self.await_pods(node, &expected.network_alone()).await?;
        self.uncordon(node).await?;
        self.await_pods(node, &expected).await
    }

    /// A kubelet that does not work ends no pods, so a drain would never end.
    async fn empty_node(&self, machine: &Machine<H>, has_kubelet: bool) -> Result<(), Finding> {
        if has_kubelet
            && machine.runs(Component::Kubelet).await?
            && nodes::is_well(self.fleet, machine.name()).await
        {
            self.await_controllers().await?;
            self.drain_for_handover(machine.name()).await
        } else {
            self.cordon(machine.name()).await
        }
    }

    /// With every Ready node, whoever runs it.
    async fn prove_network(&self, machine: &Machine<H>, dns: bool) -> Result<(), Finding> {
        let all =
            self.through_api(&self.fleet.events, "list the Nodes", async |api| api.nodes().await).await?;
        let ready =
            all.iter().filter(|node| nodes::is_ready(node)).filter_map(|node| node.metadata.name.as_deref());
        let ready = ready.filter(|name| self.fleet.machines.contains_key(*name)).collect();
        Box::pin(network::await_working(self.fleet, machine, &ready, dns)).await
    }
}

async fn park_all<H: Hosts>(machine: &Machine<H>) -> Result<(), Finding> {
    for name in NodePart::Pods.rke_containers(&machine.node).iter().rev() {
        machine.park(name, STOP_SECONDS).await?;
    }
    Ok(())
}

async fn rkes_kubelet_root<H: Hosts>(machine: &Machine<H>) -> Result<String, Finding> {
    let kubelet = machine.host.inspect(rke_container::KUBELET).await?.unwrap_or_default();
    Ok(kubelet.flag("root-dir").unwrap_or(KUBELET_DIR).to_owned())
}

/// Sandboxes go last, since the other containers need their network while they stop.
async fn remove_pods_in_docker<H: Hosts>(machine: &Machine<H>) -> Result<(), Finding> {
    let listed = machine.host.containers().await?;
    let of_pods = listed.iter().filter(|it| it.name.starts_with("k8s_") && it.labels.contains_key(POD_LABEL));
    let (sandboxes, others): (Vec<_>, Vec<_>) = of_pods.partition(|it| it.name.starts_with("k8s_POD_"));
    for (containers, seconds) in [(others, POD_STOP_SECONDS), (sandboxes, 1)] {
        let remove = async |name: &str| {
            machine.host.stop(name, seconds).await?;
            machine.host.delete(name).await
        };
        each(containers.iter().map(|it| remove(&it.name))).await.into_iter().collect::<Result<(), _>>()?;
    }
    Ok(())
}
