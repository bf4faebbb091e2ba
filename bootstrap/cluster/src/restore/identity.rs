//! Whether a snapshot may go onto these hosts, and the state that the cluster then has. Pure.

use keelson_core::{Code, Failure, Finding};
use keelson_format::{Authenticity, Verified};
use keelson_images::SystemImages;
use keelson_plan::State;
use keelson_plan::state::{EncryptionKey, KeyRotation};
use keelson_spec::Cluster;

/// Puts a restored state above any that a lost host may still hold.
const GENERATION_LEAP: u64 = 1000;

/// Consent that `--yes` does not give.
#[derive(Debug, Clone, Copy, Default)]
pub struct Allow {
    pub other_cluster: bool,
    pub unverified: bool,
}

/// What a snapshot says of itself.
pub(super) struct Claims<'a> {
    authenticity: Authenticity,
    cluster_id: Option<&'a str>,
    cluster_name: Option<&'a str>,
}

impl<'a> Claims<'a> {
    pub fn of(snapshot: &'a Verified) -> Self {
        let summary = snapshot.manifest.as_ref().map(|manifest| &manifest.summary);
        Self {
            authenticity: snapshot.authenticity,
            cluster_id: summary.map(|summary| summary.cluster_id.as_str()),
            cluster_name: summary.and_then(|summary| summary.cluster_name.as_deref()),
        }
    }
}

pub(super) fn check(claims: &Claims, ours: Option<&State>, allow: Allow) -> Result<(), Failure> {
    let findings = refusals(claims, ours.map(|state| state.cluster_id.as_str()), allow);
    if findings.is_empty() { Ok(()) } else { Err(findings.into()) }
}

fn refusals(claims: &Claims, ours: Option<&str>, allow: Allow) -> Vec<Finding> {
    let other = ours.zip(claims.cluster_id).filter(|(ours, theirs)| ours != theirs && !allow.other_cluster);
    let other = other.map(|(ours, theirs)| {
        Finding::error(Code::SnapshotOfOtherCluster, "the snapshot is of another cluster than these hosts hold")
            .evidence(format!("it is of {theirs} ({}), and the hosts hold {ours}", claims.cluster_name.unwrap_or("no name")))
            .remedy("To replace this cluster's data, authorities and keys with that one's, add --allow-other-cluster.")
    });
    let why = match claims.authenticity {
        Authenticity::Authentic => None,
        Authenticity::Unsigned => Some("it has no MAC, so anyone with the public key could have forged it"),
        Authenticity::UnknownKey => {
            Some("its MAC is from a key that is not in hand: another cluster's, or a forger's")
        }
    };
    let unverified = why.filter(|_| !allow.unverified).map(|why| {
        Finding::error(Code::SnapshotUnauthenticated, "nothing proves who wrote this snapshot")
            .evidence(why)
            .remedy("Give its cluster's recovery key with --identity. If you trust the file, add --allow-unverified.")
    });
    other.into_iter().chain(unverified).collect()
}

