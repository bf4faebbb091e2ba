use keelson_cluster::Access;
use keelson_core::{Consent, Failure, units};
use serde_json::json;

use super::Which;
use crate::commands::fleet;
use crate::session::Session;
use crate::table::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Stop keeping what earlier bundles brought and this one lacks
    #[arg(long)]
    prune: bool,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let bundles = match (&args.which.file, &args.which.public_key) {
        // The appliance's own is always at hand, and hosts hash whatever they receive.
        (None, None) => args.which.open().map(|_| Vec::new())?,
        _ => vec![args.which.verified(session)?],
    };
    if args.prune {
        session.confirm(&[Consent::PruneImages])?;
    }
    let mut fleet = fleet::open_with(session, Access::Change("bundle load"), bundles).await?;
    let outcome = Box::pin(keelson_cluster::images::load(&mut fleet, args.prune, &session.agreement())).await;
    fleet.leave().await;
    let (hosts, findings) = outcome?;
    let rows =
        hosts.iter().map(|host| [host.host.clone(), host.images.to_string(), units::bytes(host.sent.bytes)]);
    session.show(&json!({ "hosts": hosts }), || table(["HOST", "IMAGES", "SENT"], rows));
    if findings.is_empty() { Ok(()) } else { Err(findings.into()) }
}
