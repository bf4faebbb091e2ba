//! The state's record of images: which applications every node keeps, and the digest that each name stands for.
//!
//! Bundles write it. What was loaded before there was a record is learnt from the hosts that hold the state, and
//! never from a worker.

use std::collections::{BTreeMap, BTreeSet};

use keelson_airgap::{Digests, Stored};
use keelson_core::Finding;
use keelson_images::{Reference, Role, SystemImages};
use keelson_plan::State;

use super::target;
use crate::hosts::ImageRecord;
use crate::{Fleet, Machine, each};

/// By canonical name.
type Listing = BTreeMap<String, Stored>;

pub(super) struct HostStore {
    node: String,
    holds_state: bool,
    listing: Result<Listing, Finding>,
}

/// All names are canonical.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Record {
    pub digests: Digests,
    applications: BTreeSet<String>,
}

/// The record's applications, by whether a node can be given them.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Supply {
    pub at_hand: Vec<String>,
    /// They must not keep a cluster down: after a restore onto new hosts, all may be gone.
    pub lost: Vec<String>,
}

/// For a cluster that goes from `base` to running `system`.
pub(crate) async fn next_record(
    fleet: &Fleet,
    base: Option<&State>,
    system: &SystemImages,
) -> Result<ImageRecord, Finding> {
    let record = Record::of(fleet, base).await?;
    let needed = record.needed(fleet, base, Some(system)).await?;
    Ok(ImageRecord {
        digests: settled(base.map(|state| &state.image_digests), needed),
        applications: record.applications,
    })
}

/// The state once the bundles are loaded. `None` if there is no cluster, or its record stays as it is.
pub(super) async fn after_load(
    fleet: &Fleet,
    system: Option<&SystemImages>,
    prune: bool,
) -> Result<Option<State>, Finding> {
    let Some(state) = fleet.state() else { return Ok(None) };
    let mut record = Record::of(fleet, Some(state)).await?;
    if prune {
        record.applications = bundled_applications(fleet);
    }
    let needed = record.needed(fleet, Some(state), system).await?;
    let next = state.changed(|next| {
        next.image_digests = if prune { needed } else { settled(Some(&state.image_digests), needed) };
        next.application_images = Some(record.applications);
        Ok::<_, Finding>(())
    })?;
    Ok((next.generation != state.generation).then_some(next))
}

impl Record {
    /// The state's, with the applications of the bundles at hand. A bundle's digests come before the record's.
    pub async fn of(fleet: &Fleet, state: Option<&State>) -> Result<Self, Finding> {
        let mut record = state.map_or_else(Self::default, |state| Self {
            digests: state.image_digests.clone(),
            applications: state.application_images.clone().unwrap_or_default(),
        });
        let has_record = state.is_some_and(|state| state.application_images.is_some());
        // A restore onto hosts with no cluster brings a record that knows nothing of what they were loaded with.
        let began_with_cluster = fleet.state().is_some();
        if !has_record || !began_with_cluster {
            record.learn(&believed(stores(fleet).await)?);
        }
        record.applications.extend(bundled_applications(fleet));
        Ok(record)
    }

    fn learn(&mut self, listings: &[&Listing]) {
        for (name, stored) in listings.iter().copied().flatten() {
            self.digests.extend(agreed(name, listings).map(|digest| (name.clone(), digest)));
            self.applications.extend(stored.is_application.then(|| name.clone()));
        }
    }

    /// The digests of the applications, of `system`, and of the system images that the cluster runs now.
    async fn needed(
        &self,
        fleet: &Fleet,
        state: Option<&State>,
        system: Option<&SystemImages>,
    ) -> Result<Digests, Finding> {
        let running =
            state.into_iter().flat_map(|state| [Some(&state.images), state.upgrading_from.as_ref()]);
        let roles = running.chain([system]).flatten().flat_map(|images| &images.names);
        // The seed goes straight into Docker, and no store has it.
        let system_names = roles.filter(|(role, _)| **role != Role::Seed).map(|(_, name)| name);
        let overrides = canonical(fleet.cluster.system_images.values());
        let names = canonical(system_names.chain(&overrides).chain(&self.applications));
        let mut needed = Digests::new();
        for name in names {
            let mut digest =
                fleet.hosts.images.library.digest(&name).or_else(|| self.digests.get(&name).cloned());
            // One from a registry reaches the stores only after this, and would change the state again next time.
            if digest.is_none() && !overrides.contains(&name) {
                digest = agreed(&name, &believed(stores(fleet).await)?);
            }
            needed.extend(digest.map(|digest| (name, digest)));
        }
        Ok(needed)
    }

    pub async fn supply(&self, fleet: &Fleet) -> Result<Supply, Finding> {
        let mut supply = Supply::default();
        for name in &self.applications {
            let is_at_hand =
                fleet.hosts.images.library.has(name) || self.is_stored(name, stores(fleet).await)?;
            if is_at_hand { &mut supply.at_hand } else { &mut supply.lost }.push(name.clone());
        }
        Ok(supply)
    }

