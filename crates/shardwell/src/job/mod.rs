//! The handle to one rank of a job.

mod checkpoint;
mod ending;
mod geo;
mod heartbeat;
mod options;
mod step;
mod values;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, TryLockError, Weak};
use std::time::{Duration, Instant};

use prost::Message;
use shardwell_memory::Buffer;
use shardwell_model::limits::HEARTBEAT;
use shardwell_model::random_u64;
use shardwell_wire::messages::act::{Op, Plain};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Act, Enter, JobMode, JobSettings, ListJobs, Verdict, request};

use self::geo::Geo;
use self::heartbeat::Liveness;
pub use self::options::{JobOptions, Mode, OnLost};
pub use self::step::Step;
use crate::per_process::PerProcess;
use crate::threads::lock;
use crate::transport::{Call, Deadline, Purpose, TICK};
use crate::{Cluster, Error, ErrorKind, JobStatus, Result, WorkerStatus};

/// One rank's place among the workers that train together. Clones share it, and their calls
/// take turns.
///
/// Call [`finish`](Self::finish) when the rank is done: one that is dropped without is lost. If
/// steps of a geo job go with it, that is printed and an exit status of 0 becomes 1.
#[derive(Clone)]
pub struct Job(Arc<Shared>);

struct Shared {
    cluster: Cluster,
    enter: Enter,
    settings: JobSettings,
    liveness: Arc<Liveness>,
    caller: PerProcess<Caller>,
}

impl Shared {
    fn caller(&self) -> &Caller {
        self.caller.get(|_| Caller::new(None, None))
    }

    /// Whether this process entered the job, and has not left it.
    fn is_mine(&self) -> bool {
        self.caller().heartbeat.is_some() && !self.caller().ended.load(SeqCst)
    }
}

/// What each process that uses the handle has of its own.
struct Caller {
    id: u64,
    /// The last act's number. It is held while one is under way.
    acts: Mutex<u64>,
    txns: AtomicU64,
    /// Only the process that entered the job has these.
    heartbeat: Option<Mutex<Option<Sender<()>>>>,
    geo: Option<Arc<Geo>>,
    ended: AtomicBool,
    /// The handle that ends the rank when the process exits.
    watched: Mutex<Weak<Job>>,
    /// Why the rank is then to be given up, whatever the exit status.
    failure: Mutex<Option<String>>,
}

impl Caller {
    fn new(heartbeat: Option<Sender<()>>, geo: Option<Arc<Geo>>) -> Self {
        let heartbeat = heartbeat.map(|stop| Mutex::new(Some(stop)));
        Self {
            id: random_u64(),
            acts: 0.into(),
            txns: 0.into(),
            heartbeat,
            geo,
            ended: false.into(),
            watched: Mutex::default(),
            failure: Mutex::default(),
        }
    }
}

impl Cluster {
    /// Joins the job of this name, which its first rank creates.
    pub fn job(&self, name: &str, options: JobOptions) -> Result<Job> {
        let client = self.client();
        let (settings, rank) = options.resolve(name)?;
        let deadline = self.begin()?;
        let geo = if settings.mode() == JobMode::Geo {
            Some(Geo::attach(self, settings.size)?)
        } else {
            None
        };
        let member = random_u64();
        let restarted = options::is_restarted();
        let enter = Enter { settings: Some(settings.clone()), rank, member, restarted };
        // It ends, since whoever holds the rank either beats or is lost.
        let verdict = loop {
            let call = request::Call::Enter(enter.clone());
            match client.ask_coordinator(call, Purpose::Read, &deadline)? {
                Answer::Verdict(verdict) if verdict.kind() == Kind::Pending => {
                    deadline.pause(TICK)?
                }
                Answer::Verdict(verdict) => break verdict,
                _ => return Err(Error::unexpected("a verdict")),
            }
        };
        let liveness = Liveness {
            unsent: 0.into(),
            steps: verdict.steps.into(),
            activity: 0.into(),
            troubled: (verdict.kind() == Kind::Troubled).into(),
        };
        let liveness = Arc::new(liveness);
        let heartbeat =
            heartbeat::start(client.clone(), member, options.heartbeat_timeout, liveness.clone())?;
        let caller = PerProcess::new(Caller::new(Some(heartbeat), geo));
        Ok(Job(Arc::new(Shared { cluster: self.clone(), enter, settings, liveness, caller })))
    }
}

