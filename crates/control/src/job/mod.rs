//! Jobs: who is in them, who is alive, and who waits for whom.
//!
//! Time is a duration since any start. What must be done outside comes back as [`Effect`]s.

mod acts;
mod checkpoints;
mod liveness;
mod mailbox;
mod meetings;
mod snapshot;
mod state;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use shardwell_model::limits::{
    MAX_HEADER_BYTES, MAX_JOBS, MAX_RANKS, MAX_RANKS_IN_ALL, SESSION_LIFETIME,
};
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::job_usage::Standing;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{
    Act, Decision, Enter, JobMode, JobSettings, JobUsage, Pace, RankHeartbeat, Verdict,
};

use self::state::Job;

/// A verdict and its payload.
pub type Reply = Result<(Verdict, Option<Arc<[u8]>>), Error>;

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// This member's act has its reply.
    Wake(u64),
    /// A job's commits must reach their slots in order, however long that takes, and before what
    /// follows them. With a `commit`, [`Jobs::handle_applied`] is to be told.
    Decision {
        job: u64,
        apply: Decision,
        commit: Option<u64>,
    },
    Lost(String),
}

impl Effect {
    fn farewell(job: u64, member: u64) -> Self {
        let apply = Decision {
            gone: Some(member),
            slots: SlotSet::all().to_bytes(),
            ..Decision::default()
        };
        Self::Decision { job, apply, commit: None }
    }
}

#[derive(Default)]
pub struct Jobs {
    /// By id, and so by age. A name can be used again, even before all ranks have left it.
    jobs: BTreeMap<u64, Job>,
    /// Each one's job and rank.
    members: HashMap<u64, (u64, usize)>,
    last_id: u64,
    effects: Vec<Effect>,
}

impl Jobs {
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Repeats are harmless, and the only way to hear how a pending one ends.
    pub fn handle_enter(&mut self, enter: &Enter, now: Duration) -> Result<Verdict, Error> {
        if self.members.contains_key(&enter.member) {
            return self.with(enter.member, |job, rank| job.standing_of(rank, enter.member))?;
        }
        let settings = enter.settings.clone().unwrap_or_default();
        let rank = enter.rank as usize;
        check(&settings, enter.rank)
            .map_err(|why| Error::invalid(format!("job {:?}: {why}", settings.name)))?;
        let named = || self.jobs.values().filter(|job| job.settings.name == settings.name);
        let newest = named().next_back().map(|job| job.id);
        let open = named()
            .find(|job| job.is_open_to(&settings, rank, enter.restarted, Some(job.id) == newest));
        let id = match open.map(|job| job.id) {
            Some(id) => id,
            None => self.create(&settings, now)?,
        };
        let job = self.jobs.get_mut(&id).expect("found or made");
        let entered = job.enter(&settings, rank, enter.member, now);
        self.effects.append(&mut job.effects);
        if !entered? {
            return Ok(Verdict::of(Kind::Pending));
        }
        self.members.insert(enter.member, (id, rank));
        job.standing_of(rank, enter.member)
    }

    pub fn handle_beat(&mut self, beat: &RankHeartbeat, now: Duration) -> Result<Verdict, Error> {
        self.with(beat.member, |job, rank| job.beat(rank, beat, now))?
    }

    /// The connection has closed on which this beat was the last.
    pub fn handle_disconnect(&mut self, beat: &RankHeartbeat, now: Duration) {
        let _ = self.with(beat.member, |job, rank| job.disconnect(rank, beat, now));
    }

    /// Gives the reply if there is one yet, and else a verdict that says what is awaited.
    pub fn handle_act(&mut self, act: Act, payload: &[u8], now: Duration) -> Reply {
        self.with(act.member, |job, rank| job.act(rank, act, payload, now))?
    }

    /// The job of a rank that may commit an async or bounded step now. `pace` counts that step.
    pub fn handle_step(
        &mut self,
        member: u64,
        pace: Option<Pace>,
        now: Duration,
    ) -> Result<u64, Error> {
        self.with(member, |job, rank| {
            job.standing_of(rank, member)?;
            match job.ranks[rank].standing {
                _ if job.is_sync() => Err(job.invalid("its ranks commit their steps together")),
                Standing::Running if job.settings.mode() == JobMode::Bounded => {
                    job.ranks[rank].committed_steps = pace.map_or(0, |pace| pace.steps);
                    Ok(job.id)
                }
                Standing::Running => {
                    job.note_pace(rank, pace, now);
                    Ok(job.id)
                }
                _ => Err(job.invalid(format_args!("rank {rank} has finished"))),
            }
        })?
    }

    /// A commit has been applied, or there is no telling when it will be.
    pub fn handle_applied(
        &mut self,
        job: u64,
        commit: u64,
        result: Result<(), Error>,
        now: Duration,
    ) {
        if let Some(job) = self.jobs.get_mut(&job) {
            job.applied(commit, result, now);
            self.effects.append(&mut job.effects);
        }
    }

