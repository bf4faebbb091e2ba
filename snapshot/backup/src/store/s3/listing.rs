//! Listings that are whole, or else an error.
//!
//! An answer without a Content-Length can break off unnoticed, and the SDK reads what came as if it were all.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_sdk_s3::config::interceptors::AfterDeserializationInterceptorContextRef;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use jiff::Timestamp;
use keelson_core::Finding;
use keelson_format::store::{Object, check_name};

use super::S3;
use super::errors::explain;
use crate::store::{Store, listing_incomplete};

const BROKE_OFF: &str = "the server's answer broke off before its end";

impl S3 {
    pub(super) async fn objects(&self, folder: &str) -> Result<Vec<Object>, Finding> {
        let (prefix, delimiter) = match folder.trim_end_matches('/') {
            "" => (self.prefix.clone(), Some("/".to_owned())),
            folder => (format!("{}/", self.key(folder)?), None),
        };
        let request = self.clients().await?.quick.list_objects_v2().bucket(&self.bucket).prefix(prefix);
        let request = request.set_delimiter(delimiter);
        let incomplete = |why: &'static str| listing_incomplete(&self.locate(folder), why);
        let (mut objects, mut token, mut tokens_seen) = (Vec::new(), None, BTreeSet::new());
        loop {
            let ending = Ending::default();
            let next = request.clone().set_continuation_token(token.take());
            let page = next.customize().interceptor(ending.clone()).send().await;
            if ending.was_cut() {
                return Err(incomplete(BROKE_OFF));
            }
            let page = page.map_err(|error| explain(self.doing("list", folder), &error))?;
            for entry in page.contents() {
                let size = entry.size().and_then(|size| u64::try_from(size).ok());
                let Some((key, size)) = entry.key().zip(size) else {
                    return Err(incomplete("an entry lacks its name or its size"));
                };
                // Consoles make an empty object for a folder, whose name ends in a slash.
                if let Some(name) = key.strip_prefix(&self.prefix).filter(|name| check_name(name).is_ok()) {
                    let modified =
                        entry.last_modified().and_then(|it| Timestamp::from_second(it.secs()).ok());
                    objects.push(Object {
                        name: name.to_owned(),
                        size,
                        modified: modified.unwrap_or_default(),
                    });
                }
            }
            match page.next_continuation_token().filter(|next| !next.is_empty()) {
                Some(next) if tokens_seen.insert(next.to_owned()) => token = Some(next.to_owned()),
                _ if page.is_truncated() == Some(true) => {
                    return Err(incomplete("the server says that there is more, but not where it goes on"));
                }
                _ => return Ok(objects),
            }
        }
    }

    /// The ids of the unfinished uploads of one object.
    pub(super) async fn uploads(&self, name: &str) -> Result<Uploads, Finding> {
        let (key, ending) = (self.key(name)?, Ending::default());
        let request = self.clients().await?.quick.list_multipart_uploads().bucket(&self.bucket).prefix(&key);
        let page = request.customize().interceptor(ending.clone()).send().await;
        if ending.was_cut() {
            return Err(listing_incomplete(&format!("the uploads of {}", self.locate(name)), BROKE_OFF));
        }
        let page = page.map_err(|error| explain(self.doing("list the uploads of", name), &error))?;
        let own = page.uploads().iter().filter(|upload| upload.key() == Some(key.as_str()));
        Ok(Uploads {
            ids: own.filter_map(|upload| upload.upload_id().map(str::to_owned)).collect(),
            has_more: page.is_truncated() == Some(true),
        })
    }
}

pub(super) struct Uploads {
    pub ids: Vec<String>,
    pub has_more: bool,
}

/// Looks at how the last answer to one request ended.
#[derive(Debug, Clone, Default)]
struct Ending {
    cut: Arc<AtomicBool>,
}

impl Ending {
    fn was_cut(&self) -> bool {
        self.cut.load(Ordering::Relaxed)
    }
}

impl Intercept for Ending {
    fn name(&self) -> &'static str {
        "Ending"
    }

    fn read_after_deserialization(
        &self,
        context: &AfterDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let response = context.response();
        let is_whole =
            response.body().bytes().is_some_and(|xml| closes_its_root(&String::from_utf8_lossy(xml)));
        self.cut.store(response.status().is_success() && !is_whole, Ordering::Relaxed);
        Ok(())
    }
}

/// In XML a `<` can only start a tag, so no object's name can pass for the end.
fn closes_its_root(xml: &str) -> bool {
    let mut tags = xml.split('<').skip(1).filter(|tag| !tag.starts_with(['?', '!'])).map(str::trim_end);
    let Some(root) = tags.next() else { return false };
    let name = root.split(|c: char| c == '>' || c.is_whitespace()).next();
    match tags.last() {
        Some(last) => {
            last.strip_prefix('/').and_then(|last| last.strip_suffix('>')).map(str::trim_end) == name
        }
        None => root.ends_with("/>"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_cut_anywhere_is_not_whole() {
        let full = "<?xml version=\"1.0\"?>\n<List xmlns=\"http://a/\"><Prefix/><Key>&lt;/List></Key></List>";
        for xml in [full, "<List/>", "<s3:List></s3:List >"] {
            assert!(closes_its_root(xml) && closes_its_root(&format!("{xml}\n<!-- served -->")), "{xml}");
            for length in 0..xml.len() {
                assert!(!closes_its_root(&xml[..length]), "{}", &xml[..length]);
            }
        }
    }
}
