//! A checkpoint with those that it builds on, read as one.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_store::{RecordBuffer, Records, Table};
use shardwell_wire::messages::Edit;

use crate::data::{Cursor, Files, Kind, OpenSegment};
use crate::manifest::Segment;
use crate::{Manifest, Result, Stamp, Storage, TableEntry, names};

/// The memory for file buffers in one call of [`Chain::read`], unless the files are very many.
const READ_AHEAD_BYTES: usize = 8 << 20;

/// Takes what a table holds. An id comes at most once with a row, and then never after as waiting.
pub trait Sink {
    /// The columns that the table did not keep when a row was saved are empty.
    fn rows(&mut self, records: Records<'_>) -> Result<()>;

    fn waiting(&mut self, _counts: &[(i64, u32)]) -> Result<()> {
        Ok(())
    }

    /// A part of a graph, or a change to it, which has been checked and is no broadcast.
    fn edit(&mut self, _slot: usize, _edit: &Edit, _payload: &[u8]) -> Result<()> {
        Ok(())
    }
}

impl<F: FnMut(Records<'_>) -> Result<()>> Sink for F {
    fn rows(&mut self, records: Records<'_>) -> Result<()> {
        self(records)
    }
}

type Opened = Arc<OnceLock<Result<Arc<OpenSegment>>>>;

pub struct Chain {
    storage: Storage,
    /// Newest first.
    manifests: Vec<Manifest>,
    files: Files,
    /// By checkpoint, file and offset.
    segments: Mutex<HashMap<(Stamp, u64, u64), Opened>>,
}

/// One checkpoint's part in a table.
struct Layer<'a> {
    stamp: Stamp,
    entry: &'a TableEntry,
    table: Table,
    /// The slots that need this checkpoint, and those that need its counts towards admission.
    slots: SlotSet,
    waiting_slots: SlotSet,
}

impl Layer<'_> {
    fn segments(&self) -> impl Iterator<Item = &Segment> {
        let segments = self.entry.data.segments.iter();
        segments.filter(|segment| !segment.slots.intersection(&self.slots).is_empty())
    }
}

impl Chain {
    pub fn open(storage: &Storage, head: Manifest) -> Result<Self> {
        let mut manifests = vec![head];
        // The loop ends, since a parent has a lower number.
        while let Some(parent) = manifests[manifests.len() - 1].read_parent(storage)? {
            manifests.push(parent);
        }
        let files = Files::new(storage, &manifests);
        Ok(Self { storage: storage.clone(), manifests, files, segments: Mutex::default() })
    }

    pub fn head(&self) -> &Manifest {
        &self.manifests[0]
    }

    pub fn manifests(&self) -> &[Manifest] {
        &self.manifests
    }

    pub fn entry(&self, name: &str) -> Result<&TableEntry> {
        self.head().table(name).ok_or_else(|| {
            let number = self.head().stamp.number;
            let place = self.storage.location();
            let names: Vec<_> = self.head().tables.iter().map(|it| &it.name).collect();
            let why =
                format!("checkpoint {number} in {place} has no table {name:?}, only {names:?}");
            Error::new(ErrorKind::NotFound, why)
        })
    }

    /// About how many bytes it takes to read these slots of a table.
    pub fn bytes(&self, name: &str, slots: &SlotSet) -> Result<u64> {
        let mut bytes = 0.0;
        for layer in self.layers(name, slots)? {
            for segment in layer.segments() {
                let wanted = segment.slots.intersection(&layer.slots).iter().count();
                bytes += segment.bytes as f64 * wanted as f64 / segment.slots.iter().count() as f64;
            }
        }
        Ok(bytes as u64)
    }

    /// Gives `sink` what these slots of a table hold, in ascending order of slot.
    pub fn read(&self, name: &str, slots: &SlotSet, sink: &mut impl Sink) -> Result<()> {
        let mut layers = self.layers(name, slots)?;
        // A graph's changes are made again in their order.
        if self.entry(name)?.schema.is_some() {
            layers.reverse();
        }
        let open = |layer: &Layer<'_>| {
            layer.segments().map(|segment| self.segment(layer, segment)).collect()
        };
        let segments: Vec<Vec<_>> = layers.iter().map(open).collect::<Result<_>>()?;
        let window = (READ_AHEAD_BYTES / segments.iter().flatten().count().max(1)).max(128 << 10);
        let mut cursors: Vec<Vec<Cursor<'_>>> = Vec::new();
        for (layer, segments) in layers.iter().zip(&segments) {
            // Within a checkpoint, a row overrules a count, and both overrule a removal.
            let kinds = [
                (Kind::Waiting, layer.waiting_slots),
                (Kind::Rows, layer.slots),
                (Kind::Removed, layer.slots),
                (Kind::Edit, layer.slots),
            ];
            let of_kind = |(kind, slots)| {
                segments.iter().map(move |segment| segment.cursor(kind, &slots, window))
            };
            cursors.push(kinds.into_iter().flat_map(of_kind).collect());
        }

