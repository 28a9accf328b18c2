//! One slot's lists: each node's items lie together, somewhere in one array.
//!
//! A list that outgrows its place moves to the end, and the array is packed once a third of it
//! is gaps. A slot is small, so that is never a long wait, and reads need no overlay.

use std::ops::Range;

use super::spans::{Span, Spans};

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

    pub(super) fn bytes(&self) -> usize {
        self.spans.bytes() + self.items.capacity() * size_of::<T>() + self.weights.capacity() * 4
    }

    /// Spares a first load the copying and the slack of growth.
    pub(super) fn expect(&mut self, lists: usize, items: usize) {
        if self.items.is_empty() {
            self.spans.fit(lists);
            self.items.reserve_exact(items);
        }
    }

    /// Gives a list this length, with its first items as they were, and says where it is now.
    pub(super) fn resize(&mut self, id: i64, len: usize, weighted: bool) -> Range<usize> {
        let span = self.spans.entry(id);
        let (old, weighted) = (span.range(), weighted || !self.weights.is_empty());
        self.count = self.count + len - old.len();
        if len > span.room as usize {
            // A list that has grown once is likely to again.
            let room = if old.is_empty() { len } else { len + len / 4 };
            (span.start, span.room) =
                (self.items.len(), room.try_into().expect("a node has under 2³² items"));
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
            self.items.copy_within(old.clone(), span.start);
            if weighted {
                self.weights.copy_within(old, span.start);
            }
        }
        span.len = len as u32;
        span.range()
    }

    pub(super) fn remove(&mut self, id: i64) -> bool {
        self.spans.remove(id).map(|span| self.count -= span.len as usize).is_some()
    }

    /// To follow any changes.
    pub(super) fn tidy(&mut self) {
        if self.items.len() <= self.count + self.count / 2 {
            return;
        }
        let mut items = Vec::with_capacity(self.count);
        let mut weights = Vec::with_capacity(self.count.min(self.weights.len()));
        for span in self.spans.iter_mut() {
            let (old, start) = (span.range(), items.len());
            items.extend_from_slice(&self.items[old.clone()]);
            weights.extend_from_slice(self.weights.get(old).unwrap_or_default());
            (span.start, span.room) = (start, span.len);
        }
        (self.items, self.weights) = (items, weights);
        self.spans.fit(0);
    }
}
