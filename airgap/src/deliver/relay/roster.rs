//! Who gives a host its blobs. This only decides.

use std::collections::BTreeSet;

use crate::digest::Digest;

/// So many hosts get the same blobs from keelson. In a small cluster that is all, and none waits for another.
const FIRST_HOSTS: usize = 3;
/// They share the giver's link.
const TAKERS_AT_ONCE: usize = 3;
/// Enough for all the deliveries that run at once.
const MOST_GIVERS: usize = 32;
/// Then it is the site's firewalls or an old seed image, and not one host. More than one giver's takers.
const MOST_FAILURES: usize = TAKERS_AT_ONCE + 1;

/// The hosts that have got blobs in this run, or are getting them. `H` is the way to reach one.
pub struct Roster<H> {
    givers: Vec<Giver<H>>,
    failures_in_a_row: usize,
}

struct Giver<H> {
    name: String,
    host: H,
    blobs: BTreeSet<Digest>,
    has_them: bool,
    takers: usize,
}

#[derive(Debug, PartialEq)]
pub enum Source<H> {
    Sender,
    Peer { name: String, host: H },
}

impl<H> Default for Roster<H> {
    fn default() -> Self {
        Self { givers: Vec::new(), failures_in_a_row: 0 }
    }
}

impl<H: Clone> Roster<H> {
    /// `None` while the host has to wait for a giver. Otherwise it is listed as one to come.
    pub fn assign(&mut self, name: &str, host: &H, blobs: &BTreeSet<Digest>) -> Option<Source<H>> {
        let able: Vec<_> = self.givers.iter_mut().filter(|giver| giver.blobs.is_superset(blobs)).collect();
        let count = able.len();
        let source = if count < FIRST_HOSTS || self.failures_in_a_row >= MOST_FAILURES {
            Source::Sender
        } else {
            let free = able.into_iter().filter(|giver| giver.has_them && giver.takers < TAKERS_AT_ONCE);
            let giver = free.min_by_key(|giver| giver.takers)?;
            giver.takers += 1;
            Source::Peer { name: giver.name.clone(), host: giver.host.clone() }
        };
        if count < MOST_GIVERS {
            let (name, host, blobs) = (name.to_owned(), host.clone(), blobs.clone());
            self.givers.push(Giver { name, host, blobs, has_them: false, takers: 0 });
        }
        Some(source)
    }

    pub fn note_delivered(&mut self, name: &str) {
        self.named(name).for_each(|giver| giver.has_them = true);
    }

    pub fn note_taken_from(&mut self, name: &str) {
        self.named(name).for_each(|giver| giver.takers = giver.takers.saturating_sub(1));
    }

    pub fn note_success(&mut self) {
        self.failures_in_a_row = 0;
    }

    pub fn note_failure_from(&mut self, name: &str) {
        self.failures_in_a_row += 1;
        self.strike(name);
    }

    /// Nobody waits for it or asks it again.
    pub fn strike(&mut self, name: &str) {
        self.givers.retain(|giver| giver.name != name);
    }

    fn named(&mut self, name: &str) -> impl Iterator<Item = &mut Giver<H>> {
        self.givers.iter_mut().filter(move |giver| giver.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assign(roster: &mut Roster<()>, name: &str, blobs: &[u8]) -> Option<String> {
        Some(match roster.assign(name, &(), &blobs.iter().map(|blob| Digest::of(&[*blob])).collect())? {
            Source::Sender => "keelson".to_owned(),
            Source::Peer { name, .. } => name,
        })
    }

    #[test]
    fn after_the_first_hosts_each_waits_for_one_that_has_all_its_blobs_and_is_free() {
        let roster = &mut Roster::default();
        for name in ["a", "b", "c"] {
            assert_eq!(assign(roster, name, &[1, 2]).unwrap(), "keelson");
        }
        assert_eq!(assign(roster, "d", &[1]), None);
        roster.note_delivered("b");
        assert_eq!(["d", "e", "f"].map(|name| assign(roster, name, &[1]).unwrap()), ["b"; 3]);
        assert_eq!(assign(roster, "g", &[1]), None);
        roster.note_taken_from("b");
        assert_eq!(assign(roster, "g", &[1]).unwrap(), "b");
        assert_eq!(assign(roster, "other role", &[1, 3]).unwrap(), "keelson");
    }

    #[test]
    fn where_no_transfer_works_no_host_waits() {
        let roster = &mut Roster::default();
        for name in ["a", "b", "c"] {
            assign(roster, name, &[1]);
        }
        (1..MOST_FAILURES).for_each(|_| roster.note_failure_from("gone"));
        assert_eq!(assign(roster, "d", &[1]), None);
        roster.note_failure_from("gone");
        assert_eq!(assign(roster, "d", &[1]).unwrap(), "keelson");
    }

    #[test]
    fn a_host_that_fails_makes_room_for_another() {
        let roster = &mut Roster::default();
        for name in ["a", "b", "c"] {
            assign(roster, name, &[1]);
        }
        roster.strike("a");
        assert_eq!(
            (assign(roster, "d", &[1]).unwrap().as_str(), assign(roster, "e", &[1])),
            ("keelson", None)
        );
    }
}
