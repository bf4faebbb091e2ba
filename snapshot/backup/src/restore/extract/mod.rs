//! Kubernetes objects out of a snapshot, in a form that `kubectl apply` takes.
//!
//! Only the wanted keys go into the scratch etcd. That is quick for any size of cluster, and the API
//! server never sees a webhook that it could call.

mod api_server;
mod select;
mod tidy;

use keelson_core::{Code, Events, Finding, Secret};
use keelson_format::Verified;
use keelson_format::kubernetes::{Place, classify};
use serde_json::Value;

pub(crate) use self::api_server::ApiServer;
pub use self::select::Selection;
pub(crate) use self::select::names_kind;
use super::Fetched;
use super::scratch::{Etcd, private_directory};
use crate::blocking;

const ENCRYPTED: &[u8] = b"k8s:enc:";

struct Stored {
    place: Place,
    key: Vec<u8>,
    value: Vec<u8>,
}

/// The API server's EncryptionConfiguration, if one was saved with `--include`.
pub fn included_encryption_config(snapshot: &Verified) -> Option<Secret> {
    let texts = snapshot.files.iter().filter(|file| file.path != keelson_format::STATE_FILE);
    let mut texts = texts.filter_map(|file| std::str::from_utf8(&file.bytes).ok());
    texts.find(|text| text.contains("EncryptionConfiguration") && text.contains("providers")).map(Secret::new)
}

/// In the order in which to apply them.
pub async fn extract(
    fetched: Fetched,
    selection: &Selection,
    encryption: Option<&Secret>,
    events: &Events,
) -> Result<Vec<Value>, Finding> {
    let wanted = selection.clone();
    let stored = blocking(move || pick(&fetched, &wanted)).await?;
    if let Some(sealed) = stored.iter().find(|it| encryption.is_none() && it.value.starts_with(ENCRYPTED)) {
        return Err(Finding::error(
            Code::ObjectEncrypted,
            format!("{}/{} is encrypted at rest", sealed.place.kind, sealed.place.name),
        )
        .evidence("the snapshot holds no EncryptionConfiguration")
        .remedy("Give the API server's file with --encryption-provider-config."));
    }
    // Custom resources are stored as JSON. The built-in kinds are protobuf, which an API server must decode.
    let (plain, coded): (Vec<_>, Vec<_>) = stored.into_iter().partition(|it| it.value.starts_with(b"{"));
    let mut objects = Vec::new();
    for it in plain {
        objects.push(
            serde_json::from_slice(&it.value).map_err(|error| undecodable(&it.place, error.to_string()))?,
        );
    }
    if !coded.is_empty() {
        let directory = private_directory()?;
        let etcd = Etcd::start(directory.path(), &directory.path().join("etcd"), 0, events).await?;
        for it in &coded {
            etcd.member.call(etcd.member.client().put(it.key.clone(), it.value.clone(), None)).await?;
        }
        let api = ApiServer::start(directory.path(), etcd.member.endpoint(), encryption, events).await?;
        for it in &coded {
            objects.push(api.get(&it.place).await.map_err(|why| undecodable(&it.place, why))?);
        }
    }
    let tidy::Tidied { objects, left_out } = tidy::for_apply(objects, selection.kind.is_none());
    if !left_out.is_empty() {
        events.warn(
            Finding::warning(Code::ObjectsLeftOut, "objects that their controllers make again are left out")
                .evidence(left_out.join("\n"))
                .remedy("If one is needed as it was, extract it by KIND/NAME."),
        );
    }
    Ok(objects)
}

fn pick(fetched: &Fetched, selection: &Selection) -> Result<Vec<Stored>, Finding> {
    let (mut stored, mut near) = (Vec::new(), Vec::new());
    fetched.for_each_key(|change| {
        let place = classify(change.key);
        if selection.takes(&place) {
            stored.push(Stored { place, key: change.key.to_vec(), value: change.value.to_vec() });
        } else if near.len() < 8 && selection.is_near(&place) {
            let namespace = place.namespace.map_or(String::new(), |name| format!(" in {name}"));
            near.push(format!("{}/{}{namespace}", place.kind, place.name));
        }
    })?;
    if stored.is_empty() {
        let similar = if near.is_empty() { "nothing similar".to_owned() } else { near.join(", ") };
        return Err(Finding::error(
            Code::ObjectNotFound,
            format!("{selection} is not found at revision {}", fetched.revision()),
        )
        .evidence(format!("there is {similar}"))
        .remedy("Check the kind, the name and --namespace, or choose an earlier snapshot or time."));
    }
    Ok(stored)
}

fn undecodable(place: &Place, why: String) -> Finding {
    Finding::error(Code::ObjectUndecodable, format!("cannot decode {}/{}", place.kind, place.name))
        .evidence(why)
        .remedy("Use a kube-apiserver of the cluster's version, and the cluster's own --encryption-provider-config.")
}
