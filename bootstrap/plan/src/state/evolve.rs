//! How the state follows the cluster file.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use keelson_core::{Code, Consent, Finding, Secret};
use keelson_images::SystemImages;
use keelson_pki::{Keys, PkiError};
use keelson_spec::Cluster;
use serde::{Deserialize, Serialize};

use super::{EncryptionKey, FORMAT, Issuer, RecordedNode, State, Trust};
use crate::{Tuning, version};

/// What the cluster knows of its recovery key: never the key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub recipient: String,
    pub mac_key: Secret,
    pub confirmed: bool,
}

/// What one run brings to the state.
pub struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub applied_file: Secret,
    /// Where each node's cluster traffic goes. A node that is missing here is left as recorded.
    pub addresses: BTreeMap<String, Ipv4Addr>,
    pub images: SystemImages,
    pub image_digests: BTreeMap<String, String>,
    pub application_images: BTreeSet<String>,
    pub tuning: Tuning,
    pub host_keys: BTreeMap<String, String>,
    pub now: i64,
    pub keys: &'a dyn Keys,
}

impl<'a> Inputs<'a> {
    /// For [`State::create`]. The rest comes when the state follows the file.
    pub fn of_new_cluster(cluster: &'a Cluster, images: SystemImages, keys: &'a dyn Keys, now: i64) -> Self {
        Self {
            cluster,
            images,
            now,
            keys,
            applied_file: Secret::default(),
            addresses: BTreeMap::new(),
            image_digests: BTreeMap::new(),
            application_images: BTreeSet::new(),
            tuning: Tuning::default(),
            host_keys: BTreeMap::new(),
        }
    }
}

impl State {
    /// The state of a new cluster, before [`State::follow`] has given it nodes.
    pub fn create(inputs: &Inputs, recovery: Recovery) -> Result<Self, PkiError> {
        let keys = inputs.keys;
        Ok(Self {
            format: FORMAT,
            generation: 0,
            cluster_id: keys.random_hex(8)?,
            cluster_name: inputs.cluster.name.clone(),
            established: false,
            pod_range: inputs.cluster.network.pod_range,
            service_range: inputs.cluster.network.service_range,
            images: inputs.images.clone(),
            upgrading_from: None,
            may_have_newer_clients: false,
            image_digests: BTreeMap::new(),
            application_images: None,
            tuning: inputs.tuning,
            nodes: BTreeMap::new(),
            revoked: BTreeSet::new(),
            former_holders: BTreeMap::new(),
            host_keys: BTreeMap::new(),
            applied_file: Secret::default(),
            backup_stores: BTreeSet::new(),
            recovery,
            kubernetes_ca: Trust::generate(Issuer::Kubernetes, keys, inputs.now)?,
            etcd_ca: Trust::generate(Issuer::Etcd, keys, inputs.now)?,
            front_proxy_ca: Trust::generate(Issuer::FrontProxy, keys, inputs.now)?,
            ca_rotation: None,
            leaves: BTreeMap::new(),
            service_account: keys.signing_key()?,
            token_key_rotation: None,
            earlier_token_keys: Vec::new(),
            encryption_keys: vec![EncryptionKey::generate(keys)?],
            custom_encryption: None,
            key_rotation: None,
            rke_keys: BTreeSet::new(),
            adoption: None,
            revoked_users: BTreeMap::new(),
            has_strong_ciphers: true,
        })
    }

    /// The state that the file asks for. It is this one, generation included, if nothing differs.
    pub fn follow(&self, inputs: &Inputs) -> Result<Self, Finding> {
        let cluster = inputs.cluster;
        self.check_fixed_settings(cluster)?;
        self.check_no_rename(inputs)?;
        if !self.revoked_users.is_empty() {
            super::rotation::check_can_revoke(cluster)?;
        }
        self.check_new_addresses(inputs)?;
        self.changed(|next| {
            next.note_former_holders(cluster);
            for node in &cluster.nodes {
                if let Some(address) = inputs.addresses.get(&node.name) {
                    next.nodes.insert(node.name.clone(), RecordedNode::of(node, *address));
                }
            }
            let wanted: BTreeSet<_> = cluster.nodes.iter().map(|node| &node.name).collect();
            next.revoked.extend(self.nodes.keys().cloned());
            next.revoked.retain(|name| !wanted.contains(name));
            if next.images.kubernetes != inputs.images.kubernetes {
                next.upgrading_from = Some(next.images.clone());
            }
            next.images = inputs.images.clone();
            next.image_digests = inputs.image_digests.clone();
            next.application_images = Some(inputs.application_images.clone());
            next.tuning = next.tuning.max(inputs.tuning);
            next.host_keys.extend(inputs.host_keys.clone());
            next.applied_file = inputs.applied_file.clone();
            next.backup_stores = backup_stores(cluster);
            next.custom_encryption = cluster.api_server.custom_encryption.clone();
            Ok(next.issue_leaves(cluster, inputs.keys, inputs.now, true)?)
        })
    }

