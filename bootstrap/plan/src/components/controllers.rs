//! The controller manager and the scheduler.

use keelson_core::Finding;
use keelson_spec::Extras;

use super::Setting;
use super::builder::Builder;
use crate::state::Identity;
use crate::tuning::LeaderLease;
use crate::{Component, Container};

pub fn manager(setting: &Setting) -> Result<Container, Finding> {
    let Setting { cluster, state, .. } = setting;
    let mut manager = Builder::new(setting, Component::ControllerManager)?;
    elected_client(&mut manager, setting, Identity::ControllerManager, &cluster.controller_manager)?;
    manager.flag("cluster-name", &cluster.name);
    manager.flag("allocate-node-cidrs", true);
    manager.flag("cluster-cidr", cluster.network.pod_range);
    manager.flag("node-cidr-mask-size", cluster.network.node_prefix);
    manager.flag("service-cluster-ip-range", cluster.network.service_range);
    manager.flag("use-service-account-credentials", true);
    // At the default of 20 a second, making the controllers' service accounts takes seconds.
    manager.flag("kube-api-qps", 200);
    manager.flag("kube-api-burst", 300);
    manager.flag("terminated-pod-gc-threshold", 1000);
    manager.file_flag(
        "service-account-private-key-file",
        "service-account.key",
        state.service_account.private.expose(),
    );
    let ca = &state.kubernetes_ca;
    manager.file_flag("root-ca-file", "ca.crt", ca.bundle());
    manager.file_flag("cluster-signing-cert-file", "signer.crt", &ca.signer.0.pem);
    manager.file_flag("cluster-signing-key-file", "signer.key", ca.signer.0.key.expose());
    if cluster.external_cloud_provider {
        manager.flag("cloud-provider", "external");
    }
    Ok(manager.finish(&cluster.controller_manager))
}

pub fn scheduler(setting: &Setting) -> Result<Container, Finding> {
    let mut scheduler = Builder::new(setting, Component::Scheduler)?;
    elected_client(&mut scheduler, setting, Identity::Scheduler, &setting.cluster.scheduler)?;
    Ok(scheduler.finish(&setting.cluster.scheduler))
}

fn elected_client(
    builder: &mut Builder,
    setting: &Setting,
    identity: Identity,
    extras: &Extras,
) -> Result<(), Finding> {
    let kubeconfig = builder.kubeconfig(identity)?;
    for flag in ["kubeconfig", "authentication-kubeconfig", "authorization-kubeconfig"] {
        builder.flag(flag, &kubeconfig);
    }
    builder.flag("bind-address", "127.0.0.1");
    builder.flag("profiling", false);
    builder.identity(identity, "tls-cert-file", "tls-private-key-file")?;
    builder.file_flag("client-ca-file", "ca.crt", setting.state.kubernetes_ca.bundle());
    // Otherwise it exits if it starts before the API server has published the front proxy's authority.
    builder.flag("authentication-skip-lookup", true);
    // The three constrain each other, so a user who sets one takes over all.
    let LeaderLease { duration, renew_deadline, retry_period } = setting.state.tuning.leader_lease();
    let lease =
        [("lease-duration", duration), ("renew-deadline", renew_deadline), ("retry-period", retry_period)]
            .map(|(name, seconds)| (format!("leader-elect-{name}"), format!("{seconds}s")));
    if !lease.iter().any(|(flag, _)| extras.args.contains_key(flag)) {
        lease.iter().for_each(|(flag, value)| builder.flag(flag, value));
    }
    Ok(())
}
