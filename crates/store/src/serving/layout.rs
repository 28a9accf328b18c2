//! Weights without optimizer state, on their way from a source to a follower and to its clients.
//!
//! A follower keeps its rows in [`Rows`] too, as those of a table whose numbers are the words of the
//! encoded weights. The source does the encoding, so both can make the same digest of a row.

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::{Budget, OutOfMemory};
use shardwell_wire::table::settings::{Constant, SparseSettings};
use xxhash_rust::xxh3::xxh3_64;

use super::RowFormat;
use crate::table::{Absent, Records, Rows, Table, Walk};

/// So many numbers are converted at a time, which stay in the cache meanwhile.
const CONVERTED_NUMBERS: usize = 16 << 10;

impl RowFormat {
    /// A row's size in 32-bit words, with its padding.
    pub fn words(self, dim: usize) -> usize {
        self.row_bytes(dim).div_ceil(size_of::<f32>())
    }

    /// [`quantize`](Self::quantize), into rows of whole words.
    pub fn pack(self, dim: usize, weights: &[f32], out: &mut [f32]) {
        let bytes = self.row_bytes(dim);
        if bytes.is_multiple_of(size_of::<f32>()) {
            return self.quantize(dim, weights, cast_slice_mut(out));
        }
        out.fill(0.0);
        for (weights, out) in weights.chunks(dim).zip(out.chunks_mut(self.words(dim))) {
            self.quantize(dim, weights, &mut cast_slice_mut(out)[..bytes]);
        }
    }

    fn unpack(self, dim: usize, words: &[f32], out: &mut [f32]) {
        let bytes = self.row_bytes(dim);
        if bytes.is_multiple_of(size_of::<f32>()) {
            return self.dequantize(dim, cast_slice(words), out);
        }
        for (words, out) in words.chunks(self.words(dim)).zip(out.chunks_mut(dim)) {
            self.dequantize(dim, &cast_slice(words)[..bytes], out);
        }
    }
}

/// How some [`Rows`] hold a table's weights.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub dim: usize,
    /// Of what [`Rows::read`] gives.
    pub format: RowFormat,
    stored: Table,
}

impl Layout {
    /// That of a server which trains the table.
    pub fn of_server(table: &Table) -> Self {
        Self { dim: table.dim(), format: RowFormat::Float32, stored: *table }
    }

    pub fn of_follower(dim: usize, format: RowFormat) -> Self {
        let settings = SparseSettings::new(format.words(dim) as u32);
        let stored = Table::new("", &settings.with_init(Constant { value: 0.0 }));
        Self { dim, format, stored: stored.expect("a row has no more words than numbers") }
    }

    /// Rows for a follower. `seed` must be that of the source's.
    pub fn new_rows(&self, seed: u64, budget: &Budget) -> Rows {
        let mut rows = Rows::new(&self.stored, seed, budget);
        rows.index_densely();
        rows
    }

    /// Writes each id's weights in `format`, or zeros. Returns the first id that has no row.
    pub fn read(
        &self,
        rows: &Rows,
        ids: &[i64],
        format: RowFormat,
        out: &mut [f32],
    ) -> Option<i64> {
        if format == self.format {
            return rows.read(&self.stored, ids, Absent::Zeros, out);
        }
        let Self { dim, stored, .. } = *self;
        let block = CONVERTED_NUMBERS.div_ceil(dim).min(ids.len().max(1));
        let mut words = vec![0.0; block * stored.dim()];
        let is_direct = format == RowFormat::Float32 || self.format == RowFormat::Float32;
        let mut weights = vec![0.0; if is_direct { 0 } else { block * dim }];
        let mut first_absent = None;
        for (ids, out) in ids.chunks(block).zip(out.chunks_mut(block * format.words(dim))) {
            let words = &mut words[..ids.len() * stored.dim()];
            first_absent = first_absent.or(rows.read(&stored, ids, Absent::Zeros, words));
            match (self.format, format) {
                (RowFormat::Float32, _) => format.pack(dim, words, out),
                (_, RowFormat::Float32) => self.format.unpack(dim, words, out),
                _ => {
                    let weights = &mut weights[..ids.len() * dim];
                    self.format.unpack(dim, words, weights);
                    format.pack(dim, weights, out);
                }
            }
        }
        first_absent
    }

    /// The same, and sets a byte for each id: 1 if it has a row, else 0.
    pub fn fetch(
        &self,
        rows: &Rows,
        ids: &[i64],
        format: RowFormat,
        out: &mut [f32],
        found: &mut [u8],
    ) {
        match self.read(rows, ids, format, out) {
            None => found.fill(1),
            Some(_) => rows.contains(ids, found),
        }
    }

