//! From a container into the host's file system, so that pods see the host and outlive the container.

pub(crate) mod cni_plugins;
mod host;
mod hybrid;
pub(crate) mod runtime;

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use keelson_core::node::{CONTAINERD_SOCKET, FILES_VARIABLE, RUN_DIR, files_link};
use keelson_core::{Code, Events, Finding, Pace, Progress, Wait};
use nix::sched::{CloneFlags, setns};

use self::runtime::{Image, Runtime};
use crate::files;

pub(crate) use host::tune_kernel;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Containerd,
    Kubelet,
}

impl Program {
    fn name(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::Kubelet => "kubelet",
        }
    }
}

/// Becomes `program`, and returns only if it cannot. The process must have one thread.
pub fn run(data_dir: &Path, program: Program, args: &[OsString]) -> Result<Infallible, Finding> {
    let failed = |error| not_started(program.name(), &error);
    if program == Program::Containerd && hybrid::needs_supervisor() {
        let child = hybrid::start_child().map_err(failed)?;
        // So that `docker exec` lands in the host's file system here too.
        enter_host()?;
        return hybrid::supervise(child).map_err(failed);
    }
    let image = Image::open().map_err(failed)?;
    enter_host()?;
    link_files(program.name()).map_err(failed)?;
    let runtime = prepare(data_dir, &image).map_err(failed)?;
    let (tools, home) = (&runtime.tools, &runtime.tools.home);
    match program {
        Program::Containerd => {
            host::make_shim_cgroup().map_err(failed)?;
            hybrid::leave_container().map_err(failed)?;
            host::load_module(tools, "overlay");
            let _lock = lock().map_err(failed)?;
            cni_plugins::install(data_dir, home).map_err(failed)?;
        }
        Program::Kubelet => wait_for_containerd()?,
    }
    let mut command = tools.command(home.join("bin").join(program.name()));
    Err(failed(Error::new(command.args(args).exec()).context(format!("cannot run {}", program.name()))))
}

pub(crate) fn not_started(component: &str, error: &Error) -> Finding {
    Finding::error(Code::NodeStartFailed, format!("the host could not be prepared for {component}"))
        .component(component)
        .caused_by(&**error)
        .remedy("Mend what the evidence names, often a full or read-only disk. Docker then tries again by itself.")
}

/// Joins the mount namespace of the host's first process. The kernel refuses a process with threads.
pub(crate) fn enter_host() -> Result<(), Finding> {
    let enter = || {
        let host = File::open("/proc/1/ns/mnt").context("cannot open the host's mount namespace")?;
        let own = std::fs::metadata("/proc/self/ns/mnt").context("cannot read this mount namespace")?;
        if host.metadata().is_ok_and(|host| host.ino() == own.ino()) {
            bail!("cannot find the host: process 1 has the same file system as this one");
        }
        setns(&host, CloneFlags::CLONE_NEWNS).context("cannot enter the host's mount namespace")
    };
    enter().map_err(|error| {
        Finding::error(Code::NodeNotOnHost, "this command cannot reach the host's file system")
            .caused_by(&*error)
            .remedy(
                "`keelson up` and `keelson remove` run it, in a container with --privileged and --pid=host.",
            )
    })
}

pub(crate) fn link_files(component: &str) -> Result<PathBuf> {
    let dir =
        std::env::var_os(FILES_VARIABLE).context(format!("cannot read {FILES_VARIABLE}: it is not set"))?;
    files::link(Path::new(&files_link(component)), Path::new(&dir))?;
    Ok(dir.into())
}

/// What all three containers need. Docker starts them in no order, so whichever comes first does it.
pub(crate) fn prepare(data_dir: &Path, image: &Image) -> Result<Runtime> {
    let _lock = lock()?;
    host::forget_last_boot(data_dir)?;
    host::share_mounts()?;
    runtime::install(data_dir, image)
}

/// Held while runtimes and CNI plugins change.
pub(crate) fn lock() -> Result<File> {
    files::make_dir(Path::new(RUN_DIR))?;
    let path = format!("{RUN_DIR}/launch.lock");
    File::create(&path).and_then(|file| file.lock().map(|()| file)).context(format!("cannot lock {path}"))
}

/// The kubelet exits if its runtime does not answer, and Docker's pause before a restart keeps doubling.
fn wait_for_containerd() -> Result<(), Finding> {
    let look = || async {
        let mut refusal = String::new();
        for _ in 0..100 {
            match tokio::net::UnixStream::connect(CONTAINERD_SOCKET).await {
                Ok(_) => return Progress::Done(()),
                Err(error) => refusal = format!("{CONTAINERD_SOCKET}: {error}"),
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Progress::Pending(refusal)
    };
    let threads = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let threads = threads.context("cannot set up timers").map_err(|error| not_started("kubelet", &error))?;
    let wait = Wait::new("containerd's socket", &Pace::default(), &Events::discard());
    threads.block_on(wait.until(look)).map_err(|finding| {
        finding.component("kubelet").remedy("`docker logs keelson-containerd` says why containerd is not up.")
    })
}
