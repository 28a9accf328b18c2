//! The handle to a dense table.

use std::time::Instant;

use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{self, DropTable, Open, Shape, TableKind, request};
use shardwell_wire::table::dense::{self, Blocks};

use super::send::send;
use super::{Distinct, Missing, Push, Reading, SparseTable, WriteOp, Writing};
use crate::transport::{Purpose, TICK};
use crate::{Cluster, Error, ErrorKind, Optimizer, Result};

/// An array of float32, spread over the servers in blocks. Slices are in row-major order.
///
/// A write is applied once, however often it is resent. A NaN, an infinity or a wrong length
/// refuses all of it. Outside a sync job, a pull can see some blocks before a write and some after.
#[derive(Clone, Debug)]
pub struct DenseTable(#[doc(hidden)] pub SparseTable);

impl Cluster {
    /// Creates a dense table with these first values, or opens it if it exists.
    ///
    /// Another shape or kind of optimizer is an error. A new learning rate takes effect.
    pub fn dense_table(
        &self,
        name: &str,
        shape: &[u64],
        initial: &[f32],
        optimizer: Option<Optimizer>,
    ) -> Result<DenseTable> {
        let named = |why| Error::invalid(format!("table {name:?}: {why}"));
        let settings = Some(dense::settings(shape, optimizer).map_err(named)?);
        let shape = Some(Shape { sizes: shape.into() });
        let claim = shardwell_model::random_u64().max(1);
        let kept = if optimizer.is_none() { vec!["optimizer".into()] } else { Vec::new() };
        let open = Open {
            name: name.into(),
            settings,
            shape: shape.clone(),
            claim,
            kept,
            ..Open::default()
        };
        // Bad values are refused before anything is made, and by every rank alike.
        let unmade = DenseTable::new(
            self,
            messages::Table { name: name.into(), settings, shape, ..Default::default() },
        )?;
        let distinct = unmade.distinct()?;
        WriteOp::new(Action::Assign).check(&[Writing::new(&unmade.0, &distinct, initial, None)])?;
        self.await_filled(|| {
            let table = self.open(open.clone())?;
            if table.filler != claim {
                return Ok(table);
            }
            let id = table.id;
            self.fill(&DenseTable::new(self, table)?, &open, initial).inspect_err(|error| {
                if !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Interrupted) {
                    let client = self.client();
                    let call = request::Call::DropTable(DropTable { id });
                    let _ = client.coordinate(call, Purpose::Write, &client.deadline());
                }
            })
        })
    }

    /// Opens a dense table that exists, and with `optimizer` changes its learning rate.
    pub fn open_dense_table(&self, name: &str, optimizer: Option<Optimizer>) -> Result<DenseTable> {
        let table = self.await_filled(|| self.find(name))?;
        let Some(optimizer) = optimizer else { return Ok(table) };
        let open = Open {
            name: name.into(),
            settings: Some(table.0.settings().with_optimizer(optimizer)),
            shape: Some(Shape { sizes: table.shape().into() }),
            ..Open::default()
        };
        DenseTable::new(self, self.open(open)?)
    }

    /// Reads several dense tables, in one round trip to each server.
    pub fn pull_dense(&self, pulls: &mut [(&DenseTable, &mut [f32])]) -> Result<()> {
        self.check_tables(pulls.iter().map(|(table, _)| &**table.0.metadata()))?;
        let mut ids = Vec::new();
        for (table, out) in &*pulls {
            if out.len() != table.size() {
                return Err(Error::invalid(format!(
                    "table {:?} has {} numbers, not {}",
                    table.name(),
                    table.size(),
                    out.len()
                )));
            }
            ids.push(table.distinct()?);
        }
        let readings = pulls.iter_mut().zip(&ids).map(|((table, out), distinct)| Reading {
            table: &table.0,
            distinct,
            missing: Missing::Error,
            out,
        });
        self.pull_rows(readings.collect())
    }

    /// Waits until the table has its first values. That ends, since the coordinator drops a
    /// table whose maker has fallen silent.
    fn await_filled(&self, open: impl Fn() -> Result<messages::Table>) -> Result<DenseTable> {
        let deadline = self.client().deadline();
        let start = Instant::now();
        loop {
            match open()? {
                table if table.filler == 0 => return DenseTable::new(self, table),
                _ => deadline.pause((start.elapsed() / 4).min(TICK))?,
            }
        }
    }

    fn fill(&self, table: &DenseTable, open: &Open, initial: &[f32]) -> Result<messages::Table> {
        /// Between renewals of the claim.
        const STRETCH_NUMBERS: usize = 16 << 20;
        let blocks = table.blocks();
        let id = table.0.metadata().id();
        let ids: Vec<_> = (0..blocks.count()).map(|block| blocks.id(block)).collect();
        for ids in ids.chunks(STRETCH_NUMBERS / blocks.dim) {
            let distinct = self.deduplicate(ids, None)?;
            // If another has taken over, its table is younger than this write, which is refused.
            let op = WriteOp::new(Action::Assign);
            let renewed = self.open(open.clone())?;
            if renewed.id != id {
                return Ok(renewed);
            }
            let writing = Writing::new(&table.0, &distinct, initial, None);
            send(self.client(), op, &[writing], &self.begin()?)?;
        }
        self.open(Open { filled: true, ..open.clone() })
    }
}

impl DenseTable {
    fn new(cluster: &Cluster, table: messages::Table) -> Result<Self> {
        match table.kind() {
            TableKind::Dense(_) => SparseTable::new(cluster, table).map(Self),
            other => Err(Error::invalid(format!("table {:?} exists as {other}", table.name))),
        }
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.0.metadata().dense.as_ref().expect("it is dense").0
    }

    /// The numbers in all.
    pub fn size(&self) -> usize {
        self.blocks().size
    }

    /// Copies the numbers into `out`.
    pub fn pull(&self, out: &mut [f32]) -> Result<()> {
        self.0.cluster().pull_dense(&mut [(self, out)])
    }

    /// Takes one step of the optimizer, at the rate `lr` or else at the table's.
    pub fn push(&self, gradient: &[f32], lr: Option<f64>) -> Result<()> {
        self.write(Action::Push, gradient, lr)
    }

    /// Like [`Cluster::push_without_waiting`].
    pub fn push_without_waiting(&self, gradient: &[f32], lr: Option<f64>) -> Result<()> {
        self.0.cluster().push_without_waiting(&[self.gradient(gradient, lr)])
    }

    /// Sets the numbers, and leaves the optimizer's state as it is.
    pub fn assign(&self, values: &[f32]) -> Result<()> {
        self.write(Action::Assign, values, None)
    }

    /// Adds to the numbers.
    pub fn add(&self, deltas: &[f32]) -> Result<()> {
        self.write(Action::Add, deltas, None)
    }

    pub(crate) fn gradient<'a>(&'a self, gradient: &'a [f32], lr: Option<f64>) -> Push<'a> {
        Push { lr, ..Push::new(&self.0, &[], gradient) }
    }

    #[doc(hidden)]
    pub fn distinct(&self) -> Result<Distinct> {
        Distinct::of_blocks(self.blocks(), &self.0.cluster().client().topology()?.routes)
    }

    fn blocks(&self) -> &Blocks {
        self.0.metadata().blocks().expect("it is dense")
    }

    fn write(&self, action: Action, values: &[f32], lr: Option<f64>) -> Result<()> {
        let distinct = self.distinct()?;
        let writing = Writing::new(&self.0, &distinct, values, lr);
        self.0.cluster().write_rows(WriteOp::new(action), &[writing])
    }
}
