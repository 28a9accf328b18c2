//! The file whose existence makes a checkpoint, and which says what it is made of.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shardwell_model::SlotSet;
use shardwell_model::limits::{MAX_EXTRA_BYTES, MAX_TABLES};
use shardwell_wire::messages::{Checkpoint, Schema};
use shardwell_wire::table::dense::Blocks;
use shardwell_wire::table::settings::{self, SparseSettings};
use xxhash_rust::xxh3::xxh3_64;

use crate::names::{self, Stamp, hex};
use crate::{Result, Storage};

/// Raised whenever an older Shardwell would misread what a newer one writes.
pub(crate) const FORMAT: u32 = 2;
const MOST_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    #[serde(with = "hex")]
    checksum: u64,
    #[serde(borrow)]
    checkpoint: &'a RawValue,
}

/// The outer object, which every version of the format has.
#[derive(Deserialize)]
struct Version {
    format: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub stamp: Stamp,
    /// The checkpoint that holds what this one leaves out.
    pub parent: Option<Stamp>,
    /// Microseconds since 1970.
    pub created: u64,
    pub exact: bool,
    /// The steps of the job that saved it: one count for a sync job, and else one for each rank.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<u64>,
    pub(crate) extra: Option<Blob>,
    pub tables: Vec<TableEntry>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) bytes: u64,
    #[serde(with = "hex")]
    pub(crate) checksum: u64,
}

/// Decides what a table's settings and blocks mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Sparse,
    Dense,
    Graph,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableEntry {
    pub name: String,
    kind: Kind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<u64>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<Schema>,
    /// A graph has settings too, but they are not used.
    pub settings: SparseSettings,
    /// The table's clock when it was saved.
    pub clock: u64,
    pub data: Share,
}

/// What one writer, or all of them together, wrote of a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Share {
    /// The slots that need nothing of the parent.
    pub whole: SlotSet,
    /// The slots that need none of the parent's counts towards admission.
    pub whole_waiting: SlotSet,
    pub(crate) files: Vec<FileEntry>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    #[serde(with = "hex")]
    pub(crate) id: u64,
    pub(crate) bytes: u64,
    pub(crate) rows: u64,
    pub(crate) blocks: u32,
    /// The checksum of the file's footer.
    #[serde(with = "hex")]
    pub(crate) checksum: u64,
    pub(crate) slots: SlotSet,
}

impl Share {
    pub fn merge(&mut self, other: Self) {
        self.whole = self.whole.union(&other.whole);
        self.whole_waiting = self.whole_waiting.union(&other.whole_waiting);
        self.files.extend(other.files);
    }
}

impl TableEntry {
    pub fn new(name: String, settings: SparseSettings, clock: u64, data: Share) -> Self {
        Self { name, kind: Kind::Sparse, shape: None, schema: None, settings, clock, data }
    }

    /// Makes the entry a dense table's, given a shape, or a graph's, given a schema.
    pub fn with_form(self, shape: Option<Vec<u64>>, schema: Option<Schema>) -> Self {
        match schema {
            Some(_) => Self { kind: Kind::Graph, schema, settings: SparseSettings::new(1), ..self },
            None => Self {
                kind: if shape.is_some() { Kind::Dense } else { Kind::Sparse },
                shape,
                ..self
            },
        }
    }

    pub(crate) fn blocks(&self) -> std::result::Result<Option<Blocks>, String> {
        self.shape.as_ref().map(|shape| Blocks::new(&self.name, shape, &self.settings)).transpose()
    }

    pub(crate) fn needs_parent(&self) -> bool {
        self.data.whole != SlotSet::all()
    }
}

impl Manifest {
    pub fn read(storage: &Storage, number: u64) -> Result<Self> {
        let name = names::manifest(number);
        let size = storage.size(&name)?;
        if size > MOST_BYTES {
            return Err(storage.corrupt(&name, "it is too large for a manifest"));
        }
        let mut bytes = vec![0; size as usize];
        storage.meter().expect(size);
        storage.read(&name, 0, &mut bytes)?;
        Self::parse(&bytes, number).map_err(|why| storage.corrupt(&name, why))
    }

    pub fn read_parent(&self, storage: &Storage) -> Result<Option<Self>> {
        let Some(stamp) = self.parent else { return Ok(None) };
        let parent = Self::read(storage, stamp.number)?;
        if parent.stamp != stamp {
            let why = format!("it is not the one that checkpoint {} builds on", self.stamp.number);
            return Err(storage.corrupt(&names::manifest(stamp.number), why));
        }
        Ok(Some(parent))
    }

