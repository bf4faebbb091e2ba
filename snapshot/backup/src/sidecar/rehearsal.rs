//! The daily rehearsal of a restore, from the local store, with what the machine has to spare.

use std::sync::Arc;
use std::time::Duration;

use keelson_core::{Events, Finding};
use keelson_format::{Keyring, scratch_failed};
use thread_priority::{ThreadPriority, set_current_thread_priority};

use super::Shared;
use crate::restore::{Rehearsal, Source, rehearse};

/// Soon enough to show a fault on a cluster's first day, and late enough to stay out of its start.
const FIRST_AFTER: Duration = Duration::from_secs(900);
const EVERY: Duration = Duration::from_secs(24 * 3600);

pub(super) async fn run(shared: Arc<Shared>) {
    let settings = &shared.settings;
    let Some((local, own)) =
        settings.destinations.iter().find(|to| !to.store.is_shared()).zip(settings.own.as_ref())
    else {
        return;
    };
    let source = Source {
        snapshot: "latest".to_owned(),
        point: settings.record_changes.then_some(keelson_format::changes::Point::End),
        stores: vec![local.store.clone()],
        cluster_id: settings.cluster_id.clone(),
        s3: Default::default(),
        keyring: Keyring::default().with_mac_key(own.mac_key.clone()),
    };
    // The members' sidecars start together, and should not all load their disks at once.
    tokio::time::sleep(FIRST_AFTER.mul_f64(1.0 + fastrand::f64())).await;
    loop {
        let outcome = at_low_priority(source.clone()).await;
        shared.status().rehearsal = Some((shared.now(), outcome.is_ok()));
        match outcome {
            Ok(done) => shared.events.step(format!("rehearsed a restore of {}", done.provenance)),
            Err(finding) => shared.events.warn(finding),
        }
        tokio::time::sleep(EVERY).await;
    }
}

/// On a thread and a runtime of its own: the threads and programs that it starts inherit its priority.
async fn at_low_priority(source: Source) -> Result<Rehearsal, Finding> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let work = move || {
        // At the usual priority it is still worth doing.
        let _ = set_current_thread_priority(ThreadPriority::Min);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime
            .map_err(|error| scratch_failed(&error))?
            .block_on(Box::pin(rehearse(&source, &Events::discard())))
    };
    std::thread::Builder::new()
        .spawn(move || drop(sender.send(work())))
        .map_err(|error| scratch_failed(&error))?;
    receiver.await.map_err(|error| scratch_failed(&std::io::Error::other(error)))?
}

#[cfg(test)]
mod tests {
    use keelson_etcd_fixture::Etcd;

    use super::*;
    use crate::store::Directory;
    use crate::{Destination, SaveRequest, save};

    #[tokio::test]
    async fn a_rehearsal_tells_a_good_store_from_an_empty_one() {
        let (etcd, directory) = (Etcd::start().await, tempfile::tempdir().unwrap());
        etcd.put("a", "1").await;
        let to = Destination::new(Arc::new(Directory::new(directory.path())));
        let source = Source {
            snapshot: "latest".to_owned(),
            point: Some(keelson_format::changes::Point::End),
            stores: vec![to.store.clone()],
            cluster_id: None,
            s3: Default::default(),
            keyring: Keyring::default(),
        };
        assert!(at_low_priority(source.clone()).await.is_err());
        save(&etcd.connection(), &SaveRequest::default(), &[to], &Events::discard()).await.unwrap();
        assert_eq!(at_low_priority(source).await.unwrap().keys, 1);
    }
}