    pub fn handle_tick(&mut self, now: Duration) {
        for job in self.jobs.values_mut() {
            job.tick(now);
            self.effects.append(&mut job.effects);
        }
        let over =
            |job: &&Job| job.is_dormant() && now.saturating_sub(job.heard) > SESSION_LIFETIME;
        if let Some(id) = self.jobs.values().find(over).map(|job| job.id) {
            self.remove(id);
        }
    }

    /// One member's job, or else those that run and the last of each name.
    pub fn list(&self, member: Option<u64>) -> Vec<JobUsage> {
        let shown = |job: &&Job| match member {
            Some(member) => self.members.get(&member).is_some_and(|&(id, _)| id == job.id),
            None => {
                let mut newer = self.jobs.range(job.id + 1..);
                !job.is_dormant() || newer.all(|(_, it)| it.settings.name != job.settings.name)
            }
        };
        // The list travels in one header, of which the ranks' numbers can take nearly half.
        let mut reason_bytes = MAX_HEADER_BYTES / 4;
        self.jobs.values().filter(shown).map(|job| job.usage(&mut reason_bytes)).collect()
    }

    /// Adds to the time that a rank has spent waiting.
    pub fn handle_waited(&mut self, member: u64, time: Duration) {
        let place =
            self.members.get(&member).and_then(|&(id, rank)| Some((self.jobs.get_mut(&id)?, rank)));
        place.into_iter().for_each(|(job, rank)| job.ranks[rank].waited += time);
    }

    fn create(&mut self, settings: &JobSettings, now: Duration) -> Result<u64, Error> {
        self.make_room(settings)?;
        self.last_id += 1;
        self.jobs.insert(self.last_id, Job::new(self.last_id, settings.clone(), now));
        Ok(self.last_id)
    }

    /// Forgets the oldest jobs that are over, until a new one fits. If it cannot, it forgets none.
    fn make_room(&mut self, settings: &JobSettings) -> Result<(), Error> {
        let mut dormant: Vec<_> = self.jobs.values().filter(|job| job.is_dormant()).collect();
        dormant.sort_by_key(|job| job.heard);
        let mut dormant = dormant.into_iter();
        let mut ranks: u32 = self.jobs.values().map(|job| job.settings.size).sum();
        let mut forgotten = Vec::new();
        loop {
            let why = if self.jobs.len() - forgotten.len() >= MAX_JOBS {
                format!("{MAX_JOBS} jobs are running already")
            } else if ranks + settings.size > MAX_RANKS_IN_ALL {
                format!(
                    "job {:?}: the running jobs have {ranks} ranks, and {} more would pass the \
                     cluster's limit of {MAX_RANKS_IN_ALL}",
                    settings.name, settings.size
                )
            } else {
                break;
            };
            let oldest = dormant.next().ok_or(Error::invalid(why))?;
            ranks -= oldest.settings.size;
            forgotten.push(oldest.id);
        }
        forgotten.into_iter().for_each(|id| self.remove(id));
        Ok(())
    }

    fn remove(&mut self, id: u64) {
        self.jobs.remove(&id);
        self.members.retain(|_, &mut (job, _)| job != id);
    }

    fn with<T>(
        &mut self,
        member: u64,
        work: impl FnOnce(&mut Job, usize) -> T,
    ) -> Result<T, Error> {
        let unknown =
            || Error::new(ErrorKind::NotFound, "the coordinator no longer knows this job");
        let &(id, rank) = self.members.get(&member).ok_or_else(unknown)?;
        let job = self.jobs.get_mut(&id).expect("members go with their job");
        let result = work(job, rank);
        self.effects.append(&mut job.effects);
        Ok(result)
    }
}

fn check(settings: &JobSettings, rank: u32) -> Result<(), String> {
    let size = settings.size;
    shardwell_wire::table::settings::check_name_of("job", &settings.name)?;
    match JobMode::try_from(settings.mode) {
        _ if !(1..=MAX_RANKS).contains(&size) => {
            Err(format!("size must be from 1 to {MAX_RANKS}, not {size}"))
        }
        _ if rank >= size => Err(format!("rank must be below the size, {size}, but is {rank}")),
        _ if settings.heartbeat_micros == 0 || settings.stall_micros == 0 => {
            Err("timeouts must be above zero".into())
        }
        Ok(JobMode::Geo) if settings.k == 0 => Err("Geo needs k of at least 1".into()),
        mode => mode.map(drop).map_err(|_| "the mode is of no known kind".into()),
    }
}

impl Job {
    /// Whether a process that asks for this rank belongs here, rather than in a new job.
    fn is_open_to(
        &self,
        settings: &JobSettings,
        rank: usize,
        restarted: bool,
        newest: bool,
    ) -> bool {
        let standing = self.ranks.get(rank).map(|it| it.standing);
        if !self.is_dormant() {
            return standing != Some(Standing::Finished) || restarted || self.revived;
        }
        // Where all have failed, a process that nobody restarted begins another run.
        let goes_on = restarted || self.ranks.iter().any(|it| it.standing == Standing::Finished);
        *settings == self.settings
            && match standing {
                Some(Standing::Waiting) => goes_on,
                Some(Standing::Lost) => goes_on && newest,
                _ => restarted && newest,
            }
    }
}
