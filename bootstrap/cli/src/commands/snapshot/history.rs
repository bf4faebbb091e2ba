//! `keelson snapshot history`

use keelson_backup::history::{Entry, Gap, Log, Row};
use keelson_core::Failure;
use serde_json::json;

use super::object::{Object, at_rest_keys};
use super::reading::ReadingFlags;
use super::{printable, usage};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// KIND/NAME, or KIND NAME
    #[arg(value_name = "OBJECT", num_args = 1..=2, required = true)]
    object: Vec<String>,
    /// [default: default]
    #[arg(long, short)]
    namespace: Option<String>,
    #[command(flatten)]
    reading: ReadingFlags,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let object = Object::parse_named(&args.object.join("/"))
        .map_err(|why| usage("that names no object", why, "Give KIND/NAME and --namespace."))?;
    let scope = object.scope(args.namespace.as_deref());
    let keys = at_rest_keys(args.reading.encryption_provider_config.as_deref())?;
    let (stores, events) = (args.reading.stores.open(session).await?, session.events());
    let all = args.reading.naming("latest".to_owned());
    let keyring = all.keyring(&stores, session)?;
    let log = Log::list(stores.all(), stores.cluster_id.as_deref(), None, keyring, &events).await?;

    let mut gaps: Vec<Gap> = Vec::new();
    let mut heading = Some(columns(["REVISION", "TIME", "CHANGE", "KIND", "MANAGER"]));
    let mut show = |rows: &[Row]| {
        let mut entries = Vec::new();
        for row in rows {
            match row {
                Row::Entry(entry) => entries.push(entry),
                Row::Gap(gap) => gaps.push(*gap),
            }
        }
        let lines = heading.take().into_iter().chain(rows.iter().map(line));
        session.show_rows("changes", &entries, || lines.collect::<Vec<_>>().join("\n"));
    };
    let span = log.history(&scope, keys, &events, &mut show).await?;
    let result = json!({ "from": span.from, "until": span.until, "gaps": gaps });
    session.show(&result, || format!("\nThe record runs {span}."));

    // The other stores' part is worth seeing in an outage, but it is not the whole history.
    let unseen = [stores.missing, log.failures].concat();
    if unseen.is_empty() { Ok(()) } else { Err(unseen.into()) }
}

fn line(row: &Row) -> String {
    match row {
        Row::Gap(gap) => format!("gap: {gap}"),
        Row::Entry(Entry { revision, time, seen, action, kind, manager }) => columns([
            &revision.map_or_else(|| "-".to_owned(), |revision| revision.to_string()),
            &time.map_or_else(|| format!("by {seen:.3}"), |time| format!("{time:.3}")),
            &action.to_string(),
            &printable(kind),
            &printable(manager.as_deref().unwrap_or("-")),
        ]),
    }
}

/// Rows are shown as they are read, so the widths cannot follow them.
fn columns([revision, time, change, kind, manager]: [&str; 5]) -> String {
    format!("{revision:10}   {time:27}   {change:14}   {kind:16}   {manager}")
}
