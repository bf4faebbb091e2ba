//! Whether it was SELinux that denied a pod its file, as the policy of the pod's host has it.

use std::sync::Arc;

use futures::future::BoxFuture;
use keelson_addons::{Enforcing, HostFile, Policy};
use keelson_host::Probe;
use keelson_host::selinux::{Access, Context, Labelled};

use crate::Fleet;

/// containerd gives each pod two categories of its own, and the policy treats all such pairs alike.
pub(crate) const SOME_PODS_LEVEL: &str = "s0:c1,c2";
const READABLE_BY_ALL: u32 = 0o004;

#[derive(Debug)]
struct HostPolicy {
    probe: Probe,
    pod: Context,
}

/// The nodes whose pods SELinux confines.
pub(crate) fn enforcing(fleet: &Fleet) -> Enforcing {
    let policies = fleet.machines.values().filter_map(|machine| {
        let pod = machine.facts.selinux.as_ref().filter(|selinux| selinux.enforcing)?.pod.clone()?;
        let policy: Arc<dyn Policy> = Arc::new(HostPolicy { probe: machine.host.probe.clone(), pod });
        Some((machine.name().to_owned(), policy))
    });
    policies.collect()
}

impl Policy for HostPolicy {
    fn denial<'a>(&'a self, file: &'a HostFile) -> BoxFuture<'a, Option<String>> {
        Box::pin(async move {
            let pod =
                self.pod.with(file.pod_type.as_deref(), file.pod_level.as_deref().or(Some(SOME_PODS_LEVEL)));
            let (volume, found) =
                tokio::try_join!(self.probe.label(&file.volume), self.probe.label(&file.path)).ok()?;
            let denied = self.probe.denied(attempted(&pod, &volume, &found, file.read_only)).await.ok()?;
            let Access { target, class, permissions, .. } = denied.first()?;
            let (domain, permissions) = (pod.type_name(), permissions.join(" "));
            Some(format!("the policy denies {domain} {{ {permissions} }} on a {class} labelled {}", target.0))
        })
    }
}

/// A log does not say what was tried, so this is only what the pod must have needed.
fn attempted(pod: &Context, volume: &Labelled, file: &Labelled, read_only: bool) -> Vec<Access> {
    let on = |label: &Labelled, permissions| Access::new(pod, &label.context, &label.class, permissions);
    let mut accesses = Vec::from_iter((volume.class == "dir").then(|| on(volume, "search")));
    if file.exists {
        accesses.push(on(file, "open read"));
    }
    // What is absent, or what anyone may read, can only have been refused to a writer.
    if !read_only && (!file.exists || file.mode & READABLE_BY_ALL != 0) {
        accesses.push(on(file, "write"));
    }
    accesses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_held_against_the_policy_only_where_a_read_cannot_have_failed() {
        let context = Context("u:r:t:s0".into());
        let label = |class: &str, exists, mode| Labelled {
            exists,
            context: context.clone(),
            class: class.into(),
            mode,
        };
        let writes = |file: Labelled, read_only| {
            let accesses = attempted(&context, &label("dir", true, 0o755), &file, read_only);
            accesses.iter().any(|access| access.permissions == ["write"])
        };
        assert!(writes(label("dir", false, 0o700), false) && writes(label("file", true, 0o644), false));
        assert!(!writes(label("file", true, 0o600), false) && !writes(label("file", true, 0o644), true));
    }
}
