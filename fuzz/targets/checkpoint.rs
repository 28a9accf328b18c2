//! The data files of a checkpoint and its parent, under sound manifests and checksums.
//!
//! Two bytes for each give its table's form and dim. Pieces follow: a tag, a 16-bit length, and
//! bytes. The tag has a block's kind in bits 0 and 1, and its checkpoint in bit 2. With bit 7 the
//! piece is no block, and is XORed over the end of the file instead, where the footer is.
#![no_main]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bytemuck::pod_read_unaligned;
use prost::Message;
use serde_json::json;
use shardwell_checkpoint::{Chain, Manifest, RowFormat, Stamp, export, record_bytes, verify};
use shardwell_fuzz::checkpoints::{envelope, manifest_name, open, restore};
use shardwell_fuzz::{scratch, write};
use shardwell_model::{SlotSet, slot_of};
use shardwell_store::Table;
use shardwell_wire::messages::{EdgeSet, EdgeType, Edit, Feature, Schema};
use shardwell_wire::table::settings::{Adagrad, Adam, Dtype, SparseSettings};
use xxhash_rust::xxh3::xxh3_64;

const HEADER: &[u8] = b"SHWLROWS\x01\0\0\0\0\0\0\0";
const ENTRY_BYTES: usize = 24;

const TIMED: u8 = 1;
const SCORED: u8 = 2;
const NARROW: u8 = 4;
const ADAM: u8 = 8;
const GRAPH: u8 = 16;
const DENSE: u8 = 32;
const EXPORT: u8 = 0xc0;

fn table(form: u8, dim: u8) -> Table {
    let plain = SparseSettings::new(u32::from(dim % 8) + 1);
    let mut settings = match form & ADAM {
        0 => plain.with_optimizer(Adagrad::default()),
        _ => plain.with_optimizer(Adam::default()),
    };
    settings =
        settings.with_dtype(if form & NARROW == 0 { Dtype::Float32 } else { Dtype::Float16 });
    settings.ttl = (form & TIMED != 0).then_some(9.0);
    settings.track_scores = form & SCORED != 0;
    Table::new("t", &settings).unwrap()
}

/// That of the golden graph.
fn schema() -> Schema {
    let feature = |name: &str, dtype: &str| Feature {
        node_type: "user".into(),
        name: name.into(),
        dtype: dtype.into(),
        shape: Vec::new(),
        ragged: dtype == "str",
        edge_type: None,
    };
    Schema {
        in_edges: true,
        node_types: vec!["user".into(), "item".into()],
        edges: vec![EdgeSet {
            edge_type: Some(EdgeType::new("user", "buys", "item")),
            ..EdgeSet::default()
        }],
        features: vec![feature("name", "str"), feature("age", "int64")],
    }
}

/// That of the block's first id.
fn slot(kind: u8, block: &[u8]) -> usize {
    let mut rest = block;
    let edit = kind == 3 && Edit::decode_length_delimited(&mut rest).is_ok();
    let start = if edit { (block.len() - rest.len()).next_multiple_of(8) } else { 0 };
    block.get(start..start + 8).map_or(0, |id| slot_of(pod_read_unaligned(id)))
}

/// Gives the slots that it names.
fn save(folder: &Path, number: u64, [form, dim]: [u8; 2], pieces: &[(u8, &[u8])]) -> SlotSet {
    let table = table(form, dim);
    let each = |kind: u8| [record_bytes(&table), 12, 8, 1][usize::from(kind & 3)];
    let mut file = HEADER.to_vec();
    let mut footer = Vec::new();
    let mut slots = SlotSet::default();
    for &(tag, bytes) in pieces.iter().filter(|(tag, _)| tag & 0x80 == 0) {
        let kind = tag & 3;
        let count = bytes.len() / each(tag);
        let slot = slot(kind, bytes);
        footer.extend([file.len() as u64, 0].map(u64::to_le_bytes).as_flattened());
        footer.extend((count as u32).to_le_bytes());
        footer.extend([slot as u16, kind.into()].map(u16::to_le_bytes).as_flattened());
        file.extend(&bytes[..count * each(tag)]);
        file.resize(file.len().next_multiple_of(8), 0);
        slots.insert(slot);
    }
    let end = file.len();
    file.extend(footer);
    for (_, patch) in pieces.iter().filter(|(tag, _)| tag & 0x80 != 0) {
        file.iter_mut().rev().zip(patch.iter().rev()).for_each(|(byte, patch)| *byte ^= patch);
    }
    let (blocks, footer) = file.split_at_mut(end);
    for entry in footer.chunks_mut(ENTRY_BYTES) {
        let count = pod_read_unaligned::<u32>(&entry[16..20]) as usize;
        let rest = blocks.get(pod_read_unaligned::<usize>(&entry[..8])..);
        let block = rest.and_then(|it| it.get(..(count * each(entry[22])).next_multiple_of(8)));
        let checksum =
            xxh3_64(block.unwrap_or_default()) ^ pod_read_unaligned::<u64>(&entry[8..16]);
        entry[8..16].copy_from_slice(&checksum.to_le_bytes());
    }

    let stamp = |number| Stamp { number, id: 0 };
    let whole = if number == 1 { SlotSet::all() } else { SlotSet::range(0..4 * usize::from(dim)) };
    let graph = form & GRAPH != 0;
    let dense = form & (GRAPH | DENSE) == DENSE;
    let checkpoint = json!({
        "stamp": stamp(number), "parent": (number > 1).then(|| stamp(number - 1)),
        "created": 0, "exact": true,
        "tables": [{
            "name": "t", "settings": table.settings, "clock": 1000,
            "kind": if graph { "graph" } else if dense { "dense" } else { "sparse" },
            "shape": dense.then_some([3, 3]), "schema": graph.then(schema),
            "data": {"whole": whole, "whole_waiting": whole, "files": [{
                "id": "0000000000000000", "bytes": file.len(), "rows": 0, "slots": slots,
                "blocks": (file.len() - end) / ENTRY_BYTES,
                "checksum": format!("{:016x}", xxh3_64(&file[end..])),
            }]},
        }],
    });
    write(&folder.join(stamp(number).folder()).join("0000000000000000.rows"), file);
    let manifest = envelope(checkpoint.to_string().as_bytes());
    write(&folder.join(manifest_name(number as usize)), manifest);
    slots
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| scratch("checkpoints"));
    let Some((&[old_form, old_dim, form, dim], mut rest)) = input.split_first_chunk() else {
        return;
    };
    let mut pieces = [Vec::new(), Vec::new()];
    while let Some((&[tag, low, high], more)) = rest.split_first_chunk() {
        let bytes;
        (bytes, rest) = more.split_at(more.len().min(u16::from_le_bytes([low, high]).into()));
        pieces[usize::from(tag >> 2 & 1)].push((tag, bytes));
    }
    let old_slots = save(&FOLDER, 1, [old_form, old_dim], &pieces[0]);
    let slots = save(&FOLDER, 2, [form, dim], &pieces[1]).union(&old_slots);

    let storage = open(&FOLDER);
    let chain = Chain::open(&storage, Manifest::read(&storage, 2).unwrap()).unwrap();
    chain.manifests().iter().for_each(|manifest| drop(verify(&storage, manifest)));
    let _ = restore(&chain, "t", &slots);
    if form & EXPORT == EXPORT {
        let out = if old_form & EXPORT == 0 { "out.safetensors" } else { "out.parquet" };
        let _ =
            export(&storage, &chain, "t", &FOLDER.join(out), RowFormat::ALL[usize::from(form & 3)]);
    }
});
