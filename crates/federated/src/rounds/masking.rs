//! When each stage of secure aggregation ends, and who has dropped out by then.

use std::time::Duration;

use shardwell_wire::federated::exchange::Step;
use shardwell_wire::federated::turn;

use super::{Phase, Rounds};

impl Rounds {
    /// Returns whether the client's message is of use, so that it should wait for an answer.
    fn takes_part(&self, name: &str, ticket: u64) -> bool {
        let is_masking = matches!(self.phase, Phase::Training { .. } | Phase::Unmasking { .. });
        let is_in = self.assignments.contains_key(name) || self.tally.counted.contains_key(name);
        is_masking && is_in && ticket == self.serial
    }

    pub fn handle_exchange(&mut self, name: &str, ticket: u64, step: &Step, now: Duration) {
        self.disconnected.remove(name);
        if self.takes_part(name, ticket)
            && let Some(exchange) = &mut self.exchange
        {
            match exchange.handle(name, step) {
                Err(why) => self.drop(name, why, now),
                Ok(()) if self.tally.counted.contains_key(name) => {
                    _ = self.awaited.insert(name.into())
                }
                Ok(()) => {}
            }
            self.advance(now);
        }
    }

    /// Nothing while the client has only to wait.
    pub fn poll_turn(&self, name: &str, ticket: u64, step: &Step) -> Option<turn::Step> {
        match &self.exchange {
            Some(exchange)
                if self.takes_part(name, ticket) && !matches!(step, Step::Revealed(_)) =>
            {
                exchange.poll(name, step)
            }
            _ => Some(turn::Step::Over(self.contribution(name, ticket).is_some())),
        }
    }

    pub(super) fn advance_exchange(&mut self, until: Duration, now: Duration) {
        let Some(mut exchange) = self.exchange.take_if(|exchange| {
            now >= until || self.assignments.keys().all(|name| exchange.has_heard(name))
        }) else {
            return;
        };
        self.drop_where(
            |name, _| !exchange.has_heard(name),
            "it missed the deadline for its keys",
            now,
        );
        let left = self.assignments.len();
        if left < self.least().max(self.rules.settings.threshold as usize) {
            let why = format!("{left} clients exchanged keys{}", self.tally.describe_drops());
            return self.fail(why, false, now);
        }
        exchange.go_on(|name| self.assignments.contains_key(name), &mut self.random);
        self.exchange = Some(exchange);
        let until = now + self.settings.round_deadline();
        self.assignments.values_mut().for_each(|assignment| assignment.until = until);
        self.enter(Phase::Training { until });
    }

    pub(super) fn begin_unmasking(&mut self, now: Duration) {
        let exchange = self.exchange.as_mut().expect("the attempt is secure");
        if exchange.begin_unmasking(|name| self.tally.counted.contains_key(name)) {
            self.enter(Phase::Unmasking { until: now + self.settings.round_deadline() });
        } else {
            self.fail("too many neighbours of one client dropped out".into(), false, now);
        }
    }

    pub(super) fn advance_unmasking(&mut self, until: Duration, now: Duration) {
        let exchange = self.exchange.as_ref().expect("the attempt is secure");
        let may_come = |name: &String| !exchange.has_heard(name) && self.awaited.contains(name);
        if exchange.has_enough() {
            self.enter(Phase::Closing);
        } else if now >= until || !self.tally.counted.keys().any(may_come) {
            let stayed = self.tally.counted.keys().filter(|name| exchange.has_heard(name)).count();
            self.fail(format!("{stayed} clients stayed to unmask the sum"), false, now);
        }
    }
}
