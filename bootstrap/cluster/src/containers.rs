//! keelson's containers on one host.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use bollard::errors::Error;
use bollard::models::{
    ContainerCreateBody, ContainerSummaryStateEnum, ContainerUpdateBody, HostConfig,
    HostConfigCgroupnsModeEnum, HostConfigLogConfig, Mount, MountType, ResourcesUlimits, RestartPolicy,
    RestartPolicyNameEnum,
};
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, LogsOptions, RemoveContainerOptions,
    RenameContainerOptions, StopContainerOptions,
};
use futures::StreamExt;
use keelson_core::Finding;
use keelson_core::node::FILES_VARIABLE;
use keelson_host::{Host, SHORT_LIVED_LABEL};
use keelson_plan::{Component, Container, ENCRYPTION_FILE, FILES_MOUNT};

use crate::Machine;

pub const CLUSTER_LABEL: &str = "io.keelson.cluster";
const COMPONENT_LABEL: &str = "io.keelson.component";
const HASH_LABEL: &str = "io.keelson.hash";
/// An API server needs a few seconds to finish its requests, and etcd to hand over its leadership.
const STOP_SECONDS: i32 = 15;
/// To remove a container, Docker flushes its whole disk.
const REMOVAL: Duration = Duration::from_secs(120);
const REMOVAL_POLL: Duration = Duration::from_millis(50);
/// Where a container's required directory appears. Nothing reads it there.
const REQUIRED_MOUNT: &str = "/run/keelson-required";
/// The purpose of the container that erases a host.
pub const CLEANER: &str = "clean";

/// A container of anyone's, as the engine lists it.
#[derive(Debug, Clone, Default)]
pub struct Listed {
    pub name: String,
    pub running: bool,
    pub labels: HashMap<String, String>,
}

impl Listed {
    pub fn hash(&self) -> &str {
        self.labels.get(HASH_LABEL).map_or("", String::as_str)
    }

    pub fn cluster(&self) -> Option<&str> {
        self.labels.get(CLUSTER_LABEL).map(String::as_str)
    }

    /// What it is for, if it lasts only as long as one command.
    pub fn purpose(&self) -> Option<&str> {
        self.labels.get(SHORT_LIVED_LABEL).map(String::as_str)
    }
}

/// How one container is doing.
#[derive(Debug, Clone, Default)]
pub struct Life {
    pub hash: String,
    pub image: String,
    pub running: bool,
    pub restarts: i64,
    /// It has exited by itself, and nobody has stopped it since.
    pub has_been_crashing: bool,
    pub exit_code: i64,
    pub out_of_memory: bool,
    /// Docker's own reason why it could not start.
    pub error: String,
    pub command: Vec<String>,
}

/// The stopped container that a replacement keeps until its successor works.
pub fn previous_name(component: Component) -> String {
    format!("{}-previous", component.container_name())
}

pub async fn list(host: &Host) -> Result<Vec<Listed>, Finding> {
    let all = ListContainersOptions { all: true, ..Default::default() };
    let listed = host
        .docker()
        .list_containers(Some(all))
        .await
        .map_err(|error| host.error("list containers", &error))?;
    let convert = |summary: bollard::models::ContainerSummary| Listed {
        name: summary
            .names
            .iter()
            .flatten()
            .next()
            .map_or("", |name| name.trim_start_matches('/'))
            .to_owned(),
        running: summary.state == Some(ContainerSummaryStateEnum::RUNNING),
        labels: summary.labels.unwrap_or_default(),
    };
    Ok(listed.into_iter().map(convert).collect())
}

/// The data directory of the node that runs on this host, as its agent was told it.
pub async fn data_dir(host: &Host) -> Result<Option<String>, Finding> {
    match host.docker().inspect_container(&Component::Agent.container_name(), None).await {
        Ok(agent) => Ok(agent.args.into_iter().flatten().skip_while(|it| it != "--data-dir").nth(1)),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(host.error("inspect the agent", &error)),
    }
}

