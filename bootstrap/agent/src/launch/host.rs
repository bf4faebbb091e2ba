//! What a reboot takes from a host and Kubernetes needs.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use keelson_core::node::{KUBELET_DIR, RUN_DIR, SHIM_CGROUP};
use nix::mount::{MsFlags, mount};

use crate::network::{conflist, leases};
use crate::tools::Tools;
use crate::{files, mounts};

pub(super) fn boot_id() -> Result<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the kernel's boot ID")
}

/// After a reboot the CNI configuration would start pods before routes and policies are back, and no
/// address is in use any more.
pub(super) fn forget_last_boot(data_dir: &Path) -> Result<()> {
    let (marker, boot) = (Path::new(RUN_DIR).join("boot"), boot_id()?);
    if fs::read_to_string(&marker).is_ok_and(|seen| seen == boot) {
        return Ok(());
    }
    files::remove(&conflist::path())?;
    leases::forget_all(data_dir)?;
    files::write(&marker, boot.as_bytes(), 0o644)
}

/// Volume drivers mount inside their own pod and rely on it showing on the host. systemd sets this up at
/// boot; other init systems do not.
pub(super) fn share_mounts() -> Result<()> {
    files::make_dir(Path::new(KUBELET_DIR))?;
    let kubelet = fs::canonicalize(KUBELET_DIR).context(format!("cannot resolve {KUBELET_DIR}"))?;
    let mounts = mounts::read()?;
    let shared = |path: &Path| mounts::covering(&mounts, path).is_some_and(|mount| mount.shared);
    if shared(Path::new("/")) && shared(&kubelet) {
        return Ok(());
    }
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_SHARED | MsFlags::MS_REC, None::<&str>)
        .context("cannot make the host's mounts shared")
}

pub(super) fn make_shim_cgroup() -> Result<()> {
    for root in mounts::cgroup_roots(&mounts::read()?) {
        let group = root.join(SHIM_CGROUP.trim_start_matches('/'));
        files::make_dir(&group)?;
        // Under v1 a new cpuset is empty and takes no process. The root of v2 has no such files.
        for name in ["cpuset.cpus", "cpuset.mems"] {
            if let Ok(all) = fs::read(root.join(name)) {
                let own = group.join(name);
                if fs::read(&own).is_ok_and(|own| own.trim_ascii().is_empty()) {
                    fs::write(&own, all).context(format!("cannot write {}", own.display()))?;
                }
            }
        }
    }
    Ok(())
}

/// The outcome is not checked: the module may be built in, and whatever needs it says so if it is missing.
pub(super) fn load_module(tools: &Tools, name: &str) {
    if !Path::new("/sys/module").join(name).exists() {
        let _ = tools.command("modprobe").arg(name).stdout(Stdio::null()).stderr(Stdio::null()).status();
    }
}

/// Forwarding, and netfilter on bridges: without it, neither Services nor policies work between two pods
/// of one node.
pub(crate) fn tune_kernel(tools: &Tools) -> Result<()> {
    switch_on("ipv4/ip_forward")?;
    if !Path::new("/proc/sys/net/bridge").exists() {
        load_module(tools, "br_netfilter");
    }
    switch_on("bridge/bridge-nf-call-iptables").context("cannot use the kernel module br_netfilter")
}

fn switch_on(setting: &str) -> Result<()> {
    let path = format!("/proc/sys/net/{setting}");
    if fs::read(&path).is_ok_and(|value| value.trim_ascii() == b"1") {
        return Ok(());
    }
    fs::write(&path, "1").context(format!("cannot set {path}"))
}
