//! Containers, and Docker's own restarts: after a crash, and at boot.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use keelson_cluster::hosts::NewContainer;
use keelson_images::KubernetesVersion;
use keelson_plan::{Component, ENCRYPTION_FILE};

use super::disk::Disk;
use super::pki::Credentials;
use super::{HostId, World};

/// From a start until the component does its work.
const START_UP: Duration = Duration::from_millis(120);
/// How long a component lasts that was given the flag `late-crash`.
const UNTIL_LATE_CRASH: Duration = Duration::from_secs(3);

/// What a program makes of its flags and files.
pub struct Spec {
    pub component: Component,
    pub is_rkes: bool,
    pub image: String,
    pub version: KubernetesVersion,
    pub command: Vec<String>,
    pub env: Vec<String>,
    pub binds: Vec<String>,
    pub labels: HashMap<String, String>,
    pub files_directory: String,
    pub required_directory: Option<String>,
    pub credentials: Credentials,
    /// The rest are an API server's.
    pub etcd_credentials: Credentials,
    pub etcd_servers: Vec<HostId>,
    /// The first encrypts.
    pub encryption_keys: Vec<String>,
    pub has_unknown_flag: bool,
    pub crashes_late: bool,
}

impl Spec {
    pub fn of(new: &NewContainer) -> Self {
        let container = new.container;
        let file = |name: &str| container.files.get(name).map_or("", |text| text.expose());
        let credentials =
            |certificate: &str, trusted: &str| Credentials::parse(file(certificate), file(trusted));
        let servers = container.flag("etcd-servers").unwrap_or_default().split(',');
        let key_names = file(ENCRYPTION_FILE).lines().map(str::trim);
        let key_names = key_names.filter_map(|line| {
            line.strip_prefix("\"name\": ").or(line.starts_with("\"identity").then_some("identity"))
        });
        Self {
            component: container.component,
            is_rkes: false,
            binds: container.binds.clone(),
            image: container.image.clone(),
            version: (container.image.rsplit(':').next().and_then(|tag| tag.parse().ok()))
                .expect("every image is tagged with its Kubernetes version"),
            command: container.command.clone(),
            env: new.env.clone(),
            labels: new.labels(),
            files_directory: new.directory.to_owned(),
            required_directory: container.required_directory.clone(),
            credentials: match container.component {
                Component::Etcd => credentials("etcd.crt", "etcd-ca.crt"),
                Component::Kubelet => credentials("kubelet-server.crt", "ca.crt"),
                other => credentials(&format!("{other}.crt"), "ca.crt"),
            },
            etcd_credentials: credentials("kube-apiserver-etcd-client.crt", "etcd-ca.crt"),
            etcd_servers: servers.filter_map(host_of_url).collect(),
            encryption_keys: key_names.map(|name| name.trim_matches(['"', ',']).to_owned()).collect(),
            has_unknown_flag: container.flag("no-such-flag").is_some(),
            crashes_late: container.flag("late-crash").is_some(),
        }
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        keelson_plan::flag(&self.command, name)
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    fn check_mounts(&self, disk: &Disk) -> Result<(), String> {
        let missing = self.required_directory.as_ref().filter(|path| !disk.exists(path));
        missing.map_or(Ok(()), |path| Err(format!("bind source path does not exist: {path}")))
    }

    pub fn is_doomed(&self) -> bool {
        self.has_unknown_flag || self.crashes_late
    }
}

pub fn host_of_url(url: &str) -> Option<HostId> {
    HostId::at(url.strip_prefix("https://")?.split(':').next()?.parse().ok()?)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Process {
    Stopped,
    Running { since: Duration },
    Restarting { at: Duration },
}

#[derive(Clone)]
pub struct Container {
    pub spec: Rc<Spec>,
    pub process: Process,
    pub restarts_always: bool,
    pub was_started: bool,
    pub restarts: i64,
    /// Docker's own reason why it could not start.
    pub error: String,
    pub log: String,
    /// It has done its work since it last started.
    pub has_served: bool,
    /// A clone's, or of a node that is being removed. No client uses it, and keelson cannot answer for it.
    pub is_outcast: bool,
}

impl Container {
    pub fn new(spec: Spec) -> Self {
        Self {
            spec: Rc::new(spec),
            process: Process::Stopped,
            restarts_always: true,
            was_started: false,
            restarts: 0,
            error: String::new(),
            log: String::new(),
            has_served: false,
            is_outcast: false,
        }
    }

    pub fn running_since(&self) -> Option<Duration> {
        if let Process::Running { since } = self.process { Some(since) } else { None }
    }

    pub fn is_up(&self, now: Duration) -> bool {
        self.running_since().is_some_and(|since| since + START_UP <= now)
    }

    pub fn next_event(&self, now: Duration) -> Option<Duration> {
        match self.process {
            Process::Running { since } if now < since + START_UP => Some(since + START_UP),
            Process::Running { since } if self.spec.crashes_late => Some(since + UNTIL_LATE_CRASH),
            Process::Restarting { at } => Some(at),
            Process::Running { .. } | Process::Stopped => None,
        }
    }

    /// Docker waits twice as long after each, up to a minute.
    pub fn crash(&mut self, now: Duration, last_words: &str) {
        self.log = format!("Error: {last_words}");
        let pause = Duration::from_millis(100 << self.restarts.min(10)).min(Duration::from_secs(60));
        self.restarts += 1;
        self.process =
            if self.restarts_always { Process::Restarting { at: now + pause } } else { Process::Stopped };
    }
}

impl World {
    /// The error is Docker's own. It keeps none with the container, as it does for a start of its own.
    pub fn start_by_hand(&mut self, host: HostId, name: &str) -> Result<(), String> {
        let computer = self.computer_mut(host);
        let container =
            computer.containers.get_mut(name).ok_or_else(|| format!("No such container: {name}"))?;
        if container.process == Process::Stopped {
            container.spec.check_mounts(&computer.disk)?;
            container.restarts = 0;
            self.launch(host, name);
        }
        Ok(())
    }

    fn launch(&mut self, host: HostId, name: &str) {
        let spec = self.computer(host).containers[name].spec.clone();
        if spec.is_rkes {
            self.check_rkes_start(host, &spec);
        }
        let (now, computer) = (self.elapsed, self.computer(host));
        let refusal = spec.check_mounts(&computer.disk).err();
        let outcome = if refusal.is_some() {
            Ok(())
        } else if spec.has_unknown_flag {
            Err("unknown flag: --no-such-flag")
        } else if !computer.disk.exists(&spec.files_directory) {
            Err("its files are gone")
        } else if computer.running(spec.component).is_some() {
            Err("bind: address already in use")
        } else if spec.component == Component::Etcd {
            self.open_member(host, &spec)
        } else {
            Ok(())
        };
        let container = self.computer_mut(host).containers.get_mut(name).expect("it was found above");
        (container.was_started, container.has_served) = (true, false);
        match outcome {
            _ if refusal.is_some() => container.process = Process::Stopped,
            Ok(()) => container.process = Process::Running { since: now },
            Err(last_words) => container.crash(now, last_words),
        }
        container.error = refusal.unwrap_or_default();
    }

    pub(super) fn supervise_containers(&mut self) {
        let now = self.elapsed;
        for host in self.hosts() {
            let mut due = Vec::new();
            for (name, container) in &mut self.computer_mut(host).containers {
                match container.process {
                    Process::Running { since }
                        if container.spec.crashes_late && since + UNTIL_LATE_CRASH <= now =>
                    {
                        container.crash(now, "its checkpoint does not suit --late-crash");
                    }
                    Process::Restarting { at } if at <= now => due.push(name.clone()),
                    _ => {}
                }
            }
            self.launch_all(host, due);
        }
    }

    /// With the policy `always`, Docker starts at boot even what was stopped by hand.
    pub(super) fn boot(&mut self, host: HostId) {
        let computer = self.computer_mut(host);
        (computer.is_down, computer.boots) = (false, computer.boots + 1);
        let due = computer.containers.iter().filter(|(_, it)| it.restarts_always && it.was_started);
        let due = due.map(|(name, _)| name.clone()).collect();
        self.launch_all(host, due);
    }

    fn launch_all(&mut self, host: HostId, names: Vec<String>) {
        names.iter().for_each(|name| self.launch(host, name));
    }

    pub(super) fn running_mut(&mut self, host: HostId, component: Component) -> Option<&mut Container> {
        let mut containers = self.computer_mut(host).containers.values_mut();
        containers.find(|it| it.spec.component == component && it.running_since().is_some())
    }

    /// The container, once it has started up.
    pub fn up(&self, host: HostId, component: Component) -> Option<&Container> {
        self.computer(host).running(component).filter(|it| it.is_up(self.elapsed))
    }
}
