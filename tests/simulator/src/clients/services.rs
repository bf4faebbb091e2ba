//! Images, addons and snapshots, as far as the engine's decisions depend on them. Each has its own tests.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use keelson_backup::restore::{Known, Membership, Provenance};
use keelson_cluster::hosts::{
    AddonChange, AddonRun, Comparison, Dataset, Delivery, ImageRecord, Prepared, Streams,
};
use keelson_cluster::{Fleet, Machine};
use keelson_core::{Code, Failure, Finding};
use keelson_format::Authenticity;
use keelson_images::{KubernetesVersion, Role as Image, SystemImages};
use keelson_plan::goals::AddonScope;
use keelson_plan::{Component, State};
use keelson_spec::Role;
use tokio::time::sleep;

use super::Simulated;
use crate::World;
use crate::model::Snapshot;
use crate::model::etcd::{Damage, Log, Replica};
use crate::model::kubernetes::Data;

/// Of Kubernetes 1.
const MINORS_AT_HAND: [u32; 3] = [32, 33, 34];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Latest,
    Oldest,
}

pub struct Copied {
    data: Data,
    /// Of the member's log that it came from.
    index: u64,
}

fn dataset(copied: Copied, name: String, state: Option<State>) -> Dataset<Copied> {
    Dataset {
        provenance: Provenance { snapshot: name, revision: copied.data.revision, time: None, replayed: 0 },
        authenticity: Authenticity::Authentic,
        is_named_as_rkes: false,
        cluster_id: state.as_ref().map(|state| state.cluster_id.clone()),
        cluster_name: state.as_ref().map(|state| state.cluster_name.clone()),
        state,
        consents: Vec::new(),
        data: copied,
    }
}

/// Waits for an API server among the fleet's, and stores through it.
async fn store(fleet: &Fleet<Simulated>, call: &str, change: impl Fn(&mut Data)) -> Result<(), Failure> {
    for _ in 0..30 {
        for machine in fleet.machines.values() {
            let quorum = |world: &mut World| world.serving_on(machine.host.id()).map(|server| server.quorum);
            let write = |world: &mut World| {
                let place = quorum(world).ok_or("the API server has stopped")?;
                world.store(place, &change);
                Ok(())
            };
            if machine.host.look(quorum).is_ok_and(|it| it.is_some())
                && machine.host.change(|| call.to_owned(), write).await.is_ok()
            {
                return Ok(());
            }
        }
        sleep(Duration::from_secs(1)).await;
    }
    Err(Finding::error(Code::ApiNotReady, format!("cannot {call}")).remedy("Run `keelson up` again.").into())
}

fn images_of(state: &State, machine: &Machine<Simulated>) -> BTreeSet<String> {
    let components = Component::run_by(&machine.node.roles, true);
    components.iter().filter_map(|component| state.images.names.get(&component.image()).cloned()).collect()
}

impl Delivery for Simulated {
    async fn preflight(_: &Fleet<Self>) -> Result<Vec<Finding>, Failure> {
        Ok(Vec::new())
    }

    async fn firewall_instructions(_: &Fleet<Self>) -> Option<String> {
        None
    }

    fn system_images(&self, _: Option<&SystemImages>) -> Vec<SystemImages> {
        let images = |minor| {
            let kubernetes = KubernetesVersion::new(1, minor, 0);
            SystemImages::new(
                kubernetes,
                Image::ALL.map(|role| (role, format!("r.test/{role}:{kubernetes}"))),
            )
        };
        MINORS_AT_HAND.map(images).into()
    }

    async fn image_record(
        _: &Fleet<Self>,
        _: Option<&State>,
        _: &SystemImages,
    ) -> Result<ImageRecord, Finding> {
        Ok(ImageRecord { digests: BTreeMap::new(), applications: BTreeSet::new() })
    }

    async fn check_images(_: &Fleet<Self>, _: &State, _: AddonScope) -> Result<(), Failure> {
        Ok(())
    }

    async fn missing_images(
        _: &Fleet<Self>,
        state: &State,
        machine: &Machine<Self>,
    ) -> Result<Vec<String>, Finding> {
        let (host, needed) = (&machine.host, images_of(state, machine));
        host.ask(|world| needed.difference(&world.computer(host.id()).images).cloned().collect()).await
    }

    async fn send_images(_: &Fleet<Self>, state: &State, machine: &Machine<Self>) -> Result<(), Finding> {
        let send = |world: &mut World| {
            world.computer_mut(machine.host.id()).images.extend(images_of(state, machine));
            Ok(())
        };
        machine.host.change(|| "receive images".to_owned(), send).await
    }

    async fn await_applications(_: &Fleet<Self>, _: &State) -> Vec<Finding> {
        Vec::new()
    }

    async fn load_addons(_: &Fleet<Self>) -> Result<(), Failure> {
        Ok(())
    }

    async fn keep_manifests(_: &Fleet<Self>) -> Vec<Finding> {
        Vec::new()
    }

    async fn expects_network(_: &Fleet<Self>, _: AddonScope) -> Result<bool, Failure> {
        Ok(true)
    }

