use keelson_core::units::bytes;
use keelson_core::{Failure, Finding};
use keelson_format::{Inspection, Unpack, inspect};
use serde_json::{Value, json};

use super::source::SnapshotArgs;
use super::{printable, verify};
use crate::session::Session;
use crate::table::table;

/// JSON has them all.
const MOST_ROWS: usize = 20;

pub async fn run(args: &SnapshotArgs, session: &Session) -> Result<(), Failure> {
    let snapshot = args.open(Unpack::Temporary, session).await?;
    let found = inspect(&snapshot.database).map_err(Finding::from)?;
    let mut result = verify::facts(&snapshot);
    if let (Some(result), Value::Object(more)) = (result.as_object_mut(), json!(found)) {
        for (field, value) in more {
            result.entry(field).or_insert(value);
        }
    }
    session.show(&result, || format!("{}{}", verify::describe(&snapshot), text(&found)));
    Ok(())
}

fn text(found: &Inspection) -> String {
    let kinds = found
        .kinds
        .iter()
        .map(|it| [printable(&it.kind), it.count.to_string(), bytes(it.bytes), bytes(it.history_bytes)]);
    let namespaces =
        found.namespaces.iter().map(|it| [printable(&it.namespace), it.count.to_string(), bytes(it.bytes)]);
    let largest = found.largest.iter().map(|it| [printable(&it.key), bytes(it.bytes)]);
    format!(
        "Keys:        {}, with {} of values and {} of history{}{}{}",
        found.keys,
        bytes(found.bytes),
        bytes(found.history_bytes),
        section(["KIND", "COUNT", "SIZE", "HISTORY"], kinds),
        section(["NAMESPACE", "COUNT", "SIZE"], namespaces),
        section(["LARGEST", "SIZE"], largest),
    )
}

fn section<const N: usize>(header: [&str; N], rows: impl ExactSizeIterator<Item = [String; N]>) -> String {
    match rows.len() {
        0 => String::new(),
        1..=MOST_ROWS => format!("\n\n{}", table(header, rows)),
        count => format!("\n\n{}\nand {} more", table(header, rows.take(MOST_ROWS)), count - MOST_ROWS),
    }
}
