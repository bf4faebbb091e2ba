//! Plays a history, and checks what only the whole of a command shows.

use std::rc::Rc;
use std::time::Duration;

use keelson_cluster::Preview;
use keelson_core::Failure;
use keelson_simulator::{HostId, Invariant, Simulation, Source, Timed};
use keelson_spec::Role;
use tokio::time::{sleep, timeout};

use crate::command::{Command, Invocation};
use crate::file::{Edit, File};
use crate::history::Event;

/// Between two things that the operator does.
const PAUSE: Duration = Duration::from_secs(30);
const LONGEST_COMMAND: Duration = Duration::from_secs(6 * 3600);

pub struct Operator {
    pub simulation: Rc<Simulation>,
    pub file: File,
    /// The last two that `up` has applied.
    applied: File,
    stale: File,
}

pub enum Ending {
    Succeeded,
    Failed(Failure),
    Killed,
}

impl Operator {
    pub fn new(simulation: Rc<Simulation>, file: File) -> Self {
        Self { simulation, applied: file.clone(), stale: file.clone(), file }
    }

    pub fn has_seen_violation(&self) -> bool {
        self.simulation.world().violation.is_some()
    }

    pub fn violate(&self, invariant: Invariant, what: String) {
        self.simulation.world().violate(invariant, what);
    }

    pub fn edit(&mut self, edit: Edit) -> bool {
        let is_made = self.file.edit(edit);
        if is_made {
            self.simulation.tell(|| format!("The operator {edit}."));
        }
        is_made
    }

    pub async fn play(&mut self, event: &Event) {
        let simulation = self.simulation.clone();
        match event {
            Event::Edit(edit) => drop(self.edit(*edit)),
            Event::StaleFile => {
                self.file = self.stale.clone();
                simulation.tell(|| format!("The operator picks up an older file: {}.", self.file));
            }
            Event::Fault(fault) => {
                if simulation.world().inflict(*fault) {
                    simulation.tell(|| format!("Then {fault}."));
                }
            }
            Event::Heal => self.heal(),
            Event::Snapshot => {
                simulation.world().take_snapshot();
                simulation.tell(|| "A sidecar takes a snapshot, if it can.".to_owned());
            }
            Event::Run { command: Command::Remove, strikes } => self.remove(strikes).await,
            Event::Run { command, strikes } => drop(self.run(*command, strikes).await),
        }
    }

    pub fn heal(&self) {
        self.simulation.world().heal();
        self.simulation.tell(|| "The faults that pass are over.".to_owned());
    }

    /// Hosts that show no trace of the cluster would rightly get a new one.
    fn shows_no_cluster(&self, file: &File) -> bool {
        let is_established = self.simulation.world().ledger.is_established();
        is_established && self.shows_no_trace(file)
    }

    fn shows_no_trace(&self, file: &File) -> bool {
        let world = self.simulation.world();
        let shows_it = |host: &HostId| {
            let computer = world.computer(*host);
            computer.answers_operator() && (computer.has_state() || !computer.containers.is_empty())
        };
        !file.nodes.keys().any(shows_it)
    }

    /// A file that names no other holder makes the worker the control plane, by the operator's own word.
    fn rebuild_liars_that_alone_would_hold_the_state(&self) {
        let mut world = self.simulation.world();
        let with_state: Vec<_> =
            self.file.holders().filter(|host| world.computer(*host).has_state()).collect();
        if with_state.iter().all(|host| world.computer(*host).is_lying()) {
            with_state.into_iter().for_each(|host| world.rebuild(host));
        }
    }

