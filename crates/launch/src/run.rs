//! `shardwell run`, as two processes that each clean up if the other is killed.
//!
//! The guard is the one that the user started. Its child, the supervisor, has a session of its
//! own, holds the coordinator, and is the parent of the servers and workers.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, wait};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::worker::{self, Worker};
use crate::{LaunchError, LocalCluster, Program, cannot, family};

/// How long workers have between being asked to end and being killed.
const GRACE: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(50);

/// What to run.
pub struct Plan {
    pub servers: usize,
    pub workers: usize,
    /// For each worker.
    pub restarts: u32,
    /// A `.py` script or a program, and its arguments.
    pub command: Vec<OsString>,
}

/// The signals that ask for an end, and the one that tells of a child's.
fn signals() -> Result<Receiver<Signal>, LaunchError> {
    let signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGCHLD]);
    let (mut signals, (sender, receiver)) = (signals.map_err(cannot("handle signals"))?, channel());
    std::thread::spawn(move || {
        signals.forever().filter_map(Signal::from_named_raw).try_for_each(|it| sender.send(it))
    });
    Ok(receiver)
}

/// As a shell reports it.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

/// Starts the supervisor, passes signals on to it, and gives its exit status.
pub fn guard(mut supervisor: Command) -> Result<u8, LaunchError> {
    // A shell that ran `exec` may have left children here that are none of ours.
    let strangers = family::children();
    family::adopt_orphans();
    let signals = signals()?;
    let mut supervisor = supervisor.spawn().map_err(cannot("start the supervisor"))?;
    loop {
        if let Some(status) = supervisor.try_wait().map_err(cannot("wait for the supervisor"))? {
            family::end_descendants(&strangers);
            return Ok(exit_code(status));
        }
        if let Some(signal) = signals.recv_timeout(TICK).ok().filter(|&it| it != Signal::CHILD) {
            let _ = kill_process(Pid::from_child(&supervisor), signal);
        }
    }
}

/// Runs the plan for as long as `guard` lives. Gives the exit status, and a line that explains it.
pub fn supervise(
    program: &Program,
    plan: &Plan,
    guard: u32,
) -> Result<(u8, Option<String>), LaunchError> {
    // Ctrl-C and a kill of the guard's group must not reach this process before it has cleaned up.
    let _ = rustix::process::setsid();
    family::adopt_orphans();
    let (command_line, signals) = (worker::command_line(program, plan)?, signals()?);
    let interrupted =
        || signals.try_iter().any(|it| it != Signal::CHILD) || family::is_orphaned(guard);
    let cluster = LocalCluster::start(program, plan.servers, None, interrupted)?;
    let environment = worker::environment(&cluster, plan.workers)?;

    let start = |rank, restarts| Worker::start(&command_line, &environment, rank, restarts);
    let mut run = Run {
        workers: Vec::new(),
        start: &start,
        most_restarts: plan.restarts,
        servers: cluster.pids(),
        failure: None,
        deadline: None,
    };
    let started = (0..plan.workers)
        .try_for_each(|rank| start(rank, 0).map(|worker| run.workers.push(worker)));
    while started.is_ok() && run.reap() && !family::is_orphaned(guard) {
        match signals.recv_timeout(TICK) {
            Ok(signal) if signal != Signal::CHILD => run.end(signal),
            _ if run.deadline.is_some_and(|deadline| Instant::now() >= deadline) => {
                run.end(Signal::KILL)
            }
            _ => {}
        }
    }
    run.end(Signal::KILL);
    drop(cluster);
    family::end_descendants(&[]);

    // What the workers wrote last may still be in their pipes.
    let relays: Vec<_> = run.workers.into_iter().flat_map(|worker| worker.relays).collect();
    while !relays.iter().all(|relay| relay.is_finished()) && !interrupted() {
        std::thread::sleep(Duration::from_millis(1));
    }
    started.map(|()| run.failure.map_or((0, None), |(code, why)| (code, Some(why))))
}

struct Run<'a> {
    /// Those that have failed and been replaced too.
    workers: Vec<Worker>,
    start: &'a dyn Fn(usize, u32) -> Result<Worker, LaunchError>,
    most_restarts: u32,
    servers: Vec<u32>,
    /// The first: an exit status, and what happened.
    failure: Option<(u8, String)>,
    /// When the workers that have been asked to end are killed.
    deadline: Option<Instant>,
}

impl Run<'_> {
    /// Takes note of every child that has ended, and says whether any worker still runs.
    fn reap(&mut self) -> bool {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let status = ExitStatus::from_raw(status.as_raw());
            if let Some(at) = self.workers.iter().position(|it| it.running && it.pid == pid) {
                self.workers[at].running = false;
                if !status.success() {
                    self.replace(at, status);
                }
            } else if let Some(index) =
                self.servers.iter().position(|&it| it == pid.as_raw_pid() as u32)
            {
                self.fail(1, format!("server {index} ended before the workers ({status})"));
            }
        }
        self.workers.iter().any(|worker| worker.running)
    }

    fn replace(&mut self, at: usize, status: ExitStatus) {
        let Worker { pid, rank, restarts, .. } = self.workers[at];
        if restarts == self.most_restarts || self.deadline.is_some() {
            let after =
                if restarts > 0 { format!(", after {restarts} restarts") } else { String::new() };
            return self
                .fail(exit_code(status), format!("rank {rank} failed first ({status}){after}"));
        }
        // Its loader processes would keep its connections open, and so hide its death.
        let _ = kill_process_group(pid, Signal::KILL);
        let (count, most) = (restarts + 1, self.most_restarts);
        let _ = writeln!(
            std::io::stderr(),
            "shardwell: rank {rank} failed ({status}); restart {count} of {most}"
        );
        match (self.start)(rank, count) {
            Ok(worker) => self.workers.push(worker),
            Err(error) => self.fail(1, error.to_string()),
        }
    }

    fn fail(&mut self, code: u8, why: String) {
        self.failure.get_or_insert((code, why));
        if self.deadline.is_none() {
            self.end(Signal::TERM);
        }
    }

    /// Asks the workers to end. A second Ctrl-C kills them.
    fn end(&mut self, signal: Signal) {
        let signal =
            if signal == Signal::INT && self.deadline.is_some() { Signal::KILL } else { signal };
        self.deadline.get_or_insert_with(|| Instant::now() + GRACE);
        for worker in self.workers.iter().filter(|worker| worker.running) {
            let _ = kill_process_group(worker.pid, signal)
                .or_else(|_| kill_process(worker.pid, signal));
        }
    }
}
