//! The request that makes an object appear, sent so that it replaces no other.
//!
//! `If-None-Match: *` decides a race. Some servers ignore it and some refuse it, so the name is also looked up
//! just before.

use aws_lc_rs::digest::{Context, SHA256};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use keelson_core::Finding;

use super::S3;
use super::errors::explain;
use crate::store::{Creation, Existing, Store, unreadable};

/// Tells our own bytes from another writer's.
#[derive(Clone)]
pub(super) struct Content {
    size: u64,
    hash: Context,
}

impl Content {
    pub fn empty() -> Self {
        Self { size: 0, hash: Context::new(&SHA256) }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.size += bytes.len() as u64;
        self.hash.update(bytes);
    }

    fn is_same_as(&self, other: Self) -> bool {
        self.hash.clone().finish().as_ref() == other.hash.finish().as_ref()
    }
}

impl S3 {
    /// `send` takes the value of `If-None-Match`.
    pub(super) async fn commit<T, E, F>(
        &self,
        name: &str,
        existing: Existing,
        ours: &Content,
        send: impl Fn(Option<String>) -> F,
    ) -> Result<Creation, Finding>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        if existing == Existing::Replace {
            let sent = send(None).await;
            return sent.map(|_| Creation::Done).map_err(|error| explain(self.doing("write", name), &error));
        }
        let mut is_conditional = true;
        loop {
            if let Some(creation) = self.outcome(name, ours).await? {
                return Ok(creation);
            }
            let Err(error) = send(is_conditional.then(|| "*".to_owned())).await else {
                return Ok(Creation::Done);
            };
            let status = error.raw_response().map(|response| response.status().as_u16());
            if is_conditional && is_unimplemented(status, error.code()) {
                is_conditional = false;
                continue;
            }
            let refusal = explain(self.doing("write", name), &error);
            // The SDK repeats a request whose answer was lost, and is then refused because of the first.
            return match status {
                Some(404 | 409 | 412) => self.outcome(name, ours).await?.ok_or(refusal),
                _ => Err(refusal),
            };
        }
    }

    /// `None` while no object has the name.
    async fn outcome(&self, name: &str, ours: &Content) -> Result<Option<Creation>, Finding> {
        let request = self.clients().await?.quick.get_object().bucket(&self.bucket).key(self.key(name)?);
        let mut reply = match request.send().await {
            Err(error) if error.code() == Some("NoSuchKey") => return Ok(None),
            reply => reply.map_err(|error| explain(self.doing("write", name), &error))?,
        };
        if reply.content_length.is_some_and(|length| length.unsigned_abs() != ours.size) {
            return Ok(Some(Creation::NameTaken));
        }
        let mut found = Content::empty();
        while let Some(piece) = reply.body.next().await {
            let piece =
                piece.map_err(|error| unreadable(&self.locate(name), &std::io::Error::other(error)))?;
            found.add(&piece);
        }
        Ok(Some(if ours.is_same_as(found) { Creation::Done } else { Creation::NameTaken }))
    }
}

/// Whether the answer may mean that the server has no conditional writes.
fn is_unimplemented(status: Option<u16>, code: Option<&str>) -> bool {
    matches!(
        (status, code),
        (Some(501), _)
            | (_, Some("NotImplemented"))
            | (Some(400), None | Some("InvalidArgument" | "InvalidRequest" | "NotSupported"))
    )
}
