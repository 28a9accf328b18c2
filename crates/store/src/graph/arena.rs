//! The arrays of one list's slots, side by side on huge pages. A sample reads a few lines from each
//! of thousands of places, and on small pages every one of them would cost a page walk.
//!
//! Unlike an allocator, the arena can move its blocks. It makes a hole by sliding a few of them
//! together, and shrinks by moving the last one into a hole, so no change pays for a pass over all.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use shardwell_memory::{Budget, Column};

use super::lists::heap_bytes;
use crate::work;

const WORD_BYTES: usize = size_of::<u64>();
/// Smaller blocks stay on the heap. Those of all slots then take at most 8 MiB, which the TLB
/// covers, and beside which a partly used huge page would be a waste.
pub(super) const LEAST_PLACED_WORDS: usize = 1024;
/// Making a hole is preferred to growing, if it moves at most this many words for each that it gains.
const CHEAP_MOVES: usize = 4;
/// Holes may take one word for this many in use.
const WORDS_PER_HOLE: usize = 32;
/// With more holes than that, a hole of any size that they add up to costs at most about this.
const MOST_MOVES: usize = 2 * WORDS_PER_HOLE;
/// Pages are returned once the end has come down by a huge page, or by half.
const RETURNED_WORDS: usize = (2 << 20) / WORD_BYTES;

/// An array that is read through its arena. Its owner must [`free`](Arena::free) it.
pub(super) enum Block {
    Heap(Box<[u64]>),
    /// Its number in the arena.
    Placed(u32),
}

impl Default for Block {
    fn default() -> Self {
        Self::Heap(Box::default())
    }
}

impl Block {
    /// The memory that it holds outside the arena.
    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            Self::Heap(words) => heap_bytes::<u64>(words.len()),
            Self::Placed(_) => 0,
        }
    }
}

/// Consecutive blocks, which leave a hole after them when they slide down together.
struct Window {
    /// Their positions in the arena's order.
    blocks: Range<usize>,
    words: usize,
}

pub(super) struct Arena {
    /// It pays the budget for its own pages.
    words: Column<u64>,
    /// Each block's words, by its number.
    places: Vec<Range<usize>>,
    /// The blocks' numbers, by address.
    order: Vec<u32>,
    unused_numbers: Vec<u32>,
    /// The words in blocks.
    used: usize,
    /// The furthest that the blocks have reached since pages were last returned.
    peak: usize,
}

impl Arena {
    pub(super) fn new(budget: &Budget) -> Self {
        Self {
            words: Column::on_huge_pages(budget),
            places: Vec::new(),
            order: Vec::new(),
            unused_numbers: Vec::new(),
            used: 0,
            peak: 0,
        }
    }

    /// The memory of its pages.
    pub(super) fn page_bytes(&self) -> usize {
        self.words.bytes()
    }

    /// The part of that which is in blocks.
    pub(super) fn used_bytes(&self) -> usize {
        self.used * WORD_BYTES
    }

    /// The memory of its records of the blocks.
    pub(super) fn heap_bytes(&self) -> usize {
        heap_bytes::<Range<usize>>(self.places.capacity())
            + heap_bytes::<u32>(self.order.capacity())
            + heap_bytes::<u32>(self.unused_numbers.capacity())
    }

    /// All of a block, which is a whole number of words.
    #[inline(always)]
    pub(super) fn get<'a, T: Pod>(&'a self, block: &'a Block) -> &'a [T] {
        cast_slice(match block {
            Block::Heap(words) => words,
            Block::Placed(number) => &self.words[self.places[*number as usize].clone()],
        })
    }

    #[inline(always)]
    pub(super) fn get_mut<'a, T: Pod>(&'a mut self, block: &'a mut Block) -> &'a mut [T] {
        cast_slice_mut(match block {
            Block::Heap(words) => words,
            Block::Placed(number) => &mut self.words[self.places[*number as usize].clone()],
        })
    }

