use std::time::Duration;

use keelson_cluster::certs::{self, Listed};
use keelson_cluster::{Access, up};
use keelson_core::Failure;
use keelson_plan::Component;
use keelson_plan::state::Rotation;
use serde_json::json;

use super::maintenance::duration;
use super::{fleet, preview};
use crate::mounts;
use crate::session::Session;
use crate::table::table;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show when each certificate expires
    List,
    /// Issue certificates anew and roll them out; works once they have expired
    Rotate(Rotate),
}

#[derive(clap::Args)]
pub struct Rotate {
    /// Only this component's certificates; may be repeated
    #[arg(long, alias = "service", value_parser = component)]
    component: Vec<Component>,
    /// How long the new certificates last [default: five years]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    valid_for: Option<Duration>,
    /// Replace the CAs too, trusting old and new while it goes on
    #[arg(long, alias = "rotate-ca", conflicts_with_all = ["component", "valid_for"])]
    ca: bool,
    /// Replace the key that signs service-account tokens instead; pods get new tokens, and all others end
    #[arg(long, conflicts_with_all = ["component", "valid_for"])]
    service_account_key: bool,
    /// Replace the key that encrypts Secrets instead, and store them all again
    #[arg(long, conflicts_with_all = ["component", "valid_for"])]
    encryption_key: bool,
    /// Replace all three, as the loss of an etcd or control-plane host calls for
    #[arg(long, conflicts_with_all = ["component", "valid_for"])]
    all_keys: bool,
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
}

fn component(name: &str) -> Result<Component, String> {
    let known = || {
        Component::ALL.into_iter().filter(|it| ![Component::Containerd, Component::Keepalived].contains(it))
    };
    known()
        .find(|it| it.as_str() == name)
        .ok_or_else(|| format!("one of {}", Vec::from_iter(known().map(Component::as_str)).join(", ")))
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    let access = match command {
        Command::List => Access::Read,
        Command::Rotate(rotate) if rotate.dry_run => {
            let mut fleet = fleet::open_with(session, Access::Preview, Vec::new()).await?;
            let planned = Box::pin(up::dry_run(&mut fleet, &rotations(rotate))).await;
            fleet.close().await;
            return preview::show(planned?, session);
        }
        Command::Rotate(_) => {
            mounts::check_output(session.directory()).map_err(Failure::bad_input)?;
            Access::Change("cert rotate")
        }
    };
    let mut fleet = fleet::open(session, access).await?;
    let listed = async {
        if let Command::Rotate(rotate) = command {
            Box::pin(certs::rotate(&mut fleet, &rotations(rotate), &session.agreement())).await?;
        }
        fleet.standing().map(|state| certs::list(state, jiff::Timestamp::now()))
    };
    let listed = listed.await;
    fleet.close().await;
    let listed = listed?;
    session.show(&json!({ "certificates": listed }), || {
        table(["NODE", "CERTIFICATE", "ENDS", "DAYS LEFT"], listed.iter().map(row))
    });
    Ok(())
}

fn rotations(rotate: Rotate) -> Vec<Rotation> {
    let Rotate { component, valid_for, ca, service_account_key, encryption_key, all_keys, .. } = rotate;
    let keys = [
        (ca || all_keys).then_some(Rotation::Ca),
        (service_account_key || all_keys).then_some(Rotation::ServiceAccountKey),
        (encryption_key || all_keys).then_some(Rotation::EncryptionKey),
    ];
    let keys: Vec<_> = keys.into_iter().flatten().collect();
    let components = if component.is_empty() { Component::ALL.to_vec() } else { component };
    let lifetime = valid_for.map(|span| i64::try_from(span.as_secs()).unwrap_or(i64::MAX));
    if keys.is_empty() { vec![Rotation::Leaves { components, lifetime }] } else { keys }
}

fn row(listed: &Listed) -> [String; 4] {
    let node = listed.node.clone().unwrap_or_else(|| "(authority)".to_owned());
    [node, listed.name.clone(), listed.not_after.to_string(), listed.days_left.to_string()]
}
