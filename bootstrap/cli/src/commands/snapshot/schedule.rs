use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use keelson_backup::{Schedule, Sidecar};
use keelson_core::{Event, Events, Failure, units};
use keelson_etcd::Connection;
use keelson_format::Retention;

use super::prune::KeepFlags;
use super::save::SaveFlags;
use super::stop_on_signal;
use crate::commands::etcd::EtcdFlags;
use crate::session::Session;

const LOOK_AT_CERTIFICATES: Duration = Duration::from_secs(5);
/// For a store that is given no retention.
const DEFAULT_RETENTION: Retention =
    Retention { last: Some(24), within: None, hourly: None, daily: Some(7), weekly: Some(4) };

#[derive(clap::Args)]
#[command(after_help = "Without --keep, retention is last=24,daily=7,weekly=4.")]
pub struct Args {
    /// The time between snapshots
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = duration)]
    every: Duration,
    /// In place of --every: five cron fields, in UTC
    #[arg(long, value_name = "EXPR", conflicts_with = "every")]
    cron: Option<String>,
    /// Where /healthz and /metrics are served; may be repeated
    #[arg(long, default_value = "127.0.0.1:2382", value_name = "ADDRESS:PORT")]
    listen: Vec<SocketAddr>,
    /// Take full snapshots only, and do not record the changes between them
    #[arg(long)]
    no_changes: bool,
    /// What `up` writes for its own sidecars, in place of every other flag
    #[arg(long, hide = true)]
    settings: Option<PathBuf>,
    #[command(flatten)]
    keep: KeepFlags,
    #[command(flatten)]
    save: SaveFlags,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    units::parse_duration(text).ok_or("give a duration with its unit, such as 30m or 6h")
}

impl Args {
    /// Waits for the files of `--cacert`, `--cert` and `--key` to change: kubeadm renews them every year.
    async fn renewed(&self, known: &Connection) -> Connection {
        loop {
            tokio::time::sleep(LOOK_AT_CERTIFICATES).await;
            // An error is a renewal that is half done.
            match self.save.etcd.connection() {
                Ok(Some(found)) if self.settings.is_none() && found != *known => return found,
                _ => {}
            }
        }
    }

    fn sidecar(&self, session: &Session) -> Result<Sidecar, Failure> {
        let schedule = self.cron.as_deref().map_or_else(|| Schedule::every(self.every), Schedule::cron);
        let mut destinations = self.save.destinations(session)?;
        destinations.iter_mut().for_each(|destination| destination.retention = DEFAULT_RETENTION);
        self.keep.apply(&mut destinations)?;
        let refused = self.save.refuse_exposed(&mut destinations)?;
        // A mistyped path is refused now, and not at three in the morning.
        self.save.included(session)?;
        Ok(Sidecar {
            etcd: self.save.etcd.connection()?.unwrap_or_else(EtcdFlags::local),
            destinations,
            refused,
            schedule: schedule.map_err(Failure::bad_input)?,
            include: self.save.include.clone(),
            cluster_id: self.save.cluster_id.clone(),
            record_changes: !self.no_changes,
            listen: self.listen.clone(),
            own: None,
        })
    }
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let stop = stop_on_signal()?;
    let mut sidecar = match &args.settings {
        Some(path) => Sidecar::from_settings(path).map_err(Failure::bad_input)?,
        None => args.sidecar(session)?,
    };
    // A log with times, in which a fault shows each time that it happens.
    let events = Events::new(|event| match event {
        Event::Step { text, .. } => tracing::info!(target: "keelson", "{text}"),
        Event::Warning(finding) => tracing::warn!(target: "keelson", "{finding}"),
        Event::Status { .. } | Event::Transfer { .. } => {}
    });
    while !stop.is_cancelled() {
        let this_run = stop.child_token();
        let renewal = async {
            let renewed = this_run.run_until_cancelled(args.renewed(&sidecar.etcd)).await;
            this_run.cancel();
            renewed
        };
        if let ((), Some(etcd)) = tokio::join!(sidecar.clone().run(events.clone(), this_run.clone()), renewal)
        {
            events.step("etcd's certificates have changed on disk");
            sidecar.etcd = etcd;
        }
    }
    Ok(())
}
