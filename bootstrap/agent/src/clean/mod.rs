//! Takes everything of keelson's off a host, once its containers are gone.

mod firewall;
mod handover;
mod images;
mod ipvs;
mod pods;
mod tenancy;
mod tree;

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Error, Result};
use keelson_core::node::{CNI_BIN_DIR, KUBELET_DIR, RUN_DIR, VIRTUAL_LABEL};
use keelson_core::{Code, Failure, Finding};

pub use self::handover::hand_over;
use self::tenancy::{Arrival, Database};
use self::tree::Eraser;
use crate::launch::runtime::{self, Image};
use crate::launch::{self, cni_plugins};
use crate::network::netlink::Netlink;
use crate::network::{BRIDGE, CANARY_LINK, TUNNEL, conflist, leases};
use crate::tools::Tools;
use crate::{files, mounts};

/// Ours, even if an administrator gave them a disk of their own: they are emptied and stay mounted.
const OWN_DISKS: [&str; 3] = ["etcd", "containerd", "images"];
const POD_LOGS: &str = "/var/log/pods";
/// The kubelet keeps links to the pods' logs here, and other programs keep logs of their own.
const LOG_LINKS: &str = "/var/log/containers";
/// Shared with any other containerd on the host.
const RUNC_STATE: &str = "/run/containerd/runc/k8s.io";
/// The kubelet writes this, so that logind gives pods their time at a shutdown.
const SHUTDOWN_DELAY: &str = "/etc/systemd/logind.conf.d/99-kubelet.conf";

/// Removes pods, mounts, links, rules, cgroups and files, except what lies in `keep`. The process must have
/// one thread. It can be run again after a failure.
pub fn clean(data_dir: &Path, keep: &[PathBuf]) -> Result<(), Failure> {
    check_paths(data_dir, keep).map_err(Failure::bad_input)?;
    let image = Image::open().ok();
    launch::enter_host()?;
    let threads = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let threads = threads.context("cannot set up timers").map_err(|error| incomplete(&error))?;
    let eraser = Eraser::keeping(keep);
    // The kubelet's directory and kube-proxy's rules are someone else's on a host that never was our node.
    if runtime::store(data_dir).exists() || runtime::links().exists() || conflist::path().exists() {
        threads.block_on(clean_node(data_dir, image, &eraser))?;
    }
    // Last, since a second attempt needs the runtime's tools.
    let mut roots = OWN_DISKS.map(|name| data_dir.join(name)).to_vec();
    roots.extend([data_dir, Path::new(RUN_DIR)].map(Path::to_owned));
    all_done(roots.iter().map(|root| eraser.erase(root)).collect())
}

fn check_paths(data_dir: &Path, keep: &[PathBuf]) -> Result<(), Finding> {
    let plain =
        |path: &Path| path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
    let wrong_data_dir = (!plain(data_dir) || !data_dir.ends_with("keelson")).then_some(data_dir);
    match wrong_data_dir.or(keep.iter().map(PathBuf::as_path).find(|path| !plain(path))) {
        None => Ok(()),
        Some(path) => {
            Err(Finding::error(Code::NodeCleanRefused, "nothing was removed, since a path looks wrong")
                .evidence(path.display().to_string())
                .remedy("Give absolute paths without `..`. The data directory's name is always `keelson`."))
        }
    }
}

async fn clean_node(data_dir: &Path, image: Option<Image>, eraser: &Eraser) -> Result<(), Failure> {
    let tools = tools(data_dir, image).map_err(|error| incomplete(&error))?;
    pods::kill(Some(data_dir)).await?;
    let (arrival, database) =
        (Arrival::of(data_dir), Database::read(data_dir).map_err(|error| incomplete(&error))?);
    let mut outcomes = vec![
        pods::remove_namespaces(&database, arrival),
        pods::remove_shim_sockets(),
        remove_links().await,
        firewall::remove(&tools, &database).await,
        ipvs::remove(&tools).await,
        pods::remove_cgroups(&tools).await,
    ];
    let hosts_own = tree::mounted_directly_in(Path::new(KUBELET_DIR)).map_err(|error| incomplete(&error))?;
    for root in [Path::new(RUN_DIR), Path::new(KUBELET_DIR), &data_dir.join("containerd")] {
        outcomes.push(tree::unmount_below(root, &hosts_own));
    }
    let eraser = eraser.sparing_older_than(arrival).also_keeping(hosts_own);
    let mut roots = files::children(RUNC_STATE);
    roots.retain(|container| database.has_id_in(files::name_of(container)));
    roots.extend([KUBELET_DIR, POD_LOGS].map(PathBuf::from));
    outcomes.extend(roots.iter().map(|root| eraser.erase(root)));
    outcomes.extend([remove_log_links(), remove_cni(data_dir, &database), remove_shutdown_delay(arrival)]);
    remove_shared_directories(arrival);
    all_done(outcomes)
}

