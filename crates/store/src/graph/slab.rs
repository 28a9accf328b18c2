//! One slot's lists: each node's items lie together, somewhere in one array. Other columns, such as
//! weights, have an entry at each of the same positions.
//!
//! A list that outgrows its place moves to the end, and the array is packed once a third of it
//! is gaps. A slot is small, so that is never a long wait, and reads need no overlay.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::arena::{Arena, Block};
use super::lists::Part;
use super::spans::{Cells, Span, Spans};
use crate::work;

/// A longer list keeps its room for growth when the array is packed. Otherwise its next item would
/// move it again, and leave a gap that is large enough to call for another packing.
const LONG_LIST_ITEMS: u32 = 256;

/// Where lists are spaced out, each has room for one more item for this many that it has.
const ITEMS_PER_SPARE: usize = 16;

pub(super) const ITEMS: usize = 0;
/// Absent while all are 1.
pub(super) const WEIGHTS: usize = 1;
pub(super) const IDS: usize = 2;
pub(super) const TIMES: usize = 3;
pub(super) const EDGE_COLUMNS: usize = 4;

/// It has up to `N` columns, of which the first holds items of type `T`.
pub(super) struct Slab<T, const N: usize = 1> {
    spans: Spans,
    /// An absent column is empty. Growing, moving and packing treat all the others alike.
    columns: [Block; N],
    /// The positions that have been given to lists, gaps included.
    end: usize,
    /// The items in use.
    pub(super) count: usize,
    item: PhantomData<T>,
}

impl<T, const N: usize> Default for Slab<T, N> {
    fn default() -> Self {
        let columns = std::array::from_fn(|_| Block::default());
        Self { spans: Spans::default(), columns, end: 0, count: 0, item: PhantomData }
    }
}

/// A slab's items, to be read.
#[derive(Clone, Copy, Default)]
pub(super) struct View<'a, T> {
    pub(super) cells: Cells<'a>,
    pub(super) items: &'a [T],
}

impl<'a, T> View<'a, T> {
    #[inline(always)]
    pub(super) fn find(&self, id: i64) -> Option<Range<usize>> {
        self.cells.find(id).map(Span::range)
    }

    #[inline(always)]
    pub(super) fn items_of(&self, id: i64) -> Option<&'a [T]> {
        Some(&self.items[self.find(id)?])
    }

    pub(super) fn lists(&self) -> impl Iterator<Item = (i64, Range<usize>)> + use<'a, T> {
        self.cells.iter().map(|span| (span.id, span.range()))
    }
}

/// A slab's columns, to be written.
pub(super) struct Columns<'a, T, const N: usize> {
    bytes: [&'a mut [u8]; N],
    item: PhantomData<T>,
}

impl<T: Pod, const N: usize> Columns<'_, T, N> {
    /// The bytes of an entry in each column.
    const WIDTHS: [usize; EDGE_COLUMNS] =
        [size_of::<T>(), size_of::<f32>(), size_of::<i64>(), size_of::<i64>()];

    #[inline(always)]
    pub(super) fn items(&mut self) -> &mut [T] {
        self.get_mut(ITEMS)
    }

    #[inline(always)]
    pub(super) fn get<U: Pod>(&self, column: usize) -> &[U] {
        cast_slice(self.bytes[column])
    }

    #[inline(always)]
    pub(super) fn get_mut<U: Pod>(&mut self, column: usize) -> &mut [U] {
        cast_slice_mut(self.bytes[column])
    }

    /// Moves entries in every column.
    #[inline(always)]
    pub(super) fn copy_within(&mut self, from: Range<usize>, to: usize) {
        work::count(from.len());
        for (bytes, width) in self.bytes.iter_mut().zip(Self::WIDTHS) {
            if !bytes.is_empty() && !from.is_empty() {
                bytes.copy_within(from.start * width..from.end * width, to * width);
            }
        }
    }
}

impl<T: Pod, const N: usize> Slab<T, N> {
    #[inline(always)]
    pub(super) fn cells<'a>(&'a self, arena: &'a Arena) -> Cells<'a> {
        self.spans.cells(arena)
    }

    #[inline(always)]
    pub(super) fn view<'a>(&'a self, arena: &'a Arena) -> View<'a, T> {
        View { cells: self.cells(arena), items: &self.column(arena, ITEMS)[..self.end] }
    }

    /// It may be longer than the items, and is empty if it is absent.
    #[inline(always)]
    pub(super) fn column<'a, U: Pod>(&'a self, arena: &'a Arena, column: usize) -> &'a [U] {
        arena.get(&self.columns[column])
    }

    #[inline]
    pub(super) fn columns<'a>(&'a mut self, arena: &'a mut Arena) -> Columns<'a, T, N> {
        Columns { bytes: arena.get_all_mut(&mut self.columns), item: PhantomData }
    }

    pub(super) fn has_column(&self, arena: &Arena, column: usize) -> bool {
        column < N && !self.column::<u64>(arena, column).is_empty()
    }

    /// About the bytes of its items and of their index.
    pub(super) fn data_bytes(&self, arena: &Arena) -> usize {
        let widths = (0..N).filter(|&it| self.has_column(arena, it));
        let width: usize = widths.map(|column| Columns::<T, N>::WIDTHS[column]).sum();
        self.count * width + self.spans.len() * size_of::<Span>()
    }

    /// Makes room for additions. That spares a first load the copying and the slack of growth.
    pub(super) fn expect(&mut self, arena: &mut Arena, lists: usize, items: usize) {
        if self.spans.len() == 0 {
            self.spans.fit(arena, lists);
            if self.end + items > self.capacity(arena) {
                self.set_capacity(arena, self.end + items);
            }
        } else if self.end == self.count
            && self.has_column(arena, IDS)
            && !self.is_bulk(arena, items)
        {
            self.space_out(arena);
        }
    }

