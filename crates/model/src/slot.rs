//! Which slot an id belongs to. Stored data depends on this: it must never change.

/// The units in which ids are routed to servers.
pub const SLOTS: usize = 1024;

/// SplitMix64's finalizer: a bijection in which every input bit reaches every output bit.
#[inline(always)]
pub fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Undoes [`mix`].
#[inline(always)]
pub fn unmix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 31) ^ (bits >> 62)).wrapping_mul(0x3196_42b2_d24d_8ec3);
    bits = (bits ^ (bits >> 27) ^ (bits >> 54)).wrapping_mul(0x96de_1b17_3f11_9089);
    bits ^ (bits >> 30) ^ (bits >> 60)
}

/// The slot of an id, below [`SLOTS`].
#[inline(always)]
pub fn slot_of(id: i64) -> usize {
    (mix(id as u64) >> (u64::BITS - SLOTS.ilog2())) as usize
}

/// A set of slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotSet([u64; SLOTS / 64]);

impl SlotSet {
    #[inline]
    pub fn insert(&mut self, slot: usize) {
        self.0[slot / 64] |= 1 << (slot % 64);
    }

    #[inline]
    pub fn contains(&self, slot: usize) -> bool {
        self.0[slot / 64] & (1 << (slot % 64)) != 0
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn all() -> Self {
        Self([u64::MAX; SLOTS / 64])
    }

    pub fn range(range: std::ops::Range<usize>) -> Self {
        let below =
            |end: usize, word: usize| ((1u128 << end.saturating_sub(64 * word).min(64)) - 1) as u64;
        Self(std::array::from_fn(|word| below(range.end, word) & !below(range.start, word)))
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// From its lowest slot to its highest.
    pub fn span(&self) -> std::ops::Range<usize> {
        let last = self.0.iter().rposition(|&word| word != 0);
        let end = last.map_or(0, |at| 64 * (at + 1) - self.0[at].leading_zeros() as usize);
        self.iter().next().unwrap_or(0)..end
    }

    /// As messages carry it.
    pub fn to_bytes(self) -> Vec<u8> {
        bytemuck::cast_slice(&self.0)[..self.span().end.div_ceil(8)].to_vec()
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut set = Self::default();
        let count = bytes.len().min(SLOTS / 8);
        bytemuck::cast_slice_mut(&mut set.0)[..count].copy_from_slice(&bytes[..count]);
        set
    }

    pub fn meets(&self, other: &Self) -> bool {
        !self.intersection(other).is_empty()
    }

    /// In parts of at most `size` slots.
    pub fn chunks(&self, size: usize) -> Vec<Self> {
        let slots: Vec<_> = self.iter().collect();
        slots.chunks(size.max(1)).map(|slots| slots.iter().copied().collect()).collect()
    }

    pub fn union(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] | other.0[at]))
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] & other.0[at]))
    }

    pub fn difference(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] & !other.0[at]))
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(ours, theirs)| ours & !theirs == 0)
    }

    /// The slots, ascending.
    pub fn iter(&self) -> impl Iterator<Item = usize> + use<> {
        self.0.into_iter().enumerate().flat_map(|(word, mut bits)| {
            std::iter::from_fn(move || {
                let bit = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
                bits &= bits - 1;
                Some(word * 64 + bit)
            })
        })
    }
}

impl FromIterator<usize> for SlotSet {
    fn from_iter<I: IntoIterator<Item = usize>>(slots: I) -> Self {
        let mut set = Self::default();
        slots.into_iter().for_each(|slot| set.insert(slot));
        set
    }
}

/// Hexadecimal digits of four slots each, lowest bit first, without the zeros at the end.
impl serde::Serialize for SlotSet {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let digit = |at: usize| format!("{:x}", self.0[at / 16] >> (at % 16 * 4) & 15);
        to.serialize_str((0..SLOTS / 4).map(digit).collect::<String>().trim_end_matches('0'))
    }
}

impl<'de> serde::Deserialize<'de> for SlotSet {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut set = Self::default();
        for (at, digit) in String::deserialize(from)?.chars().enumerate() {
            match (set.0.get_mut(at / 16), digit.to_digit(16)) {
                (Some(word), Some(digit)) => *word |= u64::from(digit) << (at % 16 * 4),
                _ => return Err(serde::de::Error::custom("this is no set of slots")),
            }
        }
        Ok(set)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_frozen() {
        let ids = [0, 1, 2, -1, 1 << 32, i64::MIN, i64::MAX];
        assert_eq!(ids.map(slot_of), [0, 346, 879, 723, 864, 151, 361]);
    }

    #[test]
    fn strided_ids_spread_evenly() {
        for stride in [1, 1024, 1 << 32] {
            let mut counts = [0; SLOTS];
            (0..400 * SLOTS as i64).for_each(|n| counts[slot_of(n * stride)] += 1);
            assert!(counts.iter().all(|count| (300..500).contains(count)), "stride {stride}");
        }
    }

    #[test]
    fn a_set_gives_back_its_slots() {
        let set: SlotSet = [1023, 0, 64, 63].into_iter().collect();
        assert_eq!(set.iter().collect::<Vec<_>>(), [0, 63, 64, 1023]);
        assert_eq!(
            (SlotSet::from_bytes(&set.to_bytes()), set.span(), set.len()),
            (set, 0..1024, 4)
        );
        assert!(SlotSet::from_iter([64]).is_subset(&set));
        assert!(!SlotSet::from_iter([65]).is_subset(&set));
    }
}
