//! `keelson etcd …`: upkeep of the cluster's etcd, or of any other.

mod flags;
mod latency;
mod status;

pub use flags::EtcdFlags;
use keelson_core::{Failure, units};
use keelson_etcd::{Connection, Defragmented, Threshold, survey};
use serde_json::json;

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
    async fn connection(&self, session: &Session) -> Result<Connection, Failure> {
        let given = connection(&self.etcd, session).await?;
        Ok(if self.cluster { survey(&given).await.widen(given) } else { given })
    }
}

/// The etcd that the flags name, or else the cluster file's.
pub async fn connection(flags: &EtcdFlags, _session: &Session) -> Result<Connection, Failure> {
    Ok(flags.connection()?.unwrap_or_else(EtcdFlags::local))
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    match command {
        Command::Status(members) => status::run(&members.connection(session).await?, session).await,
        Command::Latency(args) => latency::run(&args, session).await,
        Command::Defrag(members) => {
            let connection = members.connection(session).await?;
            let done = keelson_etcd::defragment(&connection, Threshold::default(), &session.events()).await?;
            session.show(&json!({ "members": done }), || sizes(&done));
            Ok(())
        }
    }
}

fn sizes(members: &[Defragmented]) -> String {
    let row = |member: &Defragmented| {
        [member.name.clone(), units::bytes(member.bytes_before), units::bytes(member.bytes_after)]
    };
    table(["MEMBER", "BEFORE", "AFTER"], members.iter().map(row))
}
