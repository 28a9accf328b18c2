//! Reads data files. Neighbouring small segments are fetched together, as a span, so that the number
//! of requests grows with bytes and not with tables.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::{Location, Manifest, Result, Stamp, Storage, names};

/// A larger segment is read in pieces, of which each server needs only some.
const SMALL_SEGMENT_BYTES: u64 = 1 << 20;
/// The size of a span, and that of the cache, which makes spans smaller if the files are very many.
const FOLDER_LIMITS: (u64, u64) = (256 << 10, 2 << 20);
const BUCKET_LIMITS: (u64, u64) = (2 << 20, 32 << 20);
/// The cache has room for this many of each file, since readers go through the tables in order.
const SPANS_FOR_EACH_FILE: u64 = 4;

pub(crate) struct Files {
    pub(super) storage: Storage,
    files: HashMap<(Stamp, u64), Arc<DataFile>>,
    /// The least recently used comes first.
    cache: Mutex<VecDeque<Arc<Span>>>,
    cache_bytes: u64,
}

pub(super) struct DataFile {
    pub(super) path: String,
    bytes: u64,
    /// Ascending.
    spans: Vec<Range<u64>>,
    size_check: OnceLock<Result<()>>,
}

struct Span {
    file: Arc<DataFile>,
    range: Range<u64>,
    bytes: OnceLock<Result<Vec<u8>>>,
}

impl Files {
    pub(crate) fn new(storage: &Storage, manifests: &[Manifest]) -> Self {
        let layouts: Vec<_> = manifests.iter().map(Manifest::segments_by_file).collect();
        let shared = layouts.iter().flat_map(|files| files.values()).filter(|file| file.len() > 1);
        let in_use = SPANS_FOR_EACH_FILE * shared.count().max(1) as u64;
        let (most_span_bytes, most_cache_bytes) = match storage.location() {
            Location::Folder(_) => FOLDER_LIMITS,
            Location::Bucket { .. } => BUCKET_LIMITS,
        };
        let span_bytes = (most_cache_bytes / in_use).min(most_span_bytes);
        let mut files = HashMap::new();
        for (manifest, layout) in manifests.iter().zip(layouts) {
            for (id, segments) in layout {
                let mut spans: Vec<Range<u64>> = Vec::new();
                let most_bytes = span_bytes.min(SMALL_SEGMENT_BYTES);
                for segment in segments.iter().filter(|segment| segment.bytes <= most_bytes) {
                    match spans.last_mut() {
                        Some(span)
                            if span.end == segment.offset
                                && segment.end() - span.start <= span_bytes =>
                        {
                            span.end = segment.end();
                        }
                        _ => spans.push(segment.offset..segment.end()),
                    }
                }
                let path = manifest.stamp.path(&names::data_file(id));
                let bytes = segments.last().map_or(0, |last| last.end());
                let file = DataFile { path, bytes, spans, size_check: OnceLock::new() };
                files.insert((manifest.stamp, id), Arc::new(file));
            }
        }
        Self {
            storage: storage.clone(),
            files,
            cache: Mutex::default(),
            cache_bytes: in_use * span_bytes,
        }
    }

    /// A file that one of the manifests names. Its size is checked once.
    pub(super) fn open(&self, stamp: Stamp, id: u64) -> Result<Arc<DataFile>> {
        let file = &self.files[&(stamp, id)];
        file.size_check.get_or_init(|| self.storage.check_size(&file.path, file.bytes)).clone()?;
        Ok(file.clone())
    }

    pub(super) fn read(&self, file: &Arc<DataFile>, offset: u64, out: &mut [u8]) -> Result<()> {
        let next = file.spans.get(file.spans.partition_point(|span| span.end <= offset));
        let covers =
            |span: &&Range<u64>| span.start <= offset && out.len() as u64 <= span.end - offset;
        let Some(range) = next.filter(covers) else {
            return self.storage.read(&file.path, offset, out);
        };
        let span = self.span(file, range);
        let fetched = span.bytes.get_or_init(|| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            self.storage.read(&file.path, range.start, &mut bytes).map(|()| bytes)
        });
        let bytes = fetched.as_ref().map_err(Clone::clone)?;
        out.copy_from_slice(&bytes[(offset - range.start) as usize..][..out.len()]);
        self.storage.meter().advance(0)
    }

    /// Finds a span in the cache, or makes room for it there.
    fn span(&self, file: &Arc<DataFile>, range: &Range<u64>) -> Arc<Span> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let is_wanted = |span: &Arc<Span>| Arc::ptr_eq(&span.file, file) && span.range == *range;
        if let Some(span) = cache.iter().rposition(is_wanted).and_then(|at| cache.remove(at)) {
            cache.push_back(span.clone());
            return span;
        }
        let span = Span { file: file.clone(), range: range.clone(), bytes: OnceLock::new() };
        let span = Arc::new(span);
        cache.push_back(span.clone());
        let size = |span: &Arc<Span>| span.range.end - span.range.start;
        let mut held: u64 = cache.iter().map(size).sum();
        while held > self.cache_bytes {
            held -= cache.pop_front().as_ref().map_or(0, size);
        }
        span
    }
}
