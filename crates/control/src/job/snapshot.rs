//! The jobs as bytes, from which the next coordinator goes on.
//!
//! No reply and no effect may leave before a snapshot that follows it is safe. What only waits need not
//! be in one, since its rank keeps asking.

use std::time::Duration;

use shardwell_model::limits::{MAX_KEPT_BYTES, MAX_PAYLOAD_BYTES};
use shardwell_wire::messages::Decision;
use shardwell_wire::messages::job_usage::Standing;

use super::state::Job;
use super::{Effect, Jobs};

/// A rolling upgrade hands a snapshot to a newer release. Fields go by position, so a change to any
/// type in it is a new format.
const FORMAT: u8 = 1;

/// A snapshot travels in one frame. The rest of the frame is for decisions.
const MOST_JOB_BYTES: usize = MAX_PAYLOAD_BYTES / 4 * 3;

/// Each with its queue.
type Decisions = Vec<(u64, Decision)>;
type JobSnapshot<J> = (u8, Duration, u64, Vec<J>, Decisions);

impl Job {
    fn encoded_bytes(&self) -> usize {
        postcard::serialize_with_flavor(self, postcard::ser_flavors::Size::default())
            .expect("plain data")
    }

    fn is_too_large(&self) -> bool {
        let replies = self.ranks.iter().flat_map(|it| it.replies.values());
        let replied = replies.filter_map(|(_, reply)| reply.as_ref()?.as_ref().ok()?.1.as_ref());
        let fetched = self.ranks.iter().flat_map(|it| it.download.iter().flatten());
        self.mailbox.bytes + replied.chain(fetched).map(|part| part.len()).sum::<usize>()
            > MAX_KEPT_BYTES
    }
}

impl Jobs {
    /// `decisions` are those that clients have asked for and that are still under way. Of a job
    /// that holds too many values, only a step that it has committed is kept, among them. If all
    /// jobs hold too much together, the same goes for those that are over, and then for the largest.
    pub fn snapshot(&self, mut decisions: Decisions, now: Duration) -> Vec<u8> {
        let (mut large, mut kept): (Vec<_>, Vec<_>) =
            self.jobs.values().partition(|job| job.is_too_large());
        let mut bytes: usize = kept.iter().map(|job| job.encoded_bytes()).sum();
        if bytes > MOST_JOB_BYTES {
            kept.sort_by_cached_key(|job| (job.is_dormant(), job.encoded_bytes()));
            while let Some(job) = kept.pop_if(|_| bytes > MOST_JOB_BYTES) {
                bytes -= job.encoded_bytes();
                large.push(job);
            }
        }
        let commit = |job: &Job| Some((job.id, job.commit.as_ref()?.apply.clone()));
        decisions.extend(large.into_iter().filter_map(commit));
        let snapshot: JobSnapshot<&Job> = (FORMAT, now, self.last_id, kept, decisions);
        postcard::to_stdvec(&snapshot).expect("plain data")
    }

    /// For ranks that are known to have ended. The next tick finds them lost.
    pub fn disconnect_all(&mut self, now: Duration) {
        for rank in self.jobs.values_mut().flat_map(|job| &mut job.ranks) {
            rank.deadline = now;
            rank.disconnected = true;
        }
    }

    /// The jobs, the decisions and their time. Each rank has a whole timeout to find this coordinator.
    pub fn from_snapshot(bytes: &[u8]) -> Option<(Self, Decisions, Duration)> {
        let (_, now, last_id, jobs, decisions) =
            postcard::from_bytes::<JobSnapshot<Job>>(bytes).ok().filter(|it| it.0 == FORMAT)?;
        let mut all = Self { last_id, ..Self::default() };
        for mut job in jobs {
            let id = job.id;
            let deadline = now + job.heartbeat_timeout();
            all.effects.extend(job.commit.iter().map(|it| Effect::Decision {
                job: id,
                apply: it.apply.clone(),
                commit: Some(it.number),
            }));
            for (at, rank) in
                job.ranks.iter_mut().enumerate().filter(|(_, it)| it.standing != Standing::Waiting)
            {
                all.members.insert(rank.member, (id, at));
                rank.deadline = deadline;
                rank.active = now;
                rank.disconnected = false;
                all.effects.extend(
                    (rank.standing == Standing::Lost).then(|| Effect::farewell(id, rank.member)),
                );
            }
            all.jobs.insert(id, job);
        }
        Some((all, decisions, now))
    }
}
