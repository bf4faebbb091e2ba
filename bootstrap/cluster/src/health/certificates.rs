//! Whether the certificates are valid, and served.

use keelson_core::{Code, Finding};
use keelson_plan::state::Identity;
use keelson_plan::{Component, State};

use super::log;
use crate::hosts::{Host, Hosts};
use crate::{Fleet, Machine};

/// A certificate is named this long before it expires.
const EXPIRY_NOTICE: i64 = 90 * 86_400;

/// About the certificate that expires first, if that is soon.
pub fn expiry(state: &State, now: i64) -> Option<Finding> {
    if let Err(expired) = state.check_cas(now) {
        return Some(expired);
    }
    let (name, first) = state.certificates().min_by_key(|(_, certificate)| certificate.not_after)?;
    let finding = match first.not_after - now {
        ..=0 => Finding::error(Code::CertificateExpired, format!("certificate {name} has expired")),
        left @ ..EXPIRY_NOTICE => Finding::warning(
            Code::CertificateExpiring,
            format!("certificate {name} expires in {} days", left / 86_400),
        ),
        _ => return None,
    };
    let end = jiff::Timestamp::from_second(first.not_after).ok()?;
    Some(
        finding
            .evidence(format!("it is valid until {end}"))
            .remedy("Run `keelson up`; for a CA, `keelson cert rotate --ca`."),
    )
}

/// Only a handshake shows which certificate a port serves.
pub async fn check_served<H: Hosts>(
    fleet: &Fleet<H>,
    state: &State,
    machine: &Machine<H>,
    component: Component,
) -> Result<(), Finding> {
    let Some((identity, port)) = Identity::served_by(component) else { return Ok(()) };
    let own_settings = ["tls-cert-file", "cert-file", "secure-port", "port", "bind-address", "address"];
    let extras = log::extras(&fleet.cluster, component);
    if extras.is_some_and(|extras| own_settings.iter().any(|flag| extras.args.contains_key(*flag))) {
        return Ok(());
    }
    let trust = if component == Component::Etcd { &state.etcd_ca } else { &state.kubernetes_ca };
    let evidence = match machine.host.served_serial(port, &trust.bundle()).await? {
        Ok(serial) if Some(&serial) == state.leaf(machine.name(), identity).map(|leaf| &leaf.serial) => {
            return Ok(());
        }
        Ok(serial) => format!("it serves serial {serial}"),
        Err(why) => why,
    };
    Err(Finding::error(
        Code::CertificateNotServed,
        format!("port {port} does not serve {component}'s current certificate"),
    )
    .host(machine.name())
    .component(component.as_str())
    .evidence(evidence)
    .remedy("See whether another process holds that port, then run `keelson up`."))
}
