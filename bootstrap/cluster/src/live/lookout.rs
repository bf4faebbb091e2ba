//! Looks at the components' processes and logs, for a wait whose deadline is about to lapse.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::{Duration, Instant};

use bollard::errors::Error;
use bollard::query_parameters::LogsOptions;
use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use keelson_core::{Advance, Effort, Finding, Lookout, Process, StarvedHost, Subject};
use keelson_host::{Host, Probe};
use keelson_plan::Component;
use keelson_spec::Role;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::threads::{self, Threads};
use crate::health::log::{self, LOG_LINES};
use crate::{Fleet, HOSTS_AT_ONCE};

/// Between the two readings of a host's threads. Waits that ask within as long again share the result.
const WINDOW: Duration = Duration::from_secs(3);
/// One silent host must not hide what the others show.
const HOST_LIMIT: Duration = Duration::from_secs(30);

/// By the name of the container.
type Processes = BTreeMap<String, Process>;

pub struct HostLookout {
    /// Those that serve the cluster come first.
    hosts: Vec<Watched>,
}

struct Watched {
    name: String,
    host: Host,
    probe: Probe,
    /// It runs etcd or the control plane, so a wait on any host may stand on it.
    serves_cluster: bool,
    latest: Mutex<Option<Reading>>,
}

struct Reading {
    taken: Instant,
    processes: Result<Processes, String>,
}

impl Lookout for HostLookout {
    fn look<'a>(&'a self, subject: &'a Subject) -> Pin<Box<dyn Future<Output = Effort> + Send + 'a>> {
        Box::pin(self.effort(subject))
    }
}

impl HostLookout {
    pub fn new(fleet: &Fleet) -> Self {
        let watched = fleet.machines.values().map(|machine| Watched {
            name: machine.name().to_owned(),
            host: machine.host.connection.clone(),
            probe: machine.host.probe.clone(),
            serves_cluster: machine.node.has(Role::Etcd) || machine.node.has(Role::ControlPlane),
            latest: Mutex::new(None),
        });
        let mut hosts: Vec<_> = watched.collect();
        hosts.sort_by_key(|watched| !watched.serves_cluster);
        Self { hosts }
    }

    async fn effort(&self, subject: &Subject) -> Effort {
        let mut looks = Vec::new();
        for watched in &self.hosts {
            let is_own = subject.host.as_ref() == Some(&watched.name);
            let matters = watched.serves_cluster || subject.host.is_none();
            if is_own || (matters && looks.len() < HOSTS_AT_ONCE) {
                looks.push(watched.effort(subject.container.as_deref().filter(|_| is_own)));
            }
        }
        let mut all = Effort::default();
        for effort in join_all(looks).await {
            all.advance = all.advance.or(effort.advance);
            all.awaited = all.awaited.or(effort.awaited);
            all.starved.extend(effort.starved);
            all.unseen.extend(effort.unseen);
        }
        all
    }
}

impl Watched {
    /// `awaited` is the container on this host that the wait is for.
    async fn effort(&self, awaited: Option<&str>) -> Effort {
        let (processes, advance) = tokio::join!(self.processes(), timeout(HOST_LIMIT, self.news(awaited)));
        let mut effort = Effort { advance: advance.ok().flatten(), ..Effort::default() };
        match processes {
            Ok(mut processes) => {
                effort.awaited = awaited.and_then(|container| processes.remove(container));
                let load = threads::starvation(processes.into_values());
                effort.starved.extend(load.map(|load| StarvedHost { name: self.name.clone(), load }));
            }
            Err(why) => effort.unseen.push(format!("the load of {} is unknown: {why}", self.name)),
        }
        effort
    }

    async fn processes(&self) -> Result<Processes, String> {
        let mut latest = self.latest.lock().await;
        if let Some(reading) = latest.as_ref().filter(|reading| reading.taken.elapsed() < WINDOW) {
            return reading.processes.clone();
        }
        let processes = match timeout(HOST_LIMIT, self.measure()).await {
            Ok(measured) => measured.map_err(|finding| finding.message),
            Err(_) => Err("the host does not answer".to_owned()),
        };
        *latest = Some(Reading { taken: Instant::now(), processes: processes.clone() });
        processes
    }

    async fn measure(&self) -> Result<Processes, Finding> {
        let mut measures = Vec::new();
        for component in Component::ALL {
            measures.push(self.measure_container(component.container_name()));
        }
        let measured = try_join_all(measures).await?;
        Ok(measured.into_iter().flatten().collect())
    }

    /// `None` if it does not run.
    async fn measure_container(&self, container: String) -> Result<Option<(String, Process)>, Finding> {
        let pid = match self.host.docker().inspect_container(&container, None).await {
            Ok(found) => found.state.and_then(|state| state.pid).filter(|pid| *pid > 0),
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => None,
            Err(error) => return Err(self.host.error(&format!("inspect {container}"), &error)),
        };
        let Some(pid) = pid else { return Ok(None) };
        let (began, before) = (Instant::now(), self.threads(pid).await?);
        sleep(WINDOW).await;
        let (window, after) = (began.elapsed(), self.threads(pid).await?);
        Ok(threads::process(&before, &after, window).map(|process| (container, process)))
    }

    async fn threads(&self, pid: i64) -> Result<Threads, Finding> {
        let mut reads = Vec::new();
        for entry in self.probe.list(&format!("/proc/{pid}/task")).await? {
            reads.push(self.thread(pid, entry.name));
        }
        let read = join_all(reads).await;
        Ok(read.into_iter().flatten().collect())
    }

    /// `None` if it has ended meanwhile.
    async fn thread(&self, pid: i64, id: String) -> Option<(String, threads::Thread)> {
        let schedstat = self.probe.read(&format!("/proc/{pid}/task/{id}/schedstat")).await.ok()??;
        let stat = self.probe.read(&format!("/proc/{pid}/task/{id}/stat")).await.ok()??;
        Some((id, threads::parse(&String::from_utf8_lossy(&schedstat), &String::from_utf8_lossy(&stat))?))
    }

    async fn news(&self, container: Option<&str>) -> Option<Advance> {
        let tail = LOG_LINES.to_string();
        let options =
            LogsOptions { stdout: true, stderr: true, timestamps: true, tail, ..Default::default() };
        let frames: Vec<_> = self.host.docker().logs(container?, Some(options)).collect().await;
        let text: String = frames.into_iter().flatten().map(|frame| frame.to_string()).collect();
        let written = log::last_news(&text, LOG_LINES)?;
        let ago = Timestamp::now().duration_since(written).saturating_add(self.host.engine().clock_offset);
        Some(Advance { ago: ago.try_into().unwrap_or_default(), what: "its log is growing".to_owned() })
    }
}
