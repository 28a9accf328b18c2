//! Keeps each request's times while a profile is recorded. Otherwise it costs one flag's load.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_model::limits::MAX_SPANS;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Profile, Trace};
use shardwell_wire::observe::traffic::Span;

use crate::sync::lock;
use crate::transport::reply::{DONE, Outcome, copy};

/// When the work on a request's rows began and ended.
pub(crate) type Working = Option<[Instant; 2]>;

tokio::task_local! {
    static WORKING: Cell<Working>;
}

/// Answers a request, and finds out when it was worked on.
pub(crate) async fn watch<T>(answer: impl Future<Output = T>) -> (T, Working) {
    WORKING.scope(Cell::default(), async { (answer.await, WORKING.with(Cell::get)) }).await
}

/// Times `work` wherever it is called, if the current request is watched. `note` takes the result.
pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> (T, Working) {
    let is_watched = WORKING.try_with(|_| ()).is_ok();
    move || {
        let start = is_watched.then(Instant::now);
        let done = work();
        (done, start.map(|start| [start, Instant::now()]))
    }
}

pub(crate) fn note<T>((done, working): (T, Working)) -> T {
    if working.is_some() {
        WORKING.with(|it| it.set(working));
    }
    done
}

#[derive(Default)]
pub(crate) struct Profiler {
    is_on: AtomicBool,
    recording: Mutex<Option<Recording>>,
}

struct Recording {
    id: u64,
    /// One moment, by both clocks.
    start: (Instant, u64),
    spans: Vec<Span>,
}

impl Profiler {
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Recording>> {
        lock(&self.recording)
    }

    /// `marks` are where its laps begin and end.
    pub(crate) fn record(&self, span: Span, marks: [Instant; 7]) {
        let Some(Recording { start, spans, .. }) = &mut *self.lock() else { return };
        if spans.len() == MAX_SPANS {
            // Its caller may be gone, and nothing else would turn it off.
            return self.is_on.store(false, Relaxed);
        }
        let nanos = |from: Instant, to: Instant| (to - from).as_nanos() as u64;
        let laps = std::array::from_fn(|lap| nanos(marks[lap], marks[lap + 1]));
        spans.push(Span { start_nanos: start.1 + nanos(start.0, marks[0]), laps, ..span });
    }

    pub(crate) fn answer(&self, Profile { id, stop }: Profile) -> Outcome {
        let mut recording = self.lock();
        let own = recording.take_if(|it| it.id == id);
        if !stop {
            let start = (Instant::now(), shardwell_model::wall_micros() * 1000);
            *recording = own.or(Some(Recording { id, start, spans: Vec::new() }));
            self.is_on.store(true, Relaxed);
            return Ok((DONE, Buffer::default()));
        }
        let own = own.ok_or_else(|| Error::unavailable("another profile was started meanwhile"))?;
        self.is_on.store(false, Relaxed);
        drop(recording);
        Ok((
            Answer::Trace(Trace { is_full: own.spans.len() == MAX_SPANS }),
            copy(bytemuck::cast_slice(&own.spans))?,
        ))
    }
}
