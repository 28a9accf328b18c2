//! What servers and commands do with a checkpoint.

use std::path::Path;
use std::sync::Arc;

use shardwell_checkpoint::{Access, Chain, Result, Sink, Storage};
use shardwell_memory::Budget;
use shardwell_model::{Error, SlotSet};
use shardwell_store::{Graph, RecordBuffer, Records, Rows, SlotEdit, Table};
use shardwell_wire::messages::Edit;
use xxhash_rust::xxh3::xxh3_64;

pub fn open(folder: &Path) -> Storage {
    Storage::open(folder.to_str().unwrap(), &Access::Anywhere, Arc::default()).unwrap()
}

pub fn manifest_name(number: usize) -> String {
    format!("checkpoint-{number:08}.json")
}

/// A manifest around a `checkpoint` object, with the right checksum.
pub fn envelope(checkpoint: &[u8]) -> Vec<u8> {
    let checksum = xxh3_64(checkpoint.trim_ascii());
    let head = format!(r#"{{"format":1,"checksum":"{checksum:016x}","checkpoint":"#);
    [head.as_bytes(), checkpoint, b"}"].concat()
}

struct RowSink(Table, Rows, u64);

impl Sink for RowSink {
    fn rows(&mut self, records: Records<'_>) -> Result<()> {
        self.1.import(records, self.2).map_err(|_| Error::cancelled())
    }

    fn waiting(&mut self, counts: &[(i64, u32)]) -> Result<()> {
        self.1.import_waiting(&self.0, counts).map_err(|_| Error::cancelled())
    }
}

struct GraphSink(Graph, Vec<usize>);

impl Sink for GraphSink {
    fn rows(&mut self, _: Records<'_>) -> Result<()> {
        Err(Error::cancelled())
    }

    fn edit(&mut self, slot: usize, edit: &Edit, payload: &[u8]) -> Result<()> {
        let key = edit.list.as_ref().unwrap();
        let records = edit.records(payload).unwrap();
        self.0.apply(key, slot, SlotEdit::new(key.kind(), edit.action(), &[records]));
        self.1.push(slot);
        Ok(())
    }
}

/// Fills a store as a server does, and takes out of it what the next save would.
pub fn restore(chain: &Chain, name: &str, slots: &SlotSet) -> Result<()> {
    let entry = chain.entry(name)?;
    let budget = Budget::new(64 << 20);
    chain.bytes(name, slots)?;
    if entry.schema.is_some() {
        let mut sink = GraphSink(Graph::new(&budget), Vec::new());
        chain.read(name, slots, &mut sink)?;
        sink.1.dedup();
        for (edit, payload) in sink.1.iter().flat_map(|&slot| sink.0.export(slot).finish()) {
            edit.bounds(crate::Aligned::new(&payload).bytes()).unwrap();
        }
        return Ok(());
    }
    let table = Table::new(name, &entry.settings).unwrap();
    let mut sink = RowSink(table, Rows::new(&table, 1, &budget), entry.clock);
    chain.read(name, slots, &mut sink)?;
    sink.1.end_import(Some(chain.head().stamp.id));
    let (ids, _) = sink.1.scan(0, 1 << 16);
    let mut saved = RecordBuffer::default();
    sink.1.export(&table, &ids, &mut saved);
    assert_eq!(saved.ids.len(), sink.1.count());
    Ok(())
}