    /// The bytes of several blocks at once.
    #[inline]
    pub(super) fn get_all_mut<'a, const N: usize>(
        &'a mut self,
        blocks: &'a mut [Block; N],
    ) -> [&'a mut [u8]; N] {
        let places = blocks.each_ref().map(|block| match block {
            Block::Heap(_) => 0..0,
            Block::Placed(number) => self.places[*number as usize].clone(),
        });
        let mut all = self.words.get_disjoint_mut(places).expect("blocks do not overlap");
        for (words, block) in all.iter_mut().zip(blocks) {
            if let Block::Heap(own) = block {
                *words = own;
            }
        }
        all.map(cast_slice_mut)
    }

    pub(super) fn free(&mut self, block: &mut Block) {
        self.resize(block, 0);
    }

    /// Gives a block room for `bytes`. It keeps its first bytes, and any new ones are arbitrary.
    pub(super) fn resize(&mut self, block: &mut Block, bytes: usize) {
        let len = bytes.div_ceil(WORD_BYTES);
        if len == self.get::<u64>(block).len() {
            return;
        }
        *block = match std::mem::take(block) {
            Block::Heap(words) => self.resize_on_heap(words, len),
            Block::Placed(number) => self.resize_placed(number, len),
        };
        self.settle();
    }

    fn resize_on_heap(&mut self, words: Box<[u64]>, len: usize) -> Block {
        if let Some(number) = self.allocate(len) {
            let kept = len.min(words.len());
            self.words[self.places[number as usize].start..][..kept]
                .copy_from_slice(&words[..kept]);
            return Block::Placed(number);
        }
        let mut words = words.into_vec();
        words.reserve_exact(len.saturating_sub(words.len()));
        words.resize(len, 0);
        Block::Heap(words.into())
    }

    fn resize_placed(&mut self, number: u32, len: usize) -> Block {
        let position = self.position_of(number);
        let old = self.place_at(position);
        if len >= LEAST_PLACED_WORDS && self.make_room_at(position, len) {
            self.used = self.used + len - old.len();
            let place = &mut self.places[number as usize];
            place.end = place.start + len;
            return Block::Placed(number);
        }
        let new = self.allocate(len);
        // Making room may have moved the old block.
        let start = self.places[number as usize].start;
        let kept = start..start + len.min(old.len());
        let block = if let Some(new) = new {
            self.words.copy_within(kept, self.places[new as usize].start);
            Block::Placed(new)
        } else {
            let mut words = Vec::with_capacity(len);
            words.extend_from_slice(&self.words[kept]);
            words.resize(len, 0);
            Block::Heap(words.into())
        };
        self.order.remove(self.position_of(number));
        self.unused_numbers.push(number);
        self.used -= old.len();
        block
    }

    /// Makes room for a block to have `len` words among its neighbours, and says whether it could.
    /// Most growth is by a fraction, for which the holes nearby suffice, and this spares it a search.
    fn make_room_at(&mut self, position: usize, len: usize) -> bool {
        let place = self.place_at(position);
        if position + 1 == self.order.len() {
            return self.reach(place.start + len);
        }
        let room = self.place_at(position + 1).start - place.start;
        if room >= len {
            return true;
        }
        let above = (position + 1..self.order.len() - 1).map(|at| (at, at + 1));
        let below = (0..=position).rev().map(|at| (at, at));
        let up = self.count_to_move(above, len - room, CHEAP_MOVES * len);
        let down = self.count_to_move(below, len - room, CHEAP_MOVES * len);
        if let Some(count) = down.filter(|&down| up.is_none_or(|up| down <= up)) {
            self.slide(position + 1 - count..position + 1);
        } else if let Some(count) = up {
            for at in (position + 1..=position + count).rev() {
                self.move_block(at, self.place_at(at + 1).start - self.place_at(at).len());
            }
        }
        up.or(down).is_some()
    }

    /// How many of `steps` gain `wanted` words, if they move at most `most`. A step has the
    /// positions of a block to move, and of the block before which the hole for it is.
    fn count_to_move(
        &self,
        steps: impl Iterator<Item = (usize, usize)>,
        wanted: usize,
        most: usize,
    ) -> Option<usize> {
        let mut gained = 0;
        let mut moved = 0;
        for (count, (block, hole)) in (1..).zip(steps) {
            moved += self.place_at(block).len();
            gained += self.hole_before(hole);
            if moved > most {
                break;
            }
            if gained >= wanted {
                return Some(count);
            }
        }
        None
    }

    /// The number of a new block, unless it belongs on the heap.
    fn allocate(&mut self, len: usize) -> Option<u32> {
        if len < LEAST_PLACED_WORDS {
            return None;
        }
        // With many holes, growing would only lead to closing them afterwards.
        let has_many_holes = self.hole_words() + len > self.used / WORDS_PER_HOLE;
        let moves = if has_many_holes { MOST_MOVES } else { CHEAP_MOVES };
        let position = match self.cheapest_window(len) {
            Some(window) if window.words <= moves * len => self.slide(window.blocks),
            _ if self.reach(self.end() + len) => self.order.len(),
            Some(window) if window.words <= MOST_MOVES * len => self.slide(window.blocks),
            _ => return None,
        };
        let number = self.unused_numbers.pop().unwrap_or_else(|| {
            self.places.push(0..0);
            self.places.len() as u32 - 1
        });
        let start = self.end_before(position);
        self.places[number as usize] = start..start + len;
        self.order.insert(position, number);
        self.used += len;
        Some(number)
    }

    /// Makes the words up to `end` usable, and says whether it could.
    ///
    /// A write reserves its items and not whole pages, so the last eighth of the budget goes to the
    /// heap, where a block costs no more than its size.
    fn reach(&mut self, end: usize) -> bool {
        let cost = self.words.cost_of(end);
        let budget = self.words.budget();
        let is_affordable = cost == 0 || budget.used() + cost <= budget.limit() / 8 * 7;
        if !is_affordable || self.words.insist(end).is_err() {
            return false;
        }
        self.peak = self.peak.max(end);
        true
    }

    /// Closes holes until they are few, and returns the pages beyond the last block.
    fn settle(&mut self) {
        while self.hole_words() > self.used / WORDS_PER_HOLE {
            let last = self.order.len() - 1;
            let len = self.place_at(last).len();
            let Some(window) = self.cheapest_window(len) else {
                // The last block is larger than all holes together, so there are not many others.
                self.slide(0..last + 1);
                break;
            };
            let position = self.slide(window.blocks);
            self.move_block(last, self.end_before(position));
            self.order[position..].rotate_right(1);
        }
        let end = self.end();
        if end == 0 && self.peak > 0 {
            *self = Self::new(self.words.budget());
        } else if self.peak - end > RETURNED_WORDS.min(end) {
            self.words.shrink(end);
            self.peak = end;
        }
    }

    /// The fewest words to move for a hole of `len`.
    fn cheapest_window(&self, len: usize) -> Option<Window> {
        if self.hole_words() < len {
            return None;
        }
        let mut best: Option<Window> = None;
        let mut first = 0;
        let mut holes = 0;
        for next in 0..self.order.len() {
            holes += self.hole_before(next);
            while holes >= len {
                let words = self.place_at(next).start - self.end_before(first) - holes;
                if best.as_ref().is_none_or(|best| words < best.words) {
                    best = Some(Window { blocks: first..next, words });
                }
                if words == 0 {
                    return best;
                }
                holes -= self.hole_before(first);
                first += 1;
            }
        }
        best
    }

    /// Closes the holes before some blocks, and returns the position after them.
    fn slide(&mut self, blocks: Range<usize>) -> usize {
        for position in blocks.clone() {
            self.move_block(position, self.end_before(position));
        }
        blocks.end
    }

    fn move_block(&mut self, position: usize, start: usize) {
        let old = self.place_at(position);
        if old.start != start {
            work::count(old.len());
            self.places[self.order[position] as usize] = start..start + old.len();
            self.words.copy_within(old, start);
        }
    }

    fn position_of(&self, number: u32) -> usize {
        let start = self.places[number as usize].start;
        self.order.partition_point(|&other| self.places[other as usize].start < start)
    }

    fn place_at(&self, position: usize) -> Range<usize> {
        self.places[self.order[position] as usize].clone()
    }

    /// Where the blocks before a position end.
    fn end_before(&self, position: usize) -> usize {
        position.checked_sub(1).map_or(0, |previous| self.place_at(previous).end)
    }

    fn hole_before(&self, position: usize) -> usize {
        self.place_at(position).start - self.end_before(position)
    }

    fn hole_words(&self) -> usize {
        self.end() - self.used
    }

    fn end(&self) -> usize {
        self.end_before(self.order.len())
    }
}

