//! `keelson etcd …`: upkeep of the cluster's etcd, or of any other.

mod flags;
mod latency;
mod recover;
mod status;

use std::collections::BTreeMap;

pub use flags::EtcdFlags;
use keelson_cluster::{Access, Fleet, snapshots};
use keelson_core::{Failure, Finding, units};
use keelson_etcd::{Connection, Defragmented, Threshold, survey};
use serde_json::json;

use super::fleet;
use super::snapshot::{restore, save};
use crate::session::Session;
use crate::table::table;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each member's health, and compare their data
    Status(Members),
    /// Measure commits and each member's disk
    Latency(latency::Args),
    /// Give free space back, one member at a time and the leader last
    Defrag(Members),
    /// Clear a full quota, or rebuild a lost quorum from the most advanced survivor
    Recover(Box<recover::Args>),
    /// RKE's name for `snapshot save`
    SnapshotSave(Box<save::Args>),
    /// RKE's name for `snapshot restore`
    SnapshotRestore(Box<restore::RkeArgs>),
}

#[derive(clap::Args)]
pub struct Members {
    /// Use every member that the endpoints know of
    #[arg(long)]
    cluster: bool,
    #[command(flatten)]
    etcd: EtcdFlags,
}

impl Members {
    /// The etcd that the flags name, or else the cluster file's, which is reached through its hosts.
    async fn reach(&self, session: &Session) -> Result<(Connection, Option<Fleet>), Failure> {
        let given = match self.etcd.connection()? {
            None if session.config_path().exists() => {
                let fleet = fleet::open(session, Access::Read).await?;
                fleet.standing()?;
                return Ok((fleet.etcd_connection(), Some(fleet)));
            }
            given => given.unwrap_or_else(EtcdFlags::local),
        };
        Ok((if self.cluster { survey(&given).await.widen(given) } else { given }, None))
    }
}

/// The nodes' names, by the end of this run's tunnel to each. That port would tell an operator nothing.
pub struct Names(BTreeMap<String, String>);

impl Names {
    fn of<'a>(&'a self, endpoint: &'a str) -> &'a str {
        self.0.get(endpoint).map_or(endpoint, String::as_str)
    }

    fn in_finding(&self, mut finding: Finding) -> Finding {
        finding.host = finding.host.map(|host| self.of(&host).to_owned());
        for (endpoint, node) in &self.0 {
            finding.message = finding.message.replace(endpoint, node);
            finding.evidence = finding.evidence.replace(endpoint, node);
        }
        finding
    }
}

/// Runs one of the commands that take [`Members`]. `work` is given the etcd hosts that did not answer.
async fn on(
    members: &Members,
    session: &Session,
    work: impl AsyncFnOnce(&Connection, Vec<Finding>, &Names) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (connection, fleet) = members.reach(session).await?;
    let tunnels = fleet.iter().flat_map(Fleet::etcd_members);
    let names =
        Names(tunnels.map(|(node, member)| (member.endpoint().to_owned(), node.to_owned())).collect());
    let missing = fleet.as_ref().map(snapshots::stores_out_of_reach).unwrap_or_default();
    let outcome = if connection.endpoints.is_empty() {
        Err(missing.into())
    } else {
        work(&connection, missing, &names).await.map_err(|failure| Failure {
            findings: failure.findings.into_iter().map(|it| names.in_finding(it)).collect(),
            ..failure
        })
    };
    if let Some(fleet) = fleet {
        fleet.close().await;
    }
    outcome
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    match command {
        Command::Status(members) => {
            on(&members, session, async |etcd, missing, names| {
                status::run(etcd, missing, names, session).await
            })
            .await
        }
        Command::Latency(args) => {
            on(&args.members, session, async |etcd, missing, names| {
                latency::run(&args, etcd, missing, names, session).await
            })
            .await
        }
        Command::Defrag(members) => {
            on(&members, session, async |etcd, missing, _| defrag(etcd, missing, session).await).await
        }
        Command::Recover(args) => recover::run(&args, session).await,
        Command::SnapshotSave(args) => save::run(&args, session).await,
        Command::SnapshotRestore(args) => Box::pin(restore::run_as_rke(&args, session)).await,
    }
}

async fn defrag(connection: &Connection, missing: Vec<Finding>, session: &Session) -> Result<(), Failure> {
    if !missing.is_empty() {
        return Err(missing.into());
    }
    let done = keelson_etcd::defragment(connection, Threshold::default(), &session.events()).await?;
    session.show(&json!({ "members": done }), || sizes(&done));
    Ok(())
}

fn sizes(members: &[Defragmented]) -> String {
    let row = |member: &Defragmented| {
        [member.name.clone(), units::bytes(member.bytes_before), units::bytes(member.bytes_after)]
    };
    table(["MEMBER", "BEFORE", "AFTER"], members.iter().map(row))
}
