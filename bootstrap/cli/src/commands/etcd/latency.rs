//! `keelson etcd latency`

use std::time::{Duration, Instant};

use keelson_core::{Failure, Finding, units};
use keelson_etcd::{Connection, Member, Meter, Reading, Timing};
use serde_json::{Value, json};

use super::{Members, Names};
use crate::session::Session;
use crate::table::table;

const PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// How long to measure
    #[arg(long, default_value = "3s", value_parser = duration)]
    duration: Duration,
    #[command(flatten)]
    pub members: Members,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    units::parse_duration(text).ok_or("give a duration such as 10s or 2m")
}

pub async fn run(
    args: &Args,
    connection: &Connection,
    mut errors: Vec<Finding>,
    names: &Names,
    session: &Session,
) -> Result<(), Failure> {
    let mut members = Vec::new();
    for endpoint in &connection.endpoints {
        members.push(Member::connect(endpoint, connection).await?);
    }
    let mut meter = Meter::new(members).with_window(Duration::MAX);
    session.events().status(format!("measuring for {}", units::duration(args.duration)));
    let started = Instant::now();
    // The histograms need two looks.
    let mut slowest = meter.sample().await;
    while slowest.is_some() {
        tokio::time::sleep(PAUSE).await;
        slowest = meter.sample().await;
        if started.elapsed() >= args.duration {
            break;
        }
    }
    let readings = meter.readings();
    let result = json!({
        "commit_ms": slowest.map(|latency| millis(latency.commit)),
        "commit_p99_ms": slowest.map(|latency| millis(latency.commit_p99)),
        "members": readings.iter().map(|it| member(it, names)).collect::<Vec<_>>(),
    });
    session.show(&result, || {
        let header = ["MEMBER", "COMMIT", "COMMIT P99", "WAL FSYNC P99", "BACKEND COMMIT P99", "DISK"];
        table(header, readings.iter().map(|it| row(it, names)))
            + "\netcd's guidance: WAL fsync under 10 ms and backend commit under 25 ms, at p99."
    });
    readings
        .iter()
        .filter_map(Reading::finding)
        .for_each(|warning| session.events().warn(names.in_finding(warning)));
    errors.extend(readings.into_iter().filter_map(|reading| reading.error.map(Finding::from)));
    if errors.is_empty() { Ok(()) } else { Err(errors.into()) }
}

fn millis(span: Duration) -> f64 {
    span.as_micros() as f64 / 1e3
}

fn member(reading: &Reading, names: &Names) -> Value {
    let part = |timing: Option<Timing>| {
        timing
            .map(|it| json!({ "samples": it.samples, "mean_ms": millis(it.mean), "p99_ms": millis(it.p99) }))
    };
    json!({
        "name": names.of(&reading.endpoint),

        "endpoint": reading.endpoint,
        "commit": part(reading.commit),
        "wal_fsync": part(reading.wal_fsync),
        "backend_commit": part(reading.backend_commit),
        "within_guidance": reading.within_guidance(),
    })
}

fn row(reading: &Reading, names: &Names) -> [String; 6] {
    let cell = |span: Option<Duration>| span.map_or_else(|| "-".to_owned(), units::duration);
    let p99 = |timing: Option<Timing>| cell(timing.map(|timing| timing.p99));
    [
        names.of(&reading.endpoint).to_owned(),
        cell(reading.commit.map(|timing| timing.mean)),
        p99(reading.commit),
        p99(reading.wal_fsync),
        p99(reading.backend_commit),
        reading.within_guidance().map_or("no metrics", |good| if good { "ok" } else { "slow" }).to_owned(),
    ]
}
