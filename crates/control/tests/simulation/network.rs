//! Time, chance, and a network that delays, duplicates and drops.

use std::collections::BTreeMap;

pub(crate) struct Network<M> {
    random: u64,
    pub(crate) millis: u64,
    sent: u64,
    /// By time of arrival.
    flying: BTreeMap<(u64, u64), M>,
}

impl<M: Clone> Network<M> {
    pub(crate) fn new(seed: u64) -> Self {
        Self { random: shardwell_model::mix(seed), millis: 0, sent: 0, flying: BTreeMap::new() }
    }

    pub(crate) fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        shardwell_model::mix(self.random) % bound
    }

    pub(crate) fn one_in(&mut self, times: u64) -> bool {
        self.below(times) == 0
    }

    pub(crate) fn send(&mut self, message: M) {
        for _ in 0..[0, 1, 1, 1, 1, 1, 1, 2][self.below(8) as usize] {
            let most = if self.one_in(20) { 600 } else { 30 };
            let arrival = self.millis + self.below(most);
            self.sent += 1;
            self.flying.insert((arrival, self.sent), message.clone());
        }
    }

    pub(crate) fn arrived(&mut self) -> Option<M> {
        self.flying.first_entry().filter(|it| it.key().0 <= self.millis).map(|it| it.remove())
    }
}
