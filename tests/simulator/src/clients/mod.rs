//! The engine's way into the world. Each call that changes something takes time, and may be the one that a fault meets.

mod api;
mod etcd;
mod host;
mod services;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fmt;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_cluster::Fleet;
use keelson_cluster::hosts::Hosts;
use keelson_core::{Code, Events, Finding, Secret};
use keelson_pki::Keys;
use keelson_plan::state::Recovery;
use keelson_spec::Node;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use self::host::SimulatedHost;
pub use self::services::Source;
use crate::model::pki::SeededKeys;
use crate::{Fault, HostId, World};

/// For SSH's handshake and login, Docker's version, and starting the probe.
const ROUND_TRIPS_TO_CONNECT: usize = 15;

/// What can happen to a command while it runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strike {
    Kill,
    /// The call works, and its caller is told that it failed.
    LoseReply,
    /// So many of the next requests for etcd's members fail.
    FailMemberLists(u32),
    SecondOperator,
    Fault(Fault),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timed {
    /// How many calls of the command have changed something by then.
    pub after_changes: u32,
    pub strike: Strike,
}

impl fmt::Display for Strike {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kill => write!(f, "the command is killed"),
            Self::LoseReply => write!(f, "the reply is lost"),
            Self::FailMemberLists(count) => write!(f, "etcd's member list fails {count} times"),
            Self::SecondOperator => write!(f, "a second operator starts"),
            Self::Fault(fault) => fault.fmt(f),
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Traffic {
    pub calls: u64,
    under_way: u64,
    pub most_at_once: u64,
    /// On the machine's own clock: what working the world out has taken.
    pub modelling: Duration,
}

/// A call that is under way until this is dropped.
struct Call<'a>(&'a RefCell<Traffic>);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.borrow_mut().under_way -= 1;
    }
}

pub struct Simulation {
    world: RefCell<World>,
    /// When the world's own time was zero.
    origin: Instant,
    head_start: Duration,
    strikes: RefCell<Vec<Timed>>,
    changes: Cell<u32>,
    failing_member_lists: Cell<u32>,
    /// A strike has met the command that runs now.
    pub was_struck: Cell<bool>,
    pub killed: Notify,
    pub second_operator: Notify,
    /// What has happened, in words. `None` until a history is known to fail, since most do not.
    pub story: Option<RefCell<Vec<String>>>,
    /// What every call takes on the network. In a history it is nothing, and only changes take time.
    pub latency: Cell<Duration>,
    pub traffic: RefCell<Traffic>,
}

impl Simulation {
    pub fn new(world: World, tells_story: bool) -> Rc<Self> {
        Rc::new(Self {
            origin: Instant::now(),
            head_start: world.elapsed,
            world: RefCell::new(world),
            strikes: RefCell::default(),
            changes: Cell::new(0),
            failing_member_lists: Cell::new(0),
            was_struck: Cell::new(false),
            killed: Notify::new(),
            second_operator: Notify::new(),
            story: tells_story.then(RefCell::default),
            latency: Cell::default(),
            traffic: RefCell::default(),
        })
    }

    /// As it is now.
    pub fn world(&self) -> RefMut<'_, World> {
        let mut world = self.world.borrow_mut();
        self.modelling(|| world.advance_to(self.head_start + self.origin.elapsed()));
        world
    }

    fn modelling<T>(&self, work: impl FnOnce() -> T) -> T {
        let began = std::time::Instant::now();
        let outcome = work();
        self.traffic.borrow_mut().modelling += began.elapsed();
        outcome
    }

    async fn round_trip(&self) {
        if self.latency.get().is_zero() {
            return;
        }
        let _call = {
            let mut traffic = self.traffic.borrow_mut();
            (traffic.calls, traffic.under_way) = (traffic.calls + 1, traffic.under_way + 1);
            traffic.most_at_once = traffic.most_at_once.max(traffic.under_way);
            Call(&self.traffic)
        };
        sleep(self.latency.get()).await;
    }

    pub fn tell(&self, line: impl FnOnce() -> String) {
        self.story.iter().zip([line]).for_each(|(story, line)| story.borrow_mut().push(line()));
    }

    pub fn begin_command(&self, strikes: &[Timed]) {
        self.strikes.replace(strikes.to_vec());
        self.changes.set(0);
        self.failing_member_lists.set(0);
        self.was_struck.set(false);
        let mut world = self.world();
        world.consents.clear();
        world.ledger.command_began = world.elapsed;
    }

    pub fn changes(&self) -> u32 {
        self.changes.get()
    }

    /// Lets those strikes happen that are due, and gives them.
    fn strike(&self, is_possible: impl Fn(Strike) -> bool) -> Vec<Strike> {
        let is_due = |it: &mut Timed| it.after_changes <= self.changes.get() && is_possible(it.strike);
        let mut due: Vec<_> = self.strikes.borrow_mut().extract_if(.., is_due).map(|it| it.strike).collect();
        due.retain(|strike| match *strike {
            Strike::Fault(fault) => self.world().inflict(fault),
            _ => true,
        });
        for strike in &due {
            self.was_struck.set(true);
            self.tell(|| format!("    ! after {} changes, {strike}", self.changes.get()));
            match *strike {
                Strike::Kill => self.killed.notify_waiters(),
                Strike::FailMemberLists(count) => self.failing_member_lists.set(count),
                Strike::SecondOperator => self.second_operator.notify_waiters(),
                Strike::LoseReply | Strike::Fault(_) => {}
            }
        }
        due
    }
}

