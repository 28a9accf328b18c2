//! A table's settings, in the form that the kernels use.

use std::ops::Range;

use shardwell_wire::table::settings::{Dtype, Optimizer, SparseSettings};

use super::init::Initializer;
use super::narrow;
use super::optimizer::StateLayout;

/// What all of a table's [`Rows`](crate::Rows) share.
///
/// A row is 32-bit words: its weights, its optimizer's state and, if the weights are narrow, the
/// count of their roundings. Checkpoints hold these words, so their layout must never change.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub settings: SparseSettings,
    pub(crate) dim: usize,
    pub(crate) dtype: Dtype,
    pub(crate) initializer: Initializer,
    pub(crate) state: StateLayout,
}

impl Table {
    /// Checks the settings, and says what is wrong with them.
    pub fn new(name: &str, settings: &SparseSettings) -> Result<Self, String> {
        shardwell_wire::table::settings::check(settings)?;
        let dim = settings.dim as usize;
        Ok(Self {
            settings: *settings,
            dim,
            dtype: settings.dtype(),
            initializer: Initializer::new(name, settings),
            state: StateLayout::new(settings.optimizer, dim),
        })
    }

    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The same table under another optimizer, which must lay its state out alike.
    pub fn tuned(&self, optimizer: Option<Optimizer>) -> Result<Self, String> {
        let settings = shardwell_wire::table::settings::tuned(&self.settings, optimizer)?;
        Ok(Self { settings, state: StateLayout::new(optimizer, self.dim), ..*self })
    }

    /// The settings under which a table of any name has this one's initial values.
    pub fn settings_for_copy(&self) -> SparseSettings {
        let mut settings = self.settings;
        settings.init_key = self.initializer.key();
        settings
    }

    /// Where a row has its optimizer's state.
    pub fn state_words(&self) -> Range<usize> {
        self.weight_words()..self.weight_words() + self.state.width
    }

    /// The words in a row.
    pub fn width(&self) -> usize {
        self.weight_words() + self.state.width + usize::from(self.is_narrow())
    }

    /// Whether rows note when they were last written.
    pub fn is_timed(&self) -> bool {
        self.settings.ttl.is_some() || self.settings.max_rows.is_some()
    }

    /// A row's weights, as a pull gives them.
    #[inline]
    pub fn weights(&self, row: &[f32], out: &mut [f32]) {
        narrow::widen(self.dtype, &row[..self.weight_words()], out);
    }

    pub(crate) fn is_narrow(&self) -> bool {
        self.dtype != Dtype::Float32
    }

    pub(crate) fn weight_words(&self) -> usize {
        if self.is_narrow() { self.dim.div_ceil(2) } else { self.dim }
    }
}
