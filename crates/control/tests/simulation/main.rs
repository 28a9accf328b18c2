//! Runs the state machines among simulated processes and faults.
//!
//! `SEED=n cargo test -p shardwell-control --test simulation` replays one run, and `SEEDS=n` makes
//! more of them.

mod federated;
mod job;
mod network;
mod replication;
mod secure;
mod txn;

use std::collections::BTreeSet;

use replication::Flaw;

/// What happened, and when.
type Trace = Vec<(u64, &'static str)>;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

/// The faults must also reach the paths that they are there for.
fn explore(run: impl Fn(u64) -> Trace, expected: &[&str]) {
    let seeds = variable("SEED").map_or(0..variable("SEEDS").unwrap_or(400), |seed| seed..seed + 1);
    let mut seen = BTreeSet::new();
    for seed in seeds.clone() {
        let trace = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(seed)));
        let trace = trace.unwrap_or_else(|_| panic!("replay this with SEED={seed}"));
        seen.extend(trace.into_iter().map(|it| it.1));
    }
    for what in expected {
        assert!(seen.contains(what) || seeds.end - seeds.start < 100, "nobody ever {what}");
    }
}

#[test]
fn steps_are_whole_and_nobody_waits_for_ever() {
    let expected = [
        "stepped",
        "passed",
        "told of a loss",
        "rejoined",
        "withdrew",
        "killed",
        "finished",
        "shared a save",
        "saved again",
    ];
    explore(|seed| job::World::new(seed).run(), &expected);
}

#[test]
fn no_write_is_lost_or_doubled_and_copies_are_made_again() {
    let expected = [
        "crashed",
        "paused",
        "was cut off",
        "joined",
        "drained",
        "came back",
        "was elected",
        "refused an epoch",
        "read without a lease",
        "was taken for dead",
        "was deposed",
    ];
    explore(|seed| replication::World::new(seed, None, false).run().unwrap(), &expected);
}

#[test]
fn restarts_lose_only_what_a_power_cut_took_from_the_best_copy() {
    let expected = [
        "was killed",
        "lost power",
        "all ended at once",
        "had its folder harmed",
        "kept its slots",
        "was let in without slots",
    ];
    explore(|seed| replication::World::new(seed, None, true).run().unwrap(), &expected);
}

#[test]
fn transactions_are_whole_and_in_one_order_everywhere() {
    let expected = ["committed", "died", "expired", "was elected", "saved"];
    explore(|seed| txn::World::new(seed).run(), &expected);
}

#[test]
fn an_update_counts_once_and_no_round_outlasts_its_deadline() {
    let expected = [
        "counted",
        "counted late",
        "evaluated",
        "was too late",
        "was spared",
        "sent a NaN",
        "died",
        "was revoked",
        "resumed",
        "fell short",
        "finished",
    ];
    explore(|seed| federated::World::new(seed).run(), &expected);
}

#[test]
fn a_secure_round_gives_the_sum_of_enough_updates_or_nothing() {
    explore(|seed| secure::World::new(seed).run(), secure::EXPECTED.as_flattened());
}

#[test]
fn it_finds_a_safeguard_that_is_taken_out() {
    for (flaw, symptom) in [
        (Flaw::NoDeduplication, "doubled"),
        (Flaw::NoEpochs, "lost"),
        (Flaw::NoLeases, "lost"),
        (Flaw::LeasesOutlastFailover, "lost"),
        (Flaw::LeasesOutlastLeadership, "lost"),
        (Flaw::TrustsAReturn, "lost"),
    ] {
        let world = |seed| replication::World::new(seed, Some(flaw), flaw == Flaw::TrustsAReturn);
        let mut faults = (0..400).filter_map(|seed| world(seed).run().err());
        assert!(faults.any(|fault| fault.contains(symptom)), "{flaw:?} went unnoticed");
    }
}

#[test]
fn a_seed_replays() {
    for seed in 0..10 {
        assert_eq!(txn::World::new(seed).run(), txn::World::new(seed).run());
        assert_eq!(job::World::new(seed).run(), job::World::new(seed).run());
        assert_eq!(federated::World::new(seed).run(), federated::World::new(seed).run());
        assert_eq!(
            replication::World::new(seed, None, seed % 2 == 0).run(),
            replication::World::new(seed, None, seed % 2 == 0).run()
        );
    }
}