    async fn addon_changes(
        fleet: &Fleet<Self>,
        state: &State,
        _: AddonScope,
    ) -> Result<Vec<AddonChange>, Failure> {
        let applied =
            fleet.hosts.simulation.world().quorums.first().and_then(|quorum| quorum.log.data.addons);
        let change = || AddonChange { description: "apply coredns".to_owned(), consent: None };
        Ok((applied != Some(state.images.kubernetes)).then(change).into_iter().collect())
    }

    async fn apply_addons(fleet: &Fleet<Self>, state: &State, _: AddonRun) -> Result<(), Failure> {
        if fleet.hosts.simulation.world().is_addon_failing {
            return Err(Finding::error(Code::AddonUnschedulable, "an addon fails").remedy("Mend it.").into());
        }
        store(fleet, "apply the addons", |data| data.addons = Some(state.images.kubernetes)).await
    }

    async fn grant_access(fleet: &Fleet<Self>) -> Result<(), Failure> {
        store(fleet, "grant the rights", |data| data.has_access = true).await
    }
}

impl Streams for Simulated {
    type Source = Source;
    type Data = Copied;
    type Database = Data;

    async fn save_snapshot(fleet: &Fleet<Self>, state: &State, name: String) -> Result<(), Failure> {
        let mut world = fleet.hosts.simulation.world();
        let no_quorum = || {
            Finding::error(Code::EtcdQuorumLost, "no snapshot can be taken").remedy("Run `keelson up` again.")
        };
        let data = world.quorums.first().ok_or_else(no_quorum)?.log.data.clone();
        if name.starts_with("before-upgrade") {
            world.check_snapshot_before_upgrade(state.images.kubernetes);
        }
        world.snapshots.push(Snapshot { data, state: state.clone() });
        Ok(())
    }

    async fn fetch(fleet: &Fleet<Self>, source: &Source) -> Result<Dataset<Copied>, Failure> {
        let world = fleet.hosts.simulation.world();
        let cluster_id = fleet.state().map(|state| &state.cluster_id).or(world.ledger.cluster_id.as_ref());
        let mut own =
            world.snapshots.iter().filter(|it| cluster_id.is_none_or(|id| it.state.cluster_id == *id));
        let chosen = if *source == Source::Latest { own.next_back() } else { own.next() };
        let Snapshot { data, state } = chosen
            .cloned()
            .ok_or_else(|| Finding::error(Code::SnapshotNotFound, "there is no snapshot").remedy("None."))?;
        Ok(dataset(Copied { data, index: 0 }, format!("{source:?}"), Some(state)))
    }

    async fn known(_: &Source, copied: &Copied) -> Result<Known, Finding> {
        Ok(Known { highest: copied.data.revision, ..Known::default() })
    }

    async fn salvage(
        _: &Fleet<Self>,
        machine: &Machine<Self>,
        folder: &str,
        _: bool,
    ) -> Result<Dataset<Copied>, Finding> {
        let folder = machine.path(folder);
        let replica =
            machine.host.look(|world| world.computer(machine.host.id()).disk.replica_in(&folder).cloned())?;
        let damaged = || Finding::error(Code::DatabaseDamaged, "the database is damaged").remedy("None.");
        let log = replica
            .filter(|it| it.damage != Some(Damage::Corrupt) && it.log.index > 0)
            .ok_or_else(damaged)?
            .log;
        Ok(dataset(
            Copied { data: log.data.clone(), index: log.index },
            format!("{}:{folder}", machine.name()),
            None,
        ))
    }

    fn is_ahead(copied: &Copied, other: &Copied) -> bool {
        (copied.data.revision, copied.index) > (other.data.revision, other.index)
    }

    async fn compare(
        _: &Fleet<Self>,
        copied: Copied,
        _: Option<&str>,
    ) -> Result<Comparison<Copied>, Finding> {
        Ok(Comparison { nodes: copied.data.nodes.keys().cloned().collect(), changes: None, data: copied })
    }

    async fn prepare(_: &Fleet<Self>, copied: Copied, bump: i64) -> Result<Prepared<Data>, Finding> {
        let revision = copied.data.revision + bump;
        Ok(Prepared { revision, size: 1 << 20, database: Data { revision, ..copied.data } })
    }

    async fn stage(
        fleet: &Fleet<Self>,
        data: &Data,
        members: &[Membership],
        folder: &str,
    ) -> Result<(), Failure> {
        let on_record =
            fleet.machines.values().filter(|machine| machine.recorded_roles.contains(&Role::Etcd));
        let survivors: Vec<_> = on_record.map(|machine| machine.host.id()).collect();
        for member in members {
            let machine = fleet.machine(&member.name)?;
            let founded = Log::founding(&member.initial_cluster, &member.initial_cluster_token);
            let log = Rc::new(Log { index: 1, data: data.clone(), ..founded });
            let member_id = log.peer_on(machine.host.id()).expect("it is among the members").id;
            let stage = |world: &mut World| {
                world.check_staged(log.cluster_id, data, &survivors);
                let replica = Replica { member_id, log, damage: None };
                world.computer_mut(machine.host.id()).disk.write_replica(&machine.path(folder), replica);
                Ok(())
            };
            machine.host.change(|| format!("stage revision {}", data.revision), stage).await?;
        }
        Ok(())
    }
}
