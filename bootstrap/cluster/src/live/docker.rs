//! Containers, in the terms of Docker's API.

use std::time::Duration;

use bollard::errors::Error;
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerSummary, ContainerSummaryStateEnum, HostConfig,
    HostConfigCgroupnsModeEnum, HostConfigLogConfig, Mount, MountType, ResourcesUlimits, RestartPolicy,
    RestartPolicyNameEnum,
};
use keelson_core::node::FILES_VARIABLE;
use keelson_host::Host;
use keelson_plan::FILES_MOUNT;

use crate::hosts::{ContainerStatus, Listed, NewContainer};

/// To remove a container, Docker flushes its whole disk.
pub(super) const REMOVAL: Duration = Duration::from_secs(120);
/// Where a container's required directory appears. Nothing reads it there.
const REQUIRED_MOUNT: &str = "/run/keelson-required";

pub(super) fn has_status(error: &Error, status: u16) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code, .. } if *status_code == status)
}

pub(super) fn listed(summary: ContainerSummary) -> Listed {
    Listed {
        name: summary
            .names
            .iter()
            .flatten()
            .next()
            .map_or("", |name| name.trim_start_matches('/'))
            .to_owned(),
        image: summary.image.unwrap_or_default(),
        running: summary.state == Some(ContainerSummaryStateEnum::RUNNING),
        labels: summary.labels.unwrap_or_default(),
    }
}

pub(super) fn status(found: ContainerInspectResponse) -> ContainerStatus {
    let (state, config) = (found.state.unwrap_or_default(), found.config.unwrap_or_default());
    let restarting = state.restarting == Some(true);
    ContainerStatus {
        account: config.user.as_deref().and_then(keelson_spec::Account::parse),
        labels: config.labels.unwrap_or_default(),
        image: config.image.unwrap_or_default(),
        arguments: found.args.unwrap_or_default(),
        binds: found.host_config.and_then(|config| config.binds).unwrap_or_default(),
        running: state.running == Some(true) && !restarting,
        restarting,
        restarts: found.restart_count.unwrap_or(0),
        started_at: state.started_at.and_then(|time| time.parse().ok()),
        exit_code: state.exit_code.unwrap_or(0),
        out_of_memory: state.oom_killed == Some(true),
        error: state.error.unwrap_or_default(),
    }
}

pub(super) fn restart_policy(always: bool) -> RestartPolicy {
    let name = if always { RestartPolicyNameEnum::ALWAYS } else { RestartPolicyNameEnum::NO };
    RestartPolicy { name: Some(name), ..Default::default() }
}

/// It decides nothing: all that is not in the container's hash follows from what is.
pub(super) fn body(host: &Host, new: &NewContainer) -> ContainerCreateBody {
    let (container, docker, directory) = (new.container, &new.container.docker, new.directory);
    let (mut env, mut binds) = (new.env.clone(), container.binds.clone());
    if container.component.enters_host() {
        env.push(format!("{FILES_VARIABLE}={directory}"));
    } else {
        binds.push(format!("{directory}:{FILES_MOUNT}:ro"));
    }
    let shared = || docker.shares_host_namespaces.then(|| "host".to_owned());
    let log_options = docker.log_options.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    let limit =
        |files| ResourcesUlimits { name: Some("nofile".into()), soft: Some(files), hard: Some(files) };
    // Docker makes a bind's missing source, but refuses to start for a mount's.
    let required = |source| Mount {
        source: Some(source),
        target: Some(REQUIRED_MOUNT.to_owned()),
        typ: Some(MountType::BIND),
        read_only: Some(true),
        ..Default::default()
    };
    let config = HostConfig {
        network_mode: Some(docker.network_mode.into()),
        userns_mode: Some(docker.userns_mode.into()),
        restart_policy: Some(restart_policy(docker.restarts_always)),
        log_config: Some(HostConfigLogConfig {
            typ: Some(docker.log_driver.into()),
            config: Some(log_options.collect()),
        }),
        security_opt: Some(docker.security_options.iter().map(ToString::to_string).collect()),
        ulimits: docker.open_files.map(|files| vec![limit(files)]),
        oom_score_adj: docker.oom_score,
        pid_mode: shared(),
        uts_mode: shared(),
        ipc_mode: shared(),
        cgroupns_mode: docker.shares_host_namespaces.then_some(HostConfigCgroupnsModeEnum::HOST),
        binds: Some(binds),
        mounts: container.required_directory.clone().map(|source| vec![required(source)]),
        ..Default::default()
    };
    ContainerCreateBody {
        image: Some(keelson_images::engine_name(&container.image)),
        entrypoint: container.command.get(..1).map(<[_]>::to_vec),
        cmd: container.command.get(1..).map(<[_]>::to_vec),
        user: Some(docker.account.to_string()),
        env: Some(env),
        labels: Some(new.labels()),
        host_config: Some(if docker.is_privileged { host.privileged(config) } else { config }),
        ..Default::default()
    }
}
