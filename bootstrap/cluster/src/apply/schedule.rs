//! Which of a plan's steps can start. Pure.

use std::collections::BTreeSet;

use keelson_plan::{Step, Task};

pub(super) struct Schedule<'a> {
    tasks: &'a [Task],
    states: Vec<TaskState>,
    /// By task: those that wait for it.
    followers: Vec<Vec<usize>>,
    /// Only a task whose predecessor has ended is looked at again, so a plan costs as much as its edges.
    unexamined: BTreeSet<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum TaskState {
    Waiting,
    Running,
    Done,
    /// It failed, or something that it waits for did.
    Lost,
}

impl<'a> Schedule<'a> {
    pub fn new(tasks: &'a [Task]) -> Self {
        let mut followers = vec![Vec::new(); tasks.len()];
        for (id, task) in tasks.iter().enumerate() {
            task.after.iter().chain(&task.after_any).for_each(|earlier| followers[*earlier].push(id));
        }
        let (states, unexamined) = (vec![TaskState::Waiting; tasks.len()], (0..tasks.len()).collect());
        Self { tasks, states, followers, unexamined }
    }

    /// The earliest in the plan that can start now. It counts as running from here on.
    pub fn start_next(&mut self) -> Option<(usize, &'a Step)> {
        while let Some(id) = self.unexamined.pop_first() {
            if self.states[id] != TaskState::Waiting {
                continue;
            }
            match (self.next_state(&self.tasks[id]), &self.tasks[id].step) {
                (TaskState::Waiting, _) => {}
                (TaskState::Running, Some(step)) => {
                    self.states[id] = TaskState::Running;
                    return Some((id, step));
                }
                (state, _) => self.end(id, state != TaskState::Lost),
            }
        }
        None
    }

    pub fn end(&mut self, id: usize, has_succeeded: bool) {
        self.states[id] = if has_succeeded { TaskState::Done } else { TaskState::Lost };
        self.unexamined.extend(&self.followers[id]);
    }

    pub fn tasks_where(&self, is_one: impl Fn(&Step) -> bool) -> Vec<usize> {
        (0..self.tasks.len()).filter(|id| self.tasks[*id].step.as_ref().is_some_and(&is_one)).collect()
    }

    /// One way or another. The last are looked at first, since they mostly end last.
    pub fn have_ended(&self, ids: &[usize]) -> bool {
        ids.iter().rev().all(|id| matches!(self.states[*id], TaskState::Done | TaskState::Lost))
    }

    fn next_state(&self, task: &Task) -> TaskState {
        let is = |state: TaskState| move |id: &usize| self.states[*id] == state;
        let (all, any) = (&task.after, &task.after_any);
        if all.iter().any(is(TaskState::Lost)) || (!any.is_empty() && any.iter().all(is(TaskState::Lost))) {
            TaskState::Lost
        } else if all.iter().all(is(TaskState::Done))
            && (any.is_empty() || any.iter().any(is(TaskState::Done)))
        {
            TaskState::Running
        } else {
            TaskState::Waiting
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_stops_only_what_cannot_do_without_it() {
        let task = |after: &[usize], after_any: &[usize]| Task {
            step: Some(Step::Snapshot),
            after: after.to_vec(),
            after_any: after_any.to_vec(),
        };
        let gather = Task { step: None, ..task(&[0, 1], &[]) };
        let tasks = [task(&[], &[]), task(&[], &[]), gather, task(&[2], &[]), task(&[], &[0, 1])];
        let startable = |schedule: &mut Schedule| {
            Vec::from_iter(std::iter::from_fn(|| schedule.start_next()).map(|(id, _)| id))
        };
        for (first, second, started) in
            [(true, true, vec![3, 4]), (false, true, vec![4]), (false, false, vec![])]
        {
            let mut schedule = Schedule::new(&tasks);
            assert_eq!(startable(&mut schedule), [0, 1]);
            schedule.end(0, first);
            schedule.end(1, second);
            assert_eq!(startable(&mut schedule), started);
            assert_eq!(schedule.have_ended(&[0, 1, 2, 3]), !first);
        }
    }
}
