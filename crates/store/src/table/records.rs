//! Whole rows, as they leave one store and enter another.

use shardwell_cold::Misses;

/// An id's occurrences and clicks.
pub type Tally = [f32; 2];

/// Columns of equal length. A column that the table does not keep is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Records<'a> {
    pub ids: &'a [i64],
    /// The table's clock at each row's last write.
    pub micros: &'a [u64],
    pub scores: &'a [Tally],
    /// [`Table::width`](crate::Table::width) for each row.
    pub words: &'a [f32],
}

/// Owns [`Records`].
#[derive(Debug, Default)]
pub struct RecordBuffer {
    pub ids: Vec<i64>,
    pub micros: Vec<u64>,
    pub scores: Vec<Tally>,
    pub words: Vec<f32>,
}

impl RecordBuffer {
    pub fn records(&self) -> Records<'_> {
        Records { ids: &self.ids, micros: &self.micros, scores: &self.scores, words: &self.words }
    }

    pub fn clear(&mut self) {
        self.ids.clear();
        self.micros.clear();
        self.scores.clear();
        self.words.clear();
    }

    /// Finishes [`Rows::begin_export`](crate::Rows::begin_export).
    pub fn fill(&mut self, misses: &Misses) {
        for (miss, words) in misses.rows() {
            self.words[miss.at * words.len()..][..words.len()].copy_from_slice(words);
        }
    }

    /// Adds the row at one position of `from`.
    pub fn push(&mut self, from: Records<'_>, at: usize) {
        let width = from.words.len() / from.ids.len();
        self.ids.push(from.ids[at]);
        self.micros.extend(from.micros.get(at));
        self.scores.extend(from.scores.get(at));
        self.words.extend_from_slice(&from.words[at * width..][..width]);
    }
}
