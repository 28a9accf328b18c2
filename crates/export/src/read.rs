//! Looks rows up in an export.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use shardwell_memory::{Budget, first_beyond, prefetch, prefetch_all};
use shardwell_model::{Error, ErrorKind, mix};
use shardwell_store::serving::RowFormat;
use shardwell_store::{Absent, Rows, Table};
use shardwell_wire::messages::Missing;
use shardwell_wire::table::settings::SparseSettings;

use crate::Result;
use crate::header::{Header, Layout, is_dense};
use crate::pages::Pages;

/// Ids that are looked up together, so that their cache misses overlap.
const BLOCK_IDS: usize = 128;

enum Version {
    /// It has no index, so each id's row is noted when the file is opened.
    One(HashMap<i64, usize>),
    /// A table without rows, which reads as its initial values.
    Two(Box<(Table, Rows)>),
}

pub struct Export {
    name: String,
    pages: Pages,
    layout: Layout,
    version: Version,
}

impl Export {
    pub fn open(path: &Path) -> Result<Self> {
        let mut pages = Pages::open(path)?;
        let Header { name, table, layout } = match Header::parse(pages.unchecked()) {
            Ok(header) => header,
            Err(_) if is_dense(pages.unchecked()) => {
                let why = "read a dense table with the safetensors package";
                return Err(Error::invalid(format!("{path:?} has no ids; {why}")));
            }
            Err(why) => return Err(pages.damaged(why)),
        };
        let version = match table {
            Some(table) => {
                pages.use_checksums(layout.checksums.start);
                pages.get(0..layout.ids.start)?;
                Version::Two(Box::new((table, Rows::new(&table, 0, &Budget::new(usize::MAX)))))
            }
            None => Version::One(rows_by_id(&pages, &layout)?),
        };
        Ok(Self { name, pages, layout, version })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn path(&self) -> &Path {
        self.pages.path()
    }

    pub fn dim(&self) -> usize {
        self.layout.dim
    }

    pub fn format(&self) -> RowFormat {
        self.layout.format
    }

    pub fn rows(&self) -> usize {
        self.layout.rows
    }

    pub fn settings(&self) -> Option<&SparseSettings> {
        match &self.version {
            Version::One(_) => None,
            Version::Two(empty) => Some(&empty.0.settings),
        }
    }

    /// Copies each id's weights into `out`.
    pub fn pull(&self, ids: &[i64], missing: Missing, out: &mut [f32]) -> Result<()> {
        let dim = self.dim();
        assert_eq!(out.len(), ids.len() * dim);
        self.pages.check_unchanged()?;
        let mut rows = [None; BLOCK_IDS];
        for (ids, out) in ids.chunks(BLOCK_IDS).zip(out.chunks_mut(BLOCK_IDS * dim)) {
            self.find(ids, &mut rows)?;
            for bytes in rows[..ids.len()].iter().flatten().map(|&row| self.bytes(row..row + 1)) {
                prefetch_all(self.pages.unchecked(), bytes.start, bytes.len());
            }
            for ((&id, &row), out) in ids.iter().zip(&rows).zip(out.chunks_mut(dim)) {
                match row {
                    Some(row) => self.decode(row..row + 1, out)?,
                    None => self.fill(id, missing, out)?,
                }
            }
        }
        Ok(())
    }

    pub fn contains(&self, ids: &[i64], out: &mut [bool]) -> Result<()> {
        self.pages.check_unchanged()?;
        let mut rows = [None; BLOCK_IDS];
        for (ids, out) in ids.chunks(BLOCK_IDS).zip(out.chunks_mut(BLOCK_IDS)) {
            self.find(ids, &mut rows)?;
            out.iter_mut().zip(&rows).for_each(|(out, row)| *out = row.is_some());
        }
        Ok(())
    }

    /// Fills `ids` and `weights` with the file's rows from the number `first` on.
    pub fn read(&self, first: usize, ids: &mut [i64], weights: &mut [f32]) -> Result<()> {
        let rows = first..first + ids.len();
        assert!(rows.end <= self.rows());
        self.pages.check_unchanged()?;
        cast_slice_mut(ids).copy_from_slice(self.ids(rows.clone())?.as_flattened());
        self.decode(rows, weights)
    }

    /// Checks every page. It gives up as soon as `go_on` fails.
    pub fn verify<E: From<Error>>(
        &self,
        mut go_on: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        const STRETCH_BYTES: usize = 16 << 20;
        if self.settings().is_none() {
            let why = format!("{:?} has no checksums; export the table again", self.path());
            return Err(Error::invalid(why).into());
        }
        let end = self.layout.weights.end;
        for start in (0..end).step_by(STRETCH_BYTES) {
            go_on()?;
            self.pages.check_unchanged()?;
            self.pages.get(start..end.min(start + STRETCH_BYTES))?;
        }
        Ok(())
    }

    fn find(&self, ids: &[i64], rows: &mut [Option<usize>; BLOCK_IDS]) -> Result<()> {
        if let Version::One(known) = &self.version {
            rows.iter_mut().zip(ids).for_each(|(row, id)| *row = known.get(id).copied());
            return Ok(());
        }
        let file = self.pages.unchecked();
        let entry = |id: i64| self.layout.index.start + 8 * self.layout.bucket(mix(id as u64));
        ids.iter().for_each(|&id| prefetch(file, entry(id)));
        let mut buckets = [[0; 2]; BLOCK_IDS];
        for (&id, bucket) in ids.iter().zip(&mut buckets) {
            let [start, end]: [u64; 2] =
                pod_read_unaligned(self.pages.get(entry(id)..entry(id) + 16)?);
            if start > end || end > self.rows() as u64 {
                return Err(self.pages.damaged("its index is damaged"));
            }
            *bucket = [start as usize, end as usize];
            prefetch_all(file, self.layout.ids.start + 8 * bucket[0], 8 * (bucket[1] - bucket[0]));
        }
        for ((&id, [start, end]), row) in ids.iter().zip(buckets).zip(rows) {
            let hash = |bytes: &[u8; 8]| mix(u64::from_le_bytes(*bytes));
            let found = self.ids(start..end)?.binary_search_by_key(&mix(id as u64), hash);
            *row = found.ok().map(|at| start + at);
        }
        Ok(())
    }

    fn ids(&self, rows: Range<usize>) -> Result<&[[u8; 8]]> {
        let start = self.layout.ids.start;
        Ok(self.pages.get(start + 8 * rows.start..start + 8 * rows.end)?.as_chunks().0)
    }

    /// Where these rows' weights are.
    fn bytes(&self, rows: Range<usize>) -> Range<usize> {
        let offset = |row| self.layout.weights.start + row * self.format().row_bytes(self.dim());
        offset(rows.start)..offset(rows.end)
    }

    fn decode(&self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        self.format().dequantize(self.dim(), self.pages.get(self.bytes(rows))?, out);
        // Without checksums, this is the only damage that shows.
        if matches!(self.version, Version::One(_)) && first_beyond(out, f32::MAX).is_some() {
            return Err(self.pages.damaged("it is damaged: a weight is not finite"));
        }
        Ok(())
    }

    /// What an id without a row reads as.
    fn fill(&self, id: i64, missing: Missing, out: &mut [f32]) -> Result<()> {
        let absent = |more: &str| {
            let why = format!("table {:?} has no row for id {id}{more}", self.name);
            Err(Error::new(ErrorKind::NotFound, why))
        };
        match (missing, &self.version) {
            (Missing::Zeros, _) => out.fill(0.0),
            (Missing::Error, _) => return absent(""),
            (Missing::Init, Version::Two(empty)) => {
                empty.1.read(&empty.0, &[id], Absent::Initial, out);
            }
            (Missing::Init, Version::One(_)) => {
                return absent(
                    ", and this export is from before they held initial values. Pull with \
                     missing=\"zeros\", or export the table again",
                );
            }
        }
        Ok(())
    }
}

fn rows_by_id(pages: &Pages, layout: &Layout) -> Result<HashMap<i64, usize>> {
    let mut rows = HashMap::new();
    rows.try_reserve(layout.rows).map_err(|_| {
        Error::unavailable(format!("there is no memory to index the rows of {:?}", pages.path()))
    })?;
    let (ids, _) = pages.get(layout.ids.clone())?.as_chunks();
    for (row, id) in ids.iter().map(|&bytes| i64::from_le_bytes(bytes)).enumerate() {
        if rows.insert(id, row).is_some() {
            return Err(pages.damaged(format_args!("it is damaged: id {id} is there twice")));
        }
    }
    Ok(rows)
}