    fn parse(bytes: &[u8], number: u64) -> std::result::Result<Self, String> {
        let damaged = |error: serde_json::Error| format!("it is damaged ({error})");
        match serde_json::from_slice::<Version>(bytes).map_err(damaged)?.format {
            0 => return Err("it is damaged (there is no format 0)".into()),
            format if format > FORMAT.into() => {
                return Err(format!(
                    "it has format version {format}, and this Shardwell reads up to {FORMAT}; upgrade it"
                ));
            }
            _ => {}
        }
        let envelope: Envelope<'_> = serde_json::from_slice(bytes).map_err(damaged)?;
        if xxh3_64(envelope.checkpoint.get().as_bytes()) != envelope.checksum {
            return Err("it is damaged (its checksum does not match)".into());
        }
        let manifest: Self = serde_json::from_str(envelope.checkpoint.get()).map_err(damaged)?;
        manifest.check(number).map(|()| manifest)
    }

    fn check(&self, number: u64) -> std::result::Result<(), String> {
        if self.stamp.number != number {
            return Err(format!("it was renamed: it describes checkpoint {}", self.stamp.number));
        }
        for table in &self.tables {
            settings::check_name(&table.name).and_then(|()| settings::check(&table.settings))?;
            table.schema.as_ref().map(|schema| Schema::default().extended(schema)).transpose()?;
            if (table.blocks()?.is_some(), table.schema.is_some())
                != (table.kind == Kind::Dense, table.kind == Kind::Graph)
            {
                return Err("it contradicts itself".into());
            }
        }
        let mut seen = HashSet::new();
        if let Some((name, _)) = self.files().find(|(name, _)| !seen.insert(name.clone())) {
            return Err(format!("it lists the file {name} twice"));
        }
        let sound = self.tables.is_sorted_by(|left, right| left.name < right.name)
            && self.tables.len() <= MAX_TABLES
            && self.extra_bytes() <= MAX_EXTRA_BYTES as u64
            && match self.parent {
                Some(parent) => parent.number < number,
                None => !self.tables.iter().any(TableEntry::needs_parent),
            };
        if sound { Ok(()) } else { Err("it contradicts itself".into()) }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let checkpoint = &*serde_json::value::to_raw_value(self).expect("plain data");
        let checksum = xxh3_64(checkpoint.get().as_bytes());
        // Format 2 adds only `init_key`, so an older Shardwell can read what has none.
        let has_key = self.tables.iter().any(|table| table.settings.init_key.is_some());
        let format = if has_key { FORMAT } else { 1 };
        serde_json::to_vec(&Envelope { format, checksum, checkpoint }).expect("plain data")
    }

    pub fn table(&self, name: &str) -> Option<&TableEntry> {
        self.tables
            .binary_search_by(|it| it.name.as_str().cmp(name))
            .ok()
            .map(|at| &self.tables[at])
    }

    pub fn read_extra(&self, storage: &Storage) -> Result<Vec<u8>> {
        let Some(extra) = self.extra else { return Ok(Vec::new()) };
        let path = self.stamp.path(names::EXTRA);
        storage.check_size(&path, extra.bytes)?;
        let mut bytes = vec![0; extra.bytes as usize];
        storage.meter().expect(extra.bytes);
        storage.read(&path, 0, &mut bytes)?;
        if xxh3_64(&bytes) != extra.checksum {
            return Err(storage.corrupt(&path, "it is damaged (its checksum does not match)"));
        }
        Ok(bytes)
    }

    fn extra_bytes(&self) -> u64 {
        self.extra.map_or(0, |extra| extra.bytes)
    }

    /// The name and size of everything in its folder.
    fn files(&self) -> impl Iterator<Item = (String, u64)> {
        let files = self.tables.iter().flat_map(|table| &table.data.files);
        let extra = self.extra.map(|extra| (names::EXTRA.into(), extra.bytes));
        files.map(|file| (names::data_file(file.id), file.bytes)).chain(extra)
    }

    /// Checks, in one listing, that its files are there at their sizes.
    pub(crate) fn check_files(&self, storage: &Storage) -> Result<()> {
        let listed = storage.list(&self.stamp.folder())?.unwrap_or_default().files;
        let listed: HashSet<_> = listed.into_iter().collect();
        let mut doubtful = self.files().filter(|file| !listed.contains(file));
        doubtful.try_for_each(|(name, bytes)| storage.check_size(&self.stamp.path(&name), bytes))
    }

    pub fn summary(&self) -> Checkpoint {
        let files = self
            .tables
            .iter()
            .filter(|table| table.kind == Kind::Sparse)
            .flat_map(|table| &table.data.files);
        Checkpoint {
            number: self.stamp.number,
            exact: self.exact,
            steps: self.steps.clone(),
            rows: files.map(|file| file.rows).fold(0, u64::saturating_add),
            bytes: self.files().map(|(_, bytes)| bytes).fold(0, u64::saturating_add),
            extra_bytes: self.extra_bytes(),
            tables: self.tables.iter().map(|table| table.name.clone()).collect(),
            parent: self.parent.map(|parent| parent.number),
        }
    }
}
