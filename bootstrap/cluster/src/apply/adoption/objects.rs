//! The objects of the side that leaves.

use keelson_core::Finding;
use keelson_plan::access;

use crate::apply::Run;
use crate::hosts::{Api, ApiOf, Kind, Object, Platform};
use crate::rke::leftovers;

impl<H: Platform> Run<'_, H> {
    async fn delete_object(&self, object: Object<'_>) -> Result<(), Finding> {
        let doing = format!("delete {}/{}", object.kind.plural, object.name);
        self.through_api(&self.fleet.events, &doing, async |api| api.delete_object(object).await).await
    }

    pub(super) async fn delete_own_objects(&self) -> Result<(), Finding> {
        self.release_flannel().await?;
        for object in access::objects().0 {
            let kind = if object["kind"] == "ClusterRole" {
                Kind::CLUSTER_ROLES
            } else {
                Kind::CLUSTER_ROLE_BINDINGS
            };
            self.delete_object(kind.named(object["metadata"]["name"].as_str().unwrap_or_default())).await?;
        }
        Ok(())
    }

    pub(super) async fn delete_rke_objects(&self) -> Result<(), Finding> {
        for object in leftovers::of_adoption(&self.fleet.cluster) {
            self.delete_object(object).await?;
        }
        let list = async |api: &ApiOf<H>| api.objects(Kind::JOBS).await;
        for job in self.through_api(&self.fleet.events, "list the Jobs", list).await? {
            if let Some(name) = job["metadata"]["name"].as_str().filter(|name| leftovers::is_addon_job(name))
            {
                self.delete_object(Kind::JOBS.in_system(name)).await?;
            }
        }
        self.forget_flannel().await
    }
}
