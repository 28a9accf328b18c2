//! Turns a sparse table that PaddlePaddle saved into a checkpoint that can go on training.

mod parts;
mod row;
mod spill;

use std::collections::HashMap;
use std::path::Path;

use shardwell_model::{Error, SLOTS, SlotSet, random_u64, wall_micros};
use shardwell_store::{RecordBuffer, Records, Table};
use shardwell_wire::table::settings;

use self::parts::Parts;
pub use self::row::{Layout, Rule};
use self::spill::Spill;
use crate::{
    Draft, FileWriter, Location, Manifest, Origin, OriginId, Result, Share, Storage, TableEntry,
};

/// Adds a checkpoint with the table, and with all else that the latest one holds, so that several
/// tables can be imported one after another.
pub fn import(folder: &Path, layout: &Layout, name: &str, storage: &Storage) -> Result<Manifest> {
    settings::check_name(name).map_err(Error::invalid)?;
    let table = Table::new(name, &layout.settings()).map_err(Error::invalid)?;
    let parts = Parts::find(folder)?;
    let draft = Draft::begin(storage, |_| true)?;
    let work = || {
        if draft.parent.is_none() && draft.stamp.number > 1 {
            let why = format!(
                "the latest checkpoint in {} cannot be built on; import to another place",
                storage.location()
            );
            return Err(Error::invalid(why));
        }
        let share = convert(&parts, layout, &table, storage, &draft)?;
        let origin = Origin { id: OriginId(random_u64()), created: wall_micros() };
        let mut tables = vec![TableEntry::new(name.into(), origin, table.settings, 0, share)];
        let others = draft.parent.iter().flat_map(|it| &it.tables).filter(|it| it.name != name);
        tables.extend(others.map(|it| {
            let unchanged = Share { count: it.data.count, ..Share::default() };
            TableEntry::new(it.name.clone(), it.origin(), it.settings, it.clock, unchanged)
                .with_form(it.shape.clone(), it.schema.clone())
        }));
        let extra = draft.parent.as_ref().map(|it| it.read_extra(storage)).transpose()?;
        let exact = draft.parent.as_ref().is_none_or(|it| it.exact);
        let mut manifest = draft.complete(tables, &extra.unwrap_or_default(), exact)?;
        manifest.steps = draft.parent.as_ref().map_or(Vec::new(), |it| it.steps.clone());
        draft.commit(&manifest).map(|()| manifest)
    };
    work().inspect_err(|error| draft.abandon(error))
}

fn convert(
    parts: &Parts,
    layout: &Layout,
    table: &Table,
    storage: &Storage,
    draft: &Draft,
) -> Result<Share> {
    // The destination has room for the rows, where the system's folder may be in memory.
    let scratch = match storage.location() {
        Location::Folder(path) => path.join(draft.stamp.folder()),
        Location::Bucket { .. } => std::env::temp_dir(),
    };
    let mut spill = Spill::new(&scratch, table.width())?;
    let mut words = vec![0.0; table.width()];
    let mut numbers = Vec::new();
    parts.each_line(storage.meter(), |origin, line| {
        let row = layout.parse(line, &mut numbers, &mut words);
        let (id, tally) = row.map_err(|why| Error::corrupt(parts.describe(origin), why))?;
        spill.add(id, origin, tally, &words)
    })?;

    if spill.bytes() == 0 {
        return Err(Error::invalid("every part file is empty, so there is nothing to import"));
    }
    storage.meter().expect(spill.bytes());
    let mut files = FileWriter::new(storage, draft.stamp);
    let mut writer = files.table();
    let mut origins = HashMap::new();
    let mut buffer = RecordBuffer::default();
    for slot in 0..SLOTS {
        origins.clear();
        while spill.take(slot, &mut buffer)? {
            for (&id, &origin) in buffer.ids.iter().zip(&buffer.micros) {
                if let Some(other) = origins.insert(id, origin) {
                    let why = format!("id {} is also at {}", id as u64, parts.describe(other));
                    return Err(Error::corrupt(parts.describe(origin), why));
                }
            }
            writer.share.count += buffer.ids.len() as u64;
            writer.rows(slot, Records { micros: &[], ..buffer.records() })?;
        }
    }
    writer.share.whole = SlotSet::all();
    writer.share.whole_waiting = SlotSet::all();
    let share = writer.finish()?;
    files.finish().map(|()| share)
}
