//! Whatever jobs do, their list and their snapshot each fit a frame.

use std::time::Duration;

use prost::Message;
use shardwell_control::job::Jobs;
use shardwell_model::Error;
use shardwell_model::limits::{
    MAX_HEADER_BYTES, MAX_JOBS, MAX_KEPT_BYTES, MAX_PAYLOAD_BYTES, MAX_RANKS, MAX_RANKS_IN_ALL,
};
use shardwell_wire::messages::act::{Op, Publish};
use shardwell_wire::messages::{Act, Enter, JobList, JobSettings, Pace};

const NOW: Duration = Duration::from_secs(5);

/// Returns the member.
fn enter(jobs: &mut Jobs, job: usize, rank: u32, size: u32) -> Result<u64, Error> {
    let settings = JobSettings {
        name: format!("{job:0>255}"),
        size,
        go_on: true,
        heartbeat_micros: 30_000_000,
        stall_micros: 60_000_000,
        ..JobSettings::default()
    };
    let member = u64::MAX - ((job as u64) << 32 | u64::from(rank));
    let enter = Enter { settings: Some(settings), rank, member, restarted: false };
    jobs.handle_enter(&enter, NOW).map(|_| member)
}

fn act(jobs: &mut Jobs, member: u64, op: Op, payload: &[u8]) {
    let pace = Some(Pace { activity: u64::MAX, steps: u64::MAX });
    let act = Act { member, caller: member, number: 1, pace, op: Some(op), ..Act::default() };
    jobs.handle_act(act, payload, NOW).unwrap();
}

#[test]
fn too_many_ranks_are_refused_until_a_job_is_over() {
    let mut jobs = Jobs::default();
    let entered: Vec<_> = (0..MAX_JOBS).map(|job| enter(&mut jobs, job, 0, MAX_RANKS)).collect();
    let (accepted, refused) = entered.split_at((MAX_RANKS_IN_ALL / MAX_RANKS) as usize);
    for refusal in refused {
        assert!(refusal.as_ref().unwrap_err().message.contains("limit of 65536"));
    }
    assert_eq!(jobs.list(None).len(), accepted.len());
    act(&mut jobs, accepted[0].clone().unwrap(), Op::Leave("is done".into()), &[]);
    enter(&mut jobs, MAX_JOBS, 0, MAX_RANKS).unwrap();
    assert_eq!(jobs.list(None).len(), accepted.len());
}

#[test]
fn every_rank_can_be_lost_for_a_long_reason() {
    let mut jobs = Jobs::default();
    let size = MAX_RANKS_IN_ALL / MAX_JOBS as u32;
    for job in 0..MAX_JOBS {
        let members: Vec<_> =
            (0..size).map(|rank| enter(&mut jobs, job, rank, size).unwrap()).collect();
        for &member in &members[1..] {
            jobs.handle_waited(member, Duration::from_secs(1 << 40));
            act(&mut jobs, member, Op::Leave("𠀀".repeat(200)), &[]);
        }
    }
    let list = JobList { jobs: jobs.list(None), ..JobList::default() };
    assert!(list.encoded_len() < MAX_HEADER_BYTES / 4 * 3, "federations need the rest");
    let snapshot = jobs.snapshot(Vec::new(), NOW);
    assert!(snapshot.len() <= MAX_PAYLOAD_BYTES);
    assert_eq!(Jobs::from_snapshot(&snapshot).unwrap().0.list(None), list.jobs);
}

#[test]
fn a_snapshot_leaves_out_the_jobs_that_hold_most() {
    let mut jobs = Jobs::default();
    let value = vec![0; MAX_KEPT_BYTES - 1024];
    for job in 0..9 {
        let member = enter(&mut jobs, job, 0, 2).unwrap();
        let publish = Publish { name: "value".into(), part: 0, last: true, wait: false };
        act(&mut jobs, member, Op::Publish(publish), &value);
    }
    let small = enter(&mut jobs, 9, 0, 2).unwrap();
    let snapshot = jobs.snapshot(Vec::new(), NOW);
    assert!(snapshot.len() <= MAX_PAYLOAD_BYTES);
    assert_eq!(Jobs::from_snapshot(&snapshot).unwrap().0.list(Some(small)).len(), 1);
}
