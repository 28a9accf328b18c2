//! The safetensors header, and what an export's says.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use shardwell_model::limits::MAX_DIM;
use shardwell_store::Table;
use shardwell_store::serving::RowFormat;
use shardwell_wire::table::settings::SparseSettings;

use crate::pages::PAGE_BYTES;

/// Version 1 has no number, and only `ids` and float32 `weights`.
const VERSION: u32 = 2;
const MOST_HEADER_BYTES: u64 = 1 << 20;
/// The most rows in a bucket of the index, on average. Their ids take one cache line.
const BUCKET_ROWS: usize = 8;

/// A header's entry. Its offsets count from the header's end.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

impl Tensor {
    pub fn new(dtype: &str, shape: Vec<u64>, bytes: Range<usize>) -> Self {
        Self { dtype: dtype.into(), shape, data_offsets: [bytes.start as u64, bytes.end as u64] }
    }
}

#[derive(Serialize, Deserialize)]
struct Json {
    #[serde(rename = "__metadata__", default)]
    metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    tensors: BTreeMap<String, Tensor>,
}

/// A file's first bytes. They are padded so that the data's byte `aligned` starts a cache line.
pub fn encode_header(
    metadata: &[(&str, &str)],
    tensors: Vec<(&str, Tensor)>,
    aligned: usize,
) -> Vec<u8> {
    let json = Json {
        metadata: metadata.iter().map(|&(key, text)| (key.into(), text.into())).collect(),
        tensors: tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect(),
    };
    let mut text = serde_json::to_vec(&json).expect("its keys are text");
    text.resize((8 + text.len() + aligned).next_multiple_of(64) - aligned - 8, b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

/// Where an export's tensors are in its file, in this order.
pub(crate) struct Layout {
    pub(crate) format: RowFormat,
    pub(crate) dim: usize,
    pub(crate) rows: usize,
    pub(crate) ids: Range<usize>,
    pub(crate) index: Range<usize>,
    pub(crate) weights: Range<usize>,
    pub(crate) checksums: Range<usize>,
}

impl Layout {
    /// After a header of `start` bytes. Version 1 has neither an index nor checksums.
    fn new(format: RowFormat, dim: usize, rows: usize, start: usize, is_indexed: bool) -> Self {
        let after = |before: &Range<usize>, bytes| before.end..before.end + bytes;
        let buckets = rows.div_ceil(BUCKET_ROWS).next_power_of_two();
        let ids = start..start + 8 * rows;
        let index = after(&ids, if is_indexed { 8 * (buckets + 1) } else { 0 });
        let weights = after(&index, rows * format.row_bytes(dim));
        let pages = if is_indexed { weights.end.div_ceil(PAGE_BYTES) } else { 0 };
        Self { format, dim, rows, checksums: after(&weights, 4 * pages), ids, index, weights }
    }

    /// The layout of a new export, and its header.
    pub(crate) fn plan(
        name: &str,
        table: &Table,
        format: RowFormat,
        rows: usize,
    ) -> (Self, Vec<u8>) {
        let settings = serde_json::to_string(&table.settings).expect("its keys are text");
        let version = VERSION.to_string();
        let metadata = [
            ("version", &*version),
            ("table", name),
            ("dtype", format.name()),
            ("settings", &settings),
        ];
        // The header counts the pages, and may itself add one. A longer one never has fewer.
        let mut start = 0;
        loop {
            let layout = Self::new(format, table.dim(), rows, start, true);
            let header = encode_header(&metadata, layout.tensors(), layout.weights.start - start);
            if header.len() == start {
                return (layout, header);
            }
            start = header.len();
        }
    }

    pub(crate) fn buckets(&self) -> usize {
        self.index.len() / 8 - 1
    }

    /// The bucket of an id, from the top bits of its `mix`.
    #[inline]
    pub(crate) fn bucket(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.buckets() as u128) >> 64) as usize
    }

    fn tensors(&self) -> Vec<(&'static str, Tensor)> {
        let start = self.ids.start;
        let tensor = |dtype, shape: &[usize], bytes: &Range<usize>| {
            let shape = shape.iter().map(|&size| size as u64).collect();
            Tensor::new(dtype, shape, bytes.start - start..bytes.end - start)
        };
        let (dtype, width) = match self.format {
            RowFormat::Float32 => ("F32", self.dim),
            RowFormat::Float16 => ("F16", self.dim),
            RowFormat::Int8 | RowFormat::Int4 => ("U8", self.format.row_bytes(self.dim)),
        };
        let mut tensors = vec![
            ("ids", tensor("I64", &[self.rows], &self.ids)),
            ("weights", tensor(dtype, &[self.rows, width], &self.weights)),
        ];
        if !self.index.is_empty() {
            let checksums = tensor("U8", &[self.checksums.len() / 4, 4], &self.checksums);
            tensors.push(("index", tensor("I64", &[self.buckets() + 1], &self.index)));
            tensors.push(("checksums", checksums));
        }
        tensors
    }
}