impl Job {
    /// The job's name.
    pub fn name(&self) -> &str {
        &self.0.settings.name
    }

    /// This rank, from 0.
    pub fn rank(&self) -> u32 {
        self.0.enter.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.0.settings.size
    }

    /// The steps that have been applied: the job's if it is sync, and else this rank's.
    pub fn steps(&self) -> u64 {
        self.0.liveness.steps.load(SeqCst)
    }

    /// Waits until every unfinished rank is here. After `finish`, it waits until all have finished.
    pub fn barrier(&self) -> Result<()> {
        self.send_all()?;
        self.act(Op::Barrier(Plain {}), &[]).map(drop)
    }

    /// Stops counting in steps and barriers. Repeats are harmless, and so is a call in a fork.
    pub fn finish(&self) -> Result<()> {
        if !self.0.is_mine() {
            return Ok(());
        }
        self.send_all()?;
        self.act(Op::Finish(Plain {}), &[])?;
        self.mark_ended();
        Ok(())
    }

    /// Stops the heartbeat. Unless the rank has finished, it is lost at once, so that the others
    /// need not wait for a timeout.
    pub fn abandon(&self, why: &str) {
        if self.0.is_mine() {
            self.mark_ended();
            if let Ok(mut acts) = self.caller().acts.try_lock() {
                self.tell(&mut acts, Op::Leave(why.chars().take(200).collect()));
            }
        }
        if let Some(heartbeat) = &self.caller().heartbeat {
            *lock(heartbeat) = None;
        }
    }

    /// Each rank's standing.
    pub fn workers(&self) -> Result<Vec<WorkerStatus>> {
        let client = self.0.cluster.client();
        client.check_open()?;
        let call = request::Call::ListJobs(ListJobs { member: Some(self.0.enter.member) });
        match client.ask_coordinator(call, Purpose::Read, &client.deadline())? {
            Answer::JobList(mut list) if list.jobs.len() == 1 => {
                Ok(JobStatus::new(list.jobs.remove(0)).workers)
            }
            _ => Err(Error::new(ErrorKind::NotFound, "the coordinator no longer knows this job")),
        }
    }

    /// The largest of the unfinished ranks' numbers, once all have given theirs.
    #[doc(hidden)]
    pub fn largest(&self, number: f64) -> Result<f64> {
        self.act(Op::Largest(number), &[]).map(|(verdict, _)| verdict.largest)
    }

    /// What another process needs to act for this rank.
    #[doc(hidden)]
    pub fn describe(&self) -> Vec<u8> {
        self.0.enter.encode_to_vec()
    }

    #[doc(hidden)]
    pub fn resume(cluster: &Cluster, description: &[u8], steps: u64) -> Result<Self> {
        let enter =
            Enter::decode(description).map_err(|error| Error::invalid(error.to_string()))?;
        let settings = enter.settings.clone().unwrap_or_default();
        let caller = PerProcess::new(Caller::new(None, None));
        let liveness = Arc::new(Liveness { steps: steps.into(), ..Liveness::default() });
        Ok(Self(Arc::new(Shared { cluster: cluster.clone(), enter, settings, liveness, caller })))
    }

    fn caller(&self) -> &Caller {
        self.0.caller()
    }

    fn mark_ended(&self) {
        self.caller().ended.store(true, SeqCst);
        self.forget_exit();
        if let Some(geo) = &self.caller().geo {
            geo.detach(&self.0.cluster);
        }
    }

    /// Returns once all that this rank has written is on the servers.
    fn send_all(&self) -> Result<()> {
        self.0.cluster.flush()?;
        if let Some(geo) = &self.caller().geo {
            let has_steps = self.0.liveness.unsent.load(SeqCst) > 0;
            geo.exchange(&self.0.cluster)
                .map_err(|error| if has_steps { error.of_earlier_write() } else { error })?;
            self.0.liveness.note_sent();
        }
        Ok(())
    }

