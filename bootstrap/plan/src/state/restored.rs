//! The state that a cluster has once its data is replaced.

use keelson_core::{Code, Consent, Finding};
use keelson_images::{Role as Image, SystemImages};
use keelson_spec::{Cluster, Node};

use super::{EncryptionKey, KeyRotation, State};
use crate::version;

/// Puts a restored state above any that a lost host may still hold.
const GENERATION_LEAP: u64 = 1000;

/// The hosts keep who they are. The data brings what it cannot be used without.
pub fn merge(
    ours: Option<&State>,
    theirs: Option<&State>,
    cluster: &Cluster,
    at_hand: &[SystemImages],
) -> Result<State, Finding> {
    let mut next = match (ours, theirs) {
        (None, None) => {
            return Err(Finding::error(
                Code::SnapshotWithoutState,
                "the snapshot holds no cluster state, nor do the hosts",
            )
            .evidence("it was taken from neither a keelson cluster nor RKE, so it lacks authorities and keys")
            .remedy("Make a cluster with `keelson up` and restore over it, or use --data-dir."));
        }
        (Some(ours), None) => ours.clone(),
        (None, Some(theirs)) => State {
            generation: theirs.generation + GENERATION_LEAP,
            cluster_name: cluster.name.clone(),
            ..theirs.clone()
        },
        // Authorities that were rotated since stay rotated.
        (Some(ours), Some(theirs)) if ours.has_same_origin(theirs) => ours.clone(),
        (Some(ours), Some(theirs)) => State {
            generation: ours.generation,
            cluster_id: ours.cluster_id.clone(),
            cluster_name: ours.cluster_name.clone(),
            images: ours.images.clone(),
            upgrading_from: ours.upgrading_from.clone(),
            may_have_newer_clients: ours.may_have_newer_clients,
            image_digests: ours.image_digests.clone(),
            application_images: ours.application_images.clone(),
            former_holders: ours.former_holders.clone(),
            tuning: ours.tuning,
            nodes: ours.nodes.clone(),
            host_keys: ours.host_keys.clone(),
            backup_stores: ours.backup_stores.clone(),
            recovery: ours.recovery.clone(),
            revoked: theirs.revoked.iter().chain(theirs.nodes.keys()).cloned().collect(),
            leaves: Default::default(),
            ..theirs.clone()
        },
    };
    if let Some(theirs) = theirs {
        add_keys(&mut next, &theirs.encryption_keys);
        let running = ours.map(|state| &state.images);
        // Hosts keep the images that they ran before an upgrade, so going back needs no bundle.
        let kept = ours.filter(|ours| ours.has_same_origin(theirs)).map(|_| theirs.images.clone());
        let at_hand = [at_hand, kept.as_slice()].concat();
        let images =
            version::for_data(theirs.images.kubernetes, cluster.kubernetes_version, running, &at_hand)?;
        if !cluster.system_images.contains_key(Image::Etcd.as_str()) {
            version::check_etcd_reads(&theirs.images, &images)?;
        }
        if images != next.images {
            let recorded =
                theirs.image_digests.iter().filter(|(name, _)| images.names.values().any(|it| it == *name));
            next.image_digests.extend(recorded.map(|(name, digest)| (name.clone(), digest.clone())));
            let ran = ours.into_iter().flat_map(|state| [Some(&state.images), state.upgrading_from.as_ref()]);
            next.may_have_newer_clients |= ran.flatten().any(|it| it.kubernetes > images.kubernetes);
            (next.images, next.upgrading_from) = (images, None);
        }
    }
    next.generation += 1;
    next.established = true;
    Ok(next)
}

/// Outside a rotation all keys but the first are dropped. So these join one, which writes the Secrets again first.
fn add_keys(next: &mut State, needed: &[EncryptionKey]) {
    for key in needed {
        if !next.encryption_keys.contains(key) {
            // The first key encrypts, and the last may be about to.
            let place = next.encryption_keys.len().min(1);
            next.encryption_keys.insert(place, key.clone());
            next.key_rotation = next.key_rotation.or(Some(KeyRotation::Writing));
        }
    }
}

/// Takes the hosts that are gone, and no longer in the file, out of `next`: they must not count towards any majority.
/// `departed` are those that left the file and answered. Gives what in that needs consent.
pub fn forget_lost_hosts(
    next: &mut State,
    ours: Option<&State>,
    cluster: &Cluster,
    departed: Vec<Node>,
) -> Vec<Consent> {
    let gone = next.nodes.keys().filter(|name| cluster.node(name).is_none());
    let mut consents: Vec<_> = gone.map(|node| Consent::RemoveNode { node: node.clone() }).collect();
    let mut reached = cluster.clone();
    reached.nodes.extend(departed.into_iter().filter(|_| ours.is_some()));
    next.forget_departed(&reached);
    match ours.map(|state| state.images.kubernetes) {
        None => next.nodes.clear(),
        Some(from) if from == next.images.kubernetes => {}
        Some(from) => consents
            .push(Consent::ChangeVersion { from: from.to_string(), to: next.images.kubernetes.to_string() }),
    }
    consents.extend(ours.and_then(|ours| version::containerd_consent(&ours.images, &next.images)));
    consents
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_comes_back_stays_until_the_secrets_are_written_again() {
        use KeyRotation::{Reading, Writing};
        let keys = |names: &str| -> Vec<EncryptionKey> {
            let key =
                |name: &str| EncryptionKey { name: name.into(), secret: Default::default(), provider: None };
            names.split(' ').map(key).collect()
        };
        let added = |ours: &str, key_rotation: Option<KeyRotation>, theirs: &str| {
            let frozen = State::parse(include_bytes!("../../tests/planner/state-1.json")).unwrap();
            let mut state = State { encryption_keys: keys(ours), key_rotation, ..frozen };
            add_keys(&mut state, &keys(theirs));
            (state.encryption_keys, state.key_rotation)
        };
        assert_eq!(added("now", None, "now"), (keys("now"), None));
        assert_eq!(added("now", None, "old"), (keys("now old"), Some(Writing)));
        assert_eq!(added("now next", Some(Reading), "old"), (keys("now old next"), Some(Reading)));
    }
}
