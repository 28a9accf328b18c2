//! Short values of one length, such as labels and relations, each beside its id in a hash table.
//! In a slab, such a value's index entry would be several times its own size.

use bytemuck::pod_read_unaligned;
use shardwell_memory::prefetch_all;

use super::arena::{Arena, Block};
use super::spans::home;
use crate::work;

pub(super) const MOST_SHORT_BYTES: usize = 16;
const ID_BYTES: usize = size_of::<i64>();
/// The id of an empty cell, whose own value therefore does not fit.
const VACANT: i64 = i64::MIN;

/// At most three quarters of the cells are in use.
#[derive(Default)]
pub(super) struct Short {
    block: Block,
    cells: usize,
    len: usize,
    /// The bytes of a cell.
    stride: usize,
}

impl Short {
    pub(super) fn heap_bytes(&self) -> usize {
        self.block.heap_bytes()
    }

    pub(super) fn data_bytes(&self) -> usize {
        self.len * self.stride
    }

    pub(super) fn takes(&self, id: i64, value: &[u8]) -> bool {
        id != VACANT
            && value.len() <= MOST_SHORT_BYTES
            && (self.len == 0 || ID_BYTES + value.len() == self.stride)
    }

    #[inline(always)]
    fn id_at(&self, bytes: &[u8], cell: usize) -> i64 {
        pod_read_unaligned(&bytes[cell * self.stride..][..ID_BYTES])
    }

    /// The cell that has the id, or that would. There must be cells.
    #[inline(always)]
    fn probe(&self, bytes: &[u8], id: i64) -> usize {
        let mut cell = home(id, self.cells);
        while ![id, VACANT].contains(&self.id_at(bytes, cell)) {
            cell = if cell + 1 == self.cells { 0 } else { cell + 1 };
        }
        cell
    }

    #[inline(always)]
    fn find(&self, bytes: &[u8], id: i64) -> Option<usize> {
        let cell = (self.len > 0).then(|| self.probe(bytes, id))?;
        (self.id_at(bytes, cell) != VACANT).then_some(cell)
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, arena: &Arena, id: i64) {
        let start = home(id, self.cells) * self.stride;
        prefetch_all(arena.get::<u8>(&self.block), start, 3 * self.stride);
    }

    #[inline(always)]
    pub(super) fn get<'a>(&'a self, arena: &'a Arena, id: i64) -> Option<&'a [u8]> {
        let bytes = arena.get(&self.block);
        Some(&bytes[self.find(bytes, id)? * self.stride..][ID_BYTES..self.stride])
    }

    pub(super) fn iter<'a>(&'a self, arena: &'a Arena) -> impl Iterator<Item = (i64, &'a [u8])> {
        let cells = arena.get::<u8>(&self.block).chunks(self.stride.max(1)).take(self.cells);
        cells.map(|cell| (self.id_at(cell, 0), &cell[ID_BYTES..])).filter(|it| it.0 != VACANT)
    }

    /// For a value that it takes. An empty table makes room for the `expected` values.
    pub(super) fn set(&mut self, arena: &mut Arena, id: i64, value: &[u8], expected: usize) {
        if self.len == 0 {
            self.clear(arena);
            self.stride = ID_BYTES + value.len();
            self.fit(arena, expected);
        } else if 4 * (self.len + 1) > 3 * self.cells && self.get(arena, id).is_none() {
            self.fit(arena, self.len / 4 + 4);
        }
        let cell = self.probe(arena.get(&self.block), id);
        self.len += usize::from(self.id_at(arena.get(&self.block), cell) == VACANT);
        self.write(arena, cell, id, value);
    }

    fn write(&mut self, arena: &mut Arena, cell: usize, id: i64, value: &[u8]) {
        let cell = &mut arena.get_mut(&mut self.block)[cell * self.stride..];
        cell[..ID_BYTES].copy_from_slice(&id.to_ne_bytes());
        cell[ID_BYTES..][..value.len()].copy_from_slice(value);
    }

    pub(super) fn remove(&mut self, arena: &mut Arena, id: i64) {
        let Some(mut hole) = self.find(arena.get(&self.block), id) else { return };
        let Self { cells, stride, .. } = *self;
        let distance = |from: usize, to: usize| (to + cells - from) % cells;
        // Those that probed past the hole move into it.
        for cell in (hole + 1..).map(|cell| cell % cells) {
            let id = self.id_at(arena.get(&self.block), cell);
            if id == VACANT {
                break;
            }
            if distance(home(id, cells), cell) >= distance(hole, cell) {
                let bytes = arena.get_mut::<u8>(&mut self.block);
                bytes.copy_within(cell * stride..(cell + 1) * stride, hole * stride);
                hole = cell;
            }
        }
        self.write(arena, hole, VACANT, &[]);
        self.len -= 1;
    }

    /// Shrinks if removals have emptied most of the cells.
    pub(super) fn tidy(&mut self, arena: &mut Arena) {
        if 4 * self.len < self.cells {
            self.fit(arena, self.len / 4);
        }
    }

    /// Takes the least size that holds its values and `more` others.
    pub(super) fn fit(&mut self, arena: &mut Arena, more: usize) {
        let cells = (4 * (self.len + more)).div_ceil(3);
        if cells == self.cells {
            return;
        }
        work::count(self.len);
        let old = arena.get::<u8>(&self.block)[..self.cells * self.stride].to_vec();
        arena.resize(&mut self.block, cells * self.stride);
        self.cells = cells;
        (0..cells).for_each(|cell| self.write(arena, cell, VACANT, &[]));
        for entry in old.chunks(self.stride) {
            let id = self.id_at(entry, 0);
            if id != VACANT {
                self.write(arena, self.probe(arena.get(&self.block), id), id, &entry[ID_BYTES..]);
            }
        }
    }

    pub(super) fn clear(&mut self, arena: &mut Arena) {
        arena.free(&mut self.block);
        *self = Self::default();
    }
}
