//! The steps by which a part of a node passes between RKE and keelson. RKE's containers are parked, and never changed.

mod control_plane;
mod etcd;
mod network;
mod node;
mod objects;
mod workloads;

use keelson_core::{Code, Failure, Finding, Progress};
use keelson_plan::goals::rke_stopped;
use keelson_plan::state::{NodePart, rke_container};
use keelson_plan::{AdoptionStep, Component};

use super::Run;
use crate::fleet::RKE_LABEL;
use crate::health::components::SETTLING;
use crate::health::log::{self, LOG_LINES};
use crate::hosts::{ContainerStatus, Host, Hosts, Platform};
use crate::{Machine, adopt};

impl<H: Platform> Run<'_, H> {
    pub(super) async fn adoption_step(&self, step: &AdoptionStep) -> Result<(), Failure> {
        let machine = |node: &str| self.fleet.machine(node);
        match step {
            AdoptionStep::TakeOver { node, part } => match part {
                NodePart::Etcd => Box::pin(self.take_etcd(machine(node)?)).await?,
                NodePart::ControlPlane => Box::pin(self.take_control_plane(machine(node)?)).await?,
                NodePart::Pods => Box::pin(self.take_node(machine(node)?)).await?,
            },
            AdoptionStep::GiveBack { node, part } => {
                let machine = machine(node)?;
                for name in part.rke_containers(&machine.node) {
                    parked(machine, name).await?;
                }
                match part {
                    NodePart::Etcd => Box::pin(self.give_etcd_back(machine)).await?,
                    NodePart::ControlPlane => Box::pin(self.give_control_plane_back(machine)).await?,
                    NodePart::Pods => Box::pin(self.give_node_back(machine)).await?,
                }
            }
            AdoptionStep::DeleteOwnObjects => Box::pin(self.delete_own_objects()).await?,
            AdoptionStep::DeleteRkeObjects => Box::pin(self.delete_rke_objects()).await?,
            AdoptionStep::RemoveOwnFiles { node } => remove_own_files(machine(node)?).await?,
            AdoptionStep::RemoveRke { node } => Box::pin(self.remove_rke(machine(node)?)).await?,
        }
        Ok(())
    }

    /// Those that the node is to run, one after the other.
    async fn start_own(&self, machine: &Machine<H>, components: &[Component]) -> Result<(), Failure> {
        for component in components.iter().filter(|it| self.container(machine.name(), **it).is_ok()) {
            Box::pin(self.start(machine.name(), *component)).await?;
        }
        Ok(())
    }

    /// Starts a parked container, and waits until it `works`.
    async fn unpark(
        &self,
        machine: &Machine<H>,
        name: &str,
        works: impl AsyncFn() -> Progress<()>,
    ) -> Result<(), Finding> {
        machine.unpark(name).await?;
        let look = async || match machine.host.inspect(name).await {
            Ok(Some(status)) if status.running => works().await,
            Ok(_) => Progress::Pending("it has exited".to_owned()),
            Err(finding) => Progress::Failed(finding),
        };
        let Err(stall) =
            Box::pin(self.wait(machine.name(), format!("RKE's {name}")).container(name).until(&look)).await
        else {
            return Ok(());
        };
        let errors = log::last_errors(&machine.host.log_tail(name, LOG_LINES).await, 3);
        let finding = Finding {
            message: format!("RKE's {name} has not come back"),
            ..rke_stopped(machine.name(), name)
        };
        Err(if stall.code == Code::Stalled {
            finding.evidence([vec![stall.evidence], errors].concat().join("\n"))
        } else {
            stall
        })
    }

    /// For a container that shows only by staying up that it works.
    async fn unpark_quiet(&self, machine: &Machine<H>, name: &str) -> Result<(), Finding> {
        let has_settled = async || {
            let status = machine.host.inspect(name).await.ok().flatten().unwrap_or_default();
            let uptime = crate::health::components::uptime(self.fleet, machine, &status);
            if uptime.is_none_or(|span| span >= SETTLING) {
                Progress::Done(())
            } else {
                Progress::Pending("it has just started".to_owned())
            }
        };
        self.unpark(machine, name, has_settled).await
    }

    /// Its snapshots stay, and so do the user's own files beside its keys.
    async fn remove_rke(&self, machine: &Machine<H>) -> Result<(), Finding> {
        let cluster = &self.fleet.cluster;
        for container in machine.host.containers().await? {
            if container.labels.contains_key(RKE_LABEL) || container.name == rke_container::SNAPSHOTS {
                machine.host.delete(&container.name).await?;
            }
        }
        let directory = adopt::key_directory(cluster);
        let has_own_encryption = cluster.api_server.extras.args.contains_key("encryption-provider-config");
        for file in machine.host.list(&directory).await? {
            let is_rkes = ["kube-", "kubecfg-"].iter().any(|start| file.name.starts_with(start));
            if is_rkes || (file.name == adopt::ENCRYPTION_FILE && !has_own_encryption) {
                machine.host.remove(&format!("{directory}/{}", file.name)).await?;
            }
        }
        // RKE stages its certificates here.
        machine.host.remove(&format!("{}/etc/kubernetes/.tmp", cluster.prefix_path)).await?;
        network::remove_parked_conflists(machine).await
    }
}

async fn parked<H: Hosts>(machine: &Machine<H>, name: &str) -> Result<ContainerStatus, Finding> {
    machine.host.inspect(name).await?.ok_or_else(|| adopt::way_back_gone(machine.name(), name))
}

async fn is_started<H: Hosts>(machine: &Machine<H>, name: &str) -> Result<bool, Finding> {
    Ok(machine.host.inspect(name).await?.is_some_and(|it| it.is_started()))
}

/// Each before those that it stands on.
async fn remove_own<H: Hosts>(machine: &Machine<H>, components: &[Component]) -> Result<(), Finding> {
    for component in components.iter().rev() {
        machine.remove_container(*component).await?;
        machine.tidy(*component, None).await?;
    }
    Ok(())
}

async fn remove_own_files<H: Hosts>(machine: &Machine<H>) -> Result<(), Finding> {
    for name in ["agent", "components", "containerd", "images", "runtime"] {
        machine.host.remove(&machine.path(name)).await?;
    }
    Ok(())
}