/// Any runtime will do. With none, the host's own programs are tried.
fn tools(data_dir: &Path, image: Option<Image>) -> Result<Tools> {
    match (runtime::kept(data_dir).first(), image) {
        (Some(dir), _) => runtime::link(dir),
        (None, Some(image)) => Ok(runtime::install(data_dir, &image)?.tools),
        (None, None) => Ok(Tools { home: runtime::links() }),
    }
}

async fn remove_links() -> Result<()> {
    let netlink = Netlink::open()?;
    netlink.delete_labelled(VIRTUAL_LABEL).await?;
    for route in netlink.routes().await?.iter().filter(|route| route.ours) {
        netlink.delete_route(route).await?;
    }
    let links = netlink.links().await?;
    let bridge = links.iter().find(|link| link.name == BRIDGE).map(|link| link.index);
    for link in &links {
        let pods = bridge.is_some() && link.bridge == bridge && link.name.starts_with("veth");
        if pods || [BRIDGE, TUNNEL, CANARY_LINK].contains(&link.name.as_str()) {
            netlink.delete_link(link).await?;
        }
    }
    Ok(())
}

fn remove_log_links() -> Result<()> {
    let mut links = files::children(LOG_LINKS);
    links.retain(|link| link.read_link().is_ok_and(|log| log.starts_with(POD_LOGS) && !log.exists()));
    links.iter().try_for_each(|link| files::remove(link))
}

fn remove_shutdown_delay(arrival: Arrival) -> Result<()> {
    let file = Path::new(SHUTDOWN_DELAY);
    if arrival.came_after(file) != Some(true) {
        files::remove(file)?;
    }
    file.parent().into_iter().for_each(|dir| arrival.remove_if_unused(dir));
    Ok(())
}

fn remove_cni(data_dir: &Path, database: &Database) -> Result<()> {
    let prefix = format!("{}-", conflist::NETWORK);
    let mut ours = files::children(leases::CNI_RESULTS);
    ours.retain(|result| {
        files::name_of(result).starts_with(&prefix) || database.has_id_in(files::name_of(result))
    });
    ours.extend(cni_plugins::installed(data_dir));
    ours.extend([files::draft_of(&conflist::path()), conflist::path()]);
    ours.iter().try_for_each(|file| files::remove(file))
}

/// `/etc/cni/net.d` is not among them, whoever made it: a containerd of the host's watches it, and from version
/// 2.1 on exits when it goes.
fn remove_shared_directories(arrival: Arrival) {
    let volume_plugins = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
    for (dir, levels) in
        [(leases::CNI_RESULTS, 2), (CNI_BIN_DIR, 2), (volume_plugins, 4), (LOG_LINKS, 1), (RUNC_STATE, 1)]
    {
        Path::new(dir).ancestors().take(levels).for_each(|dir| arrival.remove_if_unused(dir));
    }
}

fn all_done(outcomes: Vec<Result<()>>) -> Result<(), Failure> {
    let findings: Vec<_> =
        outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).map(incomplete).collect();
    if findings.is_empty() { Ok(()) } else { Err(findings.into()) }
}

fn incomplete(error: &Error) -> Finding {
    Finding::error(Code::NodeCleanIncomplete, "something of the cluster's is still on the host")
        .caused_by(&**error)
        .remedy("Free what the evidence names, or reboot the host, and run `keelson remove` again.")
}

fn mount_points() -> Result<Vec<PathBuf>> {
    Ok(mounts::read()?.into_iter().map(|mount| mount.point).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_directory_named_keelson_is_cleaned() {
        let accepted = |data_dir: &str, keep: &str| check_paths(Path::new(data_dir), &[keep.into()]).is_ok();
        assert!(accepted("/opt/rke/var/lib/keelson/", "/backups"));
        for data_dir in
            ["/", "", "/var/lib", "var/lib/keelson", "/var/lib/keelson/..", "/var/lib/not-keelson"]
        {
            assert!(!accepted(data_dir, "/backups"), "{data_dir}");
        }
        assert!(!accepted("/var/lib/keelson", "snapshots"));
    }
}
