//! `shardwell run`, as two processes that each clean up if the other is killed.
//!
//! The guard is the one that the user started. Its child, the supervisor, has a session of its
//! own, and is the parent of the workers.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, kill_process};

use crate::crew::Crew;
use crate::events::{Event, Events};
use crate::step::{self, Launcher};
use crate::worker::{self, Team, Worker, exit_code};
use crate::{LaunchError, LocalCluster, LocalOptions, Program, Reach, cannot, family, pmix, reach};

/// What to run.
pub struct Plan {
    pub servers: Option<u32>,
    pub workers: Option<u32>,
    pub replicas: Option<u32>,
    /// For each worker.
    pub restarts: u32,
    pub host_pmix: bool,
    pub reach: Reach,
    pub http: Option<shardwell_server::HttpConfig>,
    /// How long workers have between being asked to end and being killed.
    pub grace: Duration,
    /// How long a launcher's tasks wait for one another.
    pub start_timeout: Option<Duration>,
    /// Where they meet without PMIx.
    pub meet_in: PathBuf,
    /// A `.py` script or a program, and its arguments.
    pub command: Vec<OsString>,
}

/// An exit status, and a line that explains it unless another process has.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Ending {
    #[prost(uint32, tag = "1")]
    pub code: u32,
    #[prost(string, tag = "2")]
    pub why: String,
}

impl Ending {
    pub(crate) fn failed(why: impl ToString) -> Self {
        Self { code: 1, why: why.to_string() }
    }
}

impl From<LaunchError> for Ending {
    fn from(error: LaunchError) -> Self {
        match error {
            LaunchError::Invalid(why) => Self { code: 2, why },
            LaunchError::Failed(why) => Self::failed(why),
            LaunchError::Interrupted => Self { code: 130, why: String::new() },
        }
    }
}

/// Starts the supervisor, passes signals on to it, and gives its exit status.
pub fn guard(mut supervisor: Command) -> Result<Ending, LaunchError> {
    // A shell that ran `exec` may have left children here that are none of ours.
    let strangers = family::children();
    family::adopt_orphans();
    let events = Events::new(None)?;
    let mut supervisor = supervisor.spawn().map_err(cannot("start the supervisor"))?;
    loop {
        if let Some(status) = supervisor.try_wait().map_err(cannot("wait for the supervisor"))? {
            family::end_descendants(&strangers);
            return Ok(Ending { code: exit_code(status).into(), why: String::new() });
        }
        if let Event::Signal(signal) = events.next() {
            let _ = kill_process(Pid::from_child(&supervisor), signal);
        }
    }
}

/// Runs the plan for as long as `guard` lives.
pub fn supervise(program: &Program, plan: &Plan, guard: u32) -> Result<Ending, LaunchError> {
    // Ctrl-C and a kill of the guard's group must not reach this process before it has cleaned up.
    let _ = rustix::process::setsid();
    family::adopt_orphans();
    let events = Events::new(Some(guard))?;
    match Launcher::detect()? {
        Some(launcher) => step::take_part(program, plan, &launcher, &events),
        None => run_here(program, plan, &events),
    }
}

fn run_here(program: &Program, plan: &Plan, events: &Events) -> Result<Ending, LaunchError> {
    let command_line = worker::command_line(program, plan)?;
    let [replicas, workers] = [plan.replicas, plan.workers].map(|it| it.unwrap_or(1));
    let servers = plan.servers.unwrap_or(replicas);
    let host = plan.host_pmix.then(|| pmix::Host::start(workers, events)).transpose()?;
    let options = LocalOptions {
        servers: servers as usize,
        replicas,
        stay: true,
        http: plan.http.clone(),
        max_memory: None,
        reach: plan.reach.clone(),
    };
    let cluster = LocalCluster::start(program, &options, || events.is_interrupted())?;
    let chain = Team {
        address: cluster.address(),
        workers,
        local_workers: workers,
        master_host: "127.0.0.1".into(),
        master_port: reach::free_port()?.into(),
    };
    let start = |rank, restarts| {
        let mut variables = chain.variables(Some(cluster.token()), rank);
        variables
            .extend(host.as_ref().map(|it| it.variables(rank)).transpose()?.unwrap_or_default());
        Worker::start(&command_line, variables, rank, restarts)
    };
    let (servers, mut crew) = (cluster.pids(), Crew::new(plan, 0..workers as usize, &start));
    loop {
        // An abort comes before the exits that it causes.
        if let Some(fault) = host.as_ref().and_then(|host| host.fault(crew.ended())) {
            crew.fail(fault);
        }
        let running = crew.tend();
        for (pid, status) in std::mem::take(&mut crew.others) {
            if let Some(index) =
                servers.iter().position(|&server| server == pid).filter(|_| cluster.depends_on(pid))
            {
                crew.fail(Ending::failed(format!(
                    "server {index} ended before the workers ({status})"
                )));
            }
        }
        if !running {
            break;
        }
        if let Event::Signal(signal) = events.next() {
            crew.end(signal);
        }
    }
    Ok(crew.disband(|| events.is_interrupted()).unwrap_or_default())
}
