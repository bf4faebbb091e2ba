//! The bundle: one file that carries images to a site with no network, and their way from it to each host.

mod appliance;
mod archive;
mod bundle;
mod create;
mod deliver;
mod digest;
mod engine;
mod files;
mod image;
mod inventory;
mod oci;
mod push;
mod registry;
mod sbom;
mod search;
mod served;
mod signature;
mod store;

use keelson_core::{Code, Finding};

pub use bundle::Bundle;
pub use create::{Created, Recipe, Sources, create};
pub use deliver::{
    Delivered, Digests, KEPT_REPORT, Kept, KeptReport, Library, Stored, Target, Wanted, await_kept,
    fetch_blobs, offer_blobs, receive, stored,
};
pub use digest::Digest;
pub use inventory::{ImageRecord, Inventory};
pub use push::{Pushed, push};
pub use registry::Registries;
pub use served::{Served, served};
pub use signature::{PublicKey, SigningKey};
pub use store::{PodImage, Store};

/// Runs file and compression work off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}

fn parse_name(name: &str) -> Result<keelson_images::Reference, Finding> {
    name.parse().map_err(|error: keelson_images::BadReference| {
        Finding::error(Code::ImageName, format!("{name:?} is not an image name"))
            .caused_by(&error)
            .remedy("Write it as [registry/]repository[:tag][@sha256:digest].")
    })
}
