//! The file whose existence makes a checkpoint, and which says what it is made of.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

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
pub(crate) const FORMAT: u32 = 4;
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
    /// The tables of earlier checkpoints that are known to have been dropped, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<OriginId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OriginId(#[serde(with = "hex")] pub u64);

/// Tells a table from others that have had its name. A restore hands it on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub id: OriginId,
    /// When the table was made, in microseconds since 1970, or 0 if that is not known.
    pub created: u64,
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
    /// Formats 1 and 2 have none.
    origin: Option<Origin>,
    pub data: Share,
}

/// What one writer, or all of them together, wrote of a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Share {
    /// The slots that need nothing of the parent.
    pub whole: SlotSet,
    /// The slots that need none of the parent's counts towards admission.
    pub whole_waiting: SlotSet,
    /// The table's rows, or the graph's nodes and edges, including those that the parent holds.
    #[serde(default)]
    pub count: u64,
    #[serde(rename = "files")]
    pub(crate) segments: Vec<Segment>,
}

/// A stretch of a data file that holds blocks of one table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Segment {
    #[serde(rename = "id", with = "hex")]
    pub(crate) file: u64,
    /// In formats 1 and 2, a file has only one segment.
    #[serde(default)]
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
    pub(crate) rows: u64,
    pub(crate) blocks: u32,
    /// The checksum of its footer.
    #[serde(with = "hex")]
    pub(crate) checksum: u64,
    pub(crate) slots: SlotSet,
}

impl Segment {
    pub(crate) fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes)
    }
}

impl Share {
    pub fn merge(&mut self, other: Self) {
        self.whole = self.whole.union(&other.whole);
        self.whole_waiting = self.whole_waiting.union(&other.whole_waiting);
        self.count = self.count.saturating_add(other.count);
        self.segments.extend(other.segments);
    }
}

impl TableEntry {
    pub fn new(
        name: String,
        origin: Origin,
        settings: SparseSettings,
        clock: u64,
        data: Share,
    ) -> Self {
        let origin = Some(origin);
        Self { name, kind: Kind::Sparse, shape: None, schema: None, settings, clock, origin, data }
    }

    /// In the formats without origins, all tables of one name count as one.
    pub fn origin(&self) -> Origin {
        self.origin.unwrap_or(Origin { id: OriginId(xxh3_64(self.name.as_bytes())), created: 0 })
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
        for (file, segments) in self.segments_by_file() {
            let mut end = 0;
            for segment in segments {
                if segment.offset != end || segment.bytes == 0 {
                    let name = names::data_file(file);
                    return Err(format!("it lists a part of the file {name} twice, or not at all"));
                }
                end = segment.end();
            }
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
        // Later formats add only to tables, so an older Shardwell can read what has none.
        let format = if self.tables.is_empty() { 1 } else { FORMAT };
        serde_json::to_vec(&Envelope { format, checksum, checkpoint }).expect("plain data")
    }

    pub fn table(&self, name: &str) -> Option<&TableEntry> {
        self.tables
            .binary_search_by(|it| it.name.as_str().cmp(name))
            .ok()
            .map(|at| &self.tables[at])
    }

    /// Adds to the tables that are known to be dropped, and takes out those that are back.
    pub fn note_drops(&mut self, dropped: impl Iterator<Item = OriginId>, live: HashSet<OriginId>) {
        let mut seen = live;
        self.dropped.extend(dropped);
        self.dropped.retain(|&id| seen.insert(id));
        self.dropped.drain(..self.dropped.len().saturating_sub(MAX_TABLES));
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

    /// Each data file's segments, in ascending order of offset.
    pub(crate) fn segments_by_file(&self) -> BTreeMap<u64, Vec<&Segment>> {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for segment in self.tables.iter().flat_map(|table| &table.data.segments) {
            files.entry(segment.file).or_default().push(segment);
        }
        files.values_mut().for_each(|segments| segments.sort_by_key(|segment| segment.offset));
        files
    }

    /// The name and size of everything in its folder.
    fn files(&self) -> impl Iterator<Item = (String, u64)> {
        let files = self.segments_by_file().into_iter().map(|(file, segments)| {
            (names::data_file(file), segments.last().map_or(0, |last| last.end()))
        });
        files.chain(self.extra.map(|extra| (names::EXTRA.into(), extra.bytes)))
    }

    /// Checks, in one listing, that its files are there at their sizes. Returns a fingerprint, which
    /// changes when any of them is written to.
    pub(crate) fn check_files(&self, storage: &Storage) -> Result<u64> {
        let listed = storage.list(&self.stamp.folder())?.unwrap_or_default().files;
        let listed: BTreeMap<_, _> = listed.iter().map(|file| (&file.name, file)).collect();
        let mut fingerprint = DefaultHasher::new();
        for (name, bytes) in self.files() {
            let file = listed.get(&name);
            if file.is_none_or(|file| file.bytes != bytes) {
                storage.check_size(&self.stamp.path(&name), bytes)?;
            }
            file.hash(&mut fingerprint);
        }
        Ok(fingerprint.finish())
    }

    pub fn summary(&self) -> Checkpoint {
        let sparse = self.tables.iter().filter(|table| table.kind == Kind::Sparse);
        let segments = sparse.flat_map(|table| &table.data.segments);
        Checkpoint {
            number: self.stamp.number,
            exact: self.exact,
            steps: self.steps.clone(),
            rows: segments.map(|segment| segment.rows).fold(0, u64::saturating_add),
            bytes: self.files().map(|(_, bytes)| bytes).fold(0, u64::saturating_add),
            extra_bytes: self.extra_bytes(),
            tables: self.tables.iter().map(|table| table.name.clone()).collect(),
            parent: self.parent.map(|parent| parent.number),
        }
    }
}
