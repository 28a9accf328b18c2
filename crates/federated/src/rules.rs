//! What holds for one attempt, however the settings change meanwhile.

use std::sync::Arc;

use shardwell_model::limits::MAX_SIDE_BYTES;
use shardwell_wire::federated::{Layout, Settings, Terms};

#[derive(Debug)]
pub struct Rules {
    pub settings: Arc<Settings>,
    pub terms: Terms,
    /// Of what an update holds, which for an evaluation is nothing.
    pub layout: Layout,
}

impl Rules {
    pub fn new(settings: Arc<Settings>, terms: Terms) -> Self {
        let layout = if terms.evaluates { Layout::default() } else { settings.layout() };
        Self { settings, terms, layout }
    }

    pub fn is_private(&self) -> bool {
        self.settings.privacy.is_some()
    }

    /// Whether an update that has not come by the end of this attempt counts in a later one.
    pub fn is_async(&self) -> bool {
        self.settings.is_async() && !self.terms.evaluates
    }

    /// The most bytes of extra arrays, or of a custom strategy's state.
    pub fn most_side_bytes(settings: &Settings) -> usize {
        MAX_SIDE_BYTES + 16 * settings.layout().words()
    }

    pub fn check_extra(&self, bytes: u64) -> Result<(), String> {
        let most = Self::most_side_bytes(&self.settings);
        if bytes > 0 && (!self.settings.is_custom() || self.terms.evaluates) {
            Err("only a strategy of your own takes extra arrays, and not in an evaluation".into())
        } else if bytes > most as u64 {
            Err(format!("its extra arrays are over {most} bytes"))
        } else {
            Ok(())
        }
    }

    /// What others may hear of why an update was refused. The reason itself may quote a value.
    pub fn disclosed_flaw<'a>(&self, why: &'a str) -> &'a str {
        if self.settings.is_secret() {
            "its update was refused, and it has been told why"
        } else {
            why
        }
    }

    /// How much a client with so many examples counts.
    pub fn weight(&self, examples: u64) -> u64 {
        let most = if self.is_private() { Some(1) } else { self.settings.max_examples };
        examples.min(most.unwrap_or(u64::MAX))
    }

    /// What an update adds to the count of the unclipped. One of no change adds nothing, so that
    /// a client moves the count by at most 1.
    pub(crate) fn vote(&self, norm: f64) -> i64 {
        if self.caps(norm)[1] < 1.0 { -1 } else { (norm > 0.0).into() }
    }

    /// What the changes to the buffers and to the weights are multiplied by, for an update of this
    /// norm. Under privacy the norm is that of both, and otherwise that of the weights.
    pub fn caps(&self, norm: f64) -> [f64; 2] {
        let cap = |most: f64| if norm > most { most / norm } else { 1.0 };
        if self.is_private() {
            [cap(self.terms.clip); 2]
        } else {
            [1.0, self.settings.max_norm.map_or(1.0, cap)]
        }
    }
}
