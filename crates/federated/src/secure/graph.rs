//! Who is whose neighbour: a Harary graph over the members, whose positions are random.

/// Up to so many members, all are neighbours.
const MOST_COMPLETE: usize = 16;
/// Shares are numbered by a byte, and a member keeps one.
const MOST_DEGREE: usize = 254;
/// One in this many of the threshold's clients may tell the coordinator all that they know.
const COLLUDING: usize = 10;
/// The chances that those learn more than the sum, and that the shares of a sum fall short.
const LEAK: f64 = 1.0 / (1u64 << 40) as f64;
const FAILURE: f64 = 1.0 / (1u64 << 20) as f64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Graph {
    pub(super) members: usize,
    pub(super) degree: usize,
    /// The shares that give a secret.
    pub(super) shares: usize,
}

/// For each number, the chance that so many are marked among some that are drawn from a total.
fn hypergeometric(total: usize, marked: usize, drawn: usize) -> Vec<f64> {
    let mut chances = vec![0.0; drawn + 1];
    chances[0] = 1.0;
    for turn in 0..drawn {
        for found in (0..=turn).rev() {
            let hit = (marked.saturating_sub(found) as f64 / (total - turn) as f64).min(1.0);
            chances[found + 1] += chances[found] * hit;
            chances[found] *= 1.0 - hit;
        }
    }
    chances
}

impl Graph {
    /// The sparsest that is safe, and that unmasks any `threshold` of the members' updates.
    pub(super) fn new(members: usize, threshold: usize) -> Self {
        let others = members - 1;
        let colluding = threshold / COLLUDING;
        let safe_shares = |degree| {
            let chances = hypergeometric(others, colluding, degree);
            let tail = |least: &usize| chances[*least..].iter().sum::<f64>() * members as f64;
            (2..=degree).find(|least| tail(least) < LEAK).unwrap_or(degree + 1)
        };
        let will_do = |&degree: &usize| {
            let alive = hypergeometric(others, threshold - 1, degree);
            let failure = alive[..safe_shares(degree)].iter().sum::<f64>() * members as f64;
            failure < FAILURE && Self { members, degree, shares: 0 }.hides(threshold, threshold)
        };
        let degrees = Vec::from_iter((MOST_COMPLETE..others.min(MOST_DEGREE + 1)).step_by(2));
        match degrees.get(degrees.partition_point(|degree| !will_do(degree))) {
            Some(&degree) => Self { members, degree, shares: safe_shares(degree) },
            None if others <= MOST_DEGREE => Self { members, degree: others, shares: threshold },
            None => Self { members, degree: MOST_DEGREE, shares: safe_shares(MOST_DEGREE) },
        }
    }

    /// Whether so many survivors hang together without those who collude. The densest graph may
    /// need more than the threshold for that.
    pub(super) fn hides(self, survivors: usize, threshold: usize) -> bool {
        let Self { members, degree, .. } = self;
        // It falls apart only at two stretches of `degree / 2` that are gone or collude.
        let lost = members - survivors + threshold / COLLUDING;
        degree + 1 == members
            || hypergeometric(members, lost, degree)[degree] * ((members * members) as f64) < LEAK
    }

    pub(super) fn neighbours(self, position: u32) -> impl Iterator<Item = u32> {
        let Self { members, degree, .. } = self;
        let steps = (1..=degree.div_ceil(2)).chain(members - degree / 2..members);
        steps.map(move |step| ((position as usize + step) % members) as u32)
    }

    /// Whether some members hang together. If not, the sum of each part would show.
    pub(super) fn connects(self, ascending: &[u32]) -> bool {
        let wrapped = ascending.first().map(|first| first + self.members as u32);
        let gaps = ascending.iter().zip(ascending.iter().skip(1).chain(&wrapped));
        self.degree + 1 == self.members
            || gaps.filter(|(this, next)| (*next - *this) as usize > self.degree / 2).count() < 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_mutual_and_few() {
        for (members, threshold, most) in
            [(2, 2, 1), (17, 9, 16), (100, 80, 30), (100, 3, 99), (2000, 1000, 254), (5000, 2, 254)]
        {
            let graph = Graph::new(members, threshold);
            assert!(graph.degree <= most && (2..=threshold).contains(&graph.shares), "{graph:?}");
            let mut own = Vec::from_iter(graph.neighbours(1));
            assert!(
                own.iter().all(|&other| other != 1 && graph.neighbours(other).any(|it| it == 1))
            );
            own.dedup();
            assert_eq!(own.len(), graph.degree);
        }
    }

    #[test]
    fn the_densest_needs_more_survivors_than_a_low_threshold() {
        let graph = Graph::new(400, 10);
        assert!(!graph.hides(10, 10) && graph.hides(80, 10));
        assert!(Graph::new(255, 10).hides(10, 10) && Graph::new(400, 200).hides(200, 200));
    }

    #[test]
    fn two_wide_gaps_split_it() {
        let graph = Graph { members: 20, degree: 4, shares: 2 };
        assert!(graph.connects(&[0, 2, 4, 19]) && !graph.connects(&[0, 2, 5, 19]));
    }
}
