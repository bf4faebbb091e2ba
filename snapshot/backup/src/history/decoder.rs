//! Turns stored objects into JSON. The built-in kinds are protobuf, for which a scratch API server is started.

use keelson_core::{Code, Events, Finding};
use keelson_format::kubernetes::classify;
use serde_json::Value;
use tempfile::TempDir;

use super::metadata::Encoding;
use crate::restore::{ApiServer, Etcd, private_directory};

#[derive(Default)]
pub(super) struct Decoder {
    servers: Option<Servers>,
}

/// In the order in which they must go.
struct Servers {
    api: ApiServer,
    etcd: Etcd,
    _directory: TempDir,
}

impl Servers {
    async fn start(events: &Events) -> Result<Self, Finding> {
        let directory = private_directory()?;
        let etcd = Etcd::start(directory.path(), &directory.path().join("etcd"), 0, events).await?;
        let api = ApiServer::start(directory.path(), etcd.member.endpoint(), None, events).await?;
        Ok(Self { api, etcd, _directory: directory })
    }
}

impl Decoder {
    /// `None` for a value that Kubernetes did not write.
    pub async fn decode(
        &mut self,
        key: &[u8],
        plain: &[u8],
        events: &Events,
    ) -> Result<Option<Value>, Finding> {
        let place = classify(key);
        let decoded = match Encoding::of(plain) {
            None => return Ok(None),
            Some(Encoding::Json) => serde_json::from_slice::<Value>(plain).map_err(|error| error.to_string()),
            Some(Encoding::Cbor) => Err("it is stored as CBOR".to_owned()),
            Some(Encoding::Protobuf) => {
                let servers = match self.servers.take() {
                    Some(servers) => servers,
                    None => Servers::start(events).await?,
                };
                let servers = self.servers.insert(servers);
                let member = &servers.etcd.member;
                member.call(member.client().put(key.to_vec(), plain.to_vec(), None)).await?;
                servers.api.get(&place).await
            }
        };
        decoded.map(Some).map_err(|why| {
            Finding::error(Code::ObjectUndecodable, format!("cannot decode {place}"))
                .evidence(why)
                .remedy("Use a kube-apiserver of the cluster's version. Without a kind, nothing is decoded.")
        })
    }
}
