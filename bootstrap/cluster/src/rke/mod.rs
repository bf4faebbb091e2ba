//! How an RKE cluster's snapshot becomes a keelson cluster. Pure.

mod fit;
pub(crate) mod leftovers;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use keelson_backup::rke::{RkeState, Survey};
use keelson_core::{Code, Consent, Failure, Finding};
use keelson_images::{KubernetesVersion, Release};
use keelson_pki::{Ca, ImportError, SigningKey};
use keelson_plan::State;
use keelson_plan::state::{EncryptionKey, RkeIdentity};
use keelson_spec::Cluster;

use self::leftovers::Leftovers;

const EXTRACT: &str =
    "make a new cluster with `keelson up`, and bring objects over with `keelson snapshot extract`";

/// The bytes of an rkestate, and where they are from.
#[derive(Clone, Copy)]
pub struct StateFile<'a> {
    pub bytes: &'a [u8],
    pub origin: &'a str,
}

/// What the cluster needs so as to run on RKE's data.
pub struct Succession {
    /// What wrote the data.
    pub kubernetes: KubernetesVersion,
    identity: RkeIdentity,
}

/// What to restore.
pub struct Successor {
    pub state: State,
    /// Keys in etcd.
    pub left_out: BTreeSet<Vec<u8>>,
    pub consent: Consent,
}

impl Succession {
    /// Without a `file`, RKE's copy of its state in the data is used.
    pub fn read(survey: &Survey, file: Option<StateFile>, cluster: &Cluster) -> Result<Self, Failure> {
        let stored = survey.stored_state.as_deref();
        let stored = stored.map(|bytes| StateFile { bytes, origin: "the snapshot's full-cluster-state" });
        let StateFile { bytes, origin } = file.or(stored).ok_or_else(no_state)?;
        let rke = RkeState::parse(bytes, origin, survey.root_ca.as_deref())?;
        let succession =
            Self { kubernetes: version(survey, &rke, origin)?, identity: identity(&rke, origin)? };
        if [&rke.settings.service_range, &rke.settings.pod_range].iter().any(|range| range.contains(':')) {
            let refusal = Finding::error(Code::RkeUnsupported, "the RKE cluster has IPv6 addresses")
                .evidence(format!(
                    "its Services are in {}, and keelson's clusters are IPv4",
                    rke.settings.service_range
                ))
                .remedy(format!("Instead, {EXTRACT}."));
            return Err(refusal.into());
        }
        match fit::conflicts(cluster, &rke.settings, survey) {
            conflicts if conflicts.is_empty() => Ok(succession),
            conflicts => Err(Failure::bad_input(conflicts)),
        }
    }

    /// `fresh` is the state of a new cluster.
    pub fn complete(self, fresh: State, survey: &Survey, cluster: &Cluster) -> Result<Successor, Finding> {
        let custom_encryption = cluster.api_server.custom_encryption.clone();
        let state = State { custom_encryption, ..fresh.with_rke_identity(self.identity) };
        fit::check_all_opens(cluster, &state, &survey.sealed)?;
        Ok(Successor::new(state, survey, cluster))
    }
}

impl Successor {
    pub fn new(state: State, survey: &Survey, cluster: &Cluster) -> Self {
        let Leftovers { keys, named } = Leftovers::find(&survey.objects, cluster);
        Self { state, left_out: keys, consent: Consent::SucceedRke { left_out: named } }
    }
}

fn no_state() -> Finding {
    Finding::error(Code::RkeStateMissing, "this snapshot of RKE's does not give the cluster's keys")
        .evidence("it has no rkestate, and kube-system/full-cluster-state in it is absent or encrypted")
        .remedy("Add --rkestate with the cluster.rkestate that RKE wrote beside its cluster.yml.")
}

fn invalid(origin: &str, why: String) -> Finding {
    Finding::error(Code::RkeStateInvalid, format!("{origin} cannot be used"))
        .evidence(why)
        .remedy("Give --rkestate a whole copy of the cluster's cluster.rkestate.")
}

/// The Nodes outrank the rkestate, which may be from another time, or name an upgrade that never began.
fn version(survey: &Survey, rke: &RkeState, origin: &str) -> Result<KubernetesVersion, Finding> {
    let parse = |text: &String| text.parse::<KubernetesVersion>().ok();
    let newest_kubelet = survey.nodes.iter().filter_map(|node| parse(&node.kubelet_version)).max();
    let version = newest_kubelet
        .or_else(|| rke.versions.iter().filter_map(parse).max())
        .ok_or_else(|| invalid(origin, "it names no Kubernetes version".to_owned()))?;
    Release::of(version).map(|_| version).ok_or_else(|| {
        Finding::error(Code::RkeUnsupported, format!("the RKE cluster ran Kubernetes {version}"))
            .evidence(format!(
                "data is served by the minor version that wrote it, and keelson knows {}",
                Release::known()
            ))
            .remedy(format!("Upgrade it with RKE, and take a new snapshot. Or {EXTRACT}."))
    })
}

fn identity(rke: &RkeState, origin: &str) -> Result<RkeIdentity, Finding> {
    let ca_key = rke.ca_key.as_ref().ok_or_else(|| {
        Finding::error(Code::RkeUnsupported, "the key of the RKE cluster's CA is missing")
            .evidence(format!("{origin} has none for `kube-ca`, as after `rke up --custom-certs`"))
            .remedy(format!(
                "Put the key into that entry's `keyPEM`, and give the file with --rkestate. Or {EXTRACT}."
            ))
    })?;
    let unusable = |entry: &str, error: ImportError| invalid(origin, format!("`{entry}`: {error}"));
    let keys = rke.encryption_keys.iter().cloned();
    Ok(RkeIdentity {
        ca: Ca::import(&rke.ca, ca_key).map_err(|error| unusable("kube-ca", error))?,
        token_key: SigningKey::import(&rke.token_key)
            .map_err(|error| unusable("kube-service-account-token", error))?,
        encryption_keys: keys
            .map(|key| EncryptionKey {
                name: key.name,
                secret: key.secret,
                provider: Some(key.provider.to_owned()),
            })
            .collect(),
    })
}
