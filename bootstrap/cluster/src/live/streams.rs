//! Real snapshots and databases, on their way into a swap.

use keelson_backup::restore::{
    self, Fetched, Known, Membership, Salvaged, Shape, Source, WAL, private_directory, require_etcdutl,
};
use keelson_core::{Failure, Finding};
use keelson_format::MacKey;
use keelson_plan::State;
use tempfile::TempDir;

use super::salvage::OnHost;
use super::{Live, loss, stage};
use crate::hosts::{Comparison, Dataset, Prepared, Streams};
use crate::{Fleet, Machine, snapshots};

pub struct Data {
    origin: Origin,
    /// Where its files are.
    scratch: TempDir,
}

enum Origin {
    Snapshot(Fetched),
    Member(Salvaged),
}

pub struct Database {
    prepared: restore::Prepared,
    _scratch: TempDir,
}

impl Origin {
    fn fetched(&self) -> &Fetched {
        match self {
            Self::Snapshot(fetched) | Self::Member(Salvaged { fetched, .. }) => fetched,
        }
    }

    fn into_fetched(self) -> Fetched {
        match self {
            Self::Snapshot(fetched) | Self::Member(Salvaged { fetched, .. }) => fetched,
        }
    }
}

fn describe(origin: Origin, scratch: TempDir) -> Result<Dataset<Data>, Finding> {
    let (fetched, snapshot) = (origin.fetched(), &origin.fetched().snapshot);
    let summary = snapshot.manifest.as_ref().map(|manifest| &manifest.summary);
    Ok(Dataset {
        provenance: fetched.provenance(),
        authenticity: snapshot.authenticity,
        cluster_id: summary.map(|summary| summary.cluster_id.clone()),
        cluster_name: summary.and_then(|summary| summary.cluster_name.clone()),
        state: snapshots::state_in(snapshot)?,
        corruption: snapshot.corrupt_alarm().map(|alarm| alarm.consent()),
        data: Data { origin, scratch },
    })
}

impl Streams for Live {
    type Source = Source;
    type Data = Data;
    type Database = Database;

    async fn save_snapshot(fleet: &Fleet, state: &State, name: String) -> Result<(), Failure> {
        snapshots::save(fleet, state, Some(name))
            .await?
            .corruption()
            .map_or(Ok(()), |finding| Err(finding.into()))
    }

    async fn fetch(fleet: &Fleet, source: &Source) -> Result<Dataset<Data>, Finding> {
        let (mut source, scratch) = (source.clone(), private_directory()?);
        if let Some(state) = fleet.state() {
            source.keyring = source.keyring.with_mac_key(MacKey::new(&state.recovery.mac_key));
        }
        describe(
            Origin::Snapshot(Box::pin(restore::fetch(&source, scratch.path(), &fleet.events)).await?),
            scratch,
        )
    }

    async fn known(source: &Source, data: &Data) -> Result<Known, Finding> {
        source.known(&data.origin.fetched().snapshot).await
    }

    async fn salvage(
        fleet: &Fleet,
        machine: &Machine,
        folder: &str,
        with_log: bool,
    ) -> Result<Dataset<Data>, Finding> {
        let (member, scratch, events) =
            (OnHost { machine, folder }, private_directory()?, fleet.events.on(machine.name()));
        let salvaged =
            Box::pin(Salvaged::copy(&member, with_log.then_some(WAL), scratch.path(), &events)).await?;
        describe(Origin::Member(salvaged), scratch)
    }

    fn is_ahead(data: &Data, other: &Data) -> bool {
        matches!((&data.origin, &other.origin), (Origin::Member(one), Origin::Member(other)) if one.is_ahead_of(other))
    }

    async fn compare(fleet: &Fleet, data: Data, live: Option<&str>) -> Result<Comparison<Data>, Finding> {
        require_etcdutl()?;
        let live = live.and_then(|node| fleet.etcd_on(node));
        let Comparison { data: fetched, changes, nodes } =
            loss::compare(data.origin.into_fetched(), live).await?;
        Ok(Comparison {
            data: Data { origin: Origin::Snapshot(fetched), scratch: data.scratch },
            changes,
            nodes,
        })
    }

    async fn prepare(fleet: &Fleet, data: Data, bump: i64) -> Result<Prepared<Database>, Finding> {
        let shape = Shape { bump, shrink: true, ..Shape::default() };
        let prepared = data.origin.into_fetched().prepare(shape, &fleet.events).await?;
        Ok(Prepared {
            revision: prepared.revision,
            size: prepared.size,
            database: Database { prepared, _scratch: data.scratch },
        })
    }

    async fn stage(
        fleet: &Fleet,
        database: &Database,
        members: &[Membership],
        folder: &str,
    ) -> Result<(), Failure> {
        stage::stage(fleet, &database.prepared, members, folder).await
    }
}
