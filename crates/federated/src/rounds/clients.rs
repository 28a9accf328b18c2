//! What a federation's clients ask of it. `name` is the one whose token they have proven.

use std::time::Duration;

use shardwell_model::Error;
use shardwell_model::limits::RECONNECT_GRACE;
use shardwell_wire::federated::ask::Aim;
use shardwell_wire::federated::{Ask, Contribution, Upload};

use super::{Phase, Rounds};

const MOST_REASON_LETTERS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Instruction {
    Join {
        ticket: u64,
        round: u64,
        config: String,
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
            let assignment = self.assignments.remove(name).expect("it has one");
            self.drop(name, &assignment, &why, now);
        }
        if self.is_finished(name) {
            self.untold.insert(name.into());
        } else if !self.assignments.contains_key(name) {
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
                round: self.completed() + 1,
                config: it.config.clone(),
            }),
            None => (!self.reported.contains(name)).then_some(Instruction::Wait),
        }
    }

    fn is_finished(&self, name: &str) -> bool {
        matches!(self.phase, Phase::Over { .. }) || self.finished.contains(name)
    }

    pub fn has_task(&self, name: &str, ticket: u64) -> bool {
        self.assignments.get(name).is_some_and(|it| it.ticket == ticket)
    }

    /// For each block of an update.
    pub fn admit(&mut self, name: &str, upload: &Upload) -> Result<Admission, Error> {
        let Upload { ticket, round, .. } = upload;
        let current = self.completed() + 1;
        let refuse = |why: &str| {
            Err(Error::invalid(format!("the update for round {round} was refused: {why}")))
        };
        let mut earlier =
            self.tally.counted.get(name).into_iter().chain(self.ledger.contributions.get(name));
        if let Some(earlier) = earlier.find(|it| it.ticket == *ticket) {
            return if earlier.upload == upload.id {
                Ok(Admission::Counted)
            } else {
                refuse("one has counted already")
            };
        }
        let Some(assignment) = self.assignments.get(name).filter(|it| it.ticket == *ticket) else {
            let is_spared = self.settings.is_async()
                && (ticket >> 32 != self.serial >> 32 || self.is_finished(name));
            return match self.phase {
                _ if is_spared => Ok(Admission::Superseded),
                Phase::Training { .. } if *ticket == self.serial => {
                    refuse("the client has given it up")
                }
                Phase::Closing | Phase::Over { .. } => refuse("that round is over"),
                _ if *round == current => Ok(Admission::Superseded),
                _ => refuse(&format!("that round is over, and round {current} is next")),
            };
        };
        let is_timely = (assignment.round..=current).contains(round);
        match upload.check().and(if is_timely {
            Ok(())
        } else {
            Err(format!("round {current} is under way"))
        }) {
            Err(why) => Err(self.handle_flaw(name, upload, &why)),
            Ok(()) if matches!(self.phase, Phase::Training { .. }) => Ok(Admission::Now),
            Ok(()) => Ok(Admission::Later),
        }
    }

    /// Notes why an update is refused. Its client may send another.
    pub fn handle_flaw(&mut self, name: &str, upload: &Upload, why: &str) -> Error {
        if let Some(assignment) =
            self.assignments.get_mut(name).filter(|it| it.ticket == upload.ticket)
        {
            assignment.error = Some(tame(why));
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
                metrics: upload.metrics.clone(),
            };
            self.tally.counted.insert(name.into(), contribution);
            self.awaited.insert(name.into());
            self.disconnected.remove(name);
            self.advance(now);
        } else if admission == Admission::Later {
            self.assignments.get_mut(name).expect("it was admitted").has_arrived = true;
        }
        Ok(admission)
    }
}
