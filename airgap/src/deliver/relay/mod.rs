//! Hosts pass blobs on to each other, so that a large cluster's images do not all leave through one link.
//!
//! This only fills a host's store ahead of its delivery, which names the images, checks every blob, and sends what is
//! still lacking. So a giver needs no trust, and a firewall between hosts costs only time.

mod exchange;
mod roster;

use std::net::Ipv4Addr;
use std::time::Duration;

use keelson_core::{Events, Finding, units};
use keelson_host::Probe;
use tokio::sync::watch;
use tokio::time::timeout;

pub use self::exchange::{fetch_blobs, offer_blobs};
use self::roster::{Roster, Source};
use super::{Delivered, Target};
use crate::oci::{self, Descriptor};

/// For a probe to answer, and for a transfer to get going.
const GRACE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Relay(watch::Sender<Roster<Peer>>);

#[derive(Clone)]
struct Peer {
    probe: Probe,
    data_dir: String,
    address: Ipv4Addr,
}

/// A host's place among the givers. Dropping it unconfirmed gives it up.
pub struct Place<'a> {
    relay: &'a Relay,
    name: &'a str,
    /// While the host fetches from it.
    giver: Option<String>,
    is_confirmed: bool,
    pub fetched: Delivered,
}

impl Relay {
    /// Waits until another host has these blobs and fetches them from there, unless this is one of the first.
    pub async fn prefetch<'a>(
        &'a self,
        target: &Target<'a>,
        blobs: &[&Descriptor],
        events: &Events,
    ) -> Place<'a> {
        let name = target.host.name();
        let mut place =
            Place { relay: self, name, giver: None, is_confirmed: false, fetched: Delivered::default() };
        // The host that keelson runs on shares its link.
        let Some(address) = target.address.filter(|_| !target.host.is_local()) else { return place };
        let own = Peer { probe: target.probe.clone(), data_dir: target.data_dir.to_owned(), address };
        let Source::Peer { name: giver, host } = self.await_source(name, &own, blobs, events).await else {
            return place;
        };
        place.giver = Some(giver.clone());
        events.status(format!("fetching images from {giver}"));
        match transfer(&host, &own, blobs).await {
            Ok(sizes) => {
                let bytes = sizes.iter().fold(0, |sum: u64, size| sum.saturating_add(*size));
                place.fetched = Delivered { blobs: sizes.len(), bytes };
                if bytes > 0 {
                    self.0.send_modify(Roster::note_success);
                    events.step(format!("fetched {} of images from {giver}", units::bytes(bytes)));
                }
            }
            Err(why) => {
                self.0.send_modify(|roster| roster.note_failure_from(&giver));
                events.step(format!("could not fetch images from {giver}, so keelson sends them: {why}"));
            }
        }
        place.leave_giver();
        place
    }

    async fn await_source(
        &self,
        name: &str,
        own: &Peer,
        blobs: &[&Descriptor],
        events: &Events,
    ) -> Source<Peer> {
        let (digests, mut changes) =
            (blobs.iter().map(|blob| blob.digest.clone()).collect(), self.0.subscribe());
        loop {
            let mut source = None;
            // An assignment frees nobody, so it wakes nobody.
            self.0.send_if_modified(|roster| {
                source = roster.assign(name, own, &digests);
                false
            });
            if let Some(source) = source {
                return source;
            }
            events.status("waiting for another host to pass its images on");
            let _ = changes.changed().await;
        }
    }
}

async fn transfer(giver: &Peer, taker: &Peer, blobs: &[&Descriptor]) -> Result<Vec<u64>, String> {
    let list = oci::json(&blobs).map_err(|error| error.to_string())?;
    // The taker watches the rate itself. This is for one that hangs.
    let limit =
        2 * GRACE + Duration::from_secs(crate::image::total_size(blobs.iter().copied()) / exchange::SLOWEST);
    let offer = within(GRACE, giver.probe.offer_blobs(&giver.data_dir, giver.address, &list)).await?;
    within(limit, taker.probe.fetch_blobs(&taker.data_dir, giver.address, offer, &list, GRACE)).await
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, Finding>>) -> Result<T, String> {
    let outcome =
        timeout(limit, call).await.map_err(|_| format!("no answer in {}", units::duration(limit)))?;
    outcome.map_err(|finding| format!("{}: {}", finding.message, finding.evidence))
}

impl Place<'_> {
    /// The host has its blobs, and can pass them on.
    pub fn confirm(mut self) {
        self.is_confirmed = true;
    }

    fn leave_giver(&mut self) {
        if let Some(giver) = self.giver.take() {
            self.relay.0.send_modify(|roster| roster.note_taken_from(&giver));
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.leave_giver();
        self.relay.0.send_modify(|roster| match self.is_confirmed {
            true => roster.note_delivered(self.name),
            false => roster.strike(self.name),
        });
    }
}
