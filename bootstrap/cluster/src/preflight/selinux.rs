//! What a node needs of its host's SELinux policy, and the module that grants what is missing.

use std::collections::BTreeSet;

use futures::future::join_all;
use keelson_core::{Code, Finding};
use keelson_host::selinux::{Access, Context, Labelled, Selinux};
use keelson_spec::Cluster;

use super::Subject;
use super::survey::Survey;
use crate::selinux::SOME_PODS_LEVEL;

const LOGIND_UNIT: &str = "/usr/lib/systemd/system/systemd-logind.service";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Need {
    pub purpose: String,
    pub access: Access,
}

struct Bound {
    path: String,
    label: Labelled,
}

/// `logind` is the label of its unit, on a host with systemd.
fn needs(selinux: &Selinux, logind: Option<&Context>, bound: &[Bound]) -> Vec<Need> {
    let Selinux { own, engine, init, .. } = selinux;
    let mut needs = Vec::new();
    let mut add = |purpose: &str, access| needs.push(Need { purpose: purpose.to_owned(), access });
    for Bound { path, label } in bound {
        add(&format!("Docker to mount {path}"), Access::new(engine, &label.context, &label.class, "mounton"));
    }
    if let Some(unit) = logind {
        // systemd counts any signal to a service as a stop.
        add("the kubelet to have logind delay a shutdown", Access::new(own, unit, "service", "stop"));
        add("the kubelet to make pods' cgroups", Access::new(own, init, "system", "start stop status"));
    }
    if let Some(pod) = &selinux.pod {
        let pod = &pod.with(None, Some(SOME_PODS_LEVEL));
        let confine = "containerd to confine a pod";
        add(confine, Access::new(own, pod, "process", "transition"));
        add(confine, Access::new(own, pod, "process2", "nnp_transition nosuid_transition"));
        let streams = "a pod to use its standard streams";
        add(streams, Access::new(pod, own, "fd", "use"));
        add(streams, Access::new(pod, own, "fifo_file", "open read write append getattr ioctl"));
    }
    needs
}

/// Each with only the permissions that the policy refuses.
pub async fn unmet(cluster: &Cluster, host: &Subject) -> Result<Vec<Need>, Finding> {
    let Some(selinux) = &host.facts.selinux else { return Ok(Vec::new()) };
    let labels = keelson_plan::bound_paths(cluster, &host.node).into_iter().map(|path| async move {
        // A path that the probe will not look at, as one with `..`, is left to Docker.
        Some(Bound { label: host.probe.label(&path).await.ok()?, path })
    });
    let bound: Vec<_> = join_all(labels).await.into_iter().flatten().collect();
    let logind = if host.facts.systemd { Some(host.probe.label(LOGIND_UNIT).await?.context) } else { None };
    let asking = needs(selinux, logind.as_ref(), &bound).into_iter().map(|need| async move {
        let denied = host.probe.denied(vec![need.access]).await?.pop();
        Ok(denied.map(|access| Need { purpose: need.purpose, access }))
    });
    join_all(asking).await.into_iter().filter_map(Result::transpose).collect()
}

pub fn check(_: &Cluster, survey: &Survey) -> Vec<Finding> {
    let Some(selinux) = &survey.facts.selinux else { return Vec::new() };
    let unconfined = selinux.pod.is_none().then(|| {
        Finding::warning(Code::SelinuxEnabled, "SELinux is on, and its policy cannot confine pods")
            .evidence("the policy's contexts/lxc_contexts names no `process`")
            .remedy("Install the policy's module for containers: `container-selinux` on RHEL and SLES.")
    });
    let denials = denials(&survey.node.name, &survey.measured.unmet_by_selinux);
    // A permissive host works until the day that it enforces.
    let denials = denials.map(|finding| if selinux.enforcing { finding } else { finding.into_warning() });
    denials.into_iter().chain(unconfined).collect()
}

fn denials(host: &str, unmet: &[Need]) -> Option<Finding> {
    let rules: BTreeSet<_> = unmet.iter().map(|need| format!("'{}'", rule(&need.access))).collect();
    let rules = Vec::from_iter(rules).join(" ");
    // A module replaces the one of its name, so other rules need another name.
    let file = format!("/root/keelson_{}.cil", &keelson_pki::sha256_hex(rules.as_bytes())[..8]);
    let line = |need: &Need| format!("it does not allow {}: {}", need.purpose, rule(&need.access));
    (!unmet.is_empty()).then(|| {
        Finding::error(Code::SelinuxDenies, "the host's SELinux policy denies what a node needs")
            .evidence(unmet.iter().map(line).collect::<Vec<_>>().join("\n"))
            .remedy(format!(
                "On {host}, run as root:\n  printf '%s\\n' {rules} >{file}\n  semodule -i {file}"
            ))
    })
}

/// In CIL, which `semodule` takes with no compiler.
fn rule(access: &Access) -> String {
    let is_word = |word: &&String| word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let words = |words: &[String]| words.iter().filter(is_word).cloned().collect::<Vec<_>>().join(" ");
    format!(
        "(allow {} {} ({} ({})))",
        access.source.type_name(),
        access.target.type_name(),
        words(std::slice::from_ref(&access.class)),
        words(&access.permissions)
    )
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    fn context(type_name: &str) -> Context {
        Context(format!("system_u:system_r:{type_name}:s0"))
    }

    pub fn enforcing() -> Selinux {
        let [own, engine, init, pod] = ["spc_t", "dockerd_t", "init_t", "container_t"].map(context);
        Selinux { enforcing: true, own, engine, init, pod: Some(pod) }
    }

    /// As if the policy allowed nothing, on a host that binds paths with these types.
    pub fn all_unmet(types: &[&str]) -> Vec<Need> {
        let bound = |type_name: &&str| Bound {
            path: format!("/{type_name}"),
            label: Labelled { exists: true, context: context(type_name), class: "dir".into(), mode: 0o700 },
        };
        needs(&enforcing(), Some(&context("systemd_unit_t")), &types.iter().map(bound).collect::<Vec<_>>())
    }

    #[test]
    fn a_later_module_does_not_replace_an_earlier_one() {
        let remedy = |types: &[&str]| denials("n1", &all_unmet(types)).unwrap().remedy;
        let module = |types: &[&str]| remedy(types).lines().last().unwrap().to_owned();
        assert_eq!(
            remedy(&["var_lib_t"; 2]).matches("'(allow dockerd_t var_lib_t (dir (mounton)))'").count(),
            1
        );
        assert_ne!(module(&["var_lib_t"]), module(&["etc_t"]));
    }
}
