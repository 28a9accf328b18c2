//! What a federation's clients ask of it. `name` is the one whose token they have proven.

use std::sync::Arc;
use std::time::Duration;

use shardwell_model::Error;
use shardwell_model::limits::RECONNECT_GRACE;
use shardwell_wire::federated::ask::Aim;
use shardwell_wire::federated::{Ask, Contribution, Upload};

use super::{Assignment, Phase, Rounds};
use crate::Rules;

const MOST_REASON_LETTERS: usize = 256;

#[derive(Clone, Debug)]
pub enum Instruction {
    Join {
        ticket: u64,
        round: u64,
        rules: Arc<Rules>,
        /// The round's, and the client's own.
        configs: (Arc<str>, String),
    },
    /// It is to ask again.
    Wait,
    Finish,
}

/// What is to become of an update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Now,
    /// No round takes updates just now, but the next will.
    Later,
    /// An earlier copy has counted.
    Counted,
    /// Its round was begun anew, which is no fault of the client's.
    Superseded,
}

/// A client's words end up in logs and errors.
fn tame(why: &str) -> String {
    why.chars().filter(|it| !it.is_control()).take(MOST_REASON_LETTERS).collect()
}

impl Rounds {
    pub fn handle_ask(&mut self, name: &str, ask: &Ask, now: Duration) {
        let Some(report) = self.reports.get_mut(name) else { return };
        report.clone_from(&ask.report);
        match ask.aim() {
            Aim::Report => return,
            Aim::Leave => {
                return self.epoch += u64::from(self.untold.remove(name) && self.untold.is_empty());
            }
            Aim::Work => _ = self.disconnected.remove(name),
        }
        if self.has_task(name, ask.done) {
            let why =
                if ask.excuse.is_empty() { "it sent no update".into() } else { tame(&ask.excuse) };
            self.drop(name, &why, now);
        }
        if self.is_finished(name) {
            self.untold.insert(name.into());
        } else if self.assignment(name).is_none() {
            self.awaited.remove(name);
            self.reported.insert(name.into());
        }
        self.advance(now);
    }

    /// Its last connection has ended. Unless it comes back soon, no round waits for its report.
    pub fn handle_disconnect(&mut self, name: &str, now: Duration) {
        self.disconnected.insert(name.into(), now + RECONNECT_GRACE);
    }

    /// Nothing while a client that has asked has only to wait.
    pub fn poll_instruction(&self, name: &str) -> Option<Instruction> {
        match self.assignments.get(name) {
            _ if self.is_finished(name) => Some(Instruction::Finish),
            Some(it) => Some(Instruction::Join {
                ticket: it.ticket,
                round: self.completed() + u64::from(!it.rules.terms.evaluates),
                rules: it.rules.clone(),
                configs: it.configs.clone(),
            }),
            None if self.paused.contains_key(name) => None,
            None => (!self.reported.contains(name)).then_some(Instruction::Wait),
        }
    }

    fn is_finished(&self, name: &str) -> bool {
        matches!(self.phase, Phase::Over { .. }) || self.finished.contains(name)
    }

    pub(super) fn assignment(&self, name: &str) -> Option<&Assignment> {
        self.assignments.get(name).or_else(|| self.paused.get(name))
    }

    fn assignment_mut(&mut self, name: &str) -> Option<&mut Assignment> {
        self.assignments.get_mut(name).or_else(|| self.paused.get_mut(name))
    }

    /// Those of a task that is under way.
    pub fn rules_of(&self, name: &str, ticket: u64) -> Option<&Arc<Rules>> {
        self.assignment(name).filter(|it| it.ticket == ticket).map(|it| &it.rules)
    }

    pub fn has_task(&self, name: &str, ticket: u64) -> bool {
        self.rules_of(name, ticket).is_some()
    }

    /// A task's update, if it has counted or does so far.
    pub(super) fn contribution(&self, name: &str, ticket: u64) -> Option<&Contribution> {
        let scored = self.evaluated.iter().map(|(_, _, tally)| &tally.counted);
        let all = [&self.tally.counted, &self.ledger.contributions].into_iter().chain(scored);
        all.filter_map(|by_name| by_name.get(name)).find(|it| it.ticket == ticket)
    }

    /// For each block of an update.
    pub fn admit(&mut self, name: &str, upload: &Upload) -> Result<Admission, Error> {
        let Upload { ticket, round, .. } = upload;
        let current = self.completed() + 1;
        let refuse = |why: &str| {
            Err(Error::invalid(format!("the update for round {round} was refused: {why}")))
        };
        if let Some(earlier) = self.contribution(name, *ticket) {
            return if earlier.upload == upload.id {
                Ok(Admission::Counted)
            } else {
                refuse("one has counted already")
            };
        }
        let Some(assignment) = self.assignment(name).filter(|it| it.ticket == *ticket) else {
            let is_spared = self.settings.is_async()
                && (ticket >> 32 != self.serial >> 32 || self.is_finished(name));
            return match self.phase {
                _ if is_spared => Ok(Admission::Superseded),
                Phase::Training { .. } if *ticket == self.serial => {
                    refuse("the client has given it up")
                }
                Phase::Unmasking { .. }
                | Phase::Collecting
                | Phase::Closing
                | Phase::Over { .. } => refuse("that round is over"),
                _ if *round == current => Ok(Admission::Superseded),
                _ => refuse(&format!("that round is over, and round {current} is next")),
            };
        };
        let checked = if !(assignment.round..=current).contains(round) {
            Err(format!("round {current} is under way"))
        } else if self.is_exchanging() {
            Err("the clients have yet to agree on their masks".into())
        } else {
            upload.check().and(assignment.rules.check_extra(upload.extra_bytes))
        };
        let is_due =
            matches!(self.phase, Phase::Training { .. }) && self.assignments.contains_key(name);
        match checked {
            Err(why) => Err(self.handle_flaw(name, upload, &why)),
            Ok(()) if is_due => Ok(Admission::Now),
            Ok(()) => Ok(Admission::Later),
        }
    }

    /// Notes why an update is refused. Its client may send another.
    pub fn handle_flaw(&mut self, name: &str, upload: &Upload, why: &str) -> Error {
        if let Some(assignment) = self.assignment_mut(name).filter(|it| it.ticket == upload.ticket)
        {
            assignment.error = Some(tame(assignment.rules.disclosed_flaw(why)));
        }
        Error::invalid(format!("the update for round {} was refused: {why}", upload.round))
    }

    /// For an update that is whole and sound. With `Now` it counts, and the caller must fold it in
    /// before the attempt is closed.
    pub fn handle_update(
        &mut self,
        name: &str,
        upload: &Upload,
        now: Duration,
    ) -> Result<Admission, Error> {
        let admission = self.admit(name, upload)?;
        if admission == Admission::Now {
            let assignment = self.assignments.remove(name).expect("it was admitted");
            let contribution = Contribution {
                round: self.completed() + 1,
                seconds: (now - assignment.since).as_secs_f64(),
                ticket: upload.ticket,
                upload: upload.id,
                examples: upload.examples,
                metrics: assignment.rules.disclosed(&upload.metrics),
                extra_bytes: upload.extra_bytes,
            };
            self.tally.counted.insert(name.into(), contribution);
            self.awaited.insert(name.into());
            self.disconnected.remove(name);
            self.advance(now);
        } else if admission == Admission::Later {
            self.assignment_mut(name).expect("it was admitted").has_arrived = true;
        }
        Ok(admission)
    }
}