    pub async fn run(&mut self, command: Command, strikes: &[Timed]) -> Ending {
        self.rebuild_liars_that_alone_would_hold_the_state();
        if self.shows_no_cluster(&self.file) && !self.simulation.world().has_snapshot_of_cluster() {
            self.file = self.applied.clone();
        }
        let command = match command {
            Command::Up if self.shows_no_cluster(&self.file) => Command::Restore(Source::Latest),
            other => other,
        };
        // Onto such hosts a restore makes a copy, as in a drill. The operator means it only if the rest are gone.
        // So too with a new cluster there, after a first `up` on other hosts that never served.
        if matches!(command, Command::Restore(_) | Command::Up) && self.shows_no_trace(&self.file) {
            let others = HostId::all().filter(|host| !self.file.nodes.contains_key(host));
            others.for_each(|host| self.simulation.world().rebuild(host));
        }
        sleep(PAUSE).await;
        let (simulation, file, cluster) = (&self.simulation.clone(), &self.file.clone(), self.file.cluster());
        simulation.world().user_writes();
        simulation.world().ledger.control_planes_in_file = cluster.nodes_with(Role::ControlPlane).count();
        let invocation = |command, file, is_struck| Invocation {
            simulation,
            file,
            command,
            is_struck,
            done: Default::default(),
        };
        simulation.begin_command(&[]);
        let was_steady = simulation.world().is_steady();
        let preview = match strikes.is_empty() && was_steady && !file.has_bad_flags() {
            true => invocation(command, file, false).dry_run().await,
            false => None,
        };
        if simulation.changes() > 0 {
            self.violate(Invariant::SuccessIsTrue, "a dry run changed something".to_owned());
        }
        let rotations_before = simulation.world().rotations_under_way();

        simulation.tell(|| format!("$ {command}    # {file}"));
        simulation.begin_command(strikes);
        let (first, stale) = (invocation(command, file, true), self.stale.clone());
        let second = async {
            simulation.second_operator.notified().await;
            let command = if self.shows_no_cluster(&stale) { Command::Status } else { Command::Up };
            let outcome = invocation(command, &stale, false).run().await;
            simulation.tell(|| format!("    the second operator's `up`: {}", describe(&outcome)));
            std::future::pending().await
        };
        let ending = tokio::select! {
            biased;
            () = simulation.killed.notified() => Ending::Killed,
            () = second => Ending::Killed,
            outcome = timeout(LONGEST_COMMAND, first.run()) => match outcome {
                Ok(outcome) => {
                    simulation.tell(|| format!("    {}", describe(&outcome)));
                    outcome.map_or_else(Ending::Failed, |()| Ending::Succeeded)
                }
                Err(_) => {
                    self.violate(Invariant::ThereIsAWayOut, "the command does not end".to_owned());
                    Ending::Killed
                }
            },
        };
        if !matches!(ending, Ending::Succeeded) {
            return ending;
        }
        let has_met_fault = {
            let ledger = &simulation.world().ledger;
            ledger.last_fault.is_some_and(|at| at >= ledger.command_began)
        };
        let is_adopting = simulation.world().computers.iter().any(|it| it.containers.contains_key("kubelet"));
        let mismatch = simulation
            .world()
            .check_matches(&cluster)
            .err()
            .filter(|_| !(is_adopting && command == Command::Status));
        if let Some(why) = mismatch
            .filter(|_| !has_met_fault && (command.rotations().is_some() || command == Command::Status))
        {
            self.violate(Invariant::SuccessIsTrue, format!("`{command}` exits 0, and yet {why}"));
        }
        if let Some(preview) = preview {
            self.check_as_previewed(&preview, &first.done.lock().unwrap(), rotations_before);
        }
        if command == Command::Up && self.applied != *file {
            self.stale = std::mem::replace(&mut self.applied, file.clone());
        }
        ending
    }

    fn check_as_previewed(&self, preview: &Preview, done: &[String], had_rotation: bool) {
        let said: Vec<_> = preview.steps.iter().map(ToString::to_string).collect();
        let consents = self.simulation.world().consents.clone();
        let surprise = if let Some(step) =
            said.iter().find(|step| !done.iter().take(said.len()).any(|it| it == *step))
        {
            format!("it did not begin with \"{step}\"")
        } else if let Some(step) = done.first().filter(|_| said.is_empty()) {
            format!("it did \"{step}\", where nothing was to change")
        } else if let Some(consent) =
            consents.iter().find(|it| !preview.consents.iter().any(|said| said.covers(it)))
        {
            format!("it went on to {consent}")
        } else if had_rotation
            && preview.later.is_empty()
            && !done.iter().any(|step| step.contains("containers and data"))
        {
            "it finished a rotation".to_owned()
        } else {
            return;
        };
        self.violate(
            Invariant::SuccessIsTrue,
            format!("the run did other than its dry run said: {surprise}"),
        );
    }

    /// A removal that has begun is run again until it ends, and the hosts that it did not list are cleared by hand.
    pub async fn remove(&mut self, strikes: &[Timed]) {
        let mut ending = self.run(Command::Remove, strikes).await;
        if !self.simulation.world().ledger.is_condemned {
            return;
        }
        if !matches!(ending, Ending::Succeeded) {
            self.heal();
            // As the refusal says, once too few hosts are left to show whose they are.
            self.simulation.world().is_recovery_key_mislaid = false;
            // And it says to clear alone a worker that shows a state.
            let liars: Vec<_> =
                HostId::all().filter(|host| self.simulation.world().computer(*host).is_lying()).collect();
            liars.into_iter().for_each(|host| self.simulation.world().rebuild(host));
            let is_lost = |host: &HostId| self.simulation.world().computer(*host).is_lost;
            let has_lost_host = self.file.nodes.keys().any(is_lost);
            ending = self.run(Command::Remove, &[]).await;
            if !matches!(ending, Ending::Succeeded) && !has_lost_host {
                self.violate(Invariant::ThereIsAWayOut, "`remove` cannot finish what it began".to_owned());
            }
        }
        let mut world = self.simulation.world();
        let has_leftovers = |host: &&HostId| !world.computer(**host).containers.is_empty();
        let leftover = self.file.nodes.keys().find(has_leftovers).copied();
        if let Some(host) = leftover.filter(|_| matches!(ending, Ending::Succeeded) && strikes.is_empty()) {
            world.violate(Invariant::SuccessIsTrue, format!("`remove` exits 0, and {host} has containers"));
        }
        world.start_afresh();
    }
}

fn describe(outcome: &Result<(), Failure>) -> String {
    let Err(failure) = outcome else { return "exit 0".to_owned() };
    let findings = failure.findings.iter().map(|it| {
        let (host, evidence) = (it.host.as_deref().unwrap_or("-"), it.evidence.replace('\n', "; "));
        format!("\n      {} on {host}: {} ({evidence}) {}", it.code.as_str(), it.message, it.remedy)
    });
    format!("exit 1{}", String::from_iter(findings))
}