    /// What going from this state to `next` would do that needs consent.
    pub fn consents_for(&self, next: &State) -> Vec<Consent> {
        let (from, to) = (self.images.kubernetes.to_string(), next.images.kubernetes.to_string());
        let version = (from != to).then_some(Consent::ChangeVersion { from, to });
        let (before, after) = (self.dns_domains(), next.dns_domains());
        let dropped = before.difference(&after).next().filter(|_| self.established);
        let domain = (dropped.zip(after.difference(&before).next()))
            .map(|(from, to)| Consent::ChangeDnsDomain { from: from.to_string(), to: to.to_string() });
        let stores = self.backup_stores.difference(&next.backup_stores).cloned();
        version
            .into_iter()
            .chain(version::containerd_consent(&self.images, &next.images))
            .chain(domain)
            .chain(
                next.revoked_users
                    .keys()
                    .filter(|user| !self.revoked_users.contains_key(*user))
                    .map(|user| Consent::RevokeUser { user: user.clone() }),
            )
            .chain(stores.map(|store| Consent::StopSnapshots { store }))
            .collect()
    }

    /// The cluster would route a node's own traffic to pods or Services. One that stands there already may stay.
    fn check_new_addresses(&self, inputs: &Inputs) -> Result<(), Finding> {
        for (index, node) in inputs.cluster.nodes.iter().enumerate() {
            let recorded = self.nodes.get(&node.name).map(|recorded| recorded.cluster_address);
            let Some(address) = inputs.addresses.get(&node.name).filter(|it| Some(**it) != recorded) else {
                continue;
            };
            if let Some(range) = [self.pod_range, self.service_range].iter().find(|it| it.contains(address)) {
                let message = format!("the node address {address} lies in a range of the cluster");
                return Err(Finding::error(Code::ConfigNodeInRange, message)
                    .host(&node.name)
                    .line(inputs.cluster.lines.of(&format!("nodes.{index}.address")))
                    .evidence(format!("traffic to {range} is routed to pods or Services"))
                    .remedy(
                        "Give the node another `internal_address`. For a new cluster, choose a `cluster_cidr` and \
                         `service_cluster_ip_range` that the hosts' networks do not use.",
                    ));
            }
        }
        Ok(())
    }

    pub(crate) fn check_fixed_settings(&self, cluster: &Cluster) -> Result<(), Finding> {
        let fixed = |what: &str, path: &str, was: String| {
            Err(Finding::error(Code::SettingIsFixed, format!("{what} of a standing cluster cannot change"))
                .evidence(format!("the cluster has {was}"))
                .remedy("Put it back, or `keelson remove` the cluster and make it again.")
                .line(cluster.lines.of(path)))
        };
        if self.pod_range != cluster.network.pod_range {
            return fixed(
                "the pod range",
                "services.kube-controller.cluster_cidr",
                self.pod_range.to_string(),
            );
        }
        if self.service_range != cluster.network.service_range {
            let path = "services.kube-api.service_cluster_ip_range";
            return fixed("the service range", path, self.service_range.to_string());
        }
        if self.established
            && self.custom_encryption.is_some()
            && cluster.api_server.custom_encryption.is_none()
        {
            let was = "a custom_config, without which its Secrets cannot be read".to_owned();
            return fixed("the secrets encryption", "services.kube-api", was);
        }
        Ok(())
    }

    /// Taken for one node leaving and another joining, a rename would wipe the host.
    fn check_no_rename(&self, inputs: &Inputs) -> Result<(), Finding> {
        let cluster = inputs.cluster;
        let names: BTreeMap<_, _> =
            self.nodes.iter().map(|(name, node)| (node.cluster_address, name)).collect();
        for (index, node) in cluster.nodes.iter().enumerate() {
            let recorded = inputs.addresses.get(&node.name).and_then(|address| names.get(address));
            if let Some(old) = recorded.filter(|old| ***old != node.name) {
                return Err(Finding::error(
                    Code::NodeRenamed,
                    format!("this host is in the cluster as {old}"),
                )
                .host(&node.name)
                .evidence(format!("{old} and {} have the same address", node.name))
                .remedy(format!(
                    "Set `hostname_override: {old}`; or take it out of the file, run `up`, and add it again."
                ))
                .line(cluster.lines.of(&format!("nodes.{index}.address"))));
            }
        }
        Ok(())
    }
}

pub(crate) fn backup_stores(cluster: &Cluster) -> BTreeSet<String> {
    let Some(backup) = &cluster.backup else { return BTreeSet::new() };
    let local = backup.directory.clone().unwrap_or_else(|| format!("{}/snapshots", cluster.data_dir()));
    backup.s3.iter().map(|s3| format!("s3://{}/{}", s3.bucket, s3.folder)).chain([local]).collect()
}
