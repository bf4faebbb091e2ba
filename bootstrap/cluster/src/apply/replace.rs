//! Replaces what works, keeping the way back open until the successors are seen to work too.

use keelson_core::{Code, Failure, Finding};
use keelson_plan::{Component, Container, peer_url, quorum};

use super::Run;
use super::health::Before;
use crate::containers::previous_name;
use crate::{Machine, verify};

impl Run<'_> {
    pub(super) async fn replace(
        &self,
        node: &str,
        components: &[Component],
        drain: bool,
    ) -> Result<(), Failure> {
        let machine = self.site.machine(node)?;
        if components.contains(&Component::Etcd) {
            // The plan's view is old by now.
            let members = self.members(node).await?;
            let url = self.wanted.nodes.get(node).map(|wanted| peer_url(wanted.address)).unwrap_or_default();
            quorum::may_restart(&members, &url).map_err(|risk| risk.host(node))?;
        }
        let was_ready = components.iter().any(|it| Component::NODE.contains(it))
            && verify::is_node_ready(self.site, node).await;
        if drain {
            self.drain(node).await?;
        }
        let swapped = async {
            for component in components {
                self.swap(machine, *component).await?;
            }
            if was_ready {
                verify::node_ready(self.site, machine).await?;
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

    async fn swap(&self, machine: &Machine, component: Component) -> Result<(), Finding> {
        let container = self.container(machine.name(), component)?;

        // After a run that was cut off, the one already set aside is the one that worked.
        if machine.life(&previous_name(component)).await?.is_none() {
            machine.set_aside(component).await?;
        }
        let before = self.ensure(machine, container).await?;
        self.await_health(machine, container, &before).await
    }

    pub(super) async fn roll_back(&self, machine: &Machine, components: &[Component]) -> Finding {
        let mut restored = Vec::new();
        let mut put_back = async || {
            for component in components {
                if machine.life(&previous_name(*component)).await?.is_some() {
                    machine.put_back(*component).await?;
                    restored.push(*component);
                }
            }
            for component in &restored {
                // It listens where its own flags say, not where the failed ones did.
                let command = machine.life(&component.container_name()).await?.unwrap_or_default().command;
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
        let machine = self.site.machine(node)?;
        for component in components {
            machine.remove_container(&component.container_name()).await?;
            machine.tidy(*component, None).await?;
            if *component == Component::Etcd {
                self.check_not_a_member(node).await?;
                machine.probe.remove(&machine.path("etcd/member")).await?;
            }
        }
        Ok(())
    }

    async fn check_not_a_member(&self, node: &str) -> Result<(), Finding> {
        let url = self.wanted.nodes.get(node).map(|wanted| peer_url(wanted.address));
        if self.members(node).await?.iter().any(|member| Some(&member.peer_url) == url.as_ref()) {
            let finding =
                Finding::error(Code::Internal, "this host is still an etcd member, so its data stays");
            return Err(finding.host(node).remedy("Run the command again."));
        }
        Ok(())
    }
}
