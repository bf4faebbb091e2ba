//! Asks the kernel what the host's SELinux policy says. Nothing is tried, so no denial is logged.

use std::fs::{self, FileType, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use keelson_host::selinux::{Access, Context, Labelled, Selinux};

use super::facts::text;

const SELINUXFS: &str = "/sys/fs/selinux";

/// `None` if it is off.
pub fn state() -> Option<Selinux> {
    let enforcing = fs::read(format!("{SELINUXFS}/enforce")).ok()? == b"1";
    let of_process = |process: &str| context(&text(format!("/proc/{process}/attr/current")));
    let init = of_process("1");
    // Until a policy is loaded, every process is `kernel`.
    init.0.contains(':').then(|| Selinux {
        enforcing,
        own: of_process("self"),
        engine: of_process(&nix::unistd::getppid().to_string()),
        init,
        pod: pod_context(),
    })
}

fn context(text: &str) -> Context {
    Context(text.trim_end_matches('\0').to_owned())
}

/// From where containerd takes it.
fn pod_context() -> Option<Context> {
    let policy = setting(&text("/etc/selinux/config"), "SELINUXTYPE")?;
    setting(&text(format!("/etc/selinux/{policy}/contexts/lxc_contexts")), "process").map(Context)
}

fn setting(file: &str, name: &str) -> Option<String> {
    let (_, value) =
        file.lines().filter_map(|line| line.split_once('=')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().trim_matches('"').to_owned())
}

pub fn label(path: &Path) -> io::Result<Labelled> {
    let nearest = path.ancestors().find(|above| above.exists()).unwrap_or(path);
    let (metadata, mut value) = (fs::metadata(nearest)?, [0; 4096]);
    let length = rustix::fs::getxattr(nearest, "security.selinux", &mut value)?;
    Ok(Labelled {
        exists: nearest == path,
        context: context(&String::from_utf8_lossy(&value[..length])),
        class: class_of(metadata.file_type()).to_owned(),
        mode: metadata.mode(),
    })
}

fn class_of(kind: FileType) -> &'static str {
    match kind {
        _ if kind.is_dir() => "dir",
        _ if kind.is_socket() => "sock_file",
        _ if kind.is_fifo() => "fifo_file",
        _ if kind.is_char_device() => "chr_file",
        _ if kind.is_block_device() => "blk_file",
        _ => "file",
    }
}

pub fn denied(accesses: Vec<Access>) -> io::Result<Vec<Access>> {
    let mut denied = Vec::new();
    for mut access in accesses {
        // A class or permission that the policy does not know has no number, and no rule could allow it.
        let number =
            |name: &str| text(format!("{SELINUXFS}/class/{}/{name}", access.class)).parse::<u32>().ok();
        let Some(class) = number("index") else { continue };
        let allowed = allowed(&access.source, &access.target, class)?;
        let is_denied =
            |name: &String| number(&format!("perms/{name}")).is_some_and(|bit| !has_bit(allowed, bit));
        access.permissions.retain(is_denied);
        if !access.permissions.is_empty() {
            denied.push(access);
        }
    }
    Ok(denied)
}

/// Permissions are numbered from one.
fn has_bit(vector: u32, number: u32) -> bool {
    vector.checked_shr(number.saturating_sub(1)).is_some_and(|shifted| shifted & 1 == 1)
}

fn allowed(source: &Context, target: &Context, class: u32) -> io::Result<u32> {
    let mut file = OpenOptions::new().read(true).write(true).open(format!("{SELINUXFS}/access"))?;
    file.write_all(format!("{} {} {class}", source.0, target.0).as_bytes())?;
    let mut decision = String::new();
    file.read_to_string(&mut decision)?;
    permitted(&decision).ok_or_else(|| io::Error::other(format!("the kernel answered {decision:?}")))
}

/// The first of a decision's hexadecimal fields is what is allowed, and the sixth marks a permissive domain.
fn permitted(decision: &str) -> Option<u32> {
    let field = |index| u32::from_str_radix(decision.split_whitespace().nth(index)?, 16).ok();
    if field(5).is_some_and(|flags| flags & 1 == 1) { Some(u32::MAX) } else { field(0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decision_allows_its_bits_and_a_permissive_domain_anything() {
        let allowed = permitted("5 ffffffff 0 ffffffff 1 0").unwrap();
        assert_eq!([1, 2, 3, 40].map(|number| has_bit(allowed, number)), [true, false, true, false]);
        assert_eq!((permitted("0 ffffffff 0 ffffffff 1 1"), permitted("")), (Some(u32::MAX), None));
    }

    #[test]
    fn a_setting_is_found_by_its_whole_name() {
        let contexts = "# process = no\ninit_process = \"a\"\nprocess = \"u:r:container_t:s0\"\n";
        assert_eq!(setting(contexts, "process").unwrap(), "u:r:container_t:s0");
    }
}
