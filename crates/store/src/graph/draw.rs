//! Chooses positions among one node's edges.

use std::hint::select_unpredictable;

use shardwell_model::Random;

use super::sums::{HUB_EDGES, SUM_EDGES};

/// Beyond this many draws without replacement, one pass over all edges is quicker.
const MOST_SKIPPED: usize = 128;
/// The searches on a hub that run together.
const ABREAST: usize = 5;

/// An edge's position among its node's, and its start and end on the line.
type Stretch = (usize, f64, f64);

/// One node's weights, as stretches of a line.
#[derive(Clone, Copy)]
pub(super) enum Line<'a> {
    /// So many of length 1.
    Ones(usize),
    /// Where each ends.
    Ends(&'a [f64]),
    /// The weights, and where every `SUM_EDGES`-th ends.
    Sums(&'a [f32], &'a [f64]),
}

impl Line<'_> {
    fn length(self) -> f64 {
        match self {
            Self::Ones(count) => count as f64,
            Self::Ends(ends) | Self::Sums(_, ends) => ends.last().copied().unwrap_or(0.0),
        }
    }

    /// The stretch that holds a point below the line's length.
    #[inline(always)]
    fn find(self, point: f64) -> Stretch {
        let before = |ends: &[f64], at: usize| ends.get(at.wrapping_sub(1)).copied().unwrap_or(0.0);
        match self {
            Self::Ones(_) => (point as usize, point.floor(), point.floor() + 1.0),
            Self::Ends(ends) => {
                let at = ends.partition_point(|&end| end <= point);
                (at, before(ends, at), ends[at])
            }
            Self::Sums(weights, sums) => {
                let chunk = sums.partition_point(|&end| end <= point);
                let mut at = chunk * SUM_EDGES;
                let mut start = before(sums, chunk);
                // These are the additions that made the sums, so it ends within the chunk.
                while start + f64::from(weights[at]) <= point {
                    start += f64::from(weights[at]);
                    at += 1;
                }
                (at, start, start + f64::from(weights[at]))
            }
        }
    }
}

/// [`Line::find`] on a hub for several points in step, so that their searches overlap.
#[inline(always)]
fn find_together(weights: &[f32], sums: &[f64], points: [f64; ABREAST]) -> [Stretch; ABREAST] {
    let mut chunks = [0; ABREAST];
    let mut size = sums.len();
    while size > 1 {
        let half = size / 2;
        for (chunk, point) in chunks.iter_mut().zip(points) {
            *chunk = select_unpredictable(sums[*chunk + half - 1] <= point, *chunk + half, *chunk);
        }
        size -= half;
    }
    std::array::from_fn(|turn| {
        let chunk = chunks[turn];
        let mut passed = 0;
        let mut ends = [sums.get(chunk.wrapping_sub(1)).copied().unwrap_or(0.0); SUM_EDGES + 1];
        let mut end = ends[0];
        for (slot, &weight) in ends[1..].iter_mut().zip(&weights[chunk * SUM_EDGES..]) {
            end += f64::from(weight);
            *slot = end;
            passed += usize::from(end <= points[turn]);
        }
        (chunk * SUM_EDGES + passed, ends[passed], ends[passed + 1])
    })
}

#[derive(Default)]
pub(super) struct Draw {
    pub(super) picks: Vec<u32>,
    /// A bit for each position. All are clear between nodes.
    marks: Vec<u64>,
    /// The words of `marks` that one node has set.
    marked: Vec<u32>,
    /// The starts and lengths of the stretches that are used up, ascending.
    taken: Vec<(f64, f64)>,
}

impl Draw {
    #[inline(always)]
    pub(super) fn uniform(&mut self, random: &mut Random, degree: usize, k: usize, replace: bool) {
        let mut picks = std::mem::take(&mut self.picks);
        picks.resize(k, 0);
        self.each_uniform(random, degree, k, replace, |turn, pick| picks[turn] = pick as u32);
        self.picks = picks;
    }

