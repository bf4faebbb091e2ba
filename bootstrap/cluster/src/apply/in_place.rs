//! Looks before writing. A plan that was made with the API down could not look, and a write that changes nothing
//! still goes through the admission webhooks, which may be down with it.

use keelson_core::Finding;

use super::{Run, through_api};
use crate::api::{Api, node_path};
use crate::observe::{has_access, marks};

impl Run<'_> {
    pub(super) async fn is_access_granted(&self) -> Result<bool, Finding> {
        through_api(self.site, &self.site.events, "list the components' rights", has_access).await
    }

    pub(super) async fn is_node_marked(&self, node: &str) -> Result<bool, Finding> {
        let Some(wanted) = self.wanted.nodes.get(node) else { return Ok(true) };
        let read = async |api: &Api| api.get(&node_path(node)).await;
        let found = through_api(self.site, &self.events(node), "read the Node", read).await?;
        Ok(found.as_ref().map(marks).is_some_and(|current| current.following(&wanted.marks) == current))
    }
}
