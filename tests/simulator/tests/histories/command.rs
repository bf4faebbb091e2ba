//! keelson's commands, called as the binary calls them.

use std::fmt;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use keelson_cluster::restore::{self, Allow, Terms};
use keelson_cluster::{Access, Fleet, Preview, adopt, certs, maintenance, remove, status, up};
use keelson_core::{Agreement, Event, Events, Failure};
use keelson_plan::Component;
use keelson_plan::goals::{Aim, Work};
use keelson_plan::state::Rotation;
use keelson_simulator::{HostId, Simulated, Simulation, Source};

use crate::file::File;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Up,
    RotateLeaves,
    RotateCa,
    RotateEncryptionKey,
    RotateAllKeys,
    Restore(Source),
    Undo,
    Recover,
    Status,
    Remove,
    /// With a host, only that one's pods.
    Adopt(Option<HostId>),
    UndoAdoption,
    CommitAdoption,
    /// With no host, all of the file.
    Maintain(Work, Option<HostId>),
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Adopt(Some(host)) => return write!(f, "keelson adopt --node {host}"),
            Self::Maintain(work, host) => {
                let nodes = host.map_or("(every node)".to_owned(), |host| host.to_string());
                return write!(f, "keelson node {} {nodes}", format!("{work:?}").to_lowercase());
            }
            Self::Adopt(None) => "keelson adopt",
            Self::UndoAdoption => "keelson adopt --undo",
            Self::CommitAdoption => "keelson adopt --commit",
            Self::Up => "keelson up",
            Self::RotateLeaves => "keelson cert rotate",
            Self::RotateCa => "keelson cert rotate --ca",
            Self::RotateEncryptionKey => "keelson cert rotate --encryption-key",
            Self::RotateAllKeys => "keelson cert rotate --all-keys",
            Self::Restore(Source::Latest) => "keelson snapshot restore latest",
            Self::Restore(Source::Oldest) => "keelson snapshot restore oldest",
            Self::Undo => "keelson snapshot restore --undo",
            Self::Recover => "keelson etcd recover",
            Self::Status => "keelson status",
            Self::Remove => "keelson remove",
        })
    }
}

/// One run of one command.
pub struct Invocation<'a> {
    pub simulation: &'a Rc<Simulation>,
    pub file: &'a File,
    pub command: Command,
    pub is_struck: bool,
    /// The steps that it says it has done.
    pub done: Arc<Mutex<Vec<String>>>,
}

impl Command {
    pub const ROTATIONS: [Self; 5] = [
        Self::RotateLeaves,
        Self::RotateCa,
        Self::RotateEncryptionKey,
        Self::RotateEncryptionKey,
        Self::RotateAllKeys,
    ];

    /// `None` unless it makes the hosts match the whole file.
    pub fn rotations(self) -> Option<Vec<Rotation>> {
        match self {
            Self::Up => Some(Vec::new()),
            Self::RotateLeaves => {
                Some(vec![Rotation::Leaves { components: Component::ALL.into(), lifetime: None }])
            }
            Self::RotateCa => Some(vec![Rotation::Ca]),
            Self::RotateEncryptionKey => Some(vec![Rotation::EncryptionKey]),
            Self::RotateAllKeys => {
                Some(vec![Rotation::Ca, Rotation::ServiceAccountKey, Rotation::EncryptionKey])
            }
            Self::Restore(_) | Self::Undo | Self::Recover | Self::Status | Self::Remove => None,
            Self::Adopt(_) | Self::UndoAdoption | Self::CommitAdoption | Self::Maintain(..) => None,
        }
    }

    fn aim(self) -> Option<Aim> {
        match self {
            Self::Adopt(only) => Some(Aim::TakeOver { only: only.map(|host| host.to_string()) }),
            Self::UndoAdoption => Some(Aim::GiveBack),
            Self::CommitAdoption => Some(Aim::Commit),
            _ => None,
        }
    }
}

impl Invocation<'_> {
    pub async fn open(&self, access: Access) -> Result<Fleet<Simulated>, Failure> {
        let done = self.done.clone();
        let events = Events::new(move |event| {
            if let Event::Step { text, .. } = event {
                done.lock().unwrap().extend(text.strip_suffix(": done").map(str::to_owned));
            }
        });
        let hosts = Simulated::new(self.simulation, self.is_struck);
        Box::pin(Fleet::open(hosts, self.file.cluster(), self.file.text().into_bytes(), access, events)).await
    }

    /// The operator agrees to all that is asked. What counts is that it was asked.
    pub async fn run(&self) -> Result<(), Failure> {
        let agreement = Agreement::asking(|consents| {
            consents.iter().for_each(|consent| self.simulation.tell(|| format!("    agreed: {consent}")));
            self.simulation.world().agree(consents);
            Ok(())
        });
        if let Some(aim) = self.command.aim() {
            return Box::pin(adopt::adopt(
                &mut self.open(Access::Adopt { dry_run: false }).await?,
                aim,
                &agreement,
            ))
            .await;
        }
        let terms = Terms { dry_run: false, agreement: &agreement, report: &|_| {} };
        let access = match self.command {
            Command::Status => Access::Read,
            Command::Restore(_) | Command::Undo => Access::Restore { dry_run: false },
            Command::Remove => Access::Remove { dry_run: false },
            _ => Access::Change("up"),
        };
        let fleet = &mut self.open(access).await?;
        match self.command {
            Command::Up => Box::pin(up::up(fleet, &[], &agreement)).await,
            Command::Restore(source) => {
                Box::pin(restore::restore(fleet, &source, Allow::default(), terms)).await
            }
            Command::Undo => Box::pin(restore::undo(fleet, terms)).await.map(drop),
            Command::Recover => Box::pin(restore::recover_quorum(fleet, terms)).await.map(drop),
            Command::Maintain(work, host) => {
                let hosts = host.map_or_else(|| self.file.nodes.keys().copied().collect(), |host| vec![host]);
                let nodes: Vec<_> = hosts.iter().map(ToString::to_string).collect();
                Box::pin(maintenance::maintain(fleet, work, &nodes, &agreement)).await.map(drop)
            }
            Command::Remove => Box::pin(remove::remove(fleet, &agreement)).await,
            Command::Status => match Box::pin(status::status(fleet)).await? {
                status if status.healthy => Ok(()),
                status => Err(status.findings.into()),
            },
            rotation => {
                Box::pin(certs::rotate(fleet, &rotation.rotations().unwrap_or_default(), &agreement)).await
            }
        }
    }

    /// `None` for a command that has none of this kind, or if it fails.
    pub async fn dry_run(&self) -> Option<Preview> {
        if let Some(aim) = self.command.aim() {
            let fleet = &mut self.open(Access::Adopt { dry_run: true }).await.ok()?;
            return Box::pin(adopt::dry_run(fleet, aim)).await.ok().map(|(_, preview)| preview);
        } else if self.command == Command::Remove {
            let fleet = &mut self.open(Access::Remove { dry_run: true }).await.ok()?;
            return Box::pin(remove::dry_run(fleet)).await.ok();
        }
        let rotations = self.command.rotations()?;
        Box::pin(up::dry_run(&mut self.open(Access::Preview).await.ok()?, &rotations)).await.ok()
    }
}
