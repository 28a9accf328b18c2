//! What a request must know of a table.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::time::Duration;

use bytemuck::Pod;
use prost::Message;
use shardwell_model::limits::MAX_DIM;
use shardwell_store::Table;
use shardwell_wire::messages::{self, Open, Shape, TableKind, request};
use shardwell_wire::table::dense::Blocks;
use shardwell_wire::table::settings::{self, Dtype};

use crate::routing::Client;
use crate::transport::{Deadline, Purpose};
use crate::{Cluster, Error, Result, SparseSettings};

/// What a handle knows of its table. The fields that a refresh can change are atomics, which a
/// `fork` cannot leave locked.
#[derive(Debug, Default)]
pub(crate) struct TableMetadata {
    pub(crate) cluster_id: u64,
    pub(crate) name: String,
    /// As they were when the handle was made.
    pub(crate) settings: SparseSettings,
    /// A dense table's shape, and how its numbers are cut into rows.
    pub(crate) dense: Option<(Vec<u64>, Blocks)>,
    /// Set if this stands for the rows' optimizer state, and not for their weights.
    state_width: Option<usize>,
    id: AtomicU64,
    dtype: AtomicI32,
    needs_tallies: AtomicBool,
    has_scores: AtomicBool,
}

impl Cluster {
    /// Refuses tables whose handles came from another cluster.
    pub(crate) fn check_tables<'a>(
        &self,
        mut tables: impl Iterator<Item = &'a TableMetadata>,
    ) -> Result<()> {
        match tables.find(|table| table.cluster_id != self.id) {
            Some(table) => {
                Err(Error::invalid(format!("table {:?} is in another cluster", table.name)))
            }
            None => Ok(()),
        }
    }
}

impl TableMetadata {
    pub(crate) fn new(cluster_id: u64, table: messages::Table) -> Result<Self> {
        let settings = table.settings.unwrap_or_default();
        let blocks = |sizes| Blocks::new(&table.name, sizes, &settings).map_err(Error::invalid);
        let dense = match table.kind() {
            TableKind::Sparse => None,
            TableKind::Dense(Shape { sizes }) => Some((sizes.clone(), blocks(sizes)?)),
            graph @ TableKind::Graph(_) => {
                return Err(Error::invalid(format!("table {:?} exists as {graph}", table.name)));
            }
        };
        settings::check(&settings).map_err(Error::invalid)?;
        let metadata =
            Self { cluster_id, name: table.name.clone(), settings, dense, ..Self::default() };
        metadata.adopt(&table);
        Ok(metadata)
    }

    /// The same table, as one whose rows are its optimizer's state. A dense one has a row per block.
    pub(crate) fn of_state(&self) -> Result<Self> {
        let table = Table::new(&self.name, &self.settings).map_err(Error::invalid)?;
        let width = table.state_words().len();
        if width == 0 {
            return Err(Error::invalid(format!("table {:?} has no optimizer state", self.name)));
        }
        Ok(Self {
            cluster_id: self.cluster_id,
            name: self.name.clone(),
            settings: self.settings,
            dense: self.dense.clone(),
            state_width: Some(width),
            id: self.id().into(),
            ..Self::default()
        })
    }

    /// Asks the coordinator what has the name now, and gives that table's age.
    pub(crate) fn refresh(&self, client: &Client, deadline: &Deadline) -> Result<Duration> {
        let open = request::Call::Open(Open { name: self.name.clone(), ..Open::default() });
        let changed = client.coordinate(open, Purpose::Read, deadline)?;
        let table = changed.table.ok_or_else(|| Error::unexpected("a table"))?;
        self.adopt(&table);
        Ok(Duration::from_micros(changed.now_micros.saturating_sub(table.since_micros)))
    }

    fn adopt(&self, table: &messages::Table) {
        let settings = table.settings.unwrap_or_default();
        self.dtype.store(settings.dtype, SeqCst);
        self.needs_tallies.store(settings::needs_tallies(&settings), SeqCst);
        self.has_scores.store(settings.track_scores, SeqCst);
        self.id.store(table.id, SeqCst);
    }

    /// The bytes from which another process can make a handle.
    pub(crate) fn describe(&self) -> Vec<u8> {
        let shape = self.dense.as_ref().map(|(sizes, _)| Shape { sizes: sizes.clone() });
        let name = self.name.clone();
        let settings = Some(self.settings);
        messages::Table { name, id: self.id(), settings, shape, ..Default::default() }
            .encode_to_vec()
    }

    pub(crate) fn id(&self) -> u64 {
        self.id.load(SeqCst)
    }

    pub(crate) fn dim(&self) -> usize {
        self.state_width.unwrap_or(self.settings.dim as usize)
    }

    pub(crate) fn dtype(&self) -> Dtype {
        if self.state_width.is_some() {
            return Dtype::Float32;
        }
        Dtype::try_from(self.dtype.load(SeqCst)).unwrap_or_default()
    }

    pub(crate) fn needs_tallies(&self) -> bool {
        self.needs_tallies.load(SeqCst)
    }

    pub(crate) fn has_scores(&self) -> bool {
        self.has_scores.load(SeqCst)
    }

    pub(crate) fn blocks(&self) -> Option<&Blocks> {
        if self.state_width.is_some() {
            return None;
        }
        self.dense.as_ref().map(|(_, blocks)| blocks)
    }

    /// The values that go with some of a write's distinct ids. Those of a dense table are in the
    /// caller's order, and are sent from there.
    pub(crate) fn stretches<'a, T: Pod>(
        &self,
        values: &'a [T],
        ids: &[i64],
        first: usize,
        width: usize,
    ) -> Vec<&'a [T]> {
        static ZEROS: [f32; MAX_DIM as usize] = [0.0; MAX_DIM as usize];
        let Some(blocks) = self.blocks() else {
            return vec![&values[first * width..][..ids.len() * width]];
        };
        let padded = ids
            .iter()
            .map(|&id| &values[blocks.numbers(id)])
            .flat_map(|block| [block, &bytemuck::cast_slice(&ZEROS)[..width - block.len()]]);
        padded.filter(|stretch| !stretch.is_empty()).collect()
    }

    /// The header for `count` of the table's ids.
    pub(crate) fn part(&self, count: usize) -> messages::Part {
        messages::Part {
            table: self.name.clone(),
            dim: self.dim() as u32,
            count: count as u32,
            size: self.dense.as_ref().map(|(_, blocks)| blocks.size as u64),
            state: self.state_width.is_some(),
            ..Default::default()
        }
    }

    pub(crate) fn check_length(&self, needed: usize, given: usize) -> Result<()> {
        if needed == given {
            return Ok(());
        }
        let name = &self.name;
        let dim = self.dim();
        Err(Error::invalid(format!(
            "table {name:?} has dim {dim}, so these ids need {needed} numbers, not {given}"
        )))
    }
}
