use std::path::PathBuf;
use std::time::Duration;

use keelson_backup::{Delivery, Destination, RefusedStore, SaveRequest, Saved, save};
use keelson_cluster::{Access, snapshots};
use keelson_core::{Code, Failure, Finding, units};
use keelson_format::{Included, Recipients, read_included};
use serde_json::json;

use super::stores::S3Flags;
use super::{stop_on_signal, usage};
use crate::commands::etcd::EtcdFlags;
use crate::commands::fleet;
use crate::mounts;
use crate::session::Session;

/// How long a save may take to tidy up after a signal.
const SHUTDOWN: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// [default: made from the time]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    flags: SaveFlags,
}

/// What `save` and `schedule` share.
#[derive(clap::Args)]
pub struct SaveFlags {
    /// A directory or s3://bucket/prefix; may be repeated
    #[arg(long, value_name = "STORE")]
    pub to: Vec<String>,
    /// Encrypt to this age public key; may be repeated
    #[arg(long, value_name = "KEY")]
    pub recipient: Vec<String>,
    /// `none` allows uploads in the clear where there is no recipient
    #[arg(long, value_enum, default_value = "age", env = "KEELSON_ENCRYPTION", value_name = "KIND")]
    encryption: Encryption,
    /// Put this file or directory into the snapshot too, such as /etc/kubernetes/pki; may be repeated
    #[arg(long, value_name = "PATH")]
    pub include: Vec<PathBuf>,
    /// Whose snapshots these are, for retention [default: etcd's cluster ID]
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub cluster_id: Option<String>,
    #[command(flatten)]
    pub etcd: EtcdFlags,
    #[command(flatten)]
    pub s3: S3Flags,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Eq)]
enum Encryption {
    Age,
    None,
}

impl SaveFlags {
    /// Those of `--to`, encrypted to those of `--recipient`.
    pub fn destinations(&self, session: &Session) -> Result<Vec<Destination>, Failure> {
        if self.to.is_empty() {
            let remedy = "Give --to DIRECTORY or --to s3://bucket/prefix, or both.";
            return Err(usage("no store is given", "only a cluster file has stores of its own", remedy));
        }
        let recipients = Recipients::parse(&self.recipient).map_err(Failure::bad_input)?;
        let mut destinations = self.s3.open(&self.to, mounts::check_output, session)?;
        for destination in &mut destinations {
            destination.recipients = recipients.clone();
        }
        Ok(destinations)
    }

    /// Takes out the stores that would get Secrets in the clear without that being chosen. Fails if none is left.
    pub fn refuse_exposed(&self, destinations: &mut Vec<Destination>) -> Result<Vec<RefusedStore>, Failure> {
        let mut refused = Vec::new();
        destinations.retain(|to| match to.exposure() {
            Some(why) if self.encryption != Encryption::None => {
                refused.push(RefusedStore { location: to.store.location(), why });
                false
            }
            _ => true,
        });
        if destinations.is_empty() {
            return Err(Failure::bad_input(Vec::from_iter(refused.into_iter().map(|store| store.why))));
        }
        Ok(refused)
    }

    pub fn included(&self, session: &Session) -> Result<Included, Failure> {
        self.include.iter().try_for_each(|path| mounts::check_input(path)).map_err(Failure::bad_input)?;
        read_included(&self.include, &session.events()).map_err(Failure::bad_input)
    }
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let flags = &args.flags;
    let Included { files, missing } = flags.included(session)?;
    let request = SaveRequest {
        name: args.name.clone(),
        cluster_id: flags.cluster_id.clone(),
        files,
        cancel: stop_on_signal()?,
        ..SaveRequest::default()
    };
    let saved = tokio::select! {
        saved = take(flags, request.clone(), session) => saved?,
        () = async { request.cancel.cancelled().await; tokio::time::sleep(SHUTDOWN).await } => {
            return Err(Finding::error(Code::SnapshotInterrupted, "the snapshot was interrupted")
                .evidence("a signal asked keelson to stop while it waited for a store or host")
                .remedy("Run the command again. It clears what this one left half done.")
                .into());
        }
    };

    let (summary, locations) = (&saved.summary, saved.locations());
    let mut result = json!(summary);
    result["locations"] = json!(locations);
    session.show(&result, || {
        let size = units::bytes(summary.database_size);
        format!(
            "Saved {}: revision {}, {size} unpacked.\n{}",
            summary.name,
            summary.revision,
            locations.join("\n")
        )
    });
    let failures = [saved.failures(), missing].concat();
    if failures.is_empty() { Ok(()) } else { Err(failures.into()) }
}

async fn take(flags: &SaveFlags, request: SaveRequest, session: &Session) -> Result<Saved, Failure> {
    match flags.etcd.connection()? {
        None if session.config_path().exists() => take_of_cluster(flags, request, session).await,
        etcd => {
            let etcd = etcd.unwrap_or_else(EtcdFlags::local);
            let mut destinations = flags.destinations(session)?;
            let refused = flags.refuse_exposed(&mut destinations)?;
            let mut saved = save(&etcd, &request, &destinations, &session.events()).await?;
            let refused = refused.into_iter().map(|it| Delivery { store: it.location, outcome: Err(it.why) });
            saved.deliveries.extend(refused);
            Ok(saved)
        }
    }
}

async fn take_of_cluster(
    flags: &SaveFlags,
    request: SaveRequest,
    session: &Session,
) -> Result<Saved, Failure> {
    if flags.cluster_id.is_some() {
        return Err(usage("--cluster-id is for another etcd", "this cluster has an id", "Leave it out."));
    }
    let chosen = flags.s3.open(&flags.to, mounts::check_output, session)?;
    Recipients::parse(&flags.recipient).map_err(Failure::bad_input)?;
    let fleet = fleet::open_with(session, Access::Read, Vec::new()).await?;
    let state = fleet.standing()?;
    let destinations = snapshots::destinations(&fleet, state, chosen, &flags.recipient)?;
    let request = snapshots::request_for(state, request);
    let saved = save(&fleet.etcd_connection(), &request, &destinations, &fleet.events).await;
    fleet.close().await;
    saved
}
