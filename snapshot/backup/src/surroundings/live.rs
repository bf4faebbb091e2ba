//! A real etcd.

use std::sync::Arc;

use etcd_client::{Event, EventType, GetOptions, LeaseGrantOptions, WatchOptions, WatchResponse};
use futures::{FutureExt, StreamExt};
use keelson_etcd::{Cause, Connection, Error, Status};
use keelson_format::changes::Entry;
use keelson_format::mvcc;

use super::{Answer, Change, Etcd, Lease, Member, Message, Watch};

impl Etcd for Connection {
    fn connect(&self) -> Answer<'_, Arc<dyn Member>> {
        async move {
            let (member, _) = self.member_with_quorum().await?;
            Ok(Arc::new(member) as Arc<dyn Member>)
        }
        .boxed()
    }
}

impl Member for keelson_etcd::Member {
    fn endpoint(&self) -> &str {
        keelson_etcd::Member::endpoint(self)
    }

    fn status(&self) -> Answer<'_, Status> {
        keelson_etcd::Member::status(self).boxed()
    }

    fn revision(&self) -> Answer<'_, i64> {
        keelson_etcd::Member::revision(self).boxed()
    }

    fn has_compacted(&self, revision: i64) -> Answer<'_, bool> {
        async move {
            let mut client = self.client();
            let options = GetOptions::new().with_count_only().with_serializable().with_revision(revision);
            match self.call(client.get("health", Some(options))).await {
                Ok(_) => Ok(false),
                Err(error) if error.cause == Cause::Compacted => Ok(true),
                Err(error) => Err(error),
            }
        }
        .boxed()
    }

    fn watch(&self, from: i64) -> Answer<'_, Watch> {
        async move {
            // Without fragments, a watch that catches up gets a thousand revisions in one message. With them,
            // a message is as large as the server's limit on a request, which may be set to anything.
            let mut client =
                self.client_requiring_leader().watch_client().max_decoding_message_size(usize::MAX);
            let options = WatchOptions::new().with_all_keys().with_start_revision(from).with_fragment();
            let stream = self.call(client.watch("", Some(options))).await?;
            let endpoint = self.endpoint().to_owned();
            let messages = stream.map(move |answer| match answer {
                Ok(answer) => message_of(&endpoint, &answer),
                Err(error) => Err(Error::from_client(&endpoint, &error)),
            });
            Ok(messages.boxed())
        }
        .boxed()
    }

    fn lease(&self, id: i64) -> Answer<'_, Option<Lease>> {
        async move {
            let mut client = self.client_requiring_leader();
            let answer = self.call(client.lease_time_to_live(id, None)).await?;
            let lease = Lease { granted: answer.granted_ttl(), remaining: answer.ttl() };
            Ok((lease.granted > 0).then_some(lease))
        }
        .boxed()
    }

    fn grant(&self, id: i64, ttl: i64) -> Answer<'_, bool> {
        async move {
            let mut client = self.client_requiring_leader();
            match self.call(client.lease_grant(ttl, Some(LeaseGrantOptions::new().with_id(id)))).await {
                Ok(_) => Ok(true),
                Err(error) if error.detail.contains("lease already exists") => Ok(false),
                Err(error) => Err(error),
            }
        }
        .boxed()
    }

    fn renew(&self, id: i64) -> Answer<'_, ()> {
        async move {
            let mut client = self.client_requiring_leader();
            self.call(client.lease_keep_alive(id)).await.map(drop)
        }
        .boxed()
    }

    fn revoke(&self, id: i64) -> Answer<'_, ()> {
        async move {
            let mut client = self.client_requiring_leader();
            match self.call(client.lease_revoke(id)).await {
                Err(error) if !error.detail.contains("lease not found") => Err(error),
                _ => Ok(()),
            }
        }
        .boxed()
    }
}

fn message_of(endpoint: &str, answer: &WatchResponse) -> Result<Message, Error> {
    if answer.compact_revision() != 0 {
        let why = format!("a compaction at {} overtook the watch", answer.compact_revision());
        return Err(Error::new(endpoint, Cause::Compacted, why));
    }
    if answer.canceled() {
        let why = format!("it cancelled the watch: {}", answer.cancel_reason());
        return Err(Error::new(endpoint, Cause::Rejected, why));
    }
    let changes = answer.events().iter().filter_map(change_of);
    // The client has no method for this field.
    Ok(Message { changes: changes.collect(), is_fragment: answer.0.fragment })
}

fn change_of(event: &Event) -> Option<Change> {
    let kv = event.kv()?;
    let entry = Entry::of(&mvcc::Change {
        revision: kv.mod_revision(),
        deleted: event.event_type() == EventType::Delete,
        key: kv.key(),
        value: kv.value(),
        create_revision: kv.create_revision(),
        version: kv.version(),
        lease: kv.lease(),
    });
    Some(Change { revision: kv.mod_revision(), entry })
}
