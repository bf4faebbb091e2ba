//! Keeps shims out of the containerd container on a host with both versions of cgroups.
//!
//! There a shim leaves the container's groups of version 1 only, and runc 1.2 and later kill all that is in its
//! group of version 2 when the container stops. So containerd itself moves, and its shims are born outside.
//! The launcher stays behind as its supervisor, because Docker and systemd go by that group to end the container.

use std::convert::Infallible;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result, bail};
use keelson_core::node::SHIM_CGROUP;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

/// Where version 2 is mounted beside version 1.
const UNIFIED: &str = "/sys/fs/cgroup/unified";
/// Holds the supervisor's process ID, for its child.
const SUPERVISOR_VARIABLE: &str = "KEELSON_SUPERVISOR";
const FORWARDED: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGUSR1];

/// Asked from inside the container.
pub(super) fn needs_supervisor() -> bool {
    std::env::var_os(SUPERVISOR_VARIABLE).is_none()
        && Path::new(&format!("/proc/1/root{UNIFIED}/cgroup.procs")).exists()
}

/// Runs this command again. The program's libraries are in the image, so this comes before entering the host.
pub(super) fn start_child() -> Result<Child> {
    let program = std::env::current_exe().context("cannot find this program")?;
    Command::new(program)
        .args(std::env::args_os().skip(1))
        .env(SUPERVISOR_VARIABLE, Pid::this().to_string())
        .spawn()
        .context("cannot start containerd's launcher")
}

/// Passes signals on, and exits as the child does.
pub(super) fn supervise(mut child: Child) -> Result<Infallible> {
    let signals: SigSet = FORWARDED.into_iter().chain([Signal::SIGCHLD]).collect();
    signals.thread_block().context("cannot block signals")?;
    loop {
        if let Some(status) = child.try_wait().context("cannot wait for containerd")? {
            std::process::exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1));
        }
        let signal = signals.wait().context("cannot wait for a signal")?;
        if signal != Signal::SIGCHLD {
            kill(Pid::from_raw(child.id().cast_signed()), signal)
                .context("cannot pass a signal to containerd")?;
        }
    }
}

/// In a supervisor's child, once the shims' cgroup is made. Elsewhere it does nothing.
pub(super) fn leave_container() -> Result<()> {
    let Ok(supervisor) = std::env::var(SUPERVISOR_VARIABLE) else { return Ok(()) };
    // `docker kill` reaches only the supervisor. This setting lasts through exec, and shims do not inherit it.
    set_pdeathsig(Signal::SIGKILL).context("cannot tie containerd to its supervisor")?;
    if Pid::parent().to_string() != supervisor {
        bail!("cannot tie containerd to its supervisor: the supervisor has ended");
    }
    let members = format!("{UNIFIED}{SHIM_CGROUP}/cgroup.procs");
    std::fs::write(&members, Pid::this().to_string()).context(format!("cannot write {members}"))
}