/// The hosts keep who they are. The data brings what it cannot be used without.
pub(super) fn merge(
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
            .evidence("it was not taken from a keelson cluster, so it lacks authorities and keys")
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
            images_for(&theirs.images.kubernetes, cluster.kubernetes_version.as_deref(), running, &at_hand)?;
        if images != next.images {
            let recorded =
                theirs.image_digests.iter().filter(|(name, _)| images.names.values().any(|it| it == *name));
            next.image_digests.extend(recorded.map(|(name, digest)| (name.clone(), digest.clone())));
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

fn minor(version: &str) -> Vec<&str> {
    version.split('.').take(2).collect()
}

/// Data is served by the minor version that wrote it. A change of version is only ever the file's.
fn images_for(
    needed: &str,
    asked: Option<&str>,
    running: Option<&SystemImages>,
    at_hand: &[SystemImages],
) -> Result<SystemImages, Finding> {
    let refuse = |evidence: String, remedy: String| {
        Finding::error(Code::SnapshotNeedsVersion, format!("this snapshot needs Kubernetes {needed}"))
            .evidence(evidence)
            .remedy(remedy)
    };
    let wanted = asked.or(running.map(|images| images.kubernetes.as_str())).unwrap_or(needed);
    if minor(wanted) != minor(needed) {
        let remedy = format!(
            "Set `kubernetes_version: {needed}`, restore, and upgrade afterwards. Hosts that never ran it need its --bundle."
        );
        return Err(refuse(format!("the cluster would run {wanted}"), remedy));
    }
    let fitting =
        || running.into_iter().chain(at_hand).filter(|images| minor(&images.kubernetes) == minor(needed));
    let chosen = fitting().find(|images| images.kubernetes == wanted).or_else(|| fitting().next());
    chosen.cloned().ok_or_else(|| {
        refuse("no bundle at hand carries it".into(), "Give that version's bundle with --bundle.".into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_doubt_needs_its_own_consent() {
        let codes = |authenticity, cluster_id, ours, other_cluster, unverified| {
            let claims = Claims { authenticity, cluster_id, cluster_name: None };
            let found = refusals(&claims, ours, Allow { other_cluster, unverified });
            found.iter().map(|finding| finding.code.as_str()).collect::<Vec<_>>().join(" ")
        };
        use Authenticity::*;
        assert_eq!(codes(Authentic, Some("a"), Some("a"), false, false), "");
        assert_eq!(codes(Authentic, Some("a"), None, false, false), "");
        assert_eq!(codes(Authentic, Some("b"), Some("a"), false, true), "snapshot-of-other-cluster");
        assert_eq!(codes(Authentic, Some("b"), Some("a"), true, false), "");
        assert_eq!(codes(Unsigned, Some("a"), Some("a"), true, false), "snapshot-unauthenticated");
        assert_eq!(codes(UnknownKey, Some("a"), None, true, false), "snapshot-unauthenticated");
        assert_eq!(codes(Unsigned, None, Some("a"), false, true), "");
    }

    #[test]
    fn a_key_that_comes_back_stays_until_the_secrets_are_written_again() {
        use KeyRotation::{Reading, Writing};
        let keys = |names: &str| -> Vec<EncryptionKey> {
            let key = |name: &str| EncryptionKey { name: name.into(), secret: Default::default() };
            names.split(' ').map(key).collect()
        };
        let added = |ours: &str, key_rotation: Option<KeyRotation>, theirs: &str| {
            let frozen = State::parse(include_bytes!("../../../plan/tests/planner/state-1.json")).unwrap();
            let mut state = State { encryption_keys: keys(ours), key_rotation, ..frozen };
            add_keys(&mut state, &keys(theirs));
            (state.encryption_keys, state.key_rotation)
        };
        assert_eq!(added("now", None, "now"), (keys("now"), None));
        assert_eq!(added("now", None, "old"), (keys("now old"), Some(Writing)));
        assert_eq!(added("now next", Some(Reading), "old"), (keys("now old next"), Some(Reading)));
    }

    #[test]
    fn a_snapshot_from_before_an_upgrade_says_which_version_it_needs() {
        let images = |version: &str| SystemImages { kubernetes: version.into(), names: Default::default() };
        let (old, new) = (images("1.33.4"), images("1.34.3"));
        let both = [new.clone(), old.clone()];
        let refusal = images_for("1.33.4", None, Some(&new), &both).unwrap_err();
        assert_eq!(refusal.message, "this snapshot needs Kubernetes 1.33.4");
        assert_eq!(images_for("1.33.4", Some("1.33"), Some(&new), &both), Ok(old.clone()));
        assert_eq!(images_for("1.33.4", None, None, &both), Ok(old));
        assert!(images_for("1.33.4", None, None, &both[..1]).is_err());
        assert_eq!(images_for("1.34.1", None, Some(&new), &[]), Ok(new));
    }
}
