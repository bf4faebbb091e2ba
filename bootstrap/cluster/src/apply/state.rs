//! Writes the cluster state to the hosts, and takes it off them.

use keelson_core::{Failure, Finding};
use keelson_plan::restores::JOURNAL_FILE;
use keelson_plan::state::{Recorded, holds_state};
use keelson_plan::{Component, State};

use super::Run;
use crate::fleet::{FACTS, RESERVED, STATE};
use crate::hosts::{Host, Platform};
use crate::{Machine, on_each};

impl<H: Platform> Run<'_, H> {
    /// The hosts on record get it before the newcomers, whose copies are believed only once those name them. And
    /// before that, a newcomer loses what it had as a worker, which would be believed too.
    pub(super) async fn write_state(&self, state: &State, nodes: &[String]) -> Result<(), Failure> {
        let machines = nodes.iter().map(|node| self.fleet.machine(node)).collect::<Result<Vec<_>, _>>()?;
        let (on_record, newcomers): (Vec<_>, Vec<_>) = {
            let recorded = self.recorded.borrow();
            machines
                .iter()
                .partition(|machine| recorded.state.as_ref().is_none_or(|it| it.is_holder(machine.name())))
        };
        // A swap has done that before it wrote its journal.
        if self.round.journal.is_none() {
            on_each(newcomers.iter().copied(), async |machine| self.clear_newcomer(machine).await).await?;
        }

        let reserved = self.recorded.borrow().reserved.max(state.generation);
        self.recorded.borrow_mut().reserved = reserved;
        let (bytes, facts, reservation) = (state.to_bytes(), state.facts(), format!("{reserved}\n"));
        let reserve = async |machine: &Machine<H>| {
            let [reserved, facts_path] = [RESERVED, FACTS].map(|name| machine.path(name));
            tokio::try_join!(
                machine.host.write(&reserved, reservation.as_bytes()),
                machine.host.write(&facts_path, &facts)
            )
        };
        on_each(machines, reserve).await?;
        for machines in [on_record, newcomers] {
            on_each(machines, async |machine: &Machine<H>| {
                machine.host.write(&machine.path(STATE), &bytes).await
            })
            .await?;
        }
        self.recorded.replace(Recorded { state: Some(state.clone()), reserved, is_on_majority: true });
        Ok(())
    }

    /// A member whose demotion was cut off still has its container, and etcd says what becomes of its data.
    pub(super) async fn clear_newcomer(&self, machine: &Machine<H>) -> Result<(), Finding> {
        machine.host.remove(&machine.path("state")).await?;
        machine.host.remove(&machine.path(JOURNAL_FILE)).await?;
        if machine.status(Component::Etcd).await?.is_none() {
            self.set_etcd_data_aside(machine).await?;
        }
        Ok(())
    }

    pub(super) async fn record_established(&self) -> Result<(), Failure> {
        let established = self.recorded.borrow().number(self.state()?.once_established());
        let holders = self.fleet.listed().filter(|machine| holds_state(&machine.node.roles));
        self.write_state(&established, &Vec::from_iter(holders.map(|machine| machine.name().to_owned())))
            .await
    }

    pub(super) async fn remove_state(&self, node: &str) -> Result<(), Finding> {
        let machine = self.fleet.machine(node)?;
        // A swap that is taken back on hosts which had no cluster takes the state off them all.
        if self.round.journal.is_some() {
            self.recorded.take();
        }
        machine.host.remove(&machine.path("state")).await
    }
}
