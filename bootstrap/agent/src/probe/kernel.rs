//! What the host's kernel offers and allows.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::path::Path;

use super::facts::text;

const CAP_SYS_RESOURCE: u32 = 24;

/// In a user namespace the bit is set, and grants nothing that we need it for.
pub fn has_cap_sys_resource(status: &str, uid_map: &str) -> bool {
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|bits| u64::from_str_radix(bits.trim(), 16).ok()).unwrap_or(0);
    let whole_map = uid_map.is_empty() || uid_map.split_whitespace().eq(["0", "0", "4294967295"]);
    effective >> CAP_SYS_RESOURCE & 1 == 1 && whole_map
}

pub fn in_initial_network_namespace() -> bool {
    // The first is shown nowhere else. The second is absent until its module is loaded.
    let limit = Path::new("/proc/sys/net/netfilter/nf_conntrack_max");
    Path::new("/proc/sys/net/core/netdev_max_backlog").exists()
        && (!limit.exists() || OpenOptions::new().write(true).open(limit).is_ok())
}

/// From `/proc/swaps`, as the kubelet reads it.
pub fn swap(swaps: &str) -> u64 {
    swaps.lines().filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok()).sum::<u64>() * 1024
}

pub fn cgroup_controllers() -> BTreeSet<String> {
    let unified = Path::new("/sys/fs/cgroup/cgroup.controllers");
    if unified.exists() {
        return text(unified).split_whitespace().map(str::to_owned).collect();
    }
    let mounted = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, hierarchy, _, "1"] if hierarchy != "0" => Some(name.to_owned()),
        _ => None,
    };
    text("/proc/cgroups").lines().filter_map(mounted).collect()
}

pub fn missing_modules(mut names: Vec<String>) -> Vec<String> {
    names.retain(|name| !Path::new("/sys/module").join(name).exists());
    let directory = Path::new("/lib/modules").join(text("/proc/sys/kernel/osrelease"));
    // A host that is itself a container has no list of its kernel's modules.
    if names.is_empty() || !directory.join("modules.builtin").exists() {
        return Vec::new();
    }
    let index = ["modules.builtin", "modules.dep"].map(|file| text(directory.join(file))).concat();
    names.retain(|name| !index.contains(&format!("/{name}.ko")));
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_capability_counts_only_outside_a_user_namespace() {
        let whole = "0          0 4294967295";
        assert!(has_cap_sys_resource("Name:\tx\nCapEff:\t000001ffffffffff\n", whole));
        assert!(!has_cap_sys_resource("CapEff:\t000001fffeffffff\n", whole));
        assert!(!has_cap_sys_resource("CapEff:\t000001ffffffffff\n", "0 100000 65536"));
    }

    #[test]
    fn swap_is_summed() {
        assert_eq!(swap("Filename Type Size Used Priority"), 0);
        assert_eq!(
            swap("Filename Type Size Used Priority\n/a file 1024 0 -2\n/b partition 1024 5 1"),
            2 << 20
        );
    }
}
