//! A table's settings, in the form that the kernels use.

use shardwell_wire::settings::{Optimizer, SparseSettings};

use crate::init::Initializer;
use crate::optimizer::StateLayout;

/// What all of a table's [`Rows`](crate::Rows) share.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub(crate) dim: usize,
    pub(crate) initializer: Initializer,
    pub(crate) optimizer: Option<Optimizer>,
    pub(crate) state: StateLayout,
}

impl Table {
    /// Checks the settings, and says what is wrong with them.
    pub fn new(name: &str, settings: &SparseSettings) -> Result<Self, String> {
        shardwell_wire::settings::check(settings)?;
        let dim = settings.dim as usize;
        Ok(Self {
            dim,
            initializer: Initializer::new(name, settings.init.expect("checked above")),
            optimizer: settings.optimizer,
            state: StateLayout::new(settings.optimizer, dim),
        })
    }

    pub fn dim(&self) -> usize {
        self.dim
    }

    pub fn has_optimizer(&self) -> bool {
        self.optimizer.is_some()
    }
}
