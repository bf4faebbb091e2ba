//! Room for a connection to every host. The usual limit of 1,024 open files is less than a large cluster needs.

use keelson_core::{Code, Finding};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// For transfers, the tunnels to etcd and the API, bundles and snapshots.
const BESIDE_HOSTS: u64 = 256;
/// Hosts that have left the file are connected too, and an sshd that forwards nothing can need further connections.
const PLENTY: u64 = 65_536;

/// Raises this process's limit, and refuses if these hosts still cannot all be connected.
pub fn make_room_for(hosts: usize) -> Result<(), Finding> {
    let failed = |error| too_few(hosts as u64).caused_by(&error);
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).map_err(failed)?;
    setrlimit(Resource::RLIMIT_NOFILE, limit_for(hosts as u64, soft, hard)?, hard).map_err(failed)
}

fn limit_for(hosts: u64, soft: u64, hard: u64) -> Result<u64, Finding> {
    match hard < hosts + BESIDE_HOSTS {
        true => Err(too_few(hosts).evidence(format!("the hard limit is {hard}"))),
        false => Ok(soft.max(PLENTY).min(hard)),
    }
}

fn too_few(hosts: u64) -> Finding {
    let needed = hosts + BESIDE_HOSTS;
    Finding::error(
        Code::OpenFilesLimit,
        format!("this cluster needs {needed} open files, and keelson may not open so many"),
    )
    .remedy(format!(
        "Add `--ulimit nofile={PLENTY}` to `docker run`. Outside a container, raise `ulimit -Hn`."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_raised_and_never_lowered_and_one_that_cannot_do_is_named() {
        assert_eq!(limit_for(3, 100_000, 524_288), Ok(100_000));
        assert_eq!(limit_for(1000, 1024, 524_288), Ok(PLENTY));
        assert_eq!(limit_for(1000, 1024, 2048), Ok(2048));
        assert!(limit_for(1000, 1024, 1024).unwrap_err().remedy.contains("--ulimit nofile="));
    }
}