/// One command's connection to one host.
struct Link {
    simulation: Rc<Simulation>,
    host: HostId,
    id: u64,
    epoch: u32,
    /// Strikes are timed by the first operator's calls.
    is_struck: bool,
}

/// The connection has broken, and nobody can say whether the call arrived.
struct Broken;

impl Link {
    fn look<T>(&self, look: impl FnOnce(&mut World) -> T) -> Result<T, Broken> {
        let mut world = self.simulation.world();
        if world.computer(self.host).connection_epoch == self.epoch {
            Ok(self.simulation.modelling(|| look(&mut world)))
        } else {
            Err(Broken)
        }
    }

    async fn change<T>(
        &self,
        call: impl Fn() -> String,
        act: impl FnOnce(&mut World) -> T,
    ) -> Result<T, Broken> {
        let simulation = &self.simulation;
        simulation.round_trip().await;
        let work = simulation.world().rng.u64(1..30);
        sleep(Duration::from_millis(work)).await;
        let strikes = simulation.strike(|_| self.is_struck);
        if strikes.contains(&Strike::Kill) {
            pending::<()>().await;
        }
        let describe = || format!("{}: {}", self.host, call());
        let outcome = self.look(|world| {
            simulation.changes.set(simulation.changes.get() + 1);
            simulation.tell(|| format!("      {:>7.2} s  {}", world.elapsed.as_secs_f64(), describe()));
            let before = world.vitals();
            let outcome = act(world);
            world.settle();
            world.check_call(&before, describe);
            if world.rng.u8(..8) == 0 {
                world.user_writes();
            }
            outcome
        })?;
        if simulation.world().violation.is_some() {
            simulation.killed.notify_waiters();
            pending::<()>().await;
        }
        if strikes.contains(&Strike::LoseReply) { Err(Broken) } else { Ok(outcome) }
    }

    fn failed(&self, evidence: &str) -> Finding {
        host_failed(self.host, evidence)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.simulation
            .world
            .borrow_mut()
            .computer_mut(self.host)
            .lock
            .take_if(|lock| lock.connection == self.id);
    }
}

fn host_failed(host: HostId, evidence: &str) -> Finding {
    let finding = Finding::error(Code::Internal, "a call to the host failed").host(host.to_string());
    finding.evidence(evidence).remedy("Bring the host back, and run the command again.")
}

/// One operator's command.
pub struct Simulated {
    simulation: Rc<Simulation>,
    keys: SeededKeys,
    is_struck: bool,
}

impl Simulated {
    /// `is_struck` says whether the simulation's strikes are meant for this command.
    pub fn new(simulation: &Rc<Simulation>, is_struck: bool) -> Self {
        let keys = SeededKeys::new(simulation.world().unique());
        Self { simulation: simulation.clone(), keys, is_struck }
    }
}

impl Hosts for Simulated {
    type Host = SimulatedHost;

    async fn connect(&self, node: &Node, _: &Events) -> Result<SimulatedHost, Finding> {
        let simulation = self.simulation.clone();
        for _ in 0..ROUND_TRIPS_TO_CONNECT {
            simulation.round_trip().await;
        }
        simulation.strike(|strike| self.is_struck && matches!(strike, Strike::FailMemberLists(_)));
        let host = node.address.parse().ok().and_then(HostId::at).expect("the file lists simulated hosts");
        let mut world = self.simulation.world();
        if !world.computer(host).answers_operator() {
            return Err(host_failed(host, "connection timed out"));
        }
        let (id, epoch) = (world.unique(), world.computer(host).connection_epoch);
        let clock_offset = world.computer(host).clock_skew - world.operator_clock_skew;
        Ok(SimulatedHost::new(Link { simulation, host, id, epoch, is_struck: self.is_struck }, clock_offset))
    }

    fn host_keys(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    fn changed_hosts(&self, _: &BTreeMap<String, String>) -> BTreeSet<String> {
        BTreeSet::new()
    }

    fn review_host_keys(&self, _: &BTreeMap<String, String>) -> Vec<Finding> {
        Vec::new()
    }

    fn now(&self) -> Timestamp {
        let world = self.simulation.world();
        world.time_at(world.elapsed) + world.operator_clock_skew
    }

    fn keys(&self) -> &dyn Keys {
        &self.keys
    }

    fn recovery(&self) -> Result<Option<Recovery>, Finding> {
        let world = self.simulation.world();
        Ok(world.recovery_key.clone().filter(|_| !world.is_recovery_key_mislaid))
    }

    fn create_recovery(&self, keep: bool) -> Result<Recovery, Finding> {
        let recipient = self.keys.random_hex(8)?;
        let recovery = Recovery { mac_key: Secret::new(recipient.clone()), recipient, confirmed: false };
        if keep {
            let mut world = self.simulation.world();
            (world.recovery_key, world.is_recovery_key_mislaid) = (Some(recovery.clone()), false);
        }
        Ok(recovery)
    }

    fn save_kubeconfig(&self, _: &Secret) -> Result<(), Finding> {
        Ok(())
    }

    async fn measure(_: &Fleet<Self>) -> Infallible {
        pending().await
    }
}