    /// Gives `take` the number and the position of each of `k` uniform draws. Without replacement
    /// that is Floyd's method, and `k` must be below the degree.
    #[inline(always)]
    pub(super) fn each_uniform(
        &mut self,
        random: &mut Random,
        degree: usize,
        k: usize,
        replace: bool,
        mut take: impl FnMut(usize, usize),
    ) {
        if replace {
            return (0..k).for_each(|turn| take(turn, random.below(degree as u64) as usize));
        }
        let mut draw = |turn: usize| {
            let last = degree - k + turn;
            (last, random.below(last as u64 + 1) as usize)
        };
        if degree <= 64 {
            // The marks fit in a register, so no draw waits for the store of the one before.
            let mut marks = 0u64;
            for turn in 0..k {
                let (last, drawn) = draw(turn);
                let pick = select_unpredictable(marks >> drawn & 1 == 1, last, drawn);
                marks |= 1 << pick;
                take(turn, pick);
            }
            return;
        }
        if self.marks.len() * 64 < degree {
            self.marks.resize(degree.div_ceil(64), 0);
        }
        self.marked.clear();
        self.marked.extend((0..k).map(|turn| {
            let (last, drawn) = draw(turn);
            let pick = if self.marks[drawn / 64] >> (drawn % 64) & 1 == 1 { last } else { drawn };
            self.marks[pick / 64] |= 1 << (pick % 64);
            take(turn, pick);
            (pick / 64) as u32
        }));
        self.marked.iter().for_each(|&word| self.marks[word as usize] = 0);
    }

    #[inline(always)]
    pub(super) fn weighted_with_replacement(
        &mut self,
        random: &mut Random,
        line: Line<'_>,
        k: usize,
    ) {
        let length = line.length();
        let last = length.next_down();
        if length > 0.0 {
            self.picks
                .extend((0..k).map(|_| line.find((random.unit() * length).min(last)).0 as u32));
        }
    }

    /// Draws one edge after another, each in proportion to the weight that remains: a point on a
    /// shorter line, moved past the stretches that are used up.
    #[inline(always)]
    pub(super) fn weighted(
        &mut self,
        random: &mut Random,
        line: Line<'_>,
        weights: &[f32],
        k: usize,
    ) {
        let length = line.length();
        let last = length.next_down();
        let mut left = length;
        self.taken.clear();
        // On a hub, draws with replacement seldom repeat, and the rest of them are as good.
        // Weights that are all 1 may or may not be stored, and must give the same picks.
        let is_hub = matches!(line, Line::Sums(..))
            || matches!(line, Line::Ones(count) if count > HUB_EDGES);
        if is_hub && k <= MOST_SKIPPED && length > 0.0 {
            for count in (0..k).step_by(ABREAST).map(|drawn| ABREAST.min(k - drawn)) {
                let points = std::array::from_fn(|_| (random.unit() * length).min(last));
                let found = match line {
                    Line::Sums(weights, sums) => find_together(weights, sums, points),
                    _ => points.map(|point| line.find(point)),
                };
                for &(at, start, end) in &found[..count] {
                    if !self.picks.contains(&(at as u32)) {
                        self.picks.push(at as u32);
                        self.taken.push((start, end - start));
                        left -= end - start;
                    }
                }
            }
            if self.picks.len() < k {
                self.taken.sort_unstable_by(|left, right| left.0.total_cmp(&right.0));
            }
        }
        // What remains of a much longer line is lost in its rounding.
        while self.picks.len() < k && k <= MOST_SKIPPED && left > length * 1e-7 {
            let mut point = random.unit() * left;
            let mut passed = 0;
            for &(start, size) in &self.taken {
                if point < start {
                    break;
                }
                point += size;
                passed += 1;
            }
            let (at, start, end) = line.find(point.min(last));
            let neighbours = &self.taken[passed.max(1) - 1..(passed + 1).min(self.taken.len())];
            if neighbours.iter().any(|&(taken, _)| taken == start) || !(start..end).contains(&point)
            {
                break;
            }
            self.taken.insert(passed, (start, end - start));
            self.picks.push(at as u32);
            left -= end - start;
        }
        if self.picks.len() < k {
            let degree = if let Line::Ones(count) = line { count } else { weights.len() };
            self.race(random, degree, weights, k);
        }
    }

    /// The same for the picks that are missing, from exponential waiting times.
    #[cold]
    fn race(&mut self, random: &mut Random, degree: usize, weights: &[f32], k: usize) {
        let mut picked = self.picks.clone();
        picked.sort_unstable();
        let weight = |at: u32| f64::from(weights.get(at as usize).copied().unwrap_or(1.0));
        let runners =
            (0..degree as u32).filter(|&at| weight(at) > 0.0 && picked.binary_search(&at).is_err());
        let mut times: Vec<_> =
            runners.map(|at| (-(1.0 - random.unit()).ln() / weight(at), at)).collect();
        let wanted = k - picked.len();
        let order = |left: &(f64, u32), right: &(f64, u32)| {
            left.0.total_cmp(&right.0).then(left.1.cmp(&right.1))
        };
        if wanted < times.len() {
            times.select_nth_unstable_by(wanted, order);
            times.truncate(wanted);
        }
        times.sort_unstable_by(order);
        self.picks.extend(times.into_iter().map(|(_, at)| at));
    }
}
