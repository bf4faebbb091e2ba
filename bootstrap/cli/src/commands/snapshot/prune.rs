use jiff::Timestamp;
use keelson_backup::{Destination, catalog, prune};
use keelson_core::{Consent, Failure};
use keelson_format::catalog::whose;
use keelson_format::{Origin, Pruning, Retention};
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
        crate::commands::site::read_strictly(&session.read_config()?, session)?;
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
    let (mut listings, mut failures) = (Vec::new(), Vec::new());
    for destination in &stores.destinations {
        match catalog::list(destination.store.as_ref()).await {
            Ok(listing) => listings.push((destination, listing)),
            Err(finding) => failures.push(finding),
        }
    }
    let summaries = listings.iter().flat_map(|(_, listing)| &listing.records).map(|record| &record.summary);
    let scheduled = summaries.clone().filter(|summary| summary.origin == Origin::Scheduled);
    let cluster_id = whose(scheduled, stores.cluster_id.as_deref()).map_err(Failure::bad_input)?;
    // With no scheduled snapshot there is nothing to prune, and the id only words the reasons.
    let cluster_id =
        cluster_id.or_else(|| summaries.clone().next().map(|it| it.cluster_id.clone())).unwrap_or_default();

    let mut plans = Vec::new();
    for (destination, listing) in &listings {
        listing.warnings.iter().for_each(|warning| session.events().warn(warning.clone()));
        let store = destination.store.as_ref();
        let planned = prune::plan(store, listing, &cluster_id, &destination.retention, Timestamp::now());
        let mut pruning = match planned.await {
            Ok(pruning) => pruning,
            Err(finding) => {
                failures.push(finding);
                continue;
            }
        };
        for record in listing.records.iter().filter(|record| !record.owed_to.is_empty()) {
            pruning.spare(&record.summary.name, "not uploaded yet");
        }
        plans.push((store, pruning));
    }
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
        match prune::apply(pruning, *store).await {
            Ok(()) => session.events().step(format!(
                "deleted {} from {}",
                pruning.doomed().count(),
                store.location()
            )),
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
