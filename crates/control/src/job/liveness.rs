//! How ranks come, show that they live, and go.

use std::time::Duration;

use shardwell_model::limits::RECONNECT_GRACE;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::job_usage::Standing;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{JobSettings, Pace, RankHeartbeat, Verdict};

use super::Effect;
use super::state::{Job, Pending, Rank, Wait};

/// The most ranks whose fate one message spells out.
const MOST_NAMED: usize = 8;

impl Job {
    /// Says whether the member has the rank. If not, it must ask again.
    pub(super) fn enter(
        &mut self,
        settings: &JobSettings,
        rank: usize,
        member: u64,
        now: Duration,
    ) -> Result<bool, Error> {
        if let Some(((what, theirs), (_, ours))) = describe(&self.settings)
            .into_iter()
            .zip(describe(settings))
            .find(|(theirs, ours)| theirs != ours)
        {
            return Err(self.invalid(format_args!(
                "rank {rank} gives {what} {ours}, but the job has {theirs}"
            )));
        }
        let dormant = self.is_dormant();
        let old = &mut self.ranks[rank];
        if old.standing == Standing::Running {
            // The holder may be dead, with one last beat still on its way.
            if old.beat < *old.claims.entry(member).or_insert(old.beat) + 2 {
                return Ok(false);
            }
            return Err(self.invalid(format_args!("another process is running as rank {rank}")));
        }
        // A save is a cut between steps, so nobody may come and step while one is under way.
        if self.leader.as_ref().is_some_and(|(leader, _)| *leader != rank) {
            return Ok(false);
        }
        let first = old.standing == Standing::Waiting;
        let steps = old.pace.steps.max(old.committed_steps);
        let untold = if first { std::mem::take(&mut old.untold) } else { Vec::new() };
        let era = if first { old.era } else { self.era };
        let why_lost = std::mem::take(&mut old.why_lost);
        self.revived |= dormant && !first;
        self.reply(rank, Err(self.invalid("another process has taken this rank")), now);
        self.leader.take_if(|(leader, _)| *leader == rank);
        let running = self.ranks.iter().filter(|it| it.standing == Standing::Running);
        let slowest = running.clone().map(|it| it.pace.steps.saturating_add(it.excused)).min();
        let has_finished =
            |other: usize| other != rank && self.ranks[other].standing == Standing::Finished;
        let went_on = slowest.is_some() || (0..self.ranks.len()).any(has_finished);
        let catches_up = !first && self.settings.go_on && went_on;
        self.forget_finals();
        self.ranks[rank] = Rank {
            standing: Standing::Running,
            member,
            pace: Pace { activity: 0, steps },
            excused: if catches_up { slowest.unwrap_or(0).saturating_sub(steps) } else { 0 },
            late: catches_up || !first && !self.settings.go_on,
            deadline: now + self.heartbeat_timeout(),
            active: now,
            era,
            why_lost,
            untold,
            ..Rank::default()
        };
        self.heard = now;
        self.regroup(now);
        Ok(true)
    }

    /// An error for a member that no longer has its rank.
    pub(super) fn standing_of(&self, rank: usize, member: u64) -> Result<Verdict, Error> {
        let state = &self.ranks[rank];
        if state.member != member || state.standing == Standing::Lost {
            return Err(self.loss(&[rank]).within("this process is out of the job"));
        }
        let troubled = !state.untold.is_empty() || state.era < self.era;
        Ok(Verdict {
            steps: self.steps_of(rank),
            ..Verdict::of(if troubled { Kind::Troubled } else { Kind::Done })
        })
    }

    pub(super) fn beat(
        &mut self,
        rank: usize,
        beat: &RankHeartbeat,
        now: Duration,
    ) -> Result<Verdict, Error> {
        let verdict = self.standing_of(rank, beat.member)?;
        let deadline = now + self.heartbeat_timeout();
        let state = &mut self.ranks[rank];
        // A beat that is sent again shows that the connection is back.
        if beat.number >= state.beat {
            state.beat = beat.number;
            state.deadline = deadline;
            state.disconnected = false;
            self.heard = now;
        }
        self.note_pace(rank, beat.pace, now);
        Ok(verdict)
    }

    pub(super) fn note_pace(&mut self, rank: usize, pace: Option<Pace>, now: Duration) {
        let state = &mut self.ranks[rank];
        if let Some(pace) = pace.filter(|pace| pace.activity > state.pace.activity) {
            state.pace = pace;
            state.active = now;
            state.late = false;
            self.release_bounded(now);
        }
    }

    pub(super) fn disconnect(&mut self, rank: usize, beat: &RankHeartbeat, now: Duration) {
        let state = &mut self.ranks[rank];
        if (state.member, state.beat) == (beat.member, beat.number) {
            state.deadline = state.deadline.min(now + RECONNECT_GRACE);
            state.disconnected = true;
        }
    }