#[cfg(test)]
mod tests {
    use shardwell_model::mix;

    use super::*;

    const HUGE_PAGE_BYTES: usize = 2 << 20;

    fn blocks(arena: &mut Arena, count: usize, len: usize) -> Vec<Block> {
        let mut blocks = Vec::from_iter((0..count).map(|_| Block::default()));
        blocks.iter_mut().for_each(|block| arena.resize(block, len * WORD_BYTES));
        blocks
    }

    /// Every block's number once, in an order that has nothing to do with their addresses.
    fn shuffled(count: usize, seed: u64) -> Vec<usize> {
        let mut numbers = Vec::from_iter(0..count);
        numbers.sort_by_key(|&number| mix(seed << 32 | number as u64));
        numbers
    }

    #[test]
    fn blocks_keep_their_words_through_any_resizing() {
        // Under the small budget, blocks also go to the heap and come back.
        for limit in [usize::MAX, 1 << 20] {
            let budget = Budget::new(limit);
            let mut arena = Arena::new(&budget);
            let mut blocks = blocks(&mut arena, 50, 0);
            let mut models = vec![Vec::new(); blocks.len()];
            for turn in 0..3000 {
                let at = mix(turn) as usize % blocks.len();
                let most = if turn % 97 == 0 { 100 } else { 5 } * LEAST_PLACED_WORDS;
                let len = mix(!turn) as usize % most;
                let kept = len.min(models[at].len());
                arena.resize(&mut blocks[at], len * WORD_BYTES);
                arena.get_mut(&mut blocks[at])[kept..].fill(turn);
                models[at].resize(len, turn);
                let all = blocks.iter().map(|block| arena.get::<u64>(block));
                assert!(all.eq(&models), "in turn {turn}");
                assert!(arena.end() - arena.used <= arena.used / WORDS_PER_HOLE);
                assert!(budget.used() <= limit);
            }
            blocks.iter_mut().for_each(|block| arena.free(block));
            assert_eq!((budget.used(), arena.heap_bytes()), (0, 0));
        }
    }

