//! Copies images from a host's Docker into keelson's containerd on that host.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use keelson_core::node::CONTAINERD_SOCKET;
use keelson_core::units;
use keelson_images::Reference;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use crate::tools::Tools;

const CTR: [&str; 5] = ["--address", CONTAINERD_SOCKET, "--namespace", "k8s.io", "images"];
/// With less of its disk free than this, a kubelet deletes images and evicts pods.
const LEAST_FREE_PERCENT: u64 = 15;

pub(super) async fn copy(
    tools: &Tools,
    data_dir: &Path,
    docker_socket: &str,
    images: &[String],
) -> Result<()> {
    let held = tools.run("ctr", &[&CTR[..], &["list", "--quiet"]].concat(), "").await?;
    // No runtime can have an image whose name is none.
    for image in images.iter().filter_map(|name| Some(name.parse::<Reference>().ok()?.canonical())) {
        if held.lines().any(|name| name == image) {
            continue;
        }
        let Some(found) = ask(docker_socket, &format!("/images/{image}/json")).await? else { continue };
        let found: serde_json::Value = serde_json::from_slice(&found.collect().await?.to_bytes())?;
        check_room(data_dir, found["Size"].as_u64().unwrap_or(0)).context(format!("cannot copy {image}"))?;
        if let Some(archive) = ask(docker_socket, &format!("/images/{image}/get")).await? {
            import(tools, &image, archive.into_body()).await.context(format!("cannot copy {image}"))?;
        }
    }
    Ok(())
}

/// containerd keeps an image's layers both packed and unpacked.
fn check_room(data_dir: &Path, size: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(data_dir.join("containerd")).context("cannot measure the disk")?;
    let (free, total) = (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize);
    let needed = size.saturating_mul(2).saturating_add(total / 100 * LEAST_FREE_PERCENT);
    ensure!(
        free >= needed,
        "{} has {} free, and needs {}; `docker image prune -a` frees space, and `docker system prune` would end the way back",
        data_dir.display(),
        units::bytes(free),
        units::bytes(needed)
    );
    Ok(())
}

/// `None` for what Docker does not have.
async fn ask(socket: &str, path: &str) -> Result<Option<Response<Incoming>>> {
    let stream = UnixStream::connect(socket).await.context(format!("cannot reach Docker at {socket}"))?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response =
        sender.send_request(Request::get(path).header("host", "docker").body(Empty::<Bytes>::new())?).await?;
    match response.status() {
        StatusCode::OK => Ok(Some(response)),
        StatusCode::NOT_FOUND => Ok(None),
        status => bail!(
            "Docker answers {path} with {status}: {}",
            String::from_utf8_lossy(&response.collect().await?.to_bytes())
        ),
    }
}

/// Docker's archive has no name for an image that was pulled by its digest, so the name is given.
async fn import(tools: &Tools, image: &str, mut archive: Incoming) -> Result<()> {
    let mut command = tokio::process::Command::from(tools.command("ctr"));
    command.args(CTR).args(["import", "--local", "--index-name", image, "-"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut input = child.stdin.take().context("ctr has no input")?;
    let feed = async move {
        while let Some(frame) = archive.frame().await {
            input.write_all(&frame?.into_data().unwrap_or_default()).await?;
        }
        anyhow::Ok(())
    };
    let (fed, output) = tokio::join!(feed, child.wait_with_output());
    let output = output?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        return fed.context(said.clone()).and(Err(anyhow::anyhow!(said)));
    }
    Ok(())
}