    /// The hosts whose stores are worth reading for these images: all that hold the state, and a few workers for each.
    pub async fn likely_sources<'a>(
        &self,
        fleet: &'a Fleet,
        names: impl Iterator<Item = &String>,
    ) -> Vec<&'a Machine> {
        const WORKERS_FOR_EACH: usize = 3;
        let mut nodes = BTreeSet::new();
        for name in canonical(names) {
            let lists_it = |store: &&HostStore| {
                let stored = store.listing.as_ref().ok().and_then(|listing| listing.get(&name));
                stored.is_some_and(|stored| {
                    self.digests.get(&name).is_none_or(|digest| *digest == stored.digest)
                })
            };
            let workers = stores(fleet).await.iter().filter(|store| !store.holds_state).filter(lists_it);
            nodes.extend(workers.take(WORKERS_FOR_EACH).map(|store| store.node.as_str()));
            nodes.extend(fleet.holders().map(Machine::name));
        }
        nodes.into_iter().filter_map(|node| fleet.machines.get(node)).collect()
    }

    /// Whether some store may give the image. While a host with the state cannot be read, no is not known.
    fn is_stored(&self, name: &str, stores: &[HostStore]) -> Result<bool, Finding> {
        let may_give = |store: &HostStore| {
            let stored = store.listing.as_ref().ok().and_then(|listing| listing.get(name));
            stored.is_some_and(|stored| {
                self.digests.get(name).map_or(store.holds_state, |digest| *digest == stored.digest)
            })
        };
        if stores.iter().any(may_give) { Ok(true) } else { believed(stores).map(|_| false) }
    }
}

fn bundled_applications(fleet: &Fleet) -> BTreeSet<String> {
    canonical(fleet.hosts.images.bundled_applications().iter())
}

/// A name that is none is left for the delivery to refuse.
fn canonical<'a>(names: impl Iterator<Item = &'a String>) -> BTreeSet<String> {
    names.map(|name| name.parse::<Reference>().map_or_else(|_| name.clone(), |it| it.canonical())).collect()
}

async fn stores(fleet: &Fleet) -> &[HostStore] {
    let read = async |machine: &Machine| HostStore {
        node: machine.name().to_owned(),
        holds_state: machine.holds_state(),
        listing: keelson_airgap::stored(&target(fleet, machine)).await,
    };
    fleet.hosts.images.stores.get_or_init(|| Box::pin(each(fleet.machines.values().map(read)))).await
}

/// What the hosts with the state list. Fails if one of them could not be read.
fn believed(stores: &[HostStore]) -> Result<Vec<&Listing>, Finding> {
    let holders = stores.iter().filter(|store| store.holds_state);
    holders.map(|store| store.listing.as_ref().map_err(Finding::clone)).collect()
}

/// The digest that all who list the name give it. Where they differ, nothing says which is newer.
fn agreed(name: &str, listings: &[&Listing]) -> Option<String> {
    let mut digests = listings.iter().filter_map(|listing| listing.get(name)).map(|stored| &stored.digest);
    let first = digests.next()?;
    digests.all(|digest| digest == first).then(|| first.clone())
}

/// Digests that are no longer needed leave only with another change, so that a second `up` has nothing to write.
fn settled(recorded: Option<&Digests>, needed: Digests) -> Digests {
    match recorded {
        Some(recorded) if needed.iter().all(|(name, digest)| recorded.get(name) == Some(digest)) => {
            recorded.clone()
        }
        _ => needed,
    }
}

#[cfg(test)]
mod tests {
    use keelson_core::Code;

    use super::*;

    fn map(pairs: &[(&str, &str)]) -> Digests {
        pairs.iter().map(|(name, digest)| (name.to_string(), digest.to_string())).collect()
    }

    /// Names that begin with `app` are applications.
    fn store(holds_state: bool, pairs: &[(&str, &str)]) -> HostStore {
        let listed = |(name, digest): (String, String)| {
            let is_application = name.starts_with("app");
            (name, Stored { digest, is_application })
        };
        HostStore {
            node: String::new(),
            holds_state,
            listing: Ok(map(pairs).into_iter().map(listed).collect()),
        }
    }

    fn unreadable(holds_state: bool) -> HostStore {
        HostStore {
            node: String::new(),
            holds_state,
            listing: Err(Finding::error(Code::ImageStoreUnreadable, "damaged")),
        }
    }

    #[test]
    fn a_first_record_takes_nothing_from_a_worker() {
        let stores = [
            store(false, &[("app", "bad"), ("etcd", "bad"), ("app-planted", "bad")]),
            unreadable(false),
            store(true, &[("app", "1"), ("etcd", "2"), ("app-moved", "old")]),
            store(true, &[("app", "1"), ("app-moved", "new")]),
        ];
        let mut record = Record::default();
        record.learn(&believed(&stores).unwrap());
        assert_eq!(record.digests, map(&[("app", "1"), ("etcd", "2")]));
        assert_eq!(Vec::from_iter(record.applications), ["app", "app-moved"]);
        assert!(believed(&[store(true, &[]), unreadable(true)]).is_err());
    }

    #[test]
    fn a_workers_copy_counts_only_with_the_recorded_digest() {
        let record = Record { digests: map(&[("app", "1")]), ..Record::default() };
        let beside = |other: HostStore, digest: &str| {
            let worker = store(false, &[("app", digest), ("app-planted", digest)]);
            let stores = [other, worker];
            ["app", "app-planted"].map(|name| record.is_stored(name, &stores).ok())
        };
        assert_eq!(beside(store(true, &[]), "1"), [Some(true), Some(false)]);
        assert_eq!(beside(unreadable(false), "bad"), [Some(false), Some(false)]);
        assert_eq!(beside(unreadable(true), "1"), [Some(true), None]);
    }

    #[test]
    fn the_run_after_an_upgrade_leaves_the_record_as_it_is() {
        let recorded = map(&[("etcd:old", "1"), ("etcd:new", "2")]);
        assert_eq!(settled(Some(&recorded), map(&[("etcd:new", "2")])), recorded);
        for needed in [map(&[("etcd:new", "3")]), map(&[("etcd:new", "2"), ("app", "4")])] {
            assert_eq!(settled(Some(&recorded), needed.clone()), needed);
        }
    }
}
