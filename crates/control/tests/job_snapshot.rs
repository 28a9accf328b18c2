//! A job snapshot that an earlier release left must still be read.

use std::time::Duration;

use shardwell_control::job::Jobs;
use shardwell_model::SlotSet;
use shardwell_wire::messages::act::{Fetch, Op, Publish, Step};
use shardwell_wire::messages::{Act, Enter, JobSettings, Rate};

const GOLDEN: &[u8] = include_bytes!("../../../tests/golden/memo-1");
const NOW: Duration = Duration::from_secs(5);

fn act(member: u64, number: u64, op: Op) -> Act {
    Act { member, caller: member, number, op: Some(op), ..Act::default() }
}

/// Two ranks have committed a step, and the first has published a value.
fn jobs() -> Jobs {
    let mut jobs = Jobs::default();
    let name = "golden".into();
    let settings = JobSettings {
        name,
        size: 2,
        heartbeat_micros: 30_000_000,
        stall_micros: 60_000_000,
        ..JobSettings::default()
    };
    for rank in 0..2 {
        let enter = Enter {
            settings: Some(settings.clone()),
            rank,
            member: 7 + u64::from(rank),
            restarted: false,
        };
        jobs.handle_enter(&enter, NOW).unwrap();
    }
    let publish = Publish { name: "value".into(), part: 0, last: true, wait: false };
    jobs.handle_act(act(7, 1, Op::Publish(publish)), b"kept", NOW).unwrap();
    for member in [7, 8] {
        let rates = vec![Rate { table: "rows".into(), lr: Some(0.5) }];
        let step = Step { txn: 1, slots: SlotSet::from_iter([3]).to_bytes(), rates, skip: false };
        jobs.handle_act(act(member, 2, Op::Step(step)), &[], NOW).unwrap();
    }
    jobs
}

#[test]
fn the_format_is_unchanged() {
    assert_eq!(jobs().snapshot(Vec::new(), NOW), GOLDEN);
}

#[test]
fn a_successor_has_the_step_and_the_value() {
    let (mut jobs, _, now) = Jobs::from_snapshot(GOLDEN).unwrap();
    let [shardwell_control::job::Effect::Decision { job, apply, commit: Some(commit) }] =
        &jobs.take_effects()[..]
    else {
        panic!("the step is not delivered again");
    };
    assert_eq!((now, apply.txns.len()), (NOW, 2));
    jobs.handle_applied(*job, *commit, Ok(()), now);
    let fetch = Fetch { rank: 0, name: "value".into(), optional: false };
    let (_, value) = jobs.handle_act(act(8, 3, Op::Fetch(fetch)), &[], now).unwrap();
    assert_eq!(value.as_deref(), Some(&b"kept"[..]));
}
