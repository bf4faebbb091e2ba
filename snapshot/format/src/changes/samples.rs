//! Records and segments for tests. Revision N happens at second N, unless a time is given.

use super::Name;
use super::window::moment;
use crate::{Origin, Record, Summary};

pub fn snapshot(name: &str, revision: i64, second: i64) -> Record {
    let summary = Summary {
        name: name.into(),
        origin: if name == "manual" { Origin::Manual } else { Origin::Scheduled },
        created: moment(second * 1000),
        revision,
        tip: Some(format!("{name}{revision}")),
        ..Summary::default()
    };
    Record { format: 1, summary, size: 0, encrypted: false, owed_to: Vec::new() }
}

pub fn segment(snapshot: &str, first: i64, last: i64, history: &str) -> Name {
    let (snapshot, history) = (snapshot.to_owned(), history.to_owned());
    Name { snapshot, first, last, from: first * 1000, until: last * 1000, history, ..Name::default() }
}