    /// Appends a hash of each id's row in `format`. Only an id without a row gets 0.
    pub fn digests(&self, rows: &Rows, ids: &[i64], format: RowFormat, out: &mut Vec<u64>) {
        let width = format.words(self.dim);
        let block = CONVERTED_NUMBERS.div_ceil(self.dim).min(ids.len().max(1));
        let mut words = vec![0.0; block * width];
        let mut found = vec![0; block];
        for ids in ids.chunks(block) {
            let words = &mut words[..ids.len() * width];
            self.fetch(rows, ids, format, words, &mut found[..ids.len()]);
            let digest = |(row, &found): (&[f32], &u8)| match found {
                0 => 0,
                _ => xxh3_64(cast_slice(row)).max(1),
            };
            out.extend(words.chunks(width).zip(&found).map(digest));
        }
    }

    /// See [`Rows::next_block`]. The rows are still encoded.
    pub fn next_block<'a>(&self, rows: &Rows, walk: &'a mut Walk) -> (&'a [i64], &'a [f32]) {
        rows.next_block(&self.stored, walk)
    }

    /// Gives `take` the ids and the weights of encoded rows, a few at a time.
    pub fn decode(&self, ids: &[i64], words: &[f32], mut take: impl FnMut(&[i64], &[f32])) {
        if self.format == RowFormat::Float32 {
            return take(ids, words);
        }
        let block = CONVERTED_NUMBERS.div_ceil(self.dim);
        let mut weights = vec![0.0; block.min(ids.len()) * self.dim];
        for (ids, words) in ids.chunks(block).zip(words.chunks(block * self.stored.dim())) {
            let weights = &mut weights[..ids.len() * self.dim];
            self.format.unpack(self.dim, words, weights);
            take(ids, weights);
        }
    }

    /// Makes a follower's rows what [`fetch`](Self::fetch) found. After a failure each row is whole,
    /// and is the old or the new one.
    pub fn store(
        &self,
        rows: &mut Rows,
        ids: &[i64],
        words: &[f32],
        found: &[u8],
    ) -> Result<(), OutOfMemory> {
        let width = self.stored.dim();
        if !found.contains(&0) {
            return rows.import(Records { ids, words, ..Records::default() }, 0);
        }
        let mut gone = Vec::new();
        let mut kept = Vec::new();
        let mut kept_words = Vec::new();
        for ((&id, row), &found) in ids.iter().zip(words.chunks(width)).zip(found) {
            if found == 0 {
                gone.push(id);
            } else {
                kept.push(id);
                kept_words.extend_from_slice(row);
            }
        }
        rows.remove(&gone);
        rows.import(Records { ids: &kept, words: &kept_words, ..Records::default() }, 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::{Batch, Change};

    #[test]
    fn a_follower_and_its_source_agree_on_digests_in_every_format() {
        let budget = Budget::new(usize::MAX);
        let ids: Vec<i64> = (0..3000).collect();
        for (dim, format) in [5, 64].into_iter().flat_map(|dim| RowFormat::ALL.map(|it| (dim, it)))
        {
            let table = Table::new("t", &SparseSettings::new(dim as u32)).unwrap();
            let mut trained = Rows::new(&table, 1, &budget);
            let values = vec![0.5; 2000 * dim];
            trained.write(
                &table,
                Change::Add,
                Batch { ids: &ids[..2000], values: &values, ..Batch::default() },
            );
            let source = Layout::of_server(&table);
            let follower = Layout::of_follower(dim, format);
            let mut copy = follower.new_rows(1, &budget);
            let mut words = vec![0.0; ids.len() * format.words(dim)];
            let mut found = vec![1; ids.len()];
            follower.store(&mut copy, &ids, &words, &found).unwrap();
            source.fetch(&trained, &ids, format, &mut words, &mut found);
            follower.store(&mut copy, &ids, &words, &found).unwrap();

            let [theirs, ours] = [(source, &trained), (follower, &copy)].map(|(layout, rows)| {
                let mut digests = Vec::new();
                let mut weights = vec![1.0; ids.len() * dim];
                layout.digests(rows, &ids, format, &mut digests);
                assert_eq!(layout.read(rows, &ids, RowFormat::Float32, &mut weights), Some(2000));
                (digests, weights)
            });
            assert_eq!((copy.count(), ours.0), (2000, theirs.0));
            assert!(
                ours.1.iter().zip(theirs.1).all(|(ours, theirs)| (ours - theirs).abs() < 0.005)
            );
        }
    }
}
