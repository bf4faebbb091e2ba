//! `keelson snapshot diff`

use keelson_backup::SnapshotForm;
use keelson_backup::history::{Difference, FieldDifference, ObjectDifference, Scope, diff};
use keelson_core::Failure;
use keelson_format::changes::Point;
use serde_json::Value;

use super::object::{Object, at_rest_keys};
use super::point::{PointFlags, tidily};
use super::reading::ReadingFlags;
use super::stores::Stores;
use super::{printable, usage};
use crate::session::Session;
use crate::table::table;

/// When no kind is named, more objects than this are only counted. JSON has them all.
const MOST_ROWS: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// A snapshot, a revision, a time such as "1h ago", `end`, or SNAPSHOT@ and one of those three
    #[arg(value_name = "POINT", value_parser = parse_point)]
    before: Side,
    /// The point to compare it with
    #[arg(value_name = "POINT", value_parser = parse_point)]
    after: Side,
    /// KIND or KIND/NAME, to see the fields that differ [default: every kind, without fields]
    #[arg(value_name = "OBJECT", num_args = 1..=2)]
    object: Vec<String>,
    /// [default: all, or `default` for KIND/NAME]
    #[arg(long, short)]
    namespace: Option<String>,
    #[command(flatten)]
    reading: ReadingFlags,
}

/// A POINT argument, as a restore would be told it.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Side {
    snapshot: String,
    point: Option<Point>,
}

fn parse_point(text: &str) -> Result<Side, String> {
    let moment = |text: &str| match text.parse::<i64>() {
        Ok(revision) if revision > 0 => Ok(Point::Revision(revision)),
        _ => text.parse(),
    };
    let carried = text.rsplit_once('@').and_then(|(snapshot, at)| Some((snapshot, moment(at).ok()?)));
    // A time that is mistyped is told so, and not looked for as a snapshot.
    let looks_like_time = !text.contains('/')
        && (text.contains(' ') || (text.contains(':') && text.parse::<jiff::civil::DateTime>().is_ok()));
    let (snapshot, point) = match (moment(text), carried) {
        (Ok(point), _) => ("latest", Some(point)),
        (_, Some((snapshot, point))) => (snapshot, Some(point)),
        (Err(why), None) if looks_like_time => return Err(why),
        (Err(_), None) => (text, None),
    };
    Ok(Side { snapshot: snapshot.to_owned(), point })
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let scope = match args.object.is_empty() {
        true => Scope { namespace: args.namespace.clone(), ..Scope::default() },
        false => Object::parse(&args.object.join("/"))
            .map_err(|why| usage("that names no object", why, "Give KIND or KIND/NAME, and --namespace."))?
            .scope(args.namespace.as_deref()),
    };
    let keys = at_rest_keys(args.reading.encryption_provider_config.as_deref())?;
    let has_from = !args.reading.stores.from.is_empty();
    let form = |side: &Side| SnapshotForm::of(&side.snapshot, has_from);
    let stores = match !has_from && form(&args.before).is_direct() && form(&args.after).is_direct() {
        true => Stores { cluster_id: args.reading.stores.cluster_id.clone(), ..Stores::default() },
        false => args.reading.stores.open(session).await?,
    };
    let source = |side: &Side| {
        let named = args.reading.naming(form(side).spell(&side.snapshot));
        PointFlags::at(side.point).source_in(&named, &stores, session)
    };
    let (before, after, events) = (source(&args.before)?, source(&args.after)?, session.events());
    let difference = tidily(async { Ok(diff(&before, &after, &scope, keys, &events).await?) }).await?;
    session.show(&difference, || text(&difference, scope.kind.is_some()));
    Ok(())
}

fn text(difference: &Difference, has_kind: bool) -> String {
    let Difference { from, to, kinds, objects } = difference;
    let mut parts = vec![format!("From {from}\nto   {to}")];
    if objects.is_empty() {
        parts.push("Nothing differs.".to_owned());
    } else if has_kind {
        parts.push(objects.iter().map(describe).collect::<Vec<_>>().join("\n"));
    } else {
        let rows = kinds.iter().map(|it| {
            [printable(&it.kind), it.added.to_string(), it.removed.to_string(), it.changed.to_string()]
        });
        parts.push(table(["KIND", "ADDED", "REMOVED", "CHANGED"], rows));
        parts.push(match objects.len() <= MOST_ROWS {
            true => objects.iter().map(describe).collect::<Vec<_>>().join("\n"),
            false => "Name a kind, or give --output json, to see the objects.".to_owned(),
        });
    }
    parts.join("\n\n")
}

fn describe(object: &ObjectDifference) -> String {
    let mut lines = vec![format!("{:7} {}", object.change, object.place)];
    for FieldDifference { path, from, to, hidden } in object.fields.iter().flatten() {
        let shown = |value: &Value| if *hidden { "(hidden)".to_owned() } else { value.to_string() };
        lines.extend(from.iter().map(|value| format!("  - {path}: {}", shown(value))));
        lines.extend(to.iter().map(|value| format!("  + {path}: {}", shown(value))));
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_point_is_a_revision_a_time_or_a_snapshot() {
        let noon = Point::Time("2026-01-02T12:00:00Z".parse().unwrap());
        for (text, snapshot, point) in [
            ("42", "latest", Some(Point::Revision(42))),
            ("end", "latest", Some(Point::End)),
            ("2026-01-02T12:00:00Z", "latest", Some(noon)),
            ("old@42", "old", Some(Point::Revision(42))),
            ("latest", "latest", None),
            ("me@work", "me@work", None),
            ("20260102T030405Z-manual-1a2b3c4d-9f3e", "20260102T030405Z-manual-1a2b3c4d-9f3e", None),
            ("./a b.db", "./a b.db", None),
        ] {
            assert_eq!(parse_point(text), Ok(Side { snapshot: snapshot.to_owned(), point }));
        }
        assert!(parse_point("2026-01-02T12:00:00").unwrap_err().contains("zone"));
    }
}