    /// Whether so many new edges with ids pay for packing all, which spares a load in parts the
    /// room that a stream needs.
    pub(super) fn is_bulk(&self, arena: &Arena, items: usize) -> bool {
        self.has_column(arena, IDS) && items * 2 * ITEMS_PER_SPARE >= self.count
    }

    /// Gives every item an entry in a new column. There must be room for some item.
    pub(super) fn add_column<U: Pod>(&mut self, arena: &mut Arena, column: usize, entry: U) {
        let bytes = self.capacity(arena) * size_of::<U>();
        arena.resize(&mut self.columns[column], bytes);
        arena.get_mut(&mut self.columns[column])[..self.end].fill(entry);
    }

    /// Sets a list's length to what `new_len` makes of it, and returns where the list now is. It
    /// keeps its first entries, and the caller writes any new ones.
    pub(super) fn resize(
        &mut self,
        arena: &mut Arena,
        id: i64,
        new_len: impl FnOnce(usize) -> usize,
    ) -> Range<usize> {
        let span = self.spans.entry(arena, id);
        let old = span.range();
        let len = new_len(old.len());
        self.count = self.count + len - old.len();
        span.len = len as u32;
        if len <= span.room as usize {
            return span.range();
        }
        // A list that has grown once is likely to again.
        let room = if old.is_empty() { len } else { len + len / 4 };
        let start = self.end;
        span.start = start;
        span.room = room.try_into().expect("a node has under 2³² items");
        self.end += room;
        if self.end > self.capacity(arena) {
            self.set_capacity(arena, self.end + start / 8);
        }
        if !old.is_empty() {
            self.columns(arena).copy_within(old, start);
        }
        start..start + len
    }

    pub(super) fn remove(&mut self, arena: &mut Arena, id: i64) {
        self.count -= self.spans.remove(arena, id).map_or(0, |span| span.len as usize);
    }

    /// Packs the array if it has enough gaps to pay for that. Every change must end with this.
    pub(super) fn tidy(&mut self, arena: &mut Arena) {
        let gaps = self.end - self.count;
        if self.spans.is_sparse(arena) {
            self.spans.fit(arena, self.spans.len() / 4);
        }
        if self.has_column(arena, IDS) {
            if gaps > 2 * self.count / ITEMS_PER_SPARE + self.spans.len() {
                self.space_out(arena);
            }
        } else if gaps > self.count.max(self.spans.len()) / 2 {
            // Packing visits empty lists too, so they count above.
            self.pack(arena, |span| match span.len {
                ..LONG_LIST_ITEMS => span.len,
                len => span.room.min(len.saturating_add(len / 4)),
            });
            self.set_capacity(arena, self.end);
        }
    }

    fn capacity(&self, arena: &Arena) -> usize {
        arena.get::<T>(&self.columns[ITEMS]).len()
    }

    fn set_capacity(&mut self, arena: &mut Arena, capacity: usize) {
        for (column, width) in Columns::<T, N>::WIDTHS.into_iter().enumerate().take(N) {
            if column == ITEMS || self.has_column(arena, column) {
                arena.resize(&mut self.columns[column], capacity * width);
            }
        }
    }

    /// Moves the lists together, each with the room that `room_of` gives it. That is at most the
    /// room that it has, so going by address, no list overwrites one that has yet to move.
    fn pack(&mut self, arena: &mut Arena, room_of: impl Fn(&Span) -> u32) {
        let mut spans = Vec::from_iter(self.spans.iter_mut(arena));
        spans.sort_unstable_by_key(|span| span.start);
        let mut moves = Vec::with_capacity(spans.len());
        let mut end = 0;
        for span in spans {
            moves.push((span.range(), end));
            span.start = end;
            span.room = room_of(span);
            end += span.room as usize;
        }
        let count: usize = moves.iter().map(|(from, _)| from.len()).sum();
        assert_eq!(count, self.count, "the lists' lengths add up to the count");
        work::count(moves.len());
        let mut columns = self.columns(arena);
        for (from, to) in moves {
            if from.start != to {
                columns.copy_within(from, to);
            }
        }
        self.end = end;
    }

    /// Gives every list a little room. Edges with ids are wide, and a stream of them soon reaches
    /// most lists, each of which would otherwise move and leave a gap of its own size.
    fn space_out(&mut self, arena: &mut Arena) {
        self.pack(arena, |span| span.len);
        let mut spans = Vec::from_iter(self.spans.iter_mut(arena));
        spans.sort_unstable_by_key(|span| span.start);
        let mut moves = Vec::with_capacity(spans.len());
        self.end = 0;
        for span in spans {
            moves.push((span.range(), self.end));
            span.start = self.end;
            span.room = span.len.saturating_add(span.len / ITEMS_PER_SPARE as u32 + 1);
            self.end += span.room as usize;
        }
        self.set_capacity(arena, self.end + self.count / ITEMS_PER_SPARE);
        let mut columns = self.columns(arena);
        moves.into_iter().rev().for_each(|(from, to)| columns.copy_within(from, to));
    }
}

impl<T: Pod, const N: usize> Part for Slab<T, N> {
    fn heap_bytes(&self) -> usize {
        self.spans.heap_bytes() + self.columns.iter().map(Block::heap_bytes).sum::<usize>()
    }

    fn shrink_to_fit(&mut self, arena: &mut Arena) {
        if self.end > self.count {
            self.pack(arena, |span| span.len);
        }
        self.set_capacity(arena, self.end);
        self.spans.fit(arena, 0);
    }

    fn clear(&mut self, arena: &mut Arena) {
        self.spans.clear(arena);
        self.columns.iter_mut().for_each(|column| arena.free(column));
        *self = Self::default();
    }
}