    /// Tells the coordinator of the steps so far at once, in case the process dies before a heartbeat.
    fn report_pace(&self) {
        if self.act(Op::Check(Plain {}), &[]).is_err() {
            self.0.liveness.troubled.store(true, SeqCst);
        }
    }

    /// Waits for as long as the coordinator says that other ranks are awaited.
    fn act(&self, op: Op, payload: &[u8]) -> Result<(Verdict, Buffer<u8>)> {
        let client = self.0.cluster.client();
        client.check_open()?;
        let deadline = client.deadline();
        let mut acts = loop {
            match self.caller().acts.try_lock() {
                Ok(acts) => break acts,
                Err(TryLockError::Poisoned(poisoned)) => break poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => deadline.pause(Duration::from_millis(1))?,
            }
        };
        *acts += 1;
        let mut op = Some(op);
        let mut payload = payload;
        let mut applying = None;
        // A successor may not know of an act that was pending.
        let repeats = client.topology()?.has_succession();
        let error = loop {
            let (verdict, bytes) = match self.ask(*acts, op.clone(), payload, &deadline) {
                Ok(answered) => answered,
                Err(error) if error.kind() == ErrorKind::Interrupted => break error,
                Err(error) => return Err(error),
            };
            if !repeats {
                op = None;
                payload = &[];
            }
            match verdict.kind() {
                Kind::Pending => {}
                Kind::Applying
                    if applying.get_or_insert_with(Instant::now).elapsed() < deadline.timeout => {}
                Kind::Applying => {
                    let why = format!(
                        "the step is committed, but a server has not applied it in {:?}",
                        deadline.timeout
                    );
                    return Err(Error::new(ErrorKind::OutcomeUnknown, why));
                }
                _ => {
                    if self.0.settings.mode() == JobMode::Sync && !self.caller().ended.load(SeqCst)
                    {
                        self.0.liveness.steps.store(verdict.steps, SeqCst);
                    }
                    return Ok((verdict, bytes));
                }
            }
            if let Err(error) = deadline.check_interrupt() {
                break error;
            }
        };
        self.tell(&mut acts, Op::Withdraw(Plain {}));
        Err(error)
    }

    /// An act that is answered at once, and whose failure the timeouts make up for.
    fn tell(&self, acts: &mut u64, op: Op) {
        let deadline = Deadline::brief(&self.0.cluster.client().options);
        *acts += 1;
        if let (Ok((verdict, _)), JobMode::Sync) =
            (self.ask(*acts, Some(op), &[], &deadline), self.0.settings.mode())
        {
            self.0.liveness.steps.store(verdict.steps, SeqCst);
        }
    }

    fn ask(
        &self,
        number: u64,
        op: Option<Op>,
        payload: &[u8],
        deadline: &Deadline,
    ) -> Result<(Verdict, Buffer<u8>)> {
        let client = self.0.cluster.client();
        let caller = self.caller();
        let wait_millis = (deadline.timeout / 2).min(HEARTBEAT).as_millis() as u32;
        let pace = caller.heartbeat.is_some().then(|| self.0.liveness.pace());
        let act =
            Act { member: self.0.enter.member, caller: caller.id, number, wait_millis, pace, op };
        let mut deadline = deadline.clone();
        deadline.suspect_after += Duration::from_millis(wait_millis.into());
        client.retry(&deadline, |topology, deadline| {
            let call = Call::new(request::Call::Act(act.clone())).with_arrays([payload]);
            let response = client.with_session(|session| {
                session.call(&topology.coordinator, call, Purpose::Read, deadline)
            })?;
            match response.answer {
                Answer::Verdict(verdict) => Ok((verdict, response.arrays)),
                _ => Err(Error::unexpected("a verdict")),
            }
        })
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Job")
            .field("name", &self.name())
            .field("rank", &self.rank())
            .finish()
    }
}
