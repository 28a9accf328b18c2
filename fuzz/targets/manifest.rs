//! Each line is the manifest of checkpoint 1, 2 or 3: whole, or only its `checkpoint` object, which
//! then gets its checksum. The golden checkpoints' data files are there for it to name.
#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use shardwell_checkpoint::{Chain, RowFormat, export, find, verify};
use shardwell_fuzz::checkpoints::{envelope, manifest_name, open, restore};
use shardwell_fuzz::{scratch, write};
use shardwell_model::SlotSet;

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let inside = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let golden = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/golden");
    let folder = scratch("checkpoints");
    for data in inside(golden.into()).flat_map(|it| inside(it.path())) {
        for file in inside(data.path()).filter(|it| it.path().is_file()) {
            let copy = folder.join(data.file_name()).join(file.file_name());
            write(&copy, fs::read(file.path()).unwrap());
        }
    }
    folder
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut lines = input.split(|&byte| byte == b'\n');
    for path in (1..=3).map(|number| FOLDER.join(manifest_name(number))) {
        match lines.next() {
            Some(line) if line.starts_with(br#"{"format""#) => fs::write(path, line).unwrap(),
            Some(line) => fs::write(path, envelope(line)).unwrap(),
            None => drop(fs::remove_file(path)),
        }
    }
    let storage = open(&FOLDER);
    let Ok(head) = find(&storage, None) else { return };
    let summary = head.summary();
    assert!(summary.bytes >= summary.extra_bytes);
    let _ = verify(&storage, &head);
    let Ok(chain) = Chain::open(&storage, head) else { return };
    for name in &summary.tables {
        let _ = restore(&chain, name, &SlotSet::all());
        let _ = export(&storage, &chain, name, &FOLDER.join("out.safetensors"), RowFormat::Float32);
    }
});