    pub(super) fn tick(&mut self, now: Duration) {
        let heartbeat = self.heartbeat_timeout();
        let stall = self.stall_timeout();
        for rank in 0..self.ranks.len() {
            let state = &self.ranks[rank];
            let leads = self.leader.as_ref().is_some_and(|it| it.0 == rank);
            let silent = now > state.deadline;
            let idle = now.saturating_sub(state.active) > stall;
            let why = match state.standing {
                Standing::Running if silent && state.disconnected => "died".into(),
                Standing::Running if silent => format!("sent no heartbeat for {heartbeat:?}"),
                Standing::Running if idle && state.pending.is_none() && !leads => {
                    format!("made no step for {stall:?}")
                }
                Standing::Waiting if idle => format!("did not join within {stall:?}"),
                Standing::Finished if silent && (leads || state.pending.is_some()) => {
                    self.reply(rank, Err(self.invalid("this rank fell silent")), now);
                    self.leader.take_if(|(leader, _)| *leader == rank);
                    self.regroup(now);
                    continue;
                }
                Standing::Lost
                    if idle
                        && self.counts(rank)
                        && self.ranks.iter().any(|it| it.pending.is_some()) =>
                {
                    format!("did not come back within {stall:?}")
                }
                _ => continue,
            };
            self.lose(rank, why, now);
        }
        if self.needed > 0 {
            // A restore may have waited long enough for a finished rank.
            self.meet(now);
        }
    }

    pub(super) fn lose(&mut self, rank: usize, why: String, now: Duration) {
        self.effects.push(Effect::Lost(format!("job {:?}: rank {rank} {why}", self.settings.name)));
        self.ranks[rank].why_lost = why;
        self.reply(rank, Err(self.loss(&[rank]).within("this process is out of the job")), now);
        if self.ranks[rank].standing != Standing::Running {
            self.ranks[rank].era = self.era;
        }
        self.depart(rank, Standing::Lost, now);
        if !self.settings.go_on {
            let era = self.ranks[rank].era;
            self.era = self.era.max(era + 1);
            for other in 0..self.ranks.len() {
                let state = &mut self.ranks[other];
                if state.standing != Standing::Lost
                    && state.era <= era
                    && state.untold.len() < MOST_NAMED
                    && !state.untold.contains(&rank)
                {
                    state.untold.push(rank);
                }
                // A committed step has happened, and its ranks hear of the loss at their next.
                if !matches!(state.pending, None | Some(Pending { wait: Wait::Applying, .. }))
                    && let Err(error) = self.tell_losses(other)
                {
                    self.reply(other, Err(error), now);
                }
            }
        }
        self.regroup(now);
    }

    /// For a rank that does not wait. [`regroup`](Self::regroup) must follow.
    pub(super) fn depart(&mut self, rank: usize, standing: Standing, now: Duration) {
        let steps = self.steps_of(rank);
        let state = &mut self.ranks[rank];
        if std::mem::replace(&mut state.standing, standing) == Standing::Running {
            state.pace.steps = steps;
            self.effects.push(Effect::farewell(self.id, state.member));
        }
        state.active = now;
        state.download = None;
        self.mailbox.release(std::mem::take(&mut state.upload));
        self.leader.take_if(|(leader, _)| *leader == rank);
    }

    /// Looks at every wait again, after the ranks that count have changed.
    pub(super) fn regroup(&mut self, now: Duration) {
        self.needed = (0..self.ranks.len()).filter(|&rank| self.counts(rank)).count();
        self.lost = self.ranks.iter().filter(|it| it.standing == Standing::Lost).count();
        self.deliver(now);
        self.release_bounded(now);
        self.meet(now);
    }

    /// An error if the rank should hear of a loss.
    pub(super) fn tell_losses(&mut self, rank: usize) -> Result<(), Error> {
        let mut lost = std::mem::take(&mut self.ranks[rank].untold);
        let era = self.ranks[rank].era;
        if self.lost > 0 && !self.settings.go_on {
            let visible = |&other: &usize| {
                self.ranks[other].standing == Standing::Lost && self.ranks[other].era >= era
            };
            lost.extend((0..self.ranks.len()).filter(visible));
        }
        lost.sort_unstable();
        lost.dedup();
        if lost.is_empty() { Ok(()) } else { Err(self.loss(&lost)) }
    }

    pub(super) fn loss(&self, ranks: &[usize]) -> Error {
        let fate = |&rank: &usize| format!("rank {rank} {}", self.ranks[rank].why_lost);
        let mut fates: Vec<_> = ranks.iter().take(MOST_NAMED).map(fate).collect();
        fates.extend(
            (ranks.len() > MOST_NAMED)
                .then(|| format!("{} more were lost", ranks.len() - MOST_NAMED)),
        );
        let message = format!("job {:?}: {}", self.settings.name, fates.join("; "));
        Error {
            ranks: ranks.iter().map(|&rank| rank as u32).collect(),
            ..Error::new(ErrorKind::WorkerLost, message)
        }
    }

    pub(super) fn heartbeat_timeout(&self) -> Duration {
        Duration::from_micros(self.settings.heartbeat_micros)
    }

    pub(super) fn stall_timeout(&self) -> Duration {
        Duration::from_micros(self.settings.stall_micros)
    }
}

fn describe(settings: &JobSettings) -> [(&'static str, String); 5] {
    let seconds = |micros| format!("{:?}", Duration::from_micros(micros));
    [
        ("size", settings.size.to_string()),
        ("mode", settings.describe_mode()),
        ("on_lost", if settings.go_on { "continue" } else { "raise" }.into()),
        ("heartbeat_timeout", seconds(settings.heartbeat_micros)),
        ("stall_timeout", seconds(settings.stall_micros)),
    ]
}
