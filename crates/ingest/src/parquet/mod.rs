//! A Parquet file as a frame.

mod arrays;
mod pages;

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::column::reader::{ColumnReader, get_column_reader};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::schema::types::SchemaDescriptor;

use crate::{Array, Frame, Parsed};

const BATCH_ROWS: usize = 1 << 17;
/// For rows with lists or text, each of which may be large.
const WIDE_BATCH_ROWS: usize = 1 << 12;

pub(crate) struct Parquet {
    file: File,
    metadata: ParquetMetaData,
    next_group: usize,
    /// Of the wanted columns of the group that is being read, with their leaves.
    readers: Vec<(usize, ColumnReader)>,
    /// The rows that the group has yet to give.
    rows_left: i64,
}

fn damaged(error: impl std::fmt::Display) -> String {
    format!("it is not valid Parquet ({error})")
}

/// The library panics on some damaged files.
fn guarded<T>(read: impl FnOnce() -> Parsed<T>) -> Parsed<T> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(damaged("it is damaged")))
}

impl Parquet {
    pub(crate) fn open(path: &Path) -> Parsed<Self> {
        let file = File::open(path).map_err(|error| error.to_string())?;
        let metadata =
            guarded(|| ParquetMetaDataReader::new().parse_and_finish(&file).map_err(damaged))?;
        Ok(Self { file, metadata, next_group: 0, readers: Vec::new(), rows_left: 0 })
    }

    fn schema(&self) -> &SchemaDescriptor {
        self.metadata.file_metadata().schema_descr()
    }

    /// For each column, its one leaf, unless it is a struct or a map.
    fn leaves(&self) -> Vec<Option<usize>> {
        let schema = self.schema();
        let mut leaves = vec![Vec::new(); schema.root_schema().get_fields().len()];
        (0..schema.num_columns())
            .for_each(|leaf| leaves[schema.get_column_root_idx(leaf)].push(leaf));
        leaves
            .into_iter()
            .map(|leaves| if let [only] = leaves[..] { Some(only) } else { None })
            .collect()
    }

    fn open_group(&mut self, wanted: &[usize]) -> Parsed<()> {
        let group = self.metadata.row_group(self.next_group);
        let leaves = self.leaves();
        let open = |&column: &usize| {
            let leaf = leaves[column].ok_or_else(|| {
                let name = self.schema().root_schema().get_fields()[column].name();
                format!("column {name:?} holds structs or maps; make it a plain column or a list")
            })?;
            let pages =
                pages::open(&self.file, group.column(leaf), group.num_rows()).map_err(damaged)?;
            Ok((leaf, get_column_reader(self.schema().column(leaf), pages)))
        };
        self.readers = wanted.iter().map(open).collect::<Parsed<_>>()?;
        self.rows_left = group.num_rows();
        self.next_group += 1;
        Ok(())
    }

    fn read(&mut self, wanted: &[usize]) -> Parsed<Option<Vec<Array>>> {
        while self.rows_left == 0 {
            if self.next_group == self.metadata.num_row_groups() {
                return Ok(None);
            }
            self.open_group(wanted)?;
        }
        let schema = self.metadata.file_metadata().schema_descr();
        let is_wide =
            self.readers.iter().any(|(leaf, _)| !arrays::is_narrow(&schema.column(*leaf)));
        let most = if is_wide { WIDE_BATCH_ROWS } else { BATCH_ROWS };
        let read = |(leaf, reader): &mut (usize, _)| {
            arrays::read(reader, &schema.column(*leaf), schema.get_column_root(*leaf), most)
        };
        let arrays = self.readers.iter_mut().map(read).collect::<Parsed<Vec<_>>>()?;
        let count = arrays.first().map_or(0, Array::len) as i64;
        if !(1..=self.rows_left).contains(&count) {
            return Err(damaged("a group does not have the rows that it announces"));
        }
        self.rows_left -= count;
        Ok(Some(arrays))
    }
}

impl Frame for Parquet {
    fn columns(&self) -> Vec<(String, bool)> {
        let fields = self.schema().root_schema().get_fields().iter();
        let is_numeric = |leaf| arrays::is_numeric(&self.schema().column(leaf));
        fields
            .zip(self.leaves())
            .map(|(it, leaf)| (it.name().into(), leaf.is_some_and(is_numeric)))
            .collect()
    }

    fn next(&mut self, wanted: &[usize]) -> Parsed<Option<Vec<Array>>> {
        guarded(|| self.read(wanted))
    }
}
