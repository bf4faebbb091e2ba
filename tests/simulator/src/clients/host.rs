//! Files, containers and ports.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use jiff::SignedDuration;
use keelson_cluster::hosts::{ContainerStatus, Host, Listed, NewContainer};
use keelson_core::Finding;
use keelson_core::node::{AGENT_PORT, API_PORT, CONTAINERD_SOCKET, Handover, NetworkReport};
use keelson_etcd::Tls;
use keelson_host::protocol::{Interface, Outcome, Target};
use keelson_host::{Engine, Entry, Facts, Lock};
use keelson_plan::Component;

use super::api::SimulatedApi;
use super::etcd::SimulatedEtcd;
use super::{Broken, Link};
use crate::model::docker::{Container, Process, Spec};
use crate::model::etcd::ETCD_DIR;
use crate::model::pki::Credentials;
use crate::model::rke::RKE_ETCD_DIR;
use crate::model::{Computer, HeldLock, STATE_FILE};
use crate::{HostId, Invariant, World};

const ETCD_METRICS_PORT: u16 = 2381;

pub struct SimulatedHost {
    link: Rc<Link>,
    engine: Engine,
}

fn listener(port: u16) -> Component {
    match port {
        2379..=ETCD_METRICS_PORT => Component::Etcd,
        API_PORT => Component::ApiServer,
        10250 => Component::Kubelet,
        10256 => Component::Proxy,
        10257 => Component::ControllerManager,
        10259 => Component::Scheduler,
        AGENT_PORT => Component::Agent,
        _ => Component::Snapshots,
    }
}

impl SimulatedHost {
    pub(super) fn new(link: Link, clock_offset: SignedDuration) -> Self {
        Self {
            link: Rc::new(link),
            engine: Engine { arch: "amd64".into(), clock_offset, ..Engine::default() },
        }
    }

    pub(super) fn id(&self) -> HostId {
        self.link.host
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&mut World) -> T) -> Result<T, Finding> {
        self.link.look(look).map_err(|Broken| self.link.failed("the connection broke"))
    }

    /// For the model's own use. It takes no time.
    fn peek<T>(&self, look: impl FnOnce(&Computer) -> T) -> Result<T, Finding> {
        self.look(|world| look(world.computer(self.id())))
    }

    pub(super) async fn ask<T>(&self, look: impl FnOnce(&mut World) -> T) -> Result<T, Finding> {
        self.link.simulation.round_trip().await;
        self.look(look)
    }

    async fn on_host<T>(&self, look: impl FnOnce(&Computer) -> T) -> Result<T, Finding> {
        self.link.simulation.round_trip().await;
        self.peek(look)
    }

    pub(super) async fn change(
        &self,
        call: impl Fn() -> String,
        act: impl FnOnce(&mut World) -> Result<(), String>,
    ) -> Result<(), Finding> {
        let outcome =
            self.link.change(call, act).await.unwrap_or_else(|Broken| Err("the connection broke".into()));
        outcome.map_err(|why| self.link.failed(&why))
    }

    /// One that is absent is passed over.
    async fn change_container(
        &self,
        verb: &str,
        name: &str,
        act: impl FnOnce(&mut Container),
    ) -> Result<(), Finding> {
        if !self.peek(|it| it.containers.contains_key(name))? {
            return self.ask(|_| ()).await;
        }
        let change = |world: &mut World| {
            world.computer_mut(self.id()).containers.get_mut(name).map(act);
            Ok(())
        };
        self.change(|| format!("{verb} {name}"), change).await
    }

    /// For calls that take files away.
    fn keeping_data<T>(&self, world: &mut World, act: impl FnOnce(&mut World) -> T) -> T {
        let outcome = act(world);
        let computer = world.computer(self.id());
        let directory = |member: &Container| if member.spec.is_rkes { RKE_ETCD_DIR } else { ETCD_DIR };
        if computer
            .running(Component::Etcd)
            .is_some_and(|member| computer.disk.replica_in(directory(member)).is_none())
        {
            world.violate(
                Invariant::NoWriteIsLost,
                format!("etcd's data on {} was taken from under it", self.id()),
            );
        }
        outcome
    }
}

