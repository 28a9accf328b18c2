//! A byte says whether to mend the checksums, and an export follows. If it opens, it must read
//! without a panic, and a row that is found must be one of the file's.
#![no_main]

use bytemuck::cast_slice;
use shardwell_export::{Export, PAGE_BYTES, checksum};
use shardwell_fuzz::{scratch, write};
use shardwell_model::Error;
use shardwell_wire::messages::Missing;

fn mend(file: &mut [u8]) {
    let pages = file.len().div_ceil(PAGE_BYTES + 4);
    let (data, checksums) = file.split_at_mut(file.len().saturating_sub(4 * pages));
    for (page, (bytes, out)) in data.chunks(PAGE_BYTES).zip(checksums.chunks_mut(4)).enumerate() {
        out.copy_from_slice(&checksum(page, bytes));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&mends, file)) = input.split_first() else { return };
    let mut file = file.to_vec();
    if mends & 1 == 1 {
        mend(&mut file);
    }
    let path = scratch("export").join("t.safetensors");
    write(&path, file);
    let Ok(export) = Export::open(&path) else { return };
    let _ = export.verify(|| Ok::<_, Error>(()));

    let dim = export.dim();
    let mut ids = vec![0; export.rows()];
    let mut weights = vec![0.0; ids.len() * dim];
    let is_read = export.read(0, &mut ids, &mut weights).is_ok();
    let mut row = vec![0.0; dim];
    for id in ids.iter().copied().chain([0, -1, i64::MIN]) {
        let _ = export.pull(&[id], Missing::Init, &mut row);
        if export.pull(&[id], Missing::Error, &mut row).is_ok() && is_read {
            // A NaN's bits may depend on how many rows are decoded together.
            let is_same = |other: &[f32]| {
                cast_slice::<_, u32>(other) == cast_slice::<_, u32>(&row)
                    || row.iter().any(|weight| weight.is_nan())
            };
            assert!(ids.iter().zip(weights.chunks(dim)).any(|(&it, row)| it == id && is_same(row)));
        }
    }
});
