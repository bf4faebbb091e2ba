//! Clears a node of one side's pods, links and rules, so that the other side can start: RKE or keelson. The kubelet's
//! directory stays, with the pods' volumes.

use std::path::Path;

use anyhow::{Context, Error, Result};
use keelson_core::node::{CNI_CONFIG_DIR, Handover, KUBELET_DIR, RUN_DIR};
use keelson_core::{Code, Failure, Finding};

use super::firewall::{self, RKE_NETWORKS};
use super::tenancy::{Arrival, Database};
use super::tree::{self, Eraser};
use super::{check_paths, images, ipvs, pods, remove_links, tools};
use crate::network::conflist;
use crate::network::netlink::Netlink;
use crate::tools::Tools;
use crate::{files, launch};

/// They sort before keelson's, and the first name wins.
const RKE_CONFLISTS: [&str; 2] = ["10-canal.conflist", "10-flannel.conflist"];
const PARKED: &str = "parked";

/// `order` is a [`Handover`] in JSON, which may be too long for an argument. The process must have one thread. It can be run again after a failure.
pub fn hand_over(data_dir: &Path, order: &Path) -> Result<(), Failure> {
    check_paths(data_dir, &[]).map_err(Failure::bad_input)?;
    launch::enter_host()?;
    let run = || {
        let threads = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let tools = tools(data_dir, None)?;
        let handover = serde_json::from_slice(&std::fs::read(order)?).context("cannot read the order")?;
        threads.context("cannot set up timers")?.block_on(async {
            match &handover {
                Handover::CopyImages { docker_socket, images } => {
                    images::copy(&tools, data_dir, docker_socket, images).await
                }
                Handover::FromRke { kubelet_root, replaces_network } => {
                    clear_rke(&tools, Path::new(kubelet_root), *replaces_network).await
                }
                Handover::ToRke { kubelet_root } => {
                    clear_keelson(&tools, data_dir, Path::new(kubelet_root)).await
                }
            }
        })
    };
    run().map_err(|error: Error| {
        Finding::error(Code::HandoverFailed, "the node could not be handed over").caused_by(&*error).into()
    })
}

async fn clear_rke(tools: &Tools, kubelet_root: &Path, replaces_network: bool) -> Result<()> {
    pods::terminate().await?;
    pods::kill(None).await?;
    if kubelet_root != Path::new(KUBELET_DIR) {
        forget_pods(kubelet_root)?;
    }
    firewall::remove_rkes(tools, replaces_network).await?;
    if !replaces_network {
        return Ok(());
    }
    let netlink = Netlink::open()?;
    // The kernel takes no second tunnel with flannel's VNI and port.
    let is_rkes = |name: &str| name == "cni0" || name.starts_with("flannel.") || name.starts_with("cali");
    for link in netlink.links().await?.iter().filter(|link| is_rkes(&link.name)) {
        netlink.delete_link(link).await?;
    }
    // No plugin was told that these pods are gone.
    let prefix = kubelet_root.ancestors().nth(3).unwrap_or(Path::new("/"));
    for network in RKE_NETWORKS {
        Eraser::keeping(&[]).erase(&prefix.join("var/lib/cni/networks").join(network))?;
    }
    let conflists = RKE_CONFLISTS.map(|name| Path::new(CNI_CONFIG_DIR).join(name));
    conflists.iter().try_for_each(|file| rename(file, &file.with_extension(PARKED)))
}

async fn clear_keelson(tools: &Tools, data_dir: &Path, kubelet_root: &Path) -> Result<()> {
    pods::terminate().await?;
    pods::kill(Some(data_dir)).await?;
    if kubelet_root != Path::new(KUBELET_DIR) {
        forget_pods(Path::new(KUBELET_DIR))?;
    }
    let database = Database::read(data_dir)?;
    pods::remove_namespaces(&database, Arrival::of(data_dir))?;
    pods::remove_shim_sockets()?;
    remove_links().await?;
    firewall::remove(tools, &database).await?;
    ipvs::remove(tools).await?;
    files::remove(&conflist::path())?;
    let conflists = RKE_CONFLISTS.map(|name| Path::new(CNI_CONFIG_DIR).join(name));
    conflists.iter().try_for_each(|file| rename(&file.with_extension(PARKED), file))?;
    for root in [&data_dir.join("containerd"), Path::new(RUN_DIR)] {
        tree::unmount_below(root, &[])?;
        Eraser::keeping(&[]).erase(root)?;
    }
    Ok(())
}

/// For the directory of a kubelet whose successor has another, and would never unmount these volumes.
fn forget_pods(kubelet_root: &Path) -> Result<()> {
    let pods = kubelet_root.join("pods");
    tree::unmount_below(&pods, &[])?;
    Eraser::keeping(&[]).erase(&pods)
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    files::absent_is_fine(std::fs::rename(from, to)).context(format!("cannot move {}", from.display()))
}
