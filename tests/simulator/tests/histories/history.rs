//! A history: what operators do and what goes wrong, drawn from one seed.

use fastrand::Rng;
use keelson_plan::Component;
use keelson_plan::goals::Work;
use keelson_simulator::{Fault, HOSTS, HostId, Source, Strike, Timed};
use keelson_spec::Role;

use crate::command::Command;
use crate::file::{ALL, Edit, Flag, ROLES, SERVICES};

pub const LAYOUTS: [&[&str]; 6] = [
    &[ALL],
    &[ALL, "worker"],
    &[ALL, ALL],
    &[ALL, ALL, ALL],
    &[ALL, ALL, ALL, "worker"],
    &["etcd", "etcd", ALL, "controlplane, worker"],
];

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Edit(Edit),
    /// The operator goes back to the file that they had before the last `up` that worked.
    StaleFile,
    Fault(Fault),
    Heal,
    Snapshot,
    Run {
        command: Command,
        strikes: Vec<Timed>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Start {
    Empty,
    /// The first `up` has been run, and a snapshot taken.
    Standing,
    /// `commits` says how the operator ends it, if the history has not.
    Rke {
        is_encrypted: bool,
        commits: bool,
    },
}

#[derive(Debug, Clone)]
pub struct History {
    pub seed: u64,
    /// Its place in [`LAYOUTS`].
    pub layout: usize,
    pub start: Start,
    pub events: Vec<Event>,
}

struct Draw {
    rng: Rng,
    /// How many hosts the cluster begins with.
    size: usize,
}

impl History {
    pub fn from_seed(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (layout, begins_empty) = (rng.usize(..LAYOUTS.len()), rng.u8(..6) == 0);
        let mut draw = Draw { rng, size: LAYOUTS[layout].len() };
        let mut events = Vec::new();
        if begins_empty {
            events.extend(draw.one_in(3).then_some(Event::Fault(Fault::AddonFails)));
            events.push(draw.run(Command::Up));
        }
        events.extend(draw.one_in(5).then_some(Event::Edit(Edit::RollFaster)));
        for _ in 0..draw.rng.u8(1..=3) {
            events.extend(draw.episode());
        }
        Self { seed, layout, start: if begins_empty { Start::Empty } else { Start::Standing }, events }
    }

    pub fn of_adoption(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (layout, start) =
            (rng.usize(..LAYOUTS.len()), Start::Rke { is_encrypted: rng.bool(), commits: rng.bool() });
        let mut draw = Draw { rng, size: LAYOUTS[layout].len() };
        let mut events = Vec::new();
        for turn in 0..draw.rng.u8(1..=4) {
            events.extend(draw.one_in(3).then_some(Event::Heal));
            events.extend(draw.one_in(3).then(|| Event::Fault(draw.adoption_fault(layout))));
            let flag = Edit::Flag(
                draw.among(&SERVICES),
                draw.among(&[Flag::Harmless(1), Flag::Unknown, Flag::CrashesLate]),
            );
            events.extend(draw.one_in(8).then_some(Event::Edit(flag)));
            let only = Command::Adopt(Some(HostId(draw.rng.usize(..draw.size))));
            let others = [Command::Up, Command::Status, Command::RotateCa, Command::Recover];
            let command = match draw.rng.u8(..if turn == 0 { 4 } else { 10 }) {
                0..3 => Command::Adopt(None),
                3 => only,
                4..7 => Command::UndoAdoption,
                7..9 => Command::CommitAdoption,
                _ => draw.among(&others),
            };
            let strikes = (0..draw.among(&[0, 1, 1, 1, 2])).map(|_| draw.adoption_strike(layout)).collect();
            events.push(Event::Run { command, strikes });
        }
        Self { seed, layout, start, events }
    }

    pub fn of_maintenance(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let layout = rng.usize(..LAYOUTS.len());
        let mut draw = Draw { rng, size: LAYOUTS[layout].len() };
        let mut events = Vec::new();
        for _ in 0..draw.rng.u8(1..=3) {
            events.extend(draw.one_in(2).then(|| Event::Fault(draw.adoption_fault(layout))));
            let work = draw.among(&[Work::Drain, Work::Uncordon, Work::Reboot, Work::Reboot]);
            let host = draw.one_in(2).then(|| HostId(draw.rng.usize(..draw.size)));
            let strike = |_| Timed { after_changes: draw.rng.u32(..12), ..draw.adoption_strike(layout) };
            let strikes = (0..seed % 3).map(strike).collect();
            events.push(Event::Run { command: Command::Maintain(work, host), strikes });
        }
        Self { seed, layout, start: Start::Standing, events }
    }

    /// Each with one event or strike less.
    pub fn simpler(&self) -> Vec<Self> {
        let mut simpler = Vec::new();
        for (place, event) in self.events.iter().enumerate().rev() {
            let mut without = self.clone();
            without.events.remove(place);
            simpler.push(without);
            let Event::Run { command, strikes } = event else { continue };
            for strike in strikes {
                let (mut without, strikes) =
                    (self.clone(), strikes.iter().copied().filter(|it| it != strike));
                without.events[place] = Event::Run { command: *command, strikes: strikes.collect() };
                simpler.push(without);
            }
        }
        simpler
    }
}

impl Draw {
    fn one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }

    fn among<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn host(&mut self) -> HostId {
        let bound = if self.one_in(4) { self.size + 1 } else { self.size };
        HostId(self.rng.usize(..bound))
    }

    fn spare(&mut self) -> HostId {
        HostId(self.rng.usize(self.size..HOSTS.min(self.size + 2)))
    }

    /// Something goes wrong or is wanted, and the operator runs a command.
    fn episode(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        events.extend(self.one_in(4).then_some(Event::Snapshot));
        events.extend(self.one_in(4).then_some(Event::Heal));
        events.extend(self.one_in(3).then_some(Event::Edit(Edit::DropBadFlags)));
        for _ in 0..self.among(&[0, 0, 1, 1, 2]) {
            events.push(Event::Fault(self.fault()));
        }
        let (command, edits) = match self.rng.u8(..20) {
            0..9 => (Command::Up, self.among(&[0, 1, 1, 1, 2, 2, 3])),
            9..12 => (self.among(&Command::ROTATIONS), 0),
            12..15 => {
                (Command::Restore(self.among(&[Source::Latest, Source::Oldest])), self.among(&[0, 0, 1]))
            }
            15 => (Command::Undo, 0),
            16..18 => (Command::Recover, self.among(&[0, 1])),
            18 => (Command::Status, self.among(&[0, 1])),
            _ if self.one_in(2) => (Command::Remove, 0),
            _ => (Command::Undo, 1),
        };
        events.extend(self.one_in(8).then_some(Event::StaleFile));
        events.extend((0..edits).map(|_| Event::Edit(self.edit())));
        events.push(self.run(command));
        events
    }

    fn edit(&mut self) -> Edit {
        match self.rng.u8(..16) {
            0..3 => Edit::Roles(self.spare(), self.among(&ROLES)),
            3..5 => Edit::Roles(self.host(), self.among(&ROLES)),
            5..8 => Edit::TakeOut(self.host()),
            8..10 => Edit::NextMinor,
            10 => Edit::PreviousMinor,
            11..14 => Edit::Flag(self.among(&SERVICES), Flag::Harmless(self.rng.u8(..))),
            _ => Edit::Flag(self.among(&SERVICES), self.among(&[Flag::Unknown, Flag::CrashesLate])),
        }
    }

    fn fault(&mut self) -> Fault {
        let host = self.host();
        match self.rng.u8(..28) {
            0..2 => Fault::Down(host),
            2 => Fault::LogDeleted(host),
            3..5 => Fault::Lost(host),
            5 => Fault::SshDown(host),
            6..8 => Fault::Partitioned(host),
            8..11 => Fault::Rebooted(host),
            11 => Fault::Wiped(host),
            12 => Fault::Cloned { from: host, to: self.spare() },
            13..15 => Fault::Unmounted(host),
            15..17 => Fault::Stopped(host, self.among(&Component::run_by(&Role::ALL.into(), true))),
            17 => Fault::CorruptMember(host),
            18 => Fault::DivergedMember(host),
            19 => Fault::DamagedState(host),
            20..22 => Fault::LyingWorker(HostId(self.size - 1)),
            22 => Fault::HostClock(host, self.among(&[-1800, 1800])),
            23 => Fault::OperatorClock(self.among(&[-1800, 1800])),
            24 => Fault::YearsPass(self.among(&[6, 21])),
            25 => Fault::NodeDeleted(host),
            26 => Fault::RecoveryKeyMislaid,
            _ => Fault::AddonFails,
        }
    }

    fn adoption_fault(&mut self, layout: usize) -> Fault {
        let host = HostId(self.rng.usize(..self.size));
        let is_spare = LAYOUTS[layout][host.0] == "worker" || LAYOUTS[layout].starts_with(&[ALL; 3]);
        match self.rng.u8(..8) {
            0 => Fault::Down(host),
            1 if is_spare => Fault::Lost(host),
            2 => Fault::SshDown(host),
            3 => Fault::Partitioned(host),
            4 => Fault::Stopped(host, self.among(&Component::run_by(&Role::ALL.into(), true))),
            _ => Fault::Rebooted(host),
        }
    }

    fn adoption_strike(&mut self, layout: usize) -> Timed {
        let strike = match self.strike().strike {
            Strike::Fault(_) => Strike::Fault(self.adoption_fault(layout)),
            other => other,
        };
        Timed { after_changes: self.rng.u32(..self.size as u32 * 70), strike }
    }

    fn run(&mut self, command: Command) -> Event {
        let strikes = (0..self.among(&[0, 1, 1, 1, 2])).map(|_| self.strike()).collect();
        Event::Run { command, strikes }
    }

    fn strike(&mut self) -> Timed {
        let span = self.among(&[10, 40, 80, 200]);
        let after_changes = self.rng.u32(..span);
        let strike = match self.rng.u8(..12) {
            0..5 => Strike::Kill,
            5..7 => Strike::LoseReply,
            7 => {
                return Timed {
                    after_changes: self.among(&[0, after_changes]),
                    strike: Strike::FailMemberLists(self.rng.u32(1..6)),
                };
            }
            8 => Strike::SecondOperator,
            _ => match self.fault() {
                // No command lasts for years, and a worker that lies does so from the start.
                Fault::YearsPass(_) | Fault::LyingWorker(_) => Strike::Kill,
                fault => Strike::Fault(fault),
            },
        };
        Timed { after_changes, strike }
    }
}
