//! The handle to a sparse table.

use std::sync::Arc;

use shardwell_model::{Error as Refusal, SlotSet};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{self, Measure, request};

use crate::about::About;
use crate::batch::{self, Order, Reading};
use crate::cluster::Internal;
use crate::net::Purpose;
use crate::{Cluster, Error, Items, Result, SparseSettings};

/// What an id without a row reads as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missing {
    /// The value that its row would start from.
    #[default]
    Init,
    /// Zeros.
    Zeros,
    /// Nothing: the pull fails, and names the id.
    Error,
}

impl Missing {
    pub(crate) fn on_wire(self) -> messages::Missing {
        match self {
            Self::Init => messages::Missing::Init,
            Self::Zeros => messages::Missing::Zeros,
            Self::Error => messages::Missing::Error,
        }
    }
}

/// One table's share of [`Cluster::pull`].
#[derive(Debug)]
pub struct Pull<'a> {
    pub(crate) table: &'a SparseTable,
    pub(crate) ids: &'a [i64],
    pub(crate) missing: Missing,
    pub(crate) out: &'a mut [f32],
}

impl<'a> Pull<'a> {
    /// Reads the rows of `ids` into `out`, one after another.
    pub fn new(
        table: &'a SparseTable,
        ids: &'a [i64],
        missing: Missing,
        out: &'a mut [f32],
    ) -> Self {
        Self { table, ids, missing, out }
    }
}

/// One table's share of [`Cluster::push`].
#[derive(Clone, Copy, Debug)]
pub struct Push<'a> {
    pub(crate) table: &'a SparseTable,
    pub(crate) ids: &'a [i64],
    pub(crate) gradients: &'a [f32],
    pub(crate) lr: Option<f64>,
    pub(crate) clicks: Option<&'a [f32]>,
}

impl<'a> Push<'a> {
    /// A gradient for each of `ids`, one after another.
    pub fn new(table: &'a SparseTable, ids: &'a [i64], gradients: &'a [f32]) -> Self {
        Self { table, ids, gradients, lr: None, clicks: None }
    }

    /// Overrides the table's learning rate for this push.
    pub fn with_lr(self, lr: f64) -> Self {
        Self { lr: Some(lr), ..self }
    }

    /// Adds a number of clicks for each id, in a table with `track_scores`.
    pub fn with_clicks(self, clicks: &'a [f32]) -> Self {
        Self { clicks: Some(clicks), ..self }
    }
}

/// Rows of `dim` numbers, keyed by any 64-bit id. Arrays of rows are flat, one row after another.
///
/// A write is applied once, however often it is resent. A NaN, an infinity or a wrong length
/// refuses all of it.
#[derive(Clone, Debug)]
pub struct SparseTable {
    cluster: Cluster,
    about: Arc<About>,
}

impl SparseTable {
    pub(crate) fn new(cluster: &Cluster, table: messages::Table) -> Result<Self> {
        Ok(Self { cluster: cluster.clone(), about: Arc::new(About::new(cluster.id(), table)?) })
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.about.name
    }

    /// The numbers in a row.
    pub fn dim(&self) -> usize {
        self.about.dim()
    }

    /// The settings, as they were when this handle was made.
    pub fn settings(&self) -> &SparseSettings {
        &self.about.settings
    }

    /// Each id's row. Changes nothing.
    pub fn pull(&self, ids: &[i64], missing: Missing) -> Result<Vec<f32>> {
        let mut rows = vec![0.0; ids.len() * self.dim()];
        self.cluster.pull(&mut [Pull::new(self, ids, missing, &mut rows)])?;
        Ok(rows)
    }

    /// Sums the gradients of each repeated id, then moves each row by one step of the optimizer.
    pub fn push(&self, ids: &[i64], gradients: &[f32]) -> Result<()> {
        self.write(Action::Push, ids, gradients)
    }

    /// Sets rows, and leaves the optimizer's state as it is. Of a repeated id, the last row counts.
    pub fn assign(&self, ids: &[i64], rows: &[f32]) -> Result<()> {
        self.write(Action::Assign, ids, rows)
    }

    /// Adds to rows. One that does not exist starts from its initial value.
    pub fn add(&self, ids: &[i64], deltas: &[f32]) -> Result<()> {
        self.write(Action::Add, ids, deltas)
    }

    /// Removes rows, with their optimizer state. An id without a row is no error.
    pub fn remove(&self, ids: &[i64]) -> Result<()> {
        self.write(Action::Remove, ids, &[])
    }

    /// Removes every row.
    pub fn clear(&self) -> Result<()> {
        self.write(Action::Clear, &[], &[])
    }

    /// Multiplies every row's occurrences and clicks by `decay`, and then removes the rows whose
    /// score, `0.1 * (occurrences - clicks) + clicks`, is below `min_score`. Gives their number.
    pub fn shrink(&self, decay: f32, min_score: f32) -> Result<u64> {
        let mut order = Order::new(Action::Shrink);
        (order.decay, order.min_score) = (decay, min_score);
        self.cluster.write(order, &[Push::new(self, &[], &[])])
    }

    /// Whether each id has a row.
    pub fn contains(&self, ids: &[i64]) -> Result<Vec<bool>> {
        let distinct = self.cluster.distinct(ids, None)?;
        let mut found = vec![0; distinct.ids().len()];
        let reading =
            Reading { table: self, distinct: &distinct, missing: Missing::Init, out: &mut found };
        batch::contains(self.cluster.client(), reading)?;
        Ok(distinct.positions().iter().map(|&position| found[position as usize] != 0).collect())
    }

    /// The number of rows.
    #[allow(clippy::len_without_is_empty, reason = "it is a request, not a field")]
    pub fn len(&self) -> Result<u64> {
        let client = self.cluster.client();
        let measure = |slots| request::Call::Measure(Measure { slots });
        let mut rows = 0;
        for (_, answer) in
            client.ask_slots(SlotSet::all(), measure, Purpose::Read, &client.begin()?)?
        {
            let Answer::Usage(usage) = answer else { return Err(Error::unexpected("a count")) };
            let table = usage.tables.iter().find(|table| table.name == self.name());
            let table = table.ok_or_else(|| Refusal::no_table(self.name()))?;
            if table.lost > 0 {
                return Err(Refusal::lost(self.name(), table.lost).into());
            }
            rows += table.rows;
        }
        Ok(rows)
    }

    /// All ids and their rows, at most `batch` at a time, in no particular order. A row that
    /// exists throughout appears exactly once, whatever is written meanwhile.
    pub fn items(&self, batch: usize) -> Result<Items> {
        Items::new(self.clone(), batch)
    }

    /// A handle whose `items` and `assign` read and write the rows' optimizer state.
    #[doc(hidden)]
    pub fn optimizer_state(&self) -> Result<Self> {
        Ok(Self { cluster: self.cluster.clone(), about: Arc::new(self.about.of_state()?) })
    }

    /// The `init_key` that gives a table of another name this one's initial values.
    #[doc(hidden)]
    pub fn init_key(&self) -> Result<Option<u64>> {
        let table = shardwell_store::Table::new(self.name(), self.settings());
        Ok(table.map_err(Error::invalid)?.settings_for_copy().init_key)
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub(crate) fn about(&self) -> &Arc<About> {
        &self.about
    }

    fn write(&self, action: Action, ids: &[i64], values: &[f32]) -> Result<()> {
        self.cluster.write(Order::new(action), &[Push::new(self, ids, values)]).map(drop)
    }
}
