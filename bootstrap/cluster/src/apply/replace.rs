//! Replaces what works, keeping the way back open until the successors are seen to work too.

use futures::future::{select_ok, try_join_all};
use keelson_core::{Code, Failure, Finding, Progress};
use keelson_plan::{Component, Container, peer_url, quorum};
use keelson_spec::Role;

use super::Run;
use super::start::Before;
use crate::Machine;
use crate::health::components::{Patience, SETTLING, stays_up};
use crate::health::{nodes, waiting};
use crate::hosts::{Api, Host, Platform};

impl<H: Platform> Run<'_, H> {
    pub(super) async fn replace(
        &self,
        node: &str,
        components: &[Component],
        drain: bool,
    ) -> Result<(), Failure> {
        let machine = self.fleet.machine(node)?;
        if components.contains(&Component::Etcd) {
            // The plan's view is old by now.
            let members = self.members(node).await?;
            let url =
                self.wanted()?.nodes.get(node).map(|wanted| peer_url(wanted.address)).unwrap_or_default();
            quorum::may_restart(&members, &url).map_err(|risk| risk.host(node))?;
        }
        if components.contains(&Component::ApiServer) {
            self.check_another_api_server(node).await?;
        }
        let was_ready = components.iter().any(|it| Component::NODE.contains(it))
            && nodes::is_well(self.fleet, node).await;
        if drain {
            self.drain(node).await?;
        }
        let swapped = async {
            for component in components {
                self.swap(machine, *component).await?;
            }
            self.await_settled(machine, components).await?;
            if was_ready {
                nodes::await_ready(self.fleet, machine).await?;
            }
            Ok(())
        };
        let outcome = match swapped.await {
            Ok(()) => Ok(()),
            Err(cause) => Err(vec![cause, self.roll_back(machine, components).await].into()),
        };
        if outcome.is_ok() {
            for component in components {
                machine.tidy(*component, Some(&self.container(node, *component)?.hash())).await?;
            }
        }
        let uncordoned = if drain { self.uncordon(node).await } else { Ok(()) };
        outcome.and(uncordoned.map_err(Failure::from))
    }

    /// What was replaced is kept until its successor has also stayed up for a while.
    pub(super) async fn await_settled(
        &self,
        machine: &Machine<H>,
        components: &[Component],
    ) -> Result<(), Finding> {
        let settled = components.iter().map(|component| {
            let started = self.starts.borrow().get(&(machine.name().to_owned(), *component)).copied();
            // A kubelet renews its lease before it has begun its own work.
            let started = started.filter(|_| *component != Component::Kubelet);
            let watch_for = started.map_or(SETTLING, |started| SETTLING.saturating_sub(started.elapsed()));
            Box::pin(stays_up(self.fleet, machine, *component, Patience { restarts: 0, watch_for }))
        });
        try_join_all(settled).await.map(drop)
    }

    /// Refuses to stop an API server that works while no other does. The file's only one has to pause.
    pub(super) async fn check_another_api_server(&self, node: &str) -> Result<(), Finding> {
        let others = || self.fleet.cluster.nodes_with(Role::ControlPlane).filter(|other| other.name != node);
        let Some(own) = self.fleet.api_on(node).filter(|_| others().next().is_some()) else { return Ok(()) };
        let servers: Vec<_> = others().filter_map(|other| self.fleet.api_on(&other.name)).collect();
        let look = async || {
            let why = match servers.is_empty() {
                true => None,
                false => match select_ok(servers.iter().map(|api| Box::pin(api.ready()))).await {
                    Ok(_) => return Progress::Done(true),
                    Err(why) => Some(why),
                },
            };
            // A member of etcd that has just restarted makes them all unready for a moment.
            let is_stopped = match self.fleet.machines.get(node) {
                Some(machine) => machine.runs(Component::ApiServer).await == Ok(false),
                None => false,
            };
            match why {
                _ if is_stopped => Progress::Done(true),
                Some(why) => waiting::api_unready(why),
                None => Progress::Done(own.ready().await.is_err()),
            }
        };
        let evidence = match self.wait(node, "another API server").until(&look).await {
            Ok(true) => return Ok(()),
            Ok(false) => "no other control plane of the file answered".to_owned(),
            Err(stall) => stall.evidence,
        };
        Err(Finding::error(Code::ApiAtRisk, "stopping this API server would leave none that works")
            .host(node)
            .evidence(evidence)
            .remedy(
                "Bring the other control planes back, or take them out of the file. Then run `keelson up`.",
            ))
    }

    async fn swap(&self, machine: &Machine<H>, component: Component) -> Result<(), Finding> {
        let container = self.container(machine.name(), component)?;

        // After a run that was cut off, the one already set aside is the one that worked.
        if machine.previous(component).await?.is_none() {
            machine.set_aside(component).await?;
        }
        let before = self.ensure(machine, container).await?;
        self.await_health(machine, container, &before).await
    }

    pub(super) async fn roll_back(&self, machine: &Machine<H>, components: &[Component]) -> Finding {
        let mut restored = Vec::new();
        let mut put_back = async || {
            // All stop before any starts, so that no client is ever newer than its API server.
            for component in components.iter().rev() {
                if machine.previous(*component).await?.is_some() {
                    machine.put_back(*component).await?;
                    restored.insert(0, *component);
                } else if machine.status(*component).await?.is_some_and(|it| !it.running) {
                    // It was stopped, and the step failed before it was set aside.
                    restored.insert(0, *component);
                }
            }
            for component in &restored {
                machine.resume(*component).await?;
            }
            for component in &restored {
                // It listens where its own flags say, not where the failed ones did.
                let command = machine.status(*component).await?.unwrap_or_default().arguments;
                let previous = Container { command, ..self.container(machine.name(), *component)?.clone() };
                self.await_health(machine, &previous, &Before::default()).await?;
            }
            Ok::<_, Finding>(())
        };
        match put_back().await {
            Ok(()) => Finding::warning(
                Code::RolledBack,
                "this host runs what it ran before, and the roll stopped here",
            )
            .evidence(if restored.is_empty() {
                "nothing had been stopped".into()
            } else {
                format!("put back: {}", Vec::from_iter(restored.iter().map(|it| it.as_str())).join(", "))
            })
            .remedy("Mend the cause above, and run `keelson up` again."),
            Err(cause) => {
                Finding::error(Code::RollbackFailed, "the previous containers did not come back either")
                    .evidence(format!("{}\n{}", cause.message, cause.evidence))
                    .remedy("The other hosts were not touched. Run `keelson doctor`.")
            }
        }
        .host(machine.name())
    }

    pub(super) async fn stop(&self, node: &str, components: &[Component]) -> Result<(), Finding> {
        let machine = self.fleet.machine(node)?;
        if components.contains(&Component::ApiServer) {
            self.check_another_api_server(node).await?;
        }
        if components.contains(&Component::Etcd) {
            self.check_not_a_member(node).await?;
        }
        for component in components {
            machine.remove_container(*component).await?;
            machine.tidy(*component, None).await?;
            if *component == Component::Etcd {
                machine.host.remove(&machine.path("etcd/member")).await?;
            }
        }
        Ok(())
    }

    async fn check_not_a_member(&self, node: &str) -> Result<(), Finding> {
        let url = self.wanted()?.nodes.get(node).map(|wanted| peer_url(wanted.address));
        if self.members(node).await?.iter().any(|member| Some(&member.peer_url) == url.as_ref()) {
            let finding =
                Finding::error(Code::Internal, "this host is still an etcd member, so its data stays");
            return Err(finding.host(node).remedy("Run the command again."));
        }
        Ok(())
    }
}
