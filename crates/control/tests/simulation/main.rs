//! Runs the jobs' and the stages' state machines among simulated ranks, servers and faults.
//!
//! `SEED=n cargo test -p shardwell-control --test simulation` replays one run, and `SEEDS=n` makes
//! more of them.

mod network;
mod world;

use world::World;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn steps_are_whole_and_nobody_waits_for_ever() {
    let seeds = variable("SEED").map_or(0..variable("SEEDS").unwrap_or(400), |seed| seed..seed + 1);
    let mut seen = std::collections::BTreeSet::new();
    for seed in seeds.clone() {
        let run = std::panic::catch_unwind(|| World::new(seed).run());
        seen.extend(
            run.unwrap_or_else(|_| panic!("replay this with SEED={seed}"))
                .into_iter()
                .map(|it| it.1),
        );
    }
    // The faults must reach the paths that they are there for.
    for what in
        ["stepped", "passed", "told of a loss", "rejoined", "withdrew", "killed", "finished"]
    {
        assert!(seen.contains(what) || seeds.end - seeds.start < 100, "no rank ever {what}");
    }
}

#[test]
fn a_seed_replays() {
    (0..20).for_each(|seed| assert_eq!(World::new(seed).run(), World::new(seed).run()));
}