/// What a file's header says, checked against the file's length.
pub(crate) struct Header {
    pub(crate) name: String,
    /// Version 1 has no settings.
    pub(crate) table: Option<Table>,
    pub(crate) layout: Layout,
}

impl Header {
    /// Otherwise it says what is wrong with the file.
    pub(crate) fn parse(file: &[u8]) -> Result<Self, String> {
        let (Json { metadata, tensors }, start) = parse_json(file)?;
        let text = |key: &str| metadata.get(key).ok_or_else(|| format!("its header lacks {key:?}"));
        let name = text("table").map_err(|_| "it is not an export of Shardwell's")?.clone();
        let shape = |name: &str| tensors.get(name).map(|tensor| &tensor.shape[..]);
        let (&[rows], &[_, width]) =
            (shape("ids").ok_or("it has no ids")?, shape("weights").ok_or("it has no weights")?)
        else {
            return Err("its ids must have one axis, and its weights two".into());
        };
        let (table, format) = match metadata.get("version").map(|it| (it, it.parse::<u32>())) {
            None => (None, RowFormat::Float32),
            Some((_, Ok(VERSION))) => {
                let settings: SparseSettings = serde_json::from_str(text("settings")?)
                    .map_err(|error| format!("its settings are damaged: {error}"))?;
                let table = Table::new(&name, &settings)
                    .map_err(|why| format!("its settings are damaged: {why}"))?;
                (Some(table), text("dtype")?.parse()?)
            }
            Some((_, Ok(version))) if version > VERSION => {
                return Err(format!("it has version {version}, which needs a newer Shardwell"));
            }
            Some((version, _)) => return Err(format!("there is no version {version:?}")),
        };
        let dim = table.map_or(width, |table| table.dim() as u64);
        // Within these bounds, no size overflows.
        if !(1..=u64::from(MAX_DIM)).contains(&dim) || rows >= 1 << 44 {
            return Err(format!("it cannot have {rows} rows of dim {dim}"));
        }
        let layout = Layout::new(format, dim as usize, rows as usize, start, table.is_some());
        let expected = layout.tensors();
        let is_there = |(name, tensor): &(&str, Tensor)| tensors.get(*name) == Some(tensor);
        if expected.len() != tensors.len() || !expected.iter().all(is_there) {
            return Err("its tensors are not those of an export".into());
        }
        match (file.len(), layout.checksums.end) {
            (has, needs) if has < needs => {
                Err(format!("it is cut short, at {has} of {needs} bytes"))
            }
            (has, needs) if has > needs => Err(format!("it has {has} bytes, and not {needs}")),
            _ => Ok(Self { name, table, layout }),
        }
    }
}

/// Whether it is a dense table's export, which has no ids.
pub(crate) fn is_dense(file: &[u8]) -> bool {
    let is_dense =
        |json: Json| json.metadata.contains_key("table") && json.tensors.keys().eq(["weights"]);
    parse_json(file).is_ok_and(|(json, _)| is_dense(json))
}

/// Also returns where the data begin.
fn parse_json(file: &[u8]) -> Result<(Json, usize), String> {
    if file.starts_with(b"PAR1") {
        return Err("it is Parquet, and only an export to .safetensors can be opened".into());
    }
    let (length, rest) = file.split_first_chunk().ok_or("it is empty or cut short")?;
    let length = u64::from_le_bytes(*length);
    if length > MOST_HEADER_BYTES {
        return Err("it is not a safetensors file".into());
    }
    let text = rest.get(..length as usize).ok_or("it is cut short within its header")?;
    let json = serde_json::from_slice(text).map_err(|why| format!("its header is damaged: {why}"));
    Ok((json?, 8 + text.len()))
}
