//! Keys that are still in use, and that lie on a host which should no longer have them.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use keelson_core::{Code, Finding};
use keelson_spec::Cluster;
use serde::{Deserialize, Serialize};

use super::{Issuer, State, holds_state};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormerHolder {
    pub address: Ipv4Addr,
    /// Names the keys that the state had then, and reveals none.
    pub keys: BTreeSet<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyKind {
    Ca,
    ServiceAccount,
    Encryption,
}

impl KeyKind {
    fn description(self) -> &'static str {
        match self {
            Self::Ca => "the certificate authorities' keys",
            Self::ServiceAccount => "the key that signs service-account tokens",
            Self::Encryption => "the key that encrypts Secrets",
        }
    }

    fn rotation_flag(self) -> &'static str {
        match self {
            Self::Ca => "--ca",
            Self::ServiceAccount => "--service-account-key",
            Self::Encryption => "--encryption-key",
        }
    }
}

struct KeyInUse {
    kind: KeyKind,
    name: String,
}

pub(super) fn token_key_name(public: &str) -> String {
    keelson_pki::sha256_hex(public.as_bytes())
}

/// Keys that are in use, and that someone else has.
struct Exposed {
    descriptions: String,
    rotation: String,
}

impl Exposed {
    fn among(in_use: &[KeyInUse], names: &BTreeSet<String>) -> Option<Self> {
        let kinds: BTreeSet<_> =
            in_use.iter().filter(|key| names.contains(&key.name)).map(|key| key.kind).collect();
        let list = |text: fn(KeyKind) -> &'static str| Vec::from_iter(kinds.iter().copied().map(text));
        (!kinds.is_empty()).then(|| Self {
            descriptions: list(KeyKind::description).join(", "),
            rotation: format!("keelson cert rotate {}", list(KeyKind::rotation_flag).join(" ")),
        })
    }
}

impl State {
    fn keys_in_use(&self) -> Vec<KeyInUse> {
        let key = |kind, name: &str| KeyInUse { kind, name: name.to_owned() };
        let trusts = Issuer::ALL.map(|issuer| self.trust(issuer));
        let cas = trusts.iter().flat_map(|trust| trust.also_trusted.iter().chain([&trust.signer]));
        (cas.map(|ca| key(KeyKind::Ca, &ca.0.serial)))
            .chain(self.token_verifiers().map(|public| key(KeyKind::ServiceAccount, &token_key_name(public))))
            .chain(self.encryption_keys.iter().map(|it| key(KeyKind::Encryption, &it.name)))
            .collect()
    }

    /// Notes the holders from which the file takes that part. Call it before `nodes` follows the file.
    pub(super) fn note_former_holders(&mut self, cluster: &Cluster) {
        self.note_holders_gone(|name, _| !cluster.node(name).is_some_and(|node| holds_state(&node.roles)));
    }

    /// Notes the holders, given by name and recorded address, whose hosts no longer have that part.
    pub fn note_holders_gone(&mut self, is_gone: impl Fn(&str, Ipv4Addr) -> bool) {
        let keys: BTreeSet<_> = self.keys_in_use().into_iter().map(|key| key.name).collect();
        for (name, node) in &self.nodes {
            if holds_state(&node.roles()) && is_gone(name, node.cluster_address) {
                let former = FormerHolder { address: node.cluster_address, keys: BTreeSet::new() };
                self.former_holders.entry(name.clone()).or_insert(former).keys.extend(keys.clone());
            }
        }
    }

    /// Drops the hosts whose keys are all retired, and those that `is_settled`: cleaned, or holders again.
    pub fn forget_former_holders(&mut self, is_settled: impl Fn(&str, Ipv4Addr) -> bool) {
        let in_use = self.keys_in_use();
        self.former_holders.retain(|name, former| {
            !is_settled(name, former.address) && in_use.iter().any(|key| former.keys.contains(&key.name))
        });
    }

    /// A warning for each host that may still have keys, until the keys on it are retired.
    pub fn exposed_keys(&self) -> Vec<Finding> {
        let in_use = self.keys_in_use();
        let on_host = |(name, former): (&String, &FormerHolder)| {
            let Exposed { descriptions, rotation } = Exposed::among(&in_use, &former.keys)?;
            let message = "a host that no longer holds the state still has keys that are in use";
            let finding = Finding::warning(Code::KeysExposed, message)
                .host(name)
                .evidence(format!("{} has, in the state or in its snapshots, {descriptions}", former.address))
                .remedy(format!(
                    "Run `{rotation}`. It also has the key that authenticates snapshots, so change the credentials of any bucket."
                ));
            Some(finding)
        };
        // An adoption has a finding of its own, and its commit replaces them.
        let with_rke =
            Exposed::among(&in_use, &self.rke_keys).filter(|_| self.adoption.is_none()).map(
                |Exposed { descriptions, rotation }| {
                    Finding::warning(Code::KeysExposed, "the cluster still uses keys that RKE had")
                .evidence(format!(
                    "RKE's snapshots and rkestate hold, and any of its nodes could read, {descriptions}"
                ))
                .remedy(format!("Run `{rotation}`. That ends the kubeconfigs and tokens which rest on them."))
                },
            );
        self.former_holders.iter().filter_map(on_host).chain(with_rke).collect()
    }
}
