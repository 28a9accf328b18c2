//! Files of edges, nodes and Paddle's rows.

use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use flate2::Compression;
use flate2::write::GzEncoder;
use shardwell_ingest::{Format, Source};
use shardwell_model::Error;

/// What the reader takes at once.
const BLOCK_BYTES: usize = 2 << 20;

static IS_PARQUET: AtomicBool = AtomicBool::new(false);

/// Makes the checksum that the fuzzer cannot.
pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The Parquet library panics on some damaged files. That is a finding only if the reader lets it
/// through.
fn excuse_parquet() {
    let abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let ours = panic.location().is_some_and(|it| it.file().contains("crates/ingest"));
        if ours || !IS_PARQUET.load(Relaxed) {
            abort(panic);
        }
    }));
}

/// Reads `bytes` as a file: as they are, through gzip, or with a block ending among them.
pub fn read<F: Format>(format: &F, wrapping: u8, bytes: &[u8], mut check: impl FnMut(F::Batch)) {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        excuse_parquet();
        crate::scratch("files").join("file")
    });
    let file = match wrapping {
        b'z' => gzip(bytes),
        b'b' => [b"#", &vec![b' '; BLOCK_BYTES - 2 - bytes.len() / 2][..], b"\n", bytes].concat(),
        _ => bytes.into(),
    };
    IS_PARQUET.store(file.starts_with(b"PAR1"), Relaxed);
    std::fs::write(&*PATH, file).unwrap();
    let mut batches = Vec::new();
    // A few bytes of Parquet can rightly hold billions of rows.
    let take = |batch, _, _| {
        batches.extend(batch);
        if batches.len() < 2 || wrapping == b'b' { Ok(()) } else { Err(Error::cancelled()) }
    };
    let _ = shardwell_ingest::read(
        Source::Files(std::slice::from_ref(&*PATH)),
        format,
        |batch| batch,
        take,
    );
    IS_PARQUET.store(false, Relaxed);
    batches.into_iter().for_each(&mut check);
}
