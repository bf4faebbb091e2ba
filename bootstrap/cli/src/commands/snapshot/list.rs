use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use keelson_backup::{catalog, changes};
use keelson_core::{Failure, Finding, units};
use keelson_format::changes::{Gap, Timeline, Window};
use keelson_format::{Form, Summary};
use serde::Serialize;

use super::printable;
use super::stores::{StoreFlags, cluster_id_of};
use crate::commands::etcd::EtcdFlags;
use crate::session::Session;
use crate::table::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stores: StoreFlags,
    #[command(flatten)]
    etcd: EtcdFlags,
}

#[derive(Default, Serialize)]
struct Report {
    /// Oldest first.
    snapshots: Vec<Snapshot>,
    /// Files that start like a snapshot and have no record: nothing vouches for them.
    unverified: Vec<Unverified>,
    /// How many copies were left out as other clusters'.
    hidden: usize,
    /// Where every revision can be restored.
    windows: Vec<In<Window>>,
    gaps: Vec<In<Gap>>,
}

#[derive(Serialize)]
struct Snapshot {
    #[serde(flatten)]
    summary: Summary,
    /// Of its largest copy.
    size: u64,
    locations: Vec<String>,
    #[serde(skip)]
    stores: Vec<String>,
}

#[derive(Serialize)]
struct In<T> {
    store: String,
    cluster_id: String,
    #[serde(flatten)]
    span: T,
}

#[derive(Serialize)]
struct Unverified {
    location: String,
    form: Form,
    size: u64,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let (mut stores, events) = (args.stores.open(session).await?, session.events());
    if stores.cluster_id.is_none() {
        // A listing is needed most when etcd is down.
        match cluster_id_of(&args.etcd).await {
            Ok(cluster_id) => stores.cluster_id = cluster_id,
            Err(failure) => failure.findings.into_iter().for_each(|finding| events.warn(finding)),
        }
    }
    let all = stores.all();
    let listings = join_all(all.iter().map(|store| catalog::list(store.as_ref()))).await;

    let (mut report, mut snapshots, mut failures) =
        (Report::default(), BTreeMap::new(), Vec::<Finding>::new());
    let is_any_listed = listings.iter().any(Result::is_ok);
    for (store, listing) in all.iter().zip(listings) {
        let Ok(listing) = listing.map_err(|finding| failures.push(finding)) else { continue };
        listing.warnings.iter().for_each(|warning| events.warn(warning.clone()));
        for record in &listing.records {
            let summary = &record.summary;
            if stores.cluster_id.as_ref().is_some_and(|own| *own != summary.cluster_id) {
                report.hidden += 1;
                continue;
            }
            let snapshot = snapshots.entry((summary.created, summary.name.clone())).or_insert_with(|| {
                Snapshot { summary: summary.clone(), size: 0, locations: Vec::new(), stores: Vec::new() }
            });
            snapshot.size = snapshot.size.max(record.size);
            snapshot.locations.push(store.locate(&record.archive()));
            snapshot.stores.push(store.location());
        }
        let clusters: BTreeSet<_> = listing.records.iter().map(|record| &record.summary.cluster_id).collect();
        for cluster_id in
            clusters.into_iter().filter(|id| stores.cluster_id.as_ref().is_none_or(|own| own == *id))
        {
            match changes::timeline(store.as_ref(), &listing.records, cluster_id).await {
                Ok(timeline) => report.add(&timeline, &store.location(), cluster_id),
                Err(finding) => failures.push(finding),
            }
        }
        for (object, form) in catalog::recognise(store.as_ref(), &listing.unlisted).await {
            report.unverified.push(Unverified {
                location: store.locate(&object.name),
                form,
                size: object.size,
            });
        }
    }
    report.snapshots = snapshots.into_values().collect();
    if is_any_listed {
        session.show(&report, || text(&report));
    }
    if failures.is_empty() { Ok(()) } else { Err(failures.into()) }
}

impl Report {
    fn add(&mut self, timeline: &Timeline, store: &str, cluster_id: &str) {
        let place = || (store.to_owned(), cluster_id.to_owned());
        for span in timeline.windows().cloned() {
            let (store, cluster_id) = place();
            self.windows.push(In { store, cluster_id, span });
        }
        for span in timeline.gaps() {
            let (store, cluster_id) = place();
            self.gaps.push(In { store, cluster_id, span });
        }
    }

    /// Windows and gaps, in the order of time within each store.
    fn spans(&self) -> String {
        let mut rows = Vec::new();
        for In { store, span, .. } in &self.windows {
            let revisions = format!("revisions {} to {}", span.first_revision, span.last_revision);
            rows.push((store, span.from, span.until, revisions));
            rows.extend(
                span.untimed
                    .iter()
                    .map(|(from, until)| (store, *from, *until, "by revision only".to_owned())),
            );
        }
        rows.extend(
            self.gaps.iter().map(|In { store, span, .. }| {
                (store, span.from, span.until, format!("gap: {}", span.reason))
            }),
        );
        rows.sort();
        let rows = rows.into_iter().map(|(store, from, until, what)| {
            [format!("{from:.3}"), format!("{until:.3}"), store.clone(), what]
        });
        table(["FROM", "UNTIL", "STORE", "RESTORABLE WINDOW"], rows)
    }
}

fn text(report: &Report) -> String {
    let rows = report.snapshots.iter().map(|Snapshot { summary, size, stores, .. }| {
        [
            printable(&summary.name),
            format!("{:.0}", summary.created),
            summary.revision.to_string(),
            units::bytes(*size),
            summary.origin.to_string(),
            printable(&summary.cluster_id),
            stores.join(", "),
        ]
    });
    let mut parts = vec![match report.snapshots.is_empty() {
        true => "There are no snapshots.".to_owned(),
        false => table(["NAME", "MADE", "REVISION", "SIZE", "ORIGIN", "CLUSTER", "STORES"], rows),
    }];
    if !report.windows.is_empty() {
        parts.push(report.spans());
    }
    if !report.unverified.is_empty() {
        let row =
            |file: &Unverified| [printable(&file.location), file.form.to_string(), units::bytes(file.size)];
        parts.push(table(["NOT VERIFIED, NO RECORD", "FORM", "SIZE"], report.unverified.iter().map(row)));
    }
    if report.hidden > 0 {
        parts.push(format!("{} of other clusters are not shown; --from alone shows all.", report.hidden));
    }
    parts.join("\n\n")
}
