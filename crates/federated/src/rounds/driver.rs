//! What the holder of the cluster's token asks of a federation.

use std::sync::Arc;
use std::time::Duration;

use shardwell_model::Error;
use shardwell_wire::federated::round_event::Event;
use shardwell_wire::federated::{Contribution, Drive, Ledger, Settings, Updates};

use super::{Phase, Rounds, Tally};

/// After this, an offer that has had no plan gives way to a call for another purpose.
const OFFER_GRACE: Duration = Duration::from_secs(2);

impl Rounds {
    pub fn handle_settings(&mut self, settings: Arc<Settings>, now: Duration) {
        if matches!(self.phase, Phase::Over { .. }) {
            self.awaited =
                self.reports.keys().filter(|it| !self.finished.contains(*it)).cloned().collect();
            self.untold.clear();
            self.enter(Phase::Idle);
        }
        self.idle_until = Some(now + settings.round_deadline());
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
        self.drop(name, "it was revoked", now);
        self.advance(now);
    }

    /// Ends it early. Gives whether its clients have heard of that, or have had their time.
    pub fn handle_close(&mut self, now: Duration) -> bool {
        if !matches!(self.phase, Phase::Over { .. }) {
            self.end(now);
        }
        self.untold.is_empty()
    }

    /// Begins the round or the evaluation if need be. Gives nothing while the driver has only to wait.
    pub fn handle_drive(&mut self, drive: &Drive, now: Duration) -> Option<Event> {
        let evaluates = drive.terms.as_ref().is_some_and(|terms| terms.evaluates);
        let outcome = match &self.evaluated {
            _ if !evaluates => self.ledger.last.as_ref().filter(|last| last.round >= drive.round),
            Some((id, outcome, _)) if *id == drive.id => Some(outcome),
            _ => None,
        };
        if let Some(outcome) = outcome {
            return Some(Event::Outcome(outcome.clone()));
        }
        let is_same = evaluates == self.evaluates() && (!evaluates || drive.id == self.drive.id);
        let patience = if is_same { self.settings.round_deadline() } else { OFFER_GRACE };
        let is_complete = !evaluates && self.completed() >= self.settings.rounds;
        match &mut self.phase {
            _ if self.is_replacing || drive.only_ends && !is_complete => return None,
            Phase::Over { .. } if evaluates => {
                let why = "its clients have been told to finish; evaluate within the loop over rounds(), or after rounds(finish=False)";
                return Some(Event::Failure(Error::invalid(why).into()));
            }
            Phase::Over { .. } => return self.handle_close(now).then_some(Event::Finished(true)),
            Phase::Failed(failure, told) if is_same && told.is_none_or(|id| id == drive.id) => {
                *told = Some(drive.id);
                return Some(Event::Failure(failure.clone()));
            }
            Phase::Choosing { since } if now < *since + patience => {
                // Terms are checked when an attempt begins, so they cannot change within it.
                if !is_same || drive.terms != self.drive.terms {
                    return None;
                }
                self.drive = drive.clone();
            }
            Phase::Collecting if is_same => return Some(Event::Updates(self.updates())),
            Phase::Idle | Phase::Failed(..) | Phase::Choosing { .. } | Phase::Collecting => {
                self.idle_until = None;
                let allowed = drive.terms.iter().try_for_each(|terms| terms.check(&self.settings));
                match allowed.and_then(|()| self.check_budget(drive)) {
                    Err(why) if !is_complete && (evaluates || self.completed() == 0) => {
                        return Some(Event::Failure(Error::invalid(why).into()));
                    }
                    allowed if is_complete || allowed.is_err() => {
                        return (drive.lingers || self.handle_close(now))
                            .then_some(Event::Finished(true));
                    }
                    _ => {}
                }
                self.failed_attempts *= u32::from(is_same);
                self.drive = drive.clone();
                self.begin(false, now);
            }
            _ => return None,
        }
        self.advance(now);
        matches!(self.phase, Phase::Choosing { .. }).then(|| Event::Offer(self.offer()))
    }

    fn updates(&self) -> Updates {
        let weighed = |(name, it): (&String, &Contribution)| {
            (name.clone(), Contribution { examples: self.rules.weight(it.examples), ..it.clone() })
        };
        let clients = self.tally.counted.iter().map(weighed).collect();
        Updates { serial: self.serial, round: self.completed() + 1, clients }
    }

    /// Whether an attempt's updates wait for a custom strategy.
    pub fn is_collecting(&self, serial: u64) -> bool {
        serial == self.serial && matches!(self.phase, Phase::Collecting)
    }

    /// The strategy has given its model, with which the attempt is to be closed.
    pub fn handle_conclusion(&mut self, serial: u64) {
        if self.is_collecting(serial) {
            self.enter(Phase::Closing);
        }
    }

    /// Gives up any attempt, since its updates are of the old model. Returns what to save with the
    /// new one before `handle_replaced`, or nothing while a round is being closed.
    pub fn begin_replacing(&mut self) -> Option<Ledger> {
        if matches!(self.phase, Phase::Closing) || std::mem::replace(&mut self.is_replacing, true) {
            return None;
        }
        if !matches!(self.phase, Phase::Idle | Phase::Failed(..) | Phase::Over { .. }) {
            self.assignments.retain(|_, assignment| assignment.rules.is_async());
            self.tally = Tally::default();
            self.serial += 1;
            self.enter(Phase::Idle);
        }
        Some(Ledger { replacements: self.ledger.replacements + 1, ..self.ledger.clone() })
    }

    pub fn handle_replaced(&mut self, is_saved: bool) {
        self.ledger.replacements += u64::from(is_saved);
        self.is_replacing = false;
        self.epoch += 1;
    }
}

#[cfg(test)]
mod tests {
    use shardwell_wire::federated::terms::Bounds;
    use shardwell_wire::federated::{Ask, Ledger, Privacy, Settings, Terms};

    use super::*;

    #[test]
    fn an_attempt_keeps_the_terms_that_it_began_with() {
        let privacy = Privacy { noise_multiplier: 1.0, max_norm: 1.0, ..Privacy::default() };
        let settings = Settings {
            rounds: 1,
            clients_per_round: 1,
            min_clients: 1,
            deadline: 60.0,
            privacy: Some(Privacy { delta: 1e-5, ..privacy }),
            ..Settings::default()
        };
        let now = Duration::ZERO;
        let mut rounds =
            Rounds::new(settings.into(), Ledger::default(), ["a".into()], [0; 32], now);
        let mut offers = |high| {
            rounds.handle_ask("a", &Ask::default(), now);
            let bounds = [("m".into(), Bounds { low: 0.0, high })].into();
            let terms = Some(Terms { evaluates: true, bounds, ..Terms::default() });
            let event = rounds.handle_drive(&Drive { terms, ..Drive::default() }, now);
            matches!(event, Some(Event::Offer(_)))
        };
        assert_eq!([1.0, 1.0, -4.0, 1.0].map(&mut offers), [false, true, false, true]);
    }
}