        // Rows come newest first, so that each row is stored once and memory never exceeds the result's.
        let mut settled = HashSet::new();
        let mut named = Vec::new();
        let mut kept = RecordBuffer::default();
        for slot in slots.iter() {
            settled.clear();
            for (layer, cursors) in layers.iter().zip(&mut cursors) {
                for cursor in cursors {
                    let kind = cursor.kind;
                    while let Some(block) = cursor.next(&self.files, slot)? {
                        let ids = block.records.ids;
                        let fresh = (0..ids.len()).filter(|&at| !settled.contains(&ids[at]));
                        match kind {
                            Kind::Rows if settled.is_empty() => sink.rows(block.records)?,
                            Kind::Rows => {
                                kept.clear();
                                fresh.for_each(|at| kept.push(block.records, at));
                                sink.rows(kept.records())?;
                            }
                            Kind::Waiting => {
                                sink.waiting(
                                    &fresh
                                        .map(|at| (ids[at], block.counts[at]))
                                        .collect::<Vec<_>>(),
                                )?;
                            }
                            Kind::Removed => {}
                            Kind::Edit => block
                                .edit
                                .iter()
                                .try_for_each(|(edit, payload)| sink.edit(slot, edit, payload))?,
                        }
                        if !layer.entry.data.whole.contains(slot) {
                            named.extend_from_slice(ids);
                        }
                    }
                }
                settled.extend(named.drain(..));
            }
        }
        Ok(())
    }

    fn layers(&self, name: &str, slots: &SlotSet) -> Result<Vec<Layer<'_>>> {
        let newest = self.entry(name)?.settings;
        let mut layers = Vec::new();
        let mut waiting_slots = *slots;
        let mut slots = *slots;
        for manifest in &self.manifests {
            if slots.is_empty() {
                break;
            }
            let stamp = manifest.stamp;
            let fits = |it: &&TableEntry| {
                shardwell_wire::table::settings::check_change(&it.settings, &newest).is_ok()
            };
            let entry = manifest.table(name).filter(fits).ok_or_else(|| {
                let why = format!("it lacks the table {name:?} that a later checkpoint builds on");
                self.storage.corrupt(&names::manifest(stamp.number), why)
            })?;
            let table = Table::new(name, &entry.settings).map_err(Error::invalid)?;
            layers.push(Layer { stamp, entry, table, slots, waiting_slots });
            slots = slots.difference(&entry.data.whole);
            waiting_slots =
                waiting_slots.difference(&entry.data.whole_waiting).intersection(&slots);
        }
        Ok(layers)
    }

    /// Opens each segment once, however many threads read from it.
    fn segment(&self, layer: &Layer<'_>, entry: &Segment) -> Result<Arc<OpenSegment>> {
        let mut segments = self.segments.lock().unwrap_or_else(PoisonError::into_inner);
        let opened = segments.entry((layer.stamp, entry.file, entry.offset)).or_default().clone();
        drop(segments);
        let open = || OpenSegment::open(&self.files, layer.stamp, entry, layer.table).map(Arc::new);
        opened.get_or_init(open).clone()
    }
}

/// Checks every byte of one checkpoint's own files.
pub fn verify(storage: &Storage, manifest: &Manifest) -> Result<()> {
    manifest.read_extra(storage)?;
    let files = Files::new(storage, std::slice::from_ref(manifest));
    for entry in &manifest.tables {
        let table = Table::new(&entry.name, &entry.settings).map_err(Error::invalid)?;
        for segment in &entry.data.segments {
            let opened = OpenSegment::open(&files, manifest.stamp, segment, table)?;
            for kind in [Kind::Waiting, Kind::Rows, Kind::Removed, Kind::Edit] {
                let mut cursor = opened.cursor(kind, &segment.slots, READ_AHEAD_BYTES);
                for slot in segment.slots.iter() {
                    while cursor.next(&files, slot)?.is_some() {}
                }
            }
        }
    }
    Ok(())
}
