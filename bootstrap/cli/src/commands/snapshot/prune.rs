use jiff::Timestamp;
use keelson_backup::Destination;
use keelson_backup::prune::{self, Plans};
use keelson_core::{Consent, Failure};
use keelson_format::{Pruning, Retention};
use serde_json::json;

use super::stores::{StoreFlags, cluster_id_of};
use super::{printable, usage};
use crate::commands::etcd::EtcdFlags;
use crate::session::Session;
use crate::table::table;

#[derive(clap::Args)]
pub struct Args {
    /// Show what would go and why, and delete nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    keep: KeepFlags,
    #[command(flatten)]
    stores: StoreFlags,
    #[command(flatten)]
    etcd: EtcdFlags,
}

#[derive(clap::Args)]
pub struct KeepFlags {
    /// Retention: any of last=N,within=AGE,hourly=N,daily=N,weekly=N. A snapshot stays while any rule keeps it
    #[arg(long, value_name = "RULES")]
    keep: Option<Retention>,
    /// Retention for one of the stores; may be repeated
    #[arg(long, num_args = 2, value_names = ["STORE", "RULES"])]
    keep_in: Vec<String>,
}

impl KeepFlags {
    pub fn apply(&self, destinations: &mut [Destination]) -> Result<(), Failure> {
        if let Some(retention) = &self.keep {
            destinations.iter_mut().for_each(|destination| destination.retention = retention.clone());
        }
        for [store, rules] in self.keep_in.as_chunks().0 {
            let remedy =
                "Give --keep-in one of the command's stores and then its rules, such as last=24,daily=7.";
            let address = keelson_backup::store::Address::parse(store).map_err(Failure::bad_input)?;
            let location = address.open(&Default::default())?.location();
            let named =
                |destination: &&mut Destination| [store, &location].contains(&&destination.store.location());
            let destination = destinations.iter_mut().find(named);
            destination
                .ok_or_else(|| usage("--keep-in names a store that is not in use", store, remedy))?
                .retention =
                rules.parse().map_err(|why: String| usage("--keep-in has bad rules", why, remedy))?;
        }
        Ok(())
    }
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if args.stores.from.is_empty() && session.config_path().exists() {
        // A misspelt rule of retention would leave the default to decide what is deleted.
        crate::commands::fleet::read_strictly(&session.read_config()?, session)?;
    }
    let mut stores = args.stores.open(session).await?;
    args.keep.apply(&mut stores.destinations)?;
    if stores.destinations.iter().all(|destination| destination.retention.is_empty()) {
        let remedy = "Say what stays, such as --keep last=24,daily=7.";
        return Err(usage("no retention is set", "without a rule, every snapshot stays", remedy));
    }
    if stores.cluster_id.is_none() {
        stores.cluster_id = cluster_id_of(&args.etcd).await?;
    }
    let (given, events) = (stores.cluster_id.as_deref(), session.events());
    let Plans { cluster_id, stores: plans, mut failures } =
        prune::plan_all(&stores.destinations, given, Timestamp::now, &events).await?;
    let doomed: usize = plans.iter().map(|(_, pruning)| pruning.doomed().count()).sum();
    let report = plans
        .iter()
        .map(|(store, pruning)| json!({"store": store.location(), "snapshots": pruning.verdicts}));
    let report =
        json!({"dry_run": args.dry_run, "cluster_id": cluster_id, "stores": report.collect::<Vec<_>>()});
    session.show(&report, || {
        let sections =
            plans.iter().map(|(store, pruning)| format!("{}\n{}", store.location(), text(pruning)));
        sections.collect::<Vec<_>>().join("\n\n")
    });
    if !args.dry_run && doomed > 0 {
        session.confirm(&[Consent::DeleteSnapshots { count: doomed, cluster_id }])?;
    }
    for (store, pruning) in plans.iter().filter(|_| !args.dry_run) {
        match prune::apply(pruning, store.as_ref()).await {
            Ok(()) => events.step(format!("deleted {} from {}", pruning.doomed().count(), store.location())),
            Err(finding) => failures.push(finding),
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(failures.into()) }
}

fn text(pruning: &Pruning) -> String {
    let rows = pruning.verdicts.iter().map(|verdict| {
        let action = if verdict.keep { "keep" } else { "delete" };
        [
            action.to_owned(),
            printable(&verdict.name),
            format!("{:.0}", verdict.created),
            verdict.reasons.join(", "),
        ]
    });
    let mut kept = pruning.verdicts.iter().filter(|verdict| verdict.keep).map(|verdict| verdict.created);
    let window = match (kept.next(), kept.next_back()) {
        (Some(oldest), Some(newest)) => format!("\nWhat stays reaches from {oldest:.0} to {newest:.0}."),
        _ => String::new(),
    };
    table(["ACTION", "NAME", "MADE", "WHY"], rows) + &window
}
