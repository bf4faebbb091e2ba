//! What a rotation does to Secrets before it drops the old key.

use keelson_core::Failure;
use keelson_core::Finding;
use serde_json::{Value, json};

use super::Run;
use crate::hosts::{Api, Platform, SecretName};
use crate::hosts::{ApiOf, Kind, Object};
use crate::on_each;

/// One batch that fails ends the step, and its findings stay few.
const BATCH: usize = 200;

impl<H: Platform> Run<'_, H> {
    pub(super) async fn rewrite_secrets(&self) -> Result<(), Failure> {
        // An empty patch writes an object whose stored form is stale, and nothing else.
        let count = self.patch_secrets(false, &json!({})).await?;
        self.fleet.events.step(format!("{count} Secrets are stored under the new key"));
        Ok(())
    }

    /// The controller manager signs a new token for each that is taken out.
    pub(super) async fn reissue_tokens(&self) -> Result<(), Failure> {
        let count = self.patch_secrets(true, &json!({"data": {"token": null}})).await?;
        self.fleet.events.step(format!("{count} Secrets get a new service-account token"));
        Ok(())
    }

    /// Calico copies its token into a file on the host, and renews that only after hours. Without it no pod starts.
    /// The DaemonSet's controller restarts its pods one at a time.
    pub(super) async fn renew_network_plugins_token(&self) -> Result<(), Finding> {
        let now = self.fleet.hosts.now().to_string();
        let restart = json!({"spec": {"template": {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": now}}}}});
        let renew = async |api: &ApiOf<H>| {
            for set in api.objects(Kind::DAEMON_SETS).await? {
                if let [Some(name @ ("calico-node" | "canal")), namespace] =
                    ["name", "namespace"].map(|it| set["metadata"][it].as_str())
                {
                    api.patch_object(Object { kind: Kind::DAEMON_SETS, namespace, name }, &restart).await?;
                }
            }
            Ok(())
        };
        self.through_api(&self.fleet.events, "restart the network plugin", renew).await
    }

    /// Gives how many there were.
    async fn patch_secrets(&self, only_tokens: bool, patch: &Value) -> Result<usize, Failure> {
        let secrets = self.list_secrets(only_tokens).await?;
        let patch_one = async |secret: &SecretName| {
            let doing = format!("store Secret {}/{} again", secret.namespace, secret.name);
            self.through_api(&self.fleet.events, &doing, async |api| api.patch_secret(secret, patch).await)
                .await
        };
        for batch in secrets.chunks(BATCH) {
            on_each(batch, &patch_one).await?;
        }
        Ok(secrets.len())
    }

    /// All pages are read before anything is written, since the token for the next page expires within minutes.
    async fn list_secrets(&self, only_tokens: bool) -> Result<Vec<SecretName>, Failure> {
        let (mut next, mut secrets) = (String::new(), Vec::new());
        loop {
            let listing = self.through_api(&self.fleet.events, "list the Secrets", async |api| {
                api.secrets(only_tokens, &next).await
            });
            let page = listing.await?;
            secrets.extend(page.secrets);
            next = page.next;
            if next.is_empty() {
                return Ok(secrets);
            }
        }
    }
}