fn is_absent(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

impl Machine {
    pub(crate) async fn life(&self, name: &str) -> Result<Option<Life>, Finding> {
        let found = match self.host.docker().inspect_container(name, None).await {
            Err(error) if is_absent(&error) => return Ok(None),
            found => found.map_err(|error| self.host.error(&format!("inspect {name}"), &error))?,
        };
        let state = found.state.unwrap_or_default();
        let config = found.config.unwrap_or_default();
        let restarts = found.restart_count.unwrap_or(0);
        Ok(Some(Life {
            hash: config.labels.and_then(|mut labels| labels.remove(HASH_LABEL)).unwrap_or_default(),
            image: config.image.unwrap_or_default(),
            running: state.running == Some(true) && state.restarting != Some(true),
            restarts,
            has_been_crashing: restarts > 0 && state.running == Some(true),
            exit_code: state.exit_code.unwrap_or(0),
            out_of_memory: state.oom_killed == Some(true),
            error: state.error.unwrap_or_default(),
            command: found.args.unwrap_or_default(),
        }))
    }

    /// Whether an older container could serve the cluster's data in the place of the wanted one: it is the same
    /// program, and has the same keys to what is stored.
    pub(crate) async fn can_stand_in(&self, older: &Life, wanted: &Container) -> Result<bool, Finding> {
        if older.image != keelson_images::engine_name(&wanted.image) {
            return Ok(false);
        }
        let path = format!("{}/{}/{ENCRYPTION_FILE}", self.files_dir(wanted.component), older.hash);
        let wanted_keys = wanted.files.get(ENCRYPTION_FILE).map(|keys| keys.expose().as_bytes());
        Ok(self.probe.read(&path).await?.as_deref() == wanted_keys)
    }

    /// The end of a container's log: empty if it cannot be read.
    pub(crate) async fn log_tail(&self, name: &str, lines: usize) -> String {
        let options =
            LogsOptions { stdout: true, stderr: true, tail: lines.to_string(), ..Default::default() };
        let frames: Vec<_> = self.host.docker().logs(name, Some(options)).collect().await;
        frames.into_iter().flatten().map(|frame| frame.to_string()).collect()
    }

    /// Writes the container's files, and starts it in place of any that has its name.
    /// `unhashed_env` is for what a component reads only on its first start.
    pub(crate) async fn run(
        &self,
        container: &Container,
        cluster_id: &str,
        unhashed_env: &[String],
    ) -> Result<(), Finding> {
        let (name, hash) = (container.component.container_name(), container.hash());
        let directory = format!("{}/{hash}", self.files_dir(container.component));
        let files: BTreeMap<_, _> = container
            .files
            .iter()
            .map(|(name, text)| (name.clone(), text.expose().as_bytes().to_vec()))
            .collect();
        self.probe.write_dir(&directory, &files).await?;
        self.remove_container(&name).await?;
        let mut body = self.describe(container, &directory);
        let env = body.env.get_or_insert_default();
        env.retain(|entry| {
            !unhashed_env.iter().any(|given| given.split('=').next() == entry.split('=').next())
        });
        env.extend_from_slice(unhashed_env);
        let labels = [
            (CLUSTER_LABEL, cluster_id),
            (COMPONENT_LABEL, container.component.as_str()),
            (HASH_LABEL, &hash),
        ];
        body.labels =
            Some(labels.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect());
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        let created = self.host.docker().create_container(Some(options), body).await;
        created.map_err(|error| self.host.error(&format!("create {name}"), &error))?;
        self.start_container(&name).await
    }

    fn describe(&self, container: &Container, directory: &str) -> ContainerCreateBody {
        let (mut env, mut binds) = (container.env.clone(), container.binds.clone());
        let rotation =
            [("max-size", "50m"), ("max-file", "3")].map(|(key, value)| (key.to_owned(), value.to_owned()));
        let mut config = HostConfig {
            network_mode: Some("host".into()),
            userns_mode: Some("host".into()),
            restart_policy: Some(restart(RestartPolicyNameEnum::ALWAYS)),
            log_config: Some(HostConfigLogConfig {
                typ: Some("json-file".into()),
                config: Some(rotation.into()),
            }),
            // Relabelling would change the host's own directories.
            security_opt: Some(vec!["label=disable".into()]),
            // Engines' defaults range from 1,024 to a billion, and pods inherit containerd's.
            ulimits: self.facts.cap_sys_resource.then(|| {
                vec![ResourcesUlimits {
                    name: Some("nofile".into()),
                    soft: Some(1 << 20),
                    hard: Some(1 << 20),
                }]
            }),
            oom_score_adj: (self.facts.cap_sys_resource && container.component != Component::Snapshots)
                .then_some(-997),
            ..Default::default()
        };
        if container.component.enters_host() {
            env.push(format!("{FILES_VARIABLE}={directory}"));
            // Pods would inherit the engine's default, and their setuid programs would stop working.
            config.security_opt.get_or_insert_default().push("no-new-privileges=false".into());
            config.pid_mode = Some("host".into());
            config.uts_mode = Some("host".into());
            config.ipc_mode = Some("host".into());
            config.cgroupns_mode = Some(HostConfigCgroupnsModeEnum::HOST);
        } else {
            binds.push(format!("{directory}:{FILES_MOUNT}:ro"));
        }
        config.binds = Some(binds);
        // Docker makes a bind's missing source, but refuses to start for a mount's.
        config.mounts = container.required_directory.clone().map(|source| {
            let (source, target) = (Some(source), Some(REQUIRED_MOUNT.to_owned()));
            vec![Mount {
                source,
                target,
                typ: Some(MountType::BIND),
                read_only: Some(true),
                ..Default::default()
            }]
        });
        ContainerCreateBody {
            image: Some(keelson_images::engine_name(&container.image)),
            entrypoint: container.command.get(..1).map(<[_]>::to_vec),
            cmd: container.command.get(1..).map(<[_]>::to_vec),
            // Its files are root's alone, whichever user a vendor's image names.
            user: Some("0:0".into()),
            env: Some(env),
            host_config: Some(if container.component.is_privileged() {
                self.host.privileged(config)
            } else {
                config
            }),
            ..Default::default()
        }
    }

    pub(crate) async fn start_container(&self, name: &str) -> Result<(), Finding> {
        let started = self.host.docker().start_container(name, None).await;
        started.map_err(|error| self.host.error(&format!("start {name}"), &error))
    }

    /// One that is absent counts as stopped.
    pub(crate) async fn stop_container(&self, name: &str) -> Result<(), Finding> {
        let options = StopContainerOptions { t: Some(STOP_SECONDS), ..Default::default() };
        self.unless_absent("stop", name, self.host.docker().stop_container(name, Some(options)).await)
    }

    /// Stops it gently first.
    pub(crate) async fn remove_container(&self, name: &str) -> Result<(), Finding> {
        self.stop_container(name).await?;
        self.kill_container(name).await
    }

    /// Also waits for a removal that is under way: Docker goes on with one that a killed run asked for.
    pub(crate) async fn kill_container(&self, name: &str) -> Result<(), Finding> {
        let started = Instant::now();
        loop {
            let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
            match self.host.docker().remove_container(name, Some(options)).await {
                Err(Error::DockerResponseServerError { status_code: 409, .. })
                    if started.elapsed() < REMOVAL =>
                {
                    tokio::time::sleep(REMOVAL_POLL).await
                }
                outcome => return self.unless_absent("remove", name, outcome),
            }
        }
    }

    /// Stops a component and keeps its container, so that [`Machine::put_back`] can start it again.
    pub(crate) async fn set_aside(&self, component: Component) -> Result<(), Finding> {
        let name = component.container_name();
        self.stop_container(&name).await?;
        self.rename(&name, &previous_name(component)).await?;
        // Or a reboot would start both.
        self.set_restart(&previous_name(component), RestartPolicyNameEnum::NO).await
    }

    pub(crate) async fn put_back(&self, component: Component) -> Result<(), Finding> {
        let (name, previous) = (component.container_name(), previous_name(component));
        self.remove_container(&name).await?;
        self.set_restart(&previous, RestartPolicyNameEnum::ALWAYS).await?;
        self.rename(&previous, &name).await?;
        self.start_container(&name).await
    }

    /// Removes a component's previous container, and all its files but those of `keep`.
    pub(crate) async fn tidy(&self, component: Component, keep: Option<&str>) -> Result<(), Finding> {
        self.kill_container(&previous_name(component)).await?;
        let directory = self.files_dir(component);
        for entry in self.probe.list(&directory).await? {
            if Some(entry.name.as_str()) != keep {
                self.probe.remove(&format!("{directory}/{}", entry.name)).await?;
            }
        }
        Ok(())
    }

    fn files_dir(&self, component: Component) -> String {
        self.path(&format!("components/{component}"))
    }

    async fn rename(&self, from: &str, to: &str) -> Result<(), Finding> {
        let renamed =
            self.host.docker().rename_container(from, RenameContainerOptions { name: to.into() }).await;
        renamed.map_err(|error| self.host.error(&format!("rename {from}"), &error))
    }

    async fn set_restart(&self, name: &str, policy: RestartPolicyNameEnum) -> Result<(), Finding> {
        let update = ContainerUpdateBody { restart_policy: Some(restart(policy)), ..Default::default() };
        self.unless_absent("update", name, self.host.docker().update_container(name, update).await)
    }

    fn unless_absent(&self, doing: &str, name: &str, result: Result<(), Error>) -> Result<(), Finding> {
        match result {
            Err(error) if !is_absent(&error) => Err(self.host.error(&format!("{doing} {name}"), &error)),
            _ => Ok(()),
        }
    }
}

fn restart(policy: RestartPolicyNameEnum) -> RestartPolicy {
    RestartPolicy { name: Some(policy), maximum_retry_count: None }
}
