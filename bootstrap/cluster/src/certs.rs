//! Certificates and the secrets-encryption key: their ends, and their renewal.
//!
//! A rotation only changes the state. The roll that follows is `up`'s, over the Docker sockets, so it
//! works once the certificates have expired.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_core::{Agreement, Code, Failure, Finding, cause_chain};
pub use keelson_plan::Component;
use keelson_plan::State;
use keelson_plan::state::Identity;
use keelson_spec::Cluster;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::Serialize;

use crate::up::up_with;
use crate::{Machine, Site, all_ok, each, now};

#[derive(Debug, Serialize)]
pub struct Listed {
    /// `None` for an authority.
    pub node: Option<String>,
    pub name: String,
    pub serial: String,
    pub not_after: Timestamp,
    pub days_left: i64,
}

pub fn list(state: &State) -> Vec<Listed> {
    let listed = state.certificates().map(|(key, certificate)| Listed {
        node: key.split_once('/').map(|(node, _)| node.to_owned()),
        name: key.rsplit('/').next().unwrap_or(key).to_owned(),
        serial: certificate.serial.clone(),
        not_after: Timestamp::from_second(certificate.not_after).unwrap_or(Timestamp::MAX),
        days_left: (certificate.not_after - now()).div_euclid(86_400),
    });
    listed.collect()
}

pub enum Rotation {
    /// The certificates of these components, for this long or the usual time.
    Leaves(Vec<Component>, Option<Duration>),
    Authorities,
    ServiceAccountKey,
    EncryptionKey,
}

/// Several share their rolls.
pub async fn rotate(
    site: &mut Site,
    rotations: &[Rotation],
    agreement: &Agreement<'_>,
) -> Result<(), Failure> {
    site.standing()?;
    if rotations.iter().any(|rotation| matches!(rotation, Rotation::EncryptionKey)) {
        check_key_is_ours(&site.cluster).map_err(Failure::bad_input)?;
    }
    let begin = |state: &mut State| {
        Ok(rotations.iter().try_for_each(|rotation| match rotation {
            Rotation::Leaves(components, lifetime) => state.renew(
                components,
                now(),
                lifetime.map(|it| i64::try_from(it.as_secs()).unwrap_or(i64::MAX)),
            ),
            Rotation::Authorities => state.begin_authority_rotation(now()),
            Rotation::ServiceAccountKey => state.begin_token_key_rotation(),
            Rotation::EncryptionKey => state.begin_key_rotation(),
        })?)
    };
    up_with(site, agreement, begin).await?;
    let site = &*site;
    let state = site.standing()?;
    let servers =
        site.cluster.nodes.iter().filter_map(|node| site.machines.get(&node.name)).flat_map(|machine| {
            let components = Component::run_by(&machine.node.roles, false).into_iter();
            components.map(move |component| check_served(site, state, machine, component))
        });
    all_ok(each(servers).await)?;
    site.events.step("every port serves its current certificate");
    Ok(())
}

/// Under the operator's own configuration a new key of ours would encrypt nothing.
fn check_key_is_ours(cluster: &Cluster) -> Result<(), Finding> {
    let api = &cluster.api_server;
    let setting = if api.extras.args.contains_key("encryption-provider-config") {
        "services.kube-api.extra_args.encryption-provider-config"
    } else if api.custom_encryption.is_some() {
        "services.kube-api.secrets_encryption_config.custom_config"
    } else {
        return Ok(());
    };
    Err(Finding::error(Code::EncryptionKeyNotOurs, "the cluster's encryption keys are your own")
        .line(cluster.lines.of(setting))
        .evidence(format!("the file sets {setting}"))
        .remedy(
            "Add a key to that configuration, run `keelson up`, and store the Secrets again with kubectl.",
        ))
}

/// Only a handshake shows which certificate a port serves.
async fn check_served(
    site: &Site,
    state: &State,
    machine: &Machine,
    component: Component,
) -> Result<(), Finding> {
    let Some((identity, port)) = Identity::served_by(component) else { return Ok(()) };
    let own_settings = ["tls-cert-file", "cert-file", "secure-port", "port", "bind-address", "address"];
    let extras = crate::diagnose::extras(&site.cluster, component);
    if extras.is_some_and(|extras| own_settings.iter().any(|flag| extras.args.contains_key(*flag))) {
        return Ok(());
    }
    let trust =
        if component == Component::Etcd { &state.etcd_authority } else { &state.kubernetes_authority };
    let forward = machine.probe.forward(port).await?;
    let served =
        tokio::time::timeout(Duration::from_secs(10), served_serial(forward.address(), &trust.bundle()))
            .await;
    let evidence = match served {
        Ok(Ok(serial))
            if serial.as_ref() == state.leaf(machine.name(), identity).map(|leaf| &leaf.serial) =>
        {
            return Ok(());
        }
        Ok(Ok(serial)) => format!("it serves serial {}", serial.unwrap_or_default()),
        Ok(Err(error)) => cause_chain(&error),
        Err(_) => "it accepts connections and does not answer".to_owned(),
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

async fn served_serial(address: std::net::SocketAddr, trusted: &str) -> std::io::Result<Option<String>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(trusted.as_bytes()).flatten());
    let config =
        rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(std::io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
    let stream = tokio::net::TcpStream::connect(address).await?;
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config))
        .connect(ServerName::from(address.ip()), stream)
        .await?;
    Ok(stream.get_ref().1.peer_certificates().and_then(|chain| keelson_pki::serial_of(chain.first()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_encryption_key_is_rotated() {
        let check = |api: &str| {
            let node = "{address: 192.0.2.1, user: u, role: [controlplane, etcd, worker]}";
            let file = format!("nodes: [{node}]\nservices: {{kube-api: {{{api}}}}}");
            check_key_is_ours(&keelson_spec::read(file.as_bytes(), &[]).cluster.unwrap())
        };
        assert_eq!(check(""), Ok(()));
        let refusal = check("extra_args: {encryption-provider-config: /etc/keys.yaml}").unwrap_err();
        assert_eq!((refusal.code.as_str(), refusal.line), ("encryption-key-not-ours", Some(2)));
    }
}
