//! An update's bytes: its buffers as float64, and then its weights.
//!
//! Narrow weights are changes, which lose far less to rounding than the weights would. They come in
//! blocks that each begin with a float32 scale. A masked update has a form of its own.

mod decode;
mod encode;

use std::io;
use std::ops::Range;

use shardwell_memory::first_beyond;
use shardwell_wire::federated::{Encoding, Layout, Section, Settings};

pub(crate) use self::decode::Decoder;
pub use self::encode::Parts;
pub(crate) use self::encode::write_changes;
use crate::Rules;

const BLOCK: usize = 256;
/// The numbers that are worked on at once, so that they stay in the cache.
pub(crate) const CHUNK: usize = 16 * BLOCK;
/// What follows a masked update's numbers: its weight, its examples and its metrics.
pub(crate) const TAIL_WORDS: usize = 2052;

/// Where an update's bytes are.
pub trait Source {
    /// Some of them, aligned as they are in the whole. `room` is for those that must be copied.
    fn read<'a>(&'a self, bytes: Range<usize>, room: &'a mut [u8]) -> io::Result<&'a [u8]>;
}

impl Source for &[u8] {
    fn read<'a>(&'a self, bytes: Range<usize>, _: &'a mut [u8]) -> io::Result<&'a [u8]> {
        Ok(&self[bytes])
    }
}

/// Some numbers of one section.
#[derive(Clone)]
pub(crate) struct Piece {
    pub(crate) section: Section,
    pub(crate) numbers: Range<usize>,
}

impl Piece {
    /// Each has about `most` numbers, in whole blocks and up to `CHUNK`.
    pub(crate) fn all(layout: Layout, most: usize) -> impl Iterator<Item = Self> {
        let most = most.clamp(1, CHUNK).next_multiple_of(BLOCK);
        layout.sections().into_iter().flat_map(move |(section, Range { start, end })| {
            (start..end)
                .step_by(most)
                .map(move |at| Self { section, numbers: at..end.min(at + most) })
        })
    }

    /// Of a pair that is for buffers and for weights.
    pub(crate) fn pick<T: Copy>(&self, pair: [T; 2]) -> T {
        pair[usize::from(self.section != Section::Buffers)]
    }

    /// Its numbers, counted from `start`.
    pub(crate) fn from(&self, start: usize) -> Range<usize> {
        self.numbers.start - start..self.numbers.end - start
    }
}

/// Names the first number that a model must not hold.
pub fn check_model(settings: &Settings, words: &[f32]) -> Result<(), String> {
    let (wide, singles) = settings.layout().split(words);
    settings.shared().into_iter().try_for_each(|(tensor, place)| {
        if tensor.section() != Some(Section::Singles) {
            return tensor.check_values(wide[place].iter().copied());
        }
        let weights = &singles[place.start - wide.len()..place.end - wide.len()];
        tensor.check_values(first_beyond(weights, f32::MAX).map(|at| weights[at].into()))
    })
}

#[derive(Clone, Copy, PartialEq)]
pub struct Format {
    layout: Layout,
    encoding: Encoding,
    /// A late update must be a change, since the model that it began from is gone. So is a private
    /// one, which its client must check itself.
    is_change: bool,
    pub(crate) is_masked: bool,
}

impl Format {
    pub fn of(rules: &Rules) -> Self {
        let encoding = rules.settings.upload();
        let is_change = rules.is_async() || rules.is_private() || encoding != Encoding::Float32;
        Self { layout: rules.layout, encoding, is_change, is_masked: rules.settings.is_secure() }
    }

    /// That of a model's own bytes.
    pub(crate) fn plain(layout: Layout) -> Self {
        Self { layout, encoding: Encoding::Float32, is_change: false, is_masked: false }
    }

    /// Whether a client needs the model that it began from, to encode its update.
    pub fn needs_base(self) -> bool {
        self != Self::plain(self.layout)
    }

    pub fn bytes(self) -> usize {
        if self.is_masked {
            return size_of::<u64>() * (self.layout.numbers() + TAIL_WORDS);
        }
        self.start_of(Section::Singles) + self.bytes_of(Section::Singles, self.layout.singles)
    }

    /// Of a section's first numbers.
    fn bytes_of(self, section: Section, count: usize) -> usize {
        match (section, self.encoding) {
            (Section::Buffers, _) | (Section::Doubles, Encoding::Float32) => 8 * count,
            (_, Encoding::Float32) => 4 * count,
            (_, Encoding::Float16) => 2 * count + 4 * count.div_ceil(BLOCK),
            (_, Encoding::Int8) => count + 4 * count.div_ceil(BLOCK),
        }
    }

    fn start_of(self, section: Section) -> usize {
        let earlier = self.layout.sections().into_iter().take(section as usize);
        earlier.map(|(section, numbers)| self.bytes_of(section, numbers.len())).sum()
    }

    /// Where a piece's bytes are.
    fn place(self, piece: &Piece) -> Range<usize> {
        let own = piece.from(self.layout.sections()[piece.section as usize].1.start);
        let offset = |count| self.start_of(piece.section) + self.bytes_of(piece.section, count);
        offset(own.start)..offset(own.end)
    }
}
