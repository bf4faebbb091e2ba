//! A member keeps its ID and its data, and only the program around them changes.

use keelson_core::{Code, Failure, Finding};
use keelson_etcd::Calls;
use keelson_plan::state::{NodePart, rke_container};
use keelson_plan::{Component, EtcdMember, EtcdSeen, peer_url, quorum};

use super::{is_started, parked, remove_own};
use crate::apply::Run;
use crate::health::{etcd, starting};
use crate::hosts::{ContainerStatus, EtcdOf, Host, Hosts, Platform};
use crate::{Machine, adopt};

/// The leadership has moved by then, and the member would only wait for watches that never end.
const STOP_SECONDS: i32 = 2;

impl<H: Platform> Run<'_, H> {
    pub(super) async fn take_etcd(&self, machine: &Machine<H>) -> Result<(), Failure> {
        let rkes = machine.host.inspect(rke_container::ETCD).await?.unwrap_or_default();
        let lent = match machine.has_etcd_data().await? {
            true => None,
            false => Some(rkes_data(machine, &rkes).await?),
        };
        let wanted = self.container(machine.name(), Component::Etcd)?.hash();
        let replaces_own =
            machine.status(Component::Etcd).await?.is_some_and(|it| it.running && it.hash() != wanted);
        if rkes.running || replaces_own {
            self.make_way(machine).await?;
        }
        machine.park(rke_container::SNAPSHOTS, 1).await?;
        machine.park(rke_container::ETCD, STOP_SECONDS).await?;
        if let Some(directory) = lent {
            machine.host.take_dir(&directory, &machine.path("etcd")).await?;
        }
        self.start_own(machine, &[Component::Etcd]).await?;
        self.await_settled(machine, &[Component::Etcd]).await?;
        let address = self.wanted()?.nodes.get(machine.name()).map(|node| node.address);
        self.set_peer_url(machine, address.map(peer_url).as_deref()).await?;
        self.start_own(machine, &[Component::Snapshots]).await
    }

    pub(super) async fn give_etcd_back(&self, machine: &Machine<H>) -> Result<(), Finding> {
        let rkes = parked(machine, rke_container::ETCD).await?;
        let rkes_url = rkes.flag("initial-advertise-peer-urls");
        let has_data = machine.has_etcd_data().await?;
        if !has_data {
            rkes_data(machine, &rkes).await?;
        }
        if machine.status(Component::Etcd).await?.is_some_and(|it| it.running)
            && self.make_way(machine).await?
        {
            // RKE's certificate may have only the name by which it knows the member.
            self.set_peer_url(machine, rkes_url).await?;
        }
        machine.stop(Component::Snapshots).await?;
        machine.host.stop(&Component::Etcd.container_name(), STOP_SECONDS).await?;
        remove_own(machine, NodePart::Etcd.components()).await?;
        if has_data {
            if is_started(machine, rke_container::ETCD).await? {
                machine.park(rke_container::ETCD, STOP_SECONDS).await?;
            }
            let directory = adopt::etcd_directory(&rkes).ok_or_else(|| data_missing(machine))?;
            machine.host.return_dir(&machine.path("etcd"), &directory).await?;
        }
        self.unpark(machine, rke_container::ETCD, async || {
            starting::etcd_works(self.fleet, machine.name()).await
        })
        .await?;
        self.unpark_quiet(machine, rke_container::ETCD).await?;
        self.set_peer_url(machine, rkes_url).await?;
        if machine.host.inspect(rke_container::SNAPSHOTS).await?.is_some() {
            machine.unpark(rke_container::SNAPSHOTS).await?;
        }
        Ok(())
    }

    /// Refuses if the member's stop would cost the quorum. False if there is none to lose.
    async fn make_way(&self, machine: &Machine<H>) -> Result<bool, Finding> {
        let view = etcd::view_after_election(self.fleet).await;
        if view.seen == EtcdSeen::NoQuorum {
            return Ok(false);
        }
        let members = self.members(machine.name()).await?;
        let Some(own) = members.iter().find(|member| member.is_on(machine.name())) else { return Ok(false) };
        quorum::may_restart(&members, &own.peer_url).map_err(|risk| risk.host(machine.name()))?;
        self.hand_over_leadership(machine.name(), &members, view.leader).await;
        Ok(true)
    }

    async fn set_peer_url(&self, machine: &Machine<H>, url: Option<&str>) -> Result<(), Finding> {
        let Some(url) = url else { return Ok(()) };
        let update = async |via: &EtcdOf<H>, members: &[EtcdMember]| match members
            .iter()
            .find(|it| it.is_on(machine.name()))
        {
            Some(own) if own.peer_url != url => via.update_peer_url(own.id, url).await,
            _ => Ok(()),
        };
        self.change_members(machine.name(), "etcd to take the member's address", "", update).await
    }
}

/// RKE's member has its founding flags for good, so it must never start without its data.
async fn rkes_data<H: Hosts>(machine: &Machine<H>, rkes: &ContainerStatus) -> Result<String, Finding> {
    let directory = adopt::etcd_directory(rkes).ok_or_else(|| data_missing(machine))?;
    let log = machine.host.list(&format!("{directory}/member/wal")).await?;
    log.iter()
        .any(|file| file.name.ends_with(".wal"))
        .then_some(directory)
        .ok_or_else(|| data_missing(machine))
}

fn data_missing<H: Hosts>(machine: &Machine<H>) -> Finding {
    Finding::error(Code::EtcdDataMissing, "etcd's data is gone from this host, so no member was started")
        .host(machine.name())
        .evidence(format!("neither RKE's directory nor {} has a log of etcd's", machine.path("etcd")))
        .remedy("Mount its disk. If the data is lost, switch the host off and take it out of the file.")
}
