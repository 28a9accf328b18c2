//! What the holder of the cluster's token asks of a federation.

use std::sync::Arc;
use std::time::Duration;

use shardwell_model::Error;
use shardwell_model::limits::MAX_SETTINGS_BYTES;
use shardwell_wire::federated::offer::Candidate;
use shardwell_wire::federated::round_event::Event;
use shardwell_wire::federated::{Drive, Offer, Plan, Settings};

use super::{Assignment, Phase, Rounds};

impl Rounds {
    pub fn handle_settings(&mut self, settings: Arc<Settings>, now: Duration) {
        if matches!(self.phase, Phase::Over { .. }) && settings.rounds > self.settings.rounds {
            self.awaited =
                self.reports.keys().filter(|it| !self.finished.contains(*it)).cloned().collect();
            self.untold.clear();
            self.enter(Phase::Idle);
        }
        self.settings = settings;
        self.advance(now);
    }

    pub fn handle_enroll(&mut self, name: &str) {
        if !self.reports.contains_key(name) {
            self.reports.insert(name.into(), "{}".into());
            self.awaited.insert(name.into());
        }
    }

    pub fn handle_revoke(&mut self, name: &str, now: Duration) {
        self.reports.remove(name);
        self.revoked.insert(name.into());
        for set in [&mut self.awaited, &mut self.reported, &mut self.finished, &mut self.untold] {
            set.remove(name);
        }
        if let Some(assignment) = self.assignments.remove(name) {
            self.drop(name, &assignment, "it was revoked", now);
        }
        self.advance(now);
    }

    /// Ends it early. Gives whether its clients have heard of that, or have had their time.
    pub fn handle_close(&mut self, now: Duration) -> bool {
        if !matches!(self.phase, Phase::Over { .. }) {
            self.end(now);
        }
        self.untold.is_empty()
    }

    /// Begins the round if need be. Gives nothing while the driver has only to wait.
    pub fn handle_drive(&mut self, drive: &Drive, now: Duration) -> Option<Event> {
        if let Some(last) = self.ledger.last.as_ref().filter(|last| last.round >= drive.round) {
            return Some(Event::Outcome(last.clone()));
        }
        match &mut self.phase {
            Phase::Over { .. } => return self.handle_close(now).then_some(Event::Finished(true)),
            Phase::Failed(failure, told) if told.is_none_or(|id| id == drive.id) => {
                *told = Some(drive.id);
                return Some(Event::Failure(failure.clone()));
            }
            Phase::Choosing { until } if now < *until => {}
            Phase::Idle | Phase::Failed(..) | Phase::Choosing { .. } => self.begin(false, now),
            _ => return None,
        }
        self.advance(now);
        matches!(self.phase, Phase::Choosing { .. }).then(|| Event::Offer(self.offer()))
    }

    fn offer(&self) -> Offer {
        let candidate = |name: &String| Candidate {
            name: name.clone(),
            report: self.reports[name].clone(),
            last: self.ledger.contributions.get(name).cloned(),
        };
        Offer {
            serial: self.serial,
            round: self.completed() + 1,
            attempt: self.failed_attempts + 1,
            wanted: self.settings.clients_per_round.saturating_sub(self.assignments.len() as u32),
            candidates: self.reported.iter().map(candidate).collect(),
            selector_state: self.ledger.selector_state.clone(),
        }
    }

    /// One for another attempt is ignored.
    pub fn handle_plan(&mut self, plan: Plan, now: Duration) -> Result<(), Error> {
        if plan.serial != self.serial || !matches!(self.phase, Phase::Choosing { .. }) {
            return Ok(());
        }
        let is_stranger =
            |name: &&String| !self.reports.contains_key(*name) && !self.revoked.contains(*name);
        if let Some(name) = plan.join.keys().chain(&plan.finish).find(is_stranger) {
            return Err(Error::invalid(format!(
                "the selector chose {name:?}, who is not enrolled"
            )));
        }
        if plan.join.values().chain([&plan.selector_state]).any(|it| it.len() > MAX_SETTINGS_BYTES)
        {
            let why = format!(
                "a client's config or the selector's state is over {MAX_SETTINGS_BYTES} bytes"
            );
            return Err(Error::invalid(why));
        }
        for name in plan.finish.into_iter().filter(|it| self.reports.contains_key(it)) {
            self.assignments.remove(&name);
            if self.reported.remove(&name) | self.awaited.remove(&name) {
                self.untold.insert(name.clone());
            }
            self.finished.insert(name);
        }
        let mut join = plan.join;
        join.retain(|name, _| {
            self.reports.contains_key(name)
                && !self.finished.contains(name)
                && !self.assignments.contains_key(name)
        });
        let chosen = join.len() + self.assignments.len();
        if chosen < self.settings.min_clients as usize {
            self.fail(
                format!("the selector chose {chosen} of {} clients", self.reported.len()),
                true,
                now,
            );
        } else {
            self.assign(join, now);
            self.tally.selector_state = plan.selector_state;
        }
        self.advance(now);
        Ok(())
    }

    fn assign(&mut self, join: impl IntoIterator<Item = (String, String)>, now: Duration) {
        let ticket = self.serial;
        let round = self.completed() + 1;
        let until = now + self.settings.round_deadline();
        for assignment in self.assignments.values_mut() {
            if std::mem::take(&mut assignment.has_arrived) {
                assignment.until = until;
            }
        }
        for (name, config) in join {
            self.reported.remove(&name);
            self.awaited.remove(&name);
            self.tally.joined.insert(name.clone());
            let assignment = Assignment {
                ticket,
                round,
                since: now,
                until,
                config,
                has_arrived: false,
                error: None,
            };
            self.assignments.insert(name, assignment);
        }
        self.enter(Phase::Training { until });
    }
}
