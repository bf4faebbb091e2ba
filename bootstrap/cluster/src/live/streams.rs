//! Real snapshots and databases, on their way into a swap.

use std::collections::BTreeSet;

use keelson_backup::restore::{
    self, Fetched, Known, Membership, Salvaged, Shape, Source, WAL, private_directory, require_etcdutl,
};
use keelson_core::{Failure, Finding, Secret};
use keelson_format::MacKey;
use keelson_plan::State;
use tempfile::TempDir;

use super::salvage::OnHost;
use super::{Live, loss, rke, stage};
use crate::hosts::{Comparison, Dataset, Prepared, Streams};
use crate::rke::Successor;
use crate::{Fleet, Machine, snapshots};

pub struct SnapshotRequest {
    pub source: Source,
    /// The state of the RKE cluster that the snapshot is of.
    pub rkestate: Option<Secret>,
    pub is_dry_run: bool,
}

impl SnapshotRequest {
    /// Whether the operator knows it to be RKE's. A mere name could lead to a forged zip in the place of an archive.
    fn expects_rke(&self) -> bool {
        self.rkestate.is_some() || self.source.snapshot.to_lowercase().ends_with(".zip")
    }
}

pub struct Data {
    origin: Origin,
    /// Keys that the restored etcd will not have.
    left_out: BTreeSet<Vec<u8>>,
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
        is_named_as_rkes: false,
        cluster_id: summary.map(|summary| summary.cluster_id.clone()),
        cluster_name: summary.and_then(|summary| summary.cluster_name.clone()),
        state: snapshots::state_in(snapshot)?,
        consents: Vec::from_iter(snapshot.corrupt_alarm().map(|alarm| alarm.consent())),
        data: Data { origin, left_out: BTreeSet::new(), scratch },
    })
}

impl Streams for Live {
    type Source = SnapshotRequest;
    type Data = Data;
    type Database = Database;

    async fn save_snapshot(fleet: &Fleet, state: &State, name: String) -> Result<(), Failure> {
        snapshots::save(fleet, state, Some(name))
            .await?
            .corruption()
            .map_or(Ok(()), |finding| Err(finding.into()))
    }

    async fn fetch(fleet: &Fleet, request: &SnapshotRequest) -> Result<Dataset<Data>, Failure> {
        let (mut source, scratch) = (request.source.clone(), private_directory()?);
        if let Some(state) = fleet.state() {
            source.keyring = source.keyring.with_mac_key(MacKey::new(&state.recovery.mac_key));
        }
        let fetched = Box::pin(restore::fetch(&source, scratch.path(), &fleet.events)).await?;
        let (fetched, successor) = Box::pin(rke::succeed(fleet, request, fetched)).await?;
        let mut dataset = describe(Origin::Snapshot(fetched), scratch)?;
        if let Some(Successor { state, left_out, consent }) = successor {
            if dataset.state.is_none() {
                let descendant = fleet.state().filter(|ours| ours.has_same_origin(&state));
                dataset.cluster_id = Some(descendant.map_or("RKE", |ours| &ours.cluster_id).to_owned());
                dataset.is_named_as_rkes = request.expects_rke();
            }
            dataset.state = Some(state);
            dataset.consents.push(consent);
            dataset.data.left_out = left_out;
        }
        Ok(dataset)
    }

    async fn known(request: &SnapshotRequest, data: &Data) -> Result<Known, Finding> {
        request.source.known(&data.origin.fetched().snapshot).await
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
        Ok(Comparison { data: Data { origin: Origin::Snapshot(fetched), ..data }, changes, nodes })
    }

    async fn prepare(fleet: &Fleet, data: Data, bump: i64) -> Result<Prepared<Database>, Finding> {
        let shape = Shape { bump, shrink: true, ..Shape::default() };
        let prepared =
            data.origin.into_fetched().prepare_without(data.left_out, shape, &fleet.events).await?;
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
