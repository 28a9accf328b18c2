//! One slot's lists: each node's items lie together, somewhere in one array.
//!
//! A list that outgrows its place moves to the end, and the array is packed once a third of it
//! is gaps. A slot is small, so that is never a long wait, and reads need no overlay.

use std::ops::Range;

use super::lists::{Part, heap_bytes};
use super::spans::{Span, Spans};
use crate::work;

/// A longer list keeps its room for growth when the array is packed. Otherwise its next item would
/// move it again, and leave a gap that is large enough to call for another packing.
const LONG_LIST_ITEMS: u32 = 256;

#[derive(Default)]
pub(super) struct Slab<T> {
    pub(super) spans: Spans,
    pub(super) items: Vec<T>,
    /// Beside the items, or empty while all are 1.
    pub(super) weights: Vec<f32>,
    /// The items in use.
    pub(super) count: usize,
}

impl<T: Copy + Default> Slab<T> {
    #[inline(always)]
    pub(super) fn find(&self, id: i64) -> Option<Range<usize>> {
        self.spans.find(id).map(Span::range)
    }

    pub(super) fn lists(&self) -> impl Iterator<Item = (i64, Range<usize>)> {
        self.spans.iter().map(|span| (span.id, span.range()))
    }

    /// Spares a first load the copying and the slack of growth.
    pub(super) fn expect(&mut self, lists: usize, items: usize) {
        if self.spans.len() == 0 {
            self.spans.fit(lists);
            self.items.reserve_exact(items);
        }
    }

    /// Sets a list's length, keeping its first items, and returns where it now is.
    pub(super) fn resize(&mut self, id: i64, len: usize, weighted: bool) -> Range<usize> {
        let span = self.spans.entry(id);
        let old = span.range();
        let weighted = weighted || !self.weights.is_empty();
        self.count = self.count + len - old.len();
        if len > span.room as usize {
            // A list that has grown once is likely to again.
            let room = if old.is_empty() { len } else { len + len / 4 };
            span.start = self.items.len();
            span.room = room.try_into().expect("a node has under 2³² items");
            if self.items.capacity() - self.items.len() < room {
                self.items.reserve_exact(room + self.items.len() / 8);
            }
            self.items.resize(span.start + room, T::default());
        }
        if weighted && self.weights.len() < self.items.len() {
            self.weights.reserve_exact(self.items.capacity() - self.weights.len());
            self.weights.resize(self.items.len(), 1.0);
        }
        if span.start != old.start && !old.is_empty() {
            work::count(old.len());
            self.items.copy_within(old.clone(), span.start);
            if weighted {
                self.weights.copy_within(old, span.start);
            }
        }
        span.len = len as u32;
        span.range()
    }

    pub(super) fn remove(&mut self, id: i64) {
        self.count -= self.spans.remove(id).map_or(0, |span| span.len as usize);
    }

    /// Packs the array if it has enough gaps to pay for that. Every change must end with this.
    pub(super) fn tidy(&mut self) {
        let gaps = self.items.len() - self.count;
        if self.spans.is_sparse() {
            self.spans.fit(self.spans.len() / 4);
        }
        // Packing visits empty lists too.
        if gaps > self.count.max(self.spans.len()) / 2 {
            self.pack(|span| match span.len {
                ..LONG_LIST_ITEMS => span.len,
                len => span.room.min(len.saturating_add(len / 4)),
            });
        }
    }

    /// Moves the lists together, each with the room that `room_of` gives it.
    fn pack(&mut self, room_of: impl Fn(&Span) -> u32) {
        let total = self.spans.iter().map(|span| room_of(span) as usize).sum();
        let is_weighted = !self.weights.is_empty();
        let mut items = Vec::with_capacity(total);
        let mut weights = Vec::with_capacity(if is_weighted { total } else { 0 });
        let mut count = 0;
        for span in self.spans.iter_mut() {
            let old = span.range();
            count += old.len();
            span.start = items.len();
            span.room = room_of(span);
            items.extend_from_slice(&self.items[old.clone()]);
            items.resize(span.start + span.room as usize, T::default());
            if is_weighted {
                weights.extend_from_slice(&self.weights[old]);
                weights.resize(items.len(), 1.0);
            }
        }
        assert_eq!(count, self.count, "the lists' lengths add up to the count");
        work::count(total + self.spans.len());
        self.items = items;
        self.weights = weights;
    }
}

impl<T: Copy + Default> Part for Slab<T> {
    fn bytes(&self) -> usize {
        self.spans.bytes()
            + heap_bytes::<T>(self.items.capacity())
            + heap_bytes::<f32>(self.weights.capacity())
    }

    fn shrink_to_fit(&mut self) {
        if self.items.capacity() > self.count {
            self.pack(|span| span.len);
        }
        self.spans.fit(0);
    }
}
