//! A table's ids and float32 weights, for other programs.

use std::fs::{File, Metadata, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use bytemuck::cast_slice;
use parquet::data_type::{FloatType, Int64Type};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use serde_json::json;
use shardwell_model::{Error, SlotSet};
use shardwell_store::{Records, Table};
use shardwell_wire::table::dense::Blocks;

use crate::{Chain, Result, Storage};

/// Room for any safetensors header of ours, which is written last.
const HEADER_BYTES: usize = 2048;
const ROW_GROUP_NUMBERS: usize = 2 << 20;
const SCHEMA: &str = "message table {
    required int64 id;
    required group weights (LIST) { repeated group list { required float element; } }
}";

struct Export<'a> {
    chain: &'a Chain,
    name: &'a str,
    table: Table,
    out: &'a Path,
}

/// Writes the format that `out`'s extension names, and gives the number of rows. The file appears
/// whole or not at all.
pub fn export(storage: &Storage, chain: &Chain, name: &str, out: &Path) -> Result<u64> {
    let parquet = match out.extension().and_then(|it| it.to_str()) {
        Some("safetensors") => false,
        Some("parquet") => true,
        _ => return Err(Error::invalid(format!("{out:?} must end in .safetensors or .parquet"))),
    };
    let entry = chain.entry(name)?;
    if entry.schema.is_some() {
        return Err(Error::invalid(format!(
            "{name:?} is a graph, and only tables can be exported"
        )));
    }
    let table = Table::new(name, &entry.settings).map_err(Error::invalid)?;
    let export = Export { chain, name, table, out };
    storage.meter().expect(
        chain.bytes(name, &SlotSet::all())? * if parquet || entry.shape.is_some() { 1 } else { 2 },
    );
    let folder = out.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    let draft = export.name_error(draft)?;
    let rows = match (entry.blocks().map_err(Error::invalid)?, parquet) {
        (Some(_), true) => {
            Err(Error::invalid(format!("table {name:?} is dense; export it to .safetensors")))
        }
        (Some(blocks), false) => {
            export.dense(draft.as_file(), blocks, entry.shape.as_deref().unwrap_or_default())
        }
        (None, true) => export.parquet(draft.as_file()),
        (None, false) => export.safetensors(draft.as_file()),
    }?;
    export.name_error(draft.as_file().sync_all())?;
    let written = export.name_error(draft.as_file().metadata())?;
    let is_written = |found: Metadata| (found.dev(), found.ino()) == (written.dev(), written.ino());
    match draft.persist(out) {
        // Over NFS, a rename whose reply was lost is made again, and fails because it has succeeded.
        Err(_) if out.metadata().is_ok_and(is_written) => {}
        renamed => drop(export.name_error(renamed)?),
    }
    Ok(rows)
}

impl Export<'_> {
    /// Makes an error say which file could not be written.
    fn name_error<T, E: std::fmt::Display>(&self, result: std::result::Result<T, E>) -> Result<T> {
        result.map_err(|error| Error::unavailable(format!("cannot write {:?}: {error}", self.out)))
    }

    /// Gives `take` ids and their weights, and counts them.
    fn each(&self, mut take: impl FnMut(&[i64], &[f32]) -> Result<()>) -> Result<u64> {
        let dim = self.table.dim();
        let mut weights = Vec::new();
        let mut rows = 0;
        self.chain.read(self.name, &SlotSet::all(), &mut |records: Records<'_>| {
            weights.resize(records.ids.len() * dim, 0.0);
            let pairs = records.words.chunks(self.table.width()).zip(weights.chunks_mut(dim));
            pairs.for_each(|(row, out)| self.table.weights(row, out));
            rows += records.ids.len() as u64;
            take(records.ids, &weights)
        })?;
        Ok(rows)
    }

    /// Two passes, since where the weights start depends on the number of rows.
    fn safetensors(&self, file: &File) -> Result<u64> {
        let mut file = BufWriter::new(file);
        self.name_error(file.write_all(&[0; HEADER_BYTES]))?;
        let rows = self.each(|ids, _| self.name_error(file.write_all(cast_slice(ids))))?;
        self.each(|_, weights| self.name_error(file.write_all(cast_slice(weights))))?;
        let dim = self.table.dim() as u64;
        let middle = 8 * rows;
        let header = json!({
            "__metadata__": {"table": self.name},
            "ids": {"dtype": "I64", "shape": [rows], "data_offsets": [0, middle]},
            "weights": {"dtype": "F32", "shape": [rows, dim], "data_offsets": [middle, middle + 4 * rows * dim]},
        });
        self.name_error(file.flush())?;
        self.header(file.get_ref(), &header).map(|()| rows)
    }

    fn dense(&self, file: &File, blocks: Blocks, shape: &[u64]) -> Result<u64> {
        self.each(|ids, weights| {
            ids.iter().zip(weights.chunks(blocks.dim)).try_for_each(|(&id, weights)| {
                let numbers = blocks.numbers(id);
                let offset = HEADER_BYTES + 4 * blocks.numbers(id).start;
                self.name_error(
                    file.write_all_at(cast_slice(&weights[..numbers.len()]), offset as u64),
                )
            })
        })?;
        let weights = json!({"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * blocks.size]});
        self.header(file, &json!({"__metadata__": {"table": self.name}, "weights": weights}))?;
        Ok(shape.first().copied().unwrap_or(1))
    }

    fn header(&self, file: &File, header: &serde_json::Value) -> Result<()> {
        let mut header = header.to_string().into_bytes();
        let length = HEADER_BYTES - 8;
        header.resize(length, b' ');
        self.name_error(
            file.write_all_at(&[&(length as u64).to_le_bytes()[..], &header].concat(), 0),
        )
    }

    fn parquet(&self, file: &File) -> Result<u64> {
        let schema = Arc::new(parquet::schema::parser::parse_message_type(SCHEMA).expect("valid"));
        let properties = WriterProperties::builder().set_dictionary_enabled(false);
        let properties =
            Arc::new(properties.set_statistics_enabled(EnabledStatistics::None).build());
        let mut writer = self.name_error(SerializedFileWriter::new(file, schema, properties))?;
        let mut ids = Vec::new();
        let mut weights = Vec::new();
        let rows = self.each(|more_ids, more_weights| {
            ids.extend_from_slice(more_ids);
            weights.extend_from_slice(more_weights);
            if weights.len() >= ROW_GROUP_NUMBERS {
                self.name_error(row_group(&mut writer, &ids, &weights))?;
                ids.clear();
                weights.clear();
            }
            Ok(())
        })?;
        if !ids.is_empty() {
            self.name_error(row_group(&mut writer, &ids, &weights))?;
        }
        self.name_error(writer.close()).map(|_| rows)
    }
}

fn row_group(
    writer: &mut SerializedFileWriter<&File>,
    ids: &[i64],
    weights: &[f32],
) -> parquet::errors::Result<()> {
    let mut group = writer.next_row_group()?;
    let mut column = group.next_column()?.expect("the schema has ids");
    column.typed::<Int64Type>().write_batch(ids, None, None)?;
    column.close()?;
    let dim = weights.len() / ids.len();
    // Every element is present, and all but a row's first continue its list.
    let continues: Vec<i16> = (0..weights.len()).map(|at| (at % dim != 0).into()).collect();
    let mut column = group.next_column()?.expect("the schema has weights");
    column.typed::<FloatType>().write_batch(
        weights,
        Some(&vec![1; weights.len()]),
        Some(&continues),
    )?;
    column.close()?;
    group.close().map(drop)
}
