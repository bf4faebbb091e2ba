//! Reboots the host by its own `reboot`, so that its services stop in good order.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use keelson_core::{Code, Finding};

const DIRECTORIES: [&str; 6] =
    ["/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/bin", "/bin", "/run/current-system/sw/bin"];

/// The process must have one thread.
pub fn reboot(after: Duration) -> Result<(), Finding> {
    crate::launch::enter_host()?;
    let failed = |evidence: String| {
        Finding::error(Code::RebootFailed, "the host's `reboot` does not work")
            .evidence(evidence)
            .remedy("Reboot it by hand.")
    };
    let mut programs = DIRECTORIES.iter().map(|directory| Path::new(directory).join("reboot"));
    let program = programs
        .find(|path| path.exists())
        .ok_or_else(|| failed(format!("there is none in {}", DIRECTORIES.join(", "))))?;
    std::thread::sleep(after);
    let output = Command::new(program)
        .env("PATH", DIRECTORIES.join(":"))
        .output()
        .map_err(|error| failed(error.to_string()))?;
    match output.status.code() {
        // The shutdown may end it before it ends itself.
        Some(0) | None => Ok(()),
        Some(code) => {
            Err(failed(format!("it exited with {code}: {}", String::from_utf8_lossy(&output.stderr).trim())))
        }
    }
}