impl Host for SimulatedHost {
    type Etcd = SimulatedEtcd;
    type Api = SimulatedApi;

    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn is_local(&self) -> bool {
        false
    }

    async fn facts(&self) -> Result<Facts, Finding> {
        let interface = Interface { addresses: vec![self.id().address().into()], ..Interface::default() };
        self.ask(|world| Facts {
            interfaces: vec![interface],
            boot: world.computer(self.id()).boots.to_string(),
            ..Facts::default()
        })
        .await
    }

    async fn lock(&self, holder: &str) -> Result<Lock, Finding> {
        self.ask(|world| {
            let own = || HeldLock { connection: self.link.id, holder: holder.to_owned() };
            match world.computer_mut(self.id()).lock.get_or_insert_with(own) {
                lock if lock.connection == self.link.id => Lock::Held,
                lock => Lock::Busy { holder: lock.holder.clone() },
            }
        })
        .await
    }

    /// Dropping the connection frees its lock.
    async fn close(&self, _: bool) {}

    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Finding> {
        self.on_host(|it| it.disk.read(path).map(<[u8]>::to_vec)).await
    }

    async fn write(&self, path: &str, bytes: &[u8]) -> Result<(), Finding> {
        let write = |world: &mut World| {
            world.check_written(self.id(), path, bytes);
            if path == STATE_FILE
                && str::from_utf8(bytes).is_ok_and(|text| text.contains("\"upgrading_from\": null"))
            {
                world.ledger.note_version_settled();
            }
            world.computer_mut(self.id()).disk.write(path, bytes);
            Ok(())
        };
        self.change(|| format!("write {path}"), write).await
    }

    async fn write_dir(&self, path: &str, files: &BTreeMap<String, Vec<u8>>) -> Result<(), Finding> {
        let write = |world: &mut World| {
            if !world.computer(self.id()).disk.exists(path) {
                world.computer_mut(self.id()).disk.make_dir(path);
                for (name, bytes) in files {
                    world.check_written(self.id(), path, bytes);
                    world.computer_mut(self.id()).disk.write(&format!("{path}/{name}"), bytes);
                }
            }
            Ok(())
        };
        self.change(|| format!("write {path}/"), write).await
    }

    async fn list(&self, path: &str) -> Result<Vec<Entry>, Finding> {
        self.on_host(|it| it.disk.list(path)).await
    }

    async fn exists(&self, path: &str) -> Result<bool, Finding> {
        self.ask(|world| match path {
            CONTAINERD_SOCKET => world.up(self.id(), Component::Containerd).is_some(),
            _ => world.computer(self.id()).disk.exists(path),
        })
        .await
    }

