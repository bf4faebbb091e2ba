//! Certificates and keys: when they expire, and their rotation.
//!
//! A rotation only changes the state. The roll that follows is `up`'s, over the Docker sockets, so it
//! works once the certificates have expired.

use jiff::Timestamp;
use keelson_core::{Agreement, Failure};
use keelson_plan::state::Rotation;
use keelson_plan::{Component, State};
use serde::Serialize;

use crate::health::certificates::check_served;
use crate::hosts::Platform;
use crate::{Fleet, all_ok, each, up};

#[derive(Debug, Serialize)]
pub struct Listed {
    /// `None` for a CA.
    pub node: Option<String>,
    pub name: String,
    pub serial: String,
    pub not_after: Timestamp,
    pub days_left: i64,
}

pub fn list(state: &State, now: Timestamp) -> Vec<Listed> {
    let listed = state.certificates().map(|(key, certificate)| Listed {
        node: key.split_once('/').map(|(node, _)| node.to_owned()),
        name: key.rsplit('/').next().unwrap_or(key).to_owned(),
        serial: certificate.serial.clone(),
        not_after: Timestamp::from_second(certificate.not_after).unwrap_or(Timestamp::MAX),
        days_left: (certificate.not_after - now.as_second()).div_euclid(86_400),
    });
    listed.collect()
}

/// Several share their rolls.
pub async fn rotate<H: Platform>(
    fleet: &mut Fleet<H>,
    rotations: &[Rotation],
    agreement: &Agreement<'_>,
) -> Result<(), Failure> {
    up::up(fleet, rotations, agreement).await?;
    let fleet = &*fleet;
    let state = fleet.standing()?;
    let servers = fleet.listed().flat_map(|machine| {
        let components = Component::run_by(&machine.node.roles, false).into_iter();
        components.map(move |component| check_served(fleet, state, machine, component))
    });
    all_ok(each(servers).await)?;
    fleet.events.step("every port serves its current certificate");
    Ok(())
}
