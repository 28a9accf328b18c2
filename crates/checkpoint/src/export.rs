//! A checkpoint's tables as files for serving, and for other programs.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parquet::data_type::{FloatType, Int64Type};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use shardwell_export::{Draft, Finished, Tensor, Writer, check_range, encode_header, file_name};
use shardwell_model::{Error, SlotSet};
use shardwell_store::serving::RowFormat;
use shardwell_store::{Records, Table};
use shardwell_wire::table::dense::Blocks;

use crate::{Chain, Result, Storage, TableEntry};

const ROW_GROUP_NUMBERS: usize = 2 << 20;
const SCHEMA: &str = "message table {
    required int64 id;
    required group weights (LIST) { repeated group list { required float element; } }
}";

/// One table's file.
pub struct Exported {
    pub path: PathBuf,
    pub rows: u64,
    pub format: RowFormat,
}

struct Export<'a> {
    chain: &'a Chain,
    name: &'a str,
    table: Table,
}

/// Writes the kind of file that `out`'s extension names. It appears whole or not at all.
pub fn export(
    storage: &Storage,
    chain: &Chain,
    name: &str,
    out: &Path,
    format: RowFormat,
) -> Result<Exported> {
    if out.extension().is_none_or(|it| it != "safetensors" && it != "parquet") {
        return Err(Error::invalid(format!("{out:?} must end in .safetensors or .parquet")));
    }
    let entry = chain.entry(name)?;
    if entry.schema.is_some() {
        return Err(Error::invalid(format!(
            "{name:?} is a graph, and only tables can be exported"
        )));
    }
    storage.meter().expect(chain.bytes(name, &SlotSet::all())?);
    let (file, exported) = write(chain, entry, out.into(), format)?;
    file.publish().map(|()| exported)
}

/// Writes a safetensors file for each table into a folder. None appears until all are written.
/// Only sparse tables have rows to quantize, so for that the dense ones stay in float32.
pub fn export_all(
    storage: &Storage,
    chain: &Chain,
    folder: &Path,
    format: RowFormat,
) -> Result<Vec<Exported>> {
    if folder.extension().is_some_and(|it| it == "safetensors" || it == "parquet") {
        let why = format!("{folder:?} can hold one table; name it, or export all into a folder");
        return Err(Error::invalid(why));
    }
    let tables = || chain.head().tables.iter().filter(|entry| entry.schema.is_none());
    if tables().next().is_none() {
        let number = chain.head().stamp.number;
        return Err(Error::invalid(format!("checkpoint {number} has no table to export")));
    }
    for entry in tables() {
        storage.meter().expect(chain.bytes(&entry.name, &SlotSet::all())?);
    }
    std::fs::create_dir_all(folder)
        .map_err(|error| Error::unavailable(format!("cannot write {folder:?}: {error}")))?;
    let write_one = |entry: &TableEntry| {
        let stays = entry.shape.is_some() && format != RowFormat::Float16;
        let path = folder.join(file_name(&entry.name));
        write(chain, entry, path, if stays { RowFormat::Float32 } else { format })
    };
    let written: Vec<_> = tables().map(write_one).collect::<Result<_>>()?;
    written.into_iter().map(|(file, exported)| file.publish().map(|()| exported)).collect()
}

fn write(
    chain: &Chain,
    entry: &TableEntry,
    path: PathBuf,
    format: RowFormat,
) -> Result<(Finished, Exported)> {
    let name = &entry.name;
    let table = Table::new(name, &entry.settings).map_err(Error::invalid)?;
    let export = Export { chain, name, table };
    let is_parquet = path.extension().is_some_and(|it| it == "parquet");
    let (file, rows) = match (entry.blocks().map_err(Error::invalid)?, is_parquet) {
        (Some(_), true) => {
            Err(Error::invalid(format!("table {name:?} is dense; export it to .safetensors")))
        }
        (Some(blocks), false) => {
            export.dense(&path, format, blocks, entry.shape.as_deref().unwrap_or_default())
        }
        (None, true) if format != RowFormat::Float32 => {
            Err(Error::invalid(format!("Parquet gets float32; export {format} to .safetensors")))
        }
        (None, true) => export.parquet(&path),
        (None, false) => export.sparse(&path, format),
    }?;
    Ok((file, Exported { path, rows, format }))
}

impl Export<'_> {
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

    fn sparse(&self, out: &Path, format: RowFormat) -> Result<(Finished, u64)> {
        let mut writer = Writer::new(out, self.name, &self.table, format)?;
        let rows = self.each(|ids, weights| writer.add(ids, weights))?;
        Ok((writer.finish(|| Ok::<_, Error>(()))?, rows))
    }

    fn dense(
        &self,
        out: &Path,
        format: RowFormat,
        blocks: Blocks,
        shape: &[u64],
    ) -> Result<(Finished, u64)> {
        let dtype = match format {
            RowFormat::Float32 => "F32",
            RowFormat::Float16 => "F16",
            RowFormat::Int8 | RowFormat::Int4 => {
                let why =
                    format!("table {:?} is dense; export it as float32 or float16", self.name);
                return Err(Error::invalid(why));
            }
        };
        let tensor = Tensor::new(dtype, shape.into(), 0..format.row_bytes(blocks.size));
        let header = encode_header(&[("table", self.name)], vec![("weights", tensor)], 0);
        let draft = Draft::new(out)?;
        draft.write_at(&header, 0)?;
        let mut bytes = Vec::new();
        self.each(|ids, weights| {
            check_range(self.name, format, weights, |_| None)?;
            ids.iter().zip(weights.chunks(blocks.dim)).try_for_each(|(&id, weights)| {
                let numbers = blocks.numbers(id);
                bytes.resize(format.row_bytes(numbers.len()), 0);
                format.quantize(1, &weights[..numbers.len()], &mut bytes);
                draft.write_at(&bytes, header.len() + format.row_bytes(numbers.start))
            })
        })?;
        Ok((draft.finish()?, shape.first().copied().unwrap_or(1)))
    }

    fn parquet(&self, out: &Path) -> Result<(Finished, u64)> {
        let draft = Draft::new(out)?;
        let schema = Arc::new(parquet::schema::parser::parse_message_type(SCHEMA).expect("valid"));
        let properties = WriterProperties::builder().set_dictionary_enabled(false);
        let properties =
            Arc::new(properties.set_statistics_enabled(EnabledStatistics::None).build());
        let mut writer =
            draft.named(SerializedFileWriter::new(draft.file(), schema, properties))?;
        let mut ids = Vec::new();
        let mut weights = Vec::new();
        let rows = self.each(|more_ids, more_weights| {
            ids.extend_from_slice(more_ids);
            weights.extend_from_slice(more_weights);
            if weights.len() >= ROW_GROUP_NUMBERS {
                draft.named(row_group(&mut writer, &ids, &weights))?;
                ids.clear();
                weights.clear();
            }
            Ok(())
        })?;
        if !ids.is_empty() {
            draft.named(row_group(&mut writer, &ids, &weights))?;
        }
        draft.named(writer.close())?;
        Ok((draft.finish()?, rows))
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