    async fn make_dir(&self, path: &str) -> Result<(), Finding> {
        let make = |world: &mut World| {
            world.computer_mut(self.id()).disk.make_dir(path);
            Ok(())
        };
        self.change(|| format!("make {path}/"), make).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<(), Finding> {
        let rename = |world: &mut World| {
            world.computer_mut(self.id()).disk.rename(from, to)?;
            world.note_data_moved(self.id());
            Ok(())
        };
        self.change(|| format!("rename {from} to {to}"), |world| self.keeping_data(world, rename)).await
    }

    /// The model has no owners.
    async fn give_dir(&self, _: &str, _: keelson_spec::Account) -> Result<(), Finding> {
        self.ask(|_| ()).await
    }

    async fn reboot(&self, _: Duration) -> Result<(), Finding> {
        let reboot = |world: &mut World| {
            world.reboot_on_request(self.id());
            Ok(())
        };
        self.change(|| "reboot".to_owned(), reboot).await
    }

    async fn take_dir(&self, from: &str, to: &str) -> Result<(), Finding> {
        self.rename(from, to).await
    }

    async fn return_dir(&self, from: &str, to: &str) -> Result<(), Finding> {
        self.rename(from, to).await
    }

    async fn hand_over(&self, _: &str, handover: &Handover) -> Result<(), Finding> {
        let clear = |world: &mut World| {
            if !matches!(handover, Handover::CopyImages { .. })
                && world.computer(self.id()).running(Component::Kubelet).is_some()
            {
                world.violate(
                    Invariant::NothingIsDestroyedUnasked,
                    format!("the pods of {} were killed under their kubelet", self.id()),
                );
            }
            Ok(())
        };
        self.change(|| format!("{handover:?}"), clear).await
    }

    async fn remove(&self, path: &str) -> Result<(), Finding> {
        if !self.peek(|it| it.disk.exists(path))? {
            return self.ask(|_| ()).await;
        }
        let remove = |world: &mut World| {
            let removed = world.computer_mut(self.id()).disk.take(path);
            world.check_removal(self.id(), &removed);
            Ok(())
        };
        self.change(|| format!("remove {path}"), |world| self.keeping_data(world, remove)).await
    }

    async fn free_space(&self, _: &str) -> Result<u64, Finding> {
        self.ask(|_| 100 << 30).await
    }

    async fn mean_fsync(&self, _: &str) -> Result<Duration, Finding> {
        self.ask(|_| Duration::from_millis(1)).await
    }

    async fn erase(&self, data_dir: &str, keep: &[&str]) -> Result<(), Finding> {
        let erase = |world: &mut World| {
            world.check_named(&self.id().to_string(), "keelson erased", |_| false);
            let computer = world.computer_mut(self.id());
            let kept: Vec<_> = keep.iter().map(|path| computer.disk.take(path)).collect();
            let removed = computer.disk.take(data_dir);
            kept.into_iter().for_each(|kept| computer.disk.put_back(kept));
            computer.unmounted = None;
            world.check_removal(self.id(), &removed);
            Ok(())
        };
        self.change(|| format!("erase {data_dir}"), erase).await
    }

    async fn containers(&self) -> Result<Vec<Listed>, Finding> {
        let listed = |(name, container): (&String, &Container)| Listed {
            name: name.clone(),
            image: container.spec.image.clone(),
            running: container.running_since().is_some(),
            labels: container.spec.labels.clone(),
        };
        self.on_host(|it| it.containers.iter().map(listed).collect()).await
    }

    fn own_container(&self) -> Option<&str> {
        None
    }

    async fn inspect(&self, name: &str) -> Result<Option<ContainerStatus>, Finding> {
        self.ask(|world| {
            let computer = world.computer(self.id());
            let container = computer.containers.get(name)?;
            let restarting = matches!(container.process, Process::Restarting { .. });
            Some(ContainerStatus {
                account: None,
                labels: container.spec.labels.clone(),
                image: container.spec.image.clone(),
                arguments: container.spec.command[1..].to_vec(),
                binds: container.spec.binds.clone(),
                running: container.running_since().is_some(),
                restarting,
                restarts: container.restarts,
                started_at: container.running_since().map(|since| world.time_at(since) + computer.clock_skew),
                exit_code: restarting.into(),
                out_of_memory: false,
                error: container.error.clone(),
            })
        })
        .await
    }

    async fn create(&self, container: &NewContainer<'_>) -> Result<(), Finding> {
        let create = |world: &mut World| {
            let computer = world.computer_mut(self.id());
            if computer.containers.contains_key(&container.name) {
                return Err("the container name is already in use".to_owned());
            } else if !computer.images.contains(&container.container.image) {
                return Err(format!("No such image: {}", container.container.image));
            }
            computer.containers.insert(container.name.clone(), Container::new(Spec::of(container)));
            Ok(())
        };
        self.change(|| format!("create {} from {}", container.name, container.container.image), create).await
    }

    async fn start(&self, name: &str) -> Result<(), Finding> {
        self.change(|| format!("start {name}"), |world| world.start_by_hand(self.id(), name)).await
    }

    async fn stop(&self, name: &str, _: i32) -> Result<(), Finding> {
        self.change_container("stop", name, |it| it.process = Process::Stopped).await
    }

    async fn delete(&self, name: &str) -> Result<(), Finding> {
        if !self.peek(|it| it.containers.contains_key(name))? {
            return self.ask(|_| ()).await;
        }
        let delete = |world: &mut World| {
            world.check_way_back(self.id(), name);
            world.computer_mut(self.id()).containers.remove(name);
            Ok(())
        };
        self.change(|| format!("delete {name}"), delete).await
    }

    async fn rename_container(&self, from: &str, to: &str) -> Result<(), Finding> {
        let rename = |world: &mut World| {
            let containers = &mut world.computer_mut(self.id()).containers;
            if containers.contains_key(to) {
                return Err("the container name is already in use".to_owned());
            }
            let container = containers.remove(from).ok_or_else(|| format!("No such container: {from}"))?;
            containers.insert(to.to_owned(), container);
            Ok(())
        };
        self.change(|| format!("rename {from} to {to}"), rename).await
    }

    async fn set_restart(&self, name: &str, always: bool) -> Result<(), Finding> {
        let verb = if always { "have Docker restart" } else { "have Docker not restart" };
        self.change_container(verb, name, |it| it.restarts_always = always).await
    }

    async fn log_tail(&self, name: &str, _: usize) -> String {
        self.on_host(|it| Some(it.containers.get(name)?.log.clone())).await.ok().flatten().unwrap_or_default()
    }

    async fn resolve(&self, _: &str) -> Result<Vec<Ipv4Addr>, Finding> {
        self.ask(|_| Vec::new()).await
    }

    async fn http_get(&self, port: u16, path: &str) -> Result<Result<(u16, String), String>, Finding> {
        self.ask(|world| {
            world.up(self.id(), listener(port)).ok_or("connection refused")?;
            let body = match port {
                ETCD_METRICS_PORT => {
                    let has_leader =
                        world.quorum_with(self.id()).is_some() && world.election_ends <= world.elapsed;
                    format!("etcd_server_has_leader {}\n", u8::from(has_leader))
                }
                AGENT_PORT if path.starts_with("/network") => {
                    serde_json::json!(NetworkReport::default()).to_string()
                }
                _ => String::new(),
            };
            Ok((200, body))
        })
        .await
    }

    async fn reach(&self, targets: Vec<Target>, _: Duration) -> Result<Vec<Outcome>, Finding> {
        let reach = |world: &World, target: Target| {
            let (Target::Tcp(to) | Target::Udp { to, .. }) = target;
            let host = if to.ip().is_loopback() { Some(self.id()) } else { HostId::at(*to.ip()) };
            match host.filter(|host| world.can_talk(self.id(), *host)) {
                None => Outcome::Dropped,
                Some(host) if world.up(host, listener(to.port())).is_some() => Outcome::Open,
                Some(_) => Outcome::Refused,
            }
        };
        self.ask(|world| targets.into_iter().map(|target| reach(world, target)).collect()).await
    }

    async fn served_serial(&self, port: u16, trusted: &str) -> Result<Result<String, String>, Finding> {
        self.ask(|world| {
            let served = &world.up(self.id(), listener(port)).ok_or("connection refused")?.spec.credentials;
            Credentials::parse("", trusted).accepts(served, world.unix_time())?;
            Ok(served.serial.clone())
        })
        .await
    }

    async fn etcd(&self, tls: &Tls, _: Ipv4Addr) -> Result<SimulatedEtcd, Finding> {
        Ok(SimulatedEtcd::new(self.link.clone(), Credentials::parse(&tls.cert, &tls.ca)))
    }

    async fn api(&self, tls: &Tls, _: Option<&str>) -> Result<SimulatedApi, Finding> {
        Ok(SimulatedApi { link: self.link.clone(), credentials: Credentials::parse(&tls.cert, &tls.ca) })
    }
}
