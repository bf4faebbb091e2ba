//! What a rotation does to Secrets before it drops the old key.

use http::Method;
use keelson_core::Failure;
use serde_json::{Value, json};

use super::through_api;
use crate::api::{Api, absent_as_none, text};
use crate::{Site, all_ok, each};

const AT_ONCE: usize = 200;

struct Named {
    namespace: String,
    name: String,
}

/// Has the API server store every Secret again, and so under its newest key.
pub(crate) async fn rewrite_secrets(site: &Site) -> Result<(), Failure> {
    // An empty patch writes an object whose stored form is stale, and nothing else.
    let count = patch_secrets(site, "", &json!({})).await?;
    site.events.step(format!("{count} Secrets are stored under the new key"));
    Ok(())
}

/// Takes the token out of each Secret that holds a service account's. The controller manager then signs a new one.
pub(crate) async fn reissue_token_secrets(site: &Site) -> Result<(), Failure> {
    let selector = "type%3Dkubernetes.io%2Fservice-account-token";
    let count = patch_secrets(site, selector, &json!({"data": {"token": null}})).await?;
    site.events.step(format!("{count} Secrets get a new service-account token"));
    Ok(())
}

/// Gives how many Secrets the field selector matched.
async fn patch_secrets(site: &Site, selector: &str, patch: &Value) -> Result<usize, Failure> {
    let secrets = list_secrets(site, selector).await?;
    let patch_one = async |Named { namespace, name }: &Named| {
        let path = format!("/api/v1/namespaces/{namespace}/secrets/{name}");
        let send = async |api: &Api| absent_as_none(api.send(Method::PATCH, &path, Some(patch)).await);
        through_api(site, &site.events, &format!("store Secret {namespace}/{name} again"), send).await
    };
    for batch in secrets.chunks(AT_ONCE) {
        all_ok(each(batch.iter().map(patch_one)).await)?;
    }
    Ok(secrets.len())
}

/// All pages are read before anything is written, since the token for the next page expires within minutes.
async fn list_secrets(site: &Site, selector: &str) -> Result<Vec<Named>, Failure> {
    let (mut next, mut secrets) = (String::new(), Vec::new());
    loop {
        let path = format!("/api/v1/secrets?limit={AT_ONCE}&fieldSelector={selector}&continue={next}");
        let list = async |api: &Api| api.page(&path).await;
        let page = through_api(site, &site.events, "list the Secrets", list).await?;
        secrets.extend(page.items.iter().map(|secret| Named {
            namespace: text(&secret["metadata"]["namespace"]).to_owned(),
            name: text(&secret["metadata"]["name"]).to_owned(),
        }));
        next = page.next;
        if next.is_empty() {
            return Ok(secrets);
        }
    }
}
