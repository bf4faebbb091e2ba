//! A snapshot, and the point in time to which it is carried forward.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use keelson_backup::changes::Point;
use keelson_backup::restore::Source;
use keelson_backup::store::Address;
use keelson_core::{Code, Failure, Finding, units};

use super::source::{SnapshotArgs, require_all};
use super::stop_on_signal;
use super::stores::Stores;
use crate::session::Session;

#[derive(clap::Args, Clone, Default)]
pub struct PointFlags {
    /// Go on to this time, such as 2026-01-02T03:04:05Z or "10m ago"; `end` is the last recorded change
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "revision")]
    at: Option<Point>,
    /// Go on to this revision
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..))]
    revision: Option<i64>,
}

/// A time without a zone is refused: in a container, local time is rarely the operator's.
pub fn parse_time(text: &str) -> Result<Point, String> {
    let ago = text.strip_suffix("ago").and_then(units::parse_duration);
    match (text, ago, text.parse::<Timestamp>()) {
        ("end", ..) => Ok(Point::End),
        (_, Some(span), _) => {
            Timestamp::now().checked_sub(span).map(Point::Time).map_err(|error| error.to_string())
        }
        (.., Ok(time)) => Ok(Point::Time(time)),
        _ => Err(
            match text.parse::<jiff::civil::DateTime>().and_then(|time| TimeZone::UTC.to_timestamp(time)) {
                Ok(time) => format!("say which zone is meant: {time} is that time in UTC"),
                Err(_) => "give a time such as 2026-01-02T03:04:05Z or \"10m ago\", or `end`".to_owned(),
            },
        ),
    }
}

impl PointFlags {
    /// As if `point` had been given by a flag.
    pub fn at(point: Option<Point>) -> Self {
        Self { at: point, revision: None }
    }

    pub async fn source(&self, args: &SnapshotArgs, session: &Session) -> Result<Source, Failure> {
        // A path needs no store to be found in, but the stores that are given know of later revisions.
        let stores = match args.stores.from.is_empty() {
            true => args.open_stores(session).await?,
            false => args.stores.open(session).await?,
        };
        self.source_in(args, &stores, session)
    }

    pub fn source_in(
        &self,
        args: &SnapshotArgs,
        stores: &Stores,
        session: &Session,
    ) -> Result<Source, Failure> {
        let address = Address::parse(&args.snapshot).map_err(Failure::bad_input)?;
        if matches!(address, Address::Directory(_)) && args.snapshot.contains('/') {
            crate::mounts::check_input(args.snapshot.as_ref()).map_err(Failure::bad_input)?;
        }
        if args.is_latest() || self.at == Some(Point::End) {
            require_all(stores)?;
        }
        Ok(Source {
            snapshot: args.snapshot.clone(),
            point: self.at.or(self.revision.map(Point::Revision)),
            stores: stores.all(),
            cluster_id: stores.cluster_id.clone(),
            s3: args.stores.s3.settings(&address, session)?,
            keyring: args.keyring(stores, session)?,
        })
    }
}

/// Drops `work` at a signal, which ends its scratch servers and removes its plain copies of the data.
pub async fn tidily<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    stop_on_signal()?.run_until_cancelled(Box::pin(work)).await.unwrap_or_else(|| {
        Err(Finding::error(Code::RestoreInterrupted, "interrupted")
            .evidence("a signal asked keelson to stop")
            .remedy("Run the command again.")
            .into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_zone() {
        assert_eq!(parse_time("2026-01-02 04:04:05+01:00"), parse_time("2026-01-02T03:04:05Z"));
        assert!(parse_time("2026-01-02T03:04:05").unwrap_err().contains("2026-01-02T03:04:05Z"));
        assert!(matches!(parse_time("10m ago"), Ok(Point::Time(time)) if time < Timestamp::now()));
        assert!(parse_time("noon").is_err());
    }
}
