//! The sieve must never drop a pair that scoring every pair would keep.

use bytemuck::cast_slice;
use pulp::Arch;
use shardwell_model::Random;
use shardwell_wire::messages::{Part, Search};

use super::*;

fn search(metric: Metric, dim: usize, count: usize, k: usize) -> Search {
    let part = Some(Part { dim: dim as u32, count: count as u32, ..Part::default() });
    Search { part, k: k as u32, metric: metric.into(), ..Search::default() }
}

/// Vectors of one of several kinds that float32 sums have trouble with.
fn vectors(random: &mut Random, kind: u64, dim: usize, count: usize) -> Vec<f32> {
    let mut numbers = Vec::new();
    for _ in 0..count {
        let size = [0.0, 1e-42, 1e-22, 1e-15, 1.0, 1e18, 1e25, 3e38][random.below(8) as usize];
        numbers.extend((0..dim).map(|column| {
            let unit = 2.0 * random.unit() as f32 - 1.0;
            match kind {
                0 => unit,
                1 => unit.round(),
                2 => 1000.0 + column as f32 + unit / 1000.0,
                3 => unit * size,
                4 => unit * 1e-22,
                _ => unit * 1e19,
            }
        }));
    }
    numbers
}

#[test]
fn it_finds_what_scoring_every_row_finds() {
    let arches = [
        Arch::Scalar,
        #[cfg(target_arch = "x86_64")]
        pulp::x86::V3::try_new().map_or(Arch::Scalar, Arch::V3),
        Arch::new(),
    ];
    for seed in 0..600 {
        let mut random = Random::new(seed, 0);
        let mut pick = |choices: &[usize]| choices[random.below(choices.len() as u64) as usize];
        let metric = [Metric::Dot, Metric::Cosine, Metric::L2][pick(&[0, 1, 2])];
        let dim = pick(&[1, 3, 16, 37, 64]);
        let count = pick(&[1, 3, 4, 17, 33]);
        let k = pick(&[1, 5, 300]);
        let block = pick(&[1, 13, 150]);
        let numbers = vectors(&mut random, seed % 6, dim, count);
        let weights = vectors(&mut random, seed % 6, dim, 150);
        let ids: Vec<i64> = (0..150).map(|_| random.bits() as i64).collect();

        let search = search(metric, dim, count, k);
        let mut queries = Queries::new(&search, cast_slice(&numbers)).unwrap();
        queries.arch = arches[random.below(arches.len() as u64) as usize];
        let mut tops = [TopK::new(&queries), TopK::new(&queries)];
        for (ids, weights) in ids.chunks(block).zip(weights.chunks(block * dim)) {
            tops[random.below(2) as usize].feed(ids, weights);
        }
        let [mut top, other] = tops;
        top.merge(other);
        for (query, found) in top.hits.into_iter().enumerate() {
            let hit = |(&id, row)| Hit::new(metric, id, score::score(&queries, query, row));
            let mut all: Vec<_> = ids.iter().zip(weights.chunks(dim)).map(hit).collect();
            all.sort();
            all.truncate(k);
            assert_eq!(found.into_sorted_vec(), all, "seed {seed}");
        }
    }
}

#[test]
fn a_malformed_request_is_refused() {
    let good = search(Metric::Dot, 2, 3, 1);
    assert!(Queries::new(&good, &[0; 24]).is_ok());
    let bad = [
        (good.clone(), 20),
        (Search { metric: 9, ..good.clone() }, 24),
        (Search { part: None, ..good.clone() }, 24),
        (Search { excluded: vec![u32::MAX], ..good.clone() }, 24),
        (Search { excluded: vec![1, 1], ..good }, 40),
        (search(Metric::Dot, 0, 3, 1), 0),
        (search(Metric::Dot, 2, 3, 0), 24),
        (search(Metric::Dot, 1, 1025, 1), 4100),
    ];
    for (search, bytes) in bad {
        assert!(Queries::new(&search, &vec![0; bytes]).is_err(), "{search:?}");
    }
}
