//! Images from the local Docker engine.

use std::fs::File;
use std::io::{BufWriter, Write};

use bollard::Docker;
use futures::TryStreamExt;
use keelson_core::{Events, Finding};
use keelson_images::{Platform, Reference};

use super::cannot_write;
use crate::digest::CHUNK;
use crate::engine;
use crate::store::Store;

/// `docker save` of those of the images that the engine has, as a file with no name. `None` if it has none.
pub async fn save(
    names: &[Reference],
    platform: &Platform,
    store: &Store,
    events: &Events,
) -> Result<Option<File>, Finding> {
    // An engine keeps neither the manifest nor the compressed layers that a digest stands for.
    let names: Vec<_> =
        names.iter().filter(|name| name.digest().is_none()).map(Reference::to_string).collect();
    let socket = std::env::var("DOCKER_HOST").unwrap_or_else(|_| "unix:///var/run/docker.sock".to_owned());
    if names.is_empty()
        || !socket.strip_prefix("unix://").is_some_and(|path| std::path::Path::new(path).exists())
    {
        return Ok(None);
    }
    let failed = |error: bollard::errors::Error| {
        Finding::error("local-engine-failed", "cannot read images from the local Docker engine")
            .evidence(format!("{socket}: {}", keelson_core::cause_chain(&error)))
            .remedy("Check that you may use the socket, or leave the engine out with `--from registry`.")
    };
    let docker = Docker::connect_with_unix(&socket, 120, bollard::API_DEFAULT_VERSION).map_err(failed)?;
    let mut present = Vec::new();
    for name in &names {
        let found = engine::inspect(&docker, name).await.map_err(failed)?;
        if found.is_some_and(|image| image.architecture.as_ref() == Some(&platform.architecture)) {
            events.step(format!("taking {name} from the local engine"));
            present.push(name.as_str());
        }
    }
    if present.is_empty() {
        return Ok(None);
    }
    // An archive says only at its end which file is which layer, so it cannot be used as it streams.
    let unwritable = |error| cannot_write(store.root(), &error);
    let mut spool = BufWriter::with_capacity(CHUNK, tempfile::tempfile_in(store.root()).map_err(unwritable)?);
    let docker = docker.with_timeout(engine::NO_TIMEOUT);
    let mut body = std::pin::pin!(docker.export_images(&present));
    while let Some(bytes) = body.try_next().await.map_err(failed)? {
        spool.write_all(&bytes).map_err(unwritable)?;
    }
    spool.into_inner().map(Some).map_err(|error| unwritable(error.into_error()))
}