    #[test]
    fn growing_in_step_moves_little_and_wastes_little() {
        let mut arena = Arena::new(&Budget::new(usize::MAX));
        let mut len = LEAST_PLACED_WORDS;
        let mut blocks = blocks(&mut arena, 512, len);
        for round in 0..10 {
            len += len / 8;
            let mut moved = 0;
            for at in shuffled(blocks.len(), round) {
                let steps = work::of(|| arena.resize(&mut blocks[at], len * WORD_BYTES));
                assert!(steps <= MOST_MOVES * len);
                moved += steps;
            }
            assert!(moved <= 2 * CHEAP_MOVES * arena.used);
            assert!(arena.page_bytes() <= arena.used_bytes() / 16 * 17 + HUGE_PAGE_BYTES);
        }
    }

    #[test]
    fn pages_come_back_as_blocks_go() {
        let budget = Budget::new(usize::MAX);
        let mut arena = Arena::new(&budget);
        let len = 4 * LEAST_PLACED_WORDS;
        let mut blocks = blocks(&mut arena, 1024, len);
        // From the first, which leaves the holes furthest from the end.
        for block in &mut blocks {
            assert!(work::of(|| arena.free(block)) <= MOST_MOVES * len);
            assert!(budget.used() <= arena.used_bytes() / 32 * 33 + 2 * HUGE_PAGE_BYTES);
        }
        assert_eq!(budget.used(), 0);
    }
}
