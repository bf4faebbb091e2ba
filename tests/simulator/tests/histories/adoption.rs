//! Once the faults stop, the operator ends an adoption one way or the other, by the remedies.

use keelson_core::Code;
use keelson_simulator::Invariant;

use crate::command::Command;
use crate::file::Edit;
use crate::operator::{Ending, Operator};

const MOST_COMMANDS: usize = 8;

impl Operator {
    pub async fn end_adoption(&mut self, commits: bool) {
        self.heal();
        self.edit(Edit::DropBadFlags);
        let is_lost = |host: &_| self.simulation.world().computer(*host).is_lost;
        let lost = self.file.nodes.keys().copied().find(is_lost);
        lost.map(|host| self.edit(Edit::TakeOut(host)));
        let has_agreed_to_commit = self.simulation.world().ledger.rkes_keys.is_none();
        let last =
            if commits || has_agreed_to_commit { Command::CommitAdoption } else { Command::UndoAdoption };
        let (mut command, cluster) = (last, self.file.cluster());
        for _ in 0..MOST_COMMANDS {
            self.simulation.world().start_rkes_containers();
            let ending = self.run(command, &[]).await;
            let mut world = self.simulation.world();
            command = match ending {
                _ if world.violation.is_some() => return,
                Ending::Succeeded if command == last => {
                    let outcome = match last {
                        Command::UndoAdoption => world.check_is_rkes(&cluster),
                        _ => world.check_matches(&cluster).and_then(|()| world.check_rke_is_gone(&cluster)),
                    };
                    return outcome.unwrap_or_else(|why| {
                        world.violate(Invariant::SuccessIsTrue, format!("`{last}` exits 0, and yet {why}"))
                    });
                }
                Ending::Failed(failure) => {
                    let says =
                        |words: &str| failure.findings.iter().any(|finding| finding.remedy.contains(words));
                    if says("kubectl delete node") || says("with `rke up`") {
                        lost.into_iter().for_each(|host| world.remove_with_rke(host));
                    }
                    let is_early =
                        matches!(failure.findings[0].code, Code::NoAdoption | Code::AdoptionUnfinished);
                    if is_early && command == Command::CommitAdoption {
                        Command::Adopt(None)
                    } else {
                        command
                    }
                }
                Ending::Succeeded | Ending::Killed => last,
            };
        }
        self.violate(Invariant::ThereIsAWayOut, format!("{MOST_COMMANDS} commands do not end the adoption"));
    }
}
