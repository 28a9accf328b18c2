//! The choice of an attempt's clients.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use shardwell_model::Error;
use shardwell_model::limits::MAX_SETTINGS_BYTES;
use shardwell_wire::federated::offer::Candidate;
use shardwell_wire::federated::{Drive, Offer, Plan, Release, Terms};

use super::{Assignment, Phase, Rounds};
use crate::secure::Exchange;
use crate::{Rules, privacy};

impl Rounds {
    /// What an attempt would cost in privacy.
    ///
    /// Sampling makes it cheaper only if the draw is secret, and is used whatever it gives. A
    /// selector's choice is known, and a least number of clients would call for another draw.
    fn release(&self, drive: &Drive) -> Option<Release> {
        let settings = &self.settings;
        let asked = drive.terms.as_ref().and_then(|terms| terms.release);
        let noise_multiplier =
            asked.map_or(settings.privacy?.noise_multiplier, |it| it.noise_multiplier);
        let draws = drive.lets_draw
            && drive.terms.is_none()
            && !settings.is_secure()
            && settings.min_clients == 1;
        let share = f64::from(settings.clients_per_round)
            / (self.reports.len() - self.finished.len()) as f64;
        Some(Release {
            sampling_rate: if draws { share.min(1.0) } else { 1.0 },
            noise_multiplier,
            count: 1,
        })
    }

    pub(super) fn check_budget(&mut self, drive: &Drive) -> Result<(), String> {
        let Some((privacy, release)) = self.settings.privacy.zip(self.release(drive)) else {
            return Ok(());
        };
        let epsilon = self.accountant.epsilon_after(release, privacy.delta);
        match privacy.max_epsilon.filter(|&most| epsilon > most) {
            Some(most) => Err(format!(
                "that would take epsilon to {epsilon:.4}, over max_epsilon={most}; use a greater noise_multiplier"
            )),
            None => Ok(()),
        }
    }

    /// The chance of each client, if the coordinator draws them.
    fn sampling_rate(&self) -> Option<f64> {
        self.release(&self.drive).map(|release| release.sampling_rate).filter(|&rate| rate < 1.0)
    }

    pub(super) fn offer(&self) -> Offer {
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

    /// Whether a plan for this attempt would be taken.
    pub fn is_choosing(&self, serial: u64) -> bool {
        serial == self.serial && matches!(self.phase, Phase::Choosing { .. })
    }

    fn check_plan(&self, plan: &Plan) -> Result<(), String> {
        let is_stranger =
            |name: &&String| !self.reports.contains_key(*name) && !self.revoked.contains(*name);
        let mut texts = plan.join.values().chain([&plan.selector_state, &plan.config]);
        if let Some(name) = plan.join.keys().chain(&plan.finish).find(is_stranger) {
            let who = if self.evaluates() { "the evaluation is for" } else { "the selector chose" };
            Err(format!("{who} {name:?}, who is not enrolled"))
        } else if texts.any(|text| text.len() > MAX_SETTINGS_BYTES) {
            Err(format!("a config or the selector's state is over {MAX_SETTINGS_BYTES} bytes"))
        } else {
            Ok(())
        }
    }

    /// One for another attempt is ignored.
    pub fn handle_plan(&mut self, plan: Plan, now: Duration) -> Result<(), Error> {
        if !self.is_choosing(plan.serial) {
            return Ok(());
        }
        self.check_plan(&plan).map_err(Error::invalid)?;
        for name in plan.finish.into_iter().filter(|it| self.reports.contains_key(it)) {
            self.assignments.remove(&name);
            if self.reported.remove(&name) | self.awaited.remove(&name) {
                self.untold.insert(name.clone());
            }
            self.finished.insert(name);
        }
        // Clients may have come or gone since the attempt began, and the rate with them.
        if self.check_budget(&self.drive.clone()).is_err() {
            self.enter(Phase::Idle);
            return Ok(());
        }
        let is_free =
            |name: &String| !self.finished.contains(name) && self.assignment(name).is_none();
        let absent = self.reports.keys().filter(|it| is_free(it) && !self.reported.contains(*it));
        let absent = absent.cloned().collect();
        let mut join = plan.join;
        join.retain(|name, _| self.reports.contains_key(name) && is_free(name));
        self.tally.absent = absent;
        let mut expected = join.len() as f64;
        if let Some(rate) = self.sampling_rate() {
            let drawn = self.reported.iter().filter(|_| self.random.random_bool(rate));
            join = drawn.map(|name| (name.clone(), "{}".into())).collect();
            // The noise's scale shows it, so it must not tell who is still there.
            expected = self.settings.clients_per_round.into();
        } else if let chosen = join.len() + self.assignments.len()
            && chosen < self.least()
        {
            self.fail(
                format!("the selector chose {chosen} of {} clients", self.reported.len()),
                true,
                now,
            );
            self.advance(now);
            return Ok(());
        }
        self.tally.selector_state = plan.selector_state;
        self.assign(join, plan.config.into(), expected, now);
        self.advance(now);
        Ok(())
    }

    fn assign(
        &mut self,
        join: BTreeMap<String, String>,
        config: Arc<str>,
        expected: f64,
        now: Duration,
    ) {
        let mut terms = Terms {
            release: self.release(&self.drive),
            ..self.drive.terms.clone().unwrap_or_default()
        };
        if let Some(privacy) = &self.settings.privacy {
            terms.clip = privacy::clip(privacy, self.ledger.log_clip);
            terms.expected = expected;
        }
        self.rules = Rules::new(self.settings.clone(), terms).into();
        self.exchange = self.settings.is_secure().then(|| Exchange::new(self.settings.threshold));
        let until = now + self.settings.round_deadline();
        for assignment in self.assignments.values_mut() {
            if std::mem::take(&mut assignment.has_arrived) {
                assignment.until = until;
            }
        }
        for (name, own) in join {
            self.reported.remove(&name);
            self.awaited.remove(&name);
            self.tally.joined.insert(name.clone());
            let assignment = Assignment {
                ticket: self.serial,
                round: self.completed() + u64::from(!self.evaluates()),
                since: now,
                until,
                rules: self.rules.clone(),
                configs: (config.clone(), own),
                has_arrived: false,
                error: None,
            };
            self.assignments.insert(name, assignment);
        }
        self.enter(Phase::Training { until });
    }
}
