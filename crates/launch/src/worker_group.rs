//! The workers under one supervisor: their restarts, their first failure, and their end.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::{Signal, WaitOptions, kill_process, kill_process_group, wait};

use crate::error::{Ending, LaunchError};
use crate::plan::Plan;
use crate::process_tree;
use crate::worker::{Worker, exit_code};

/// Starts a worker, given its rank and how often that rank has been restarted.
pub(crate) type Start<'a> = &'a dyn Fn(usize, u32) -> Result<Worker, LaunchError>;

pub(crate) struct WorkerGroup<'a> {
    /// Includes the workers that have failed and been replaced.
    workers: Vec<Worker>,
    start: Start<'a>,
    plan: &'a Plan,
    /// The other children that have ended.
    pub(crate) others: Vec<(u32, ExitStatus)>,
    failure: Option<Ending>,
    /// When the workers that have been asked to end are killed.
    deadline: Option<Instant>,
    passed_on: Vec<Signal>,
}

impl<'a> WorkerGroup<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        ranks: impl IntoIterator<Item = usize>,
        start: Start<'a>,
    ) -> Self {
        let mut group = Self {
            workers: Vec::new(),
            start,
            plan,
            others: Vec::new(),
            failure: None,
            deadline: None,
            passed_on: Vec::new(),
        };
        for rank in ranks {
            if group.failure.is_none() {
                group.start_worker(rank, 0);
            }
        }
        group
    }

    /// Takes note of every child that has ended, and says whether any worker still runs.
    pub(crate) fn poll(&mut self) -> bool {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.end(Signal::KILL);
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let status = ExitStatus::from_raw(status.as_raw());
            match self.workers.iter().position(|it| it.running && it.pid == pid) {
                Some(at) => {
                    self.workers[at].running = false;
                    if !status.success() {
                        self.replace(at, status);
                    }
                }
                None => self.others.push((pid.as_raw_pid() as u32, status)),
            }
        }
        self.workers.iter().any(|worker| worker.running)
    }

    /// The ranks of the workers that have ended.
    pub(crate) fn ended(&self) -> impl Iterator<Item = usize> {
        self.workers.iter().filter(|worker| !worker.running).map(|worker| worker.rank)
    }

    pub(crate) fn fail(&mut self, failure: Ending) {
        self.failure.get_or_insert(failure);
        if self.deadline.is_none() {
            self.end(Signal::TERM);
        }
    }

    /// Asks the workers to end. A second Ctrl-C kills them, and a second SIGTERM is not passed on:
    /// a scheduler sends one to every process of a job.
    pub(crate) fn end(&mut self, signal: Signal) {
        let signal = match (signal, self.passed_on.contains(&signal)) {
            (Signal::INT, true) => Signal::KILL,
            (_, true) => return,
            (signal, false) => signal,
        };
        self.passed_on.push(signal);
        self.deadline.get_or_insert_with(|| Instant::now() + self.plan.grace);
        for worker in self.workers.iter().filter(|worker| worker.running) {
            let _ = kill_process_group(worker.pid, signal)
                .or_else(|_| kill_process(worker.pid, signal));
        }
    }

    /// Ends every descendant, and returns the first failure.
    pub(crate) fn shut_down(self, mut interrupted: impl FnMut() -> bool) -> Option<Ending> {
        process_tree::end_descendants(&[]);
        // What the workers wrote last may still be in their pipes.
        let relays: Vec<_> = self.workers.into_iter().flat_map(|worker| worker.relays).collect();
        while !relays.iter().all(|relay| relay.is_finished()) && !interrupted() {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.failure
    }

    fn start_worker(&mut self, rank: usize, restarts: u32) {
        match (self.start)(rank, restarts) {
            Ok(worker) => self.workers.push(worker),
            Err(error) => self.fail(error.into()),
        }
    }

    fn replace(&mut self, at: usize, status: ExitStatus) {
        let Worker { pid, rank, restarts, .. } = self.workers[at];
        if restarts == self.plan.restarts || self.deadline.is_some() {
            let after =
                if restarts > 0 { format!(", after {restarts} restarts") } else { String::new() };
            let why = format!("rank {rank} failed first ({status}){after}");
            return self.fail(Ending { code: exit_code(status).into(), why });
        }
        // Its loader processes would keep its connections open, and so hide its death.
        let _ = kill_process_group(pid, Signal::KILL);
        let count = restarts + 1;
        let most = self.plan.restarts;
        let _ = writeln!(
            std::io::stderr(),
            "shardwell: rank {rank} failed ({status}); restart {count} of {most}"
        );
        self.start_worker(rank, count);
    }
}
