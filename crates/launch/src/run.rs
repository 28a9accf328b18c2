//! `shardwell run`, as two processes that each clean up if the other is killed.
//!
//! The guard is the one that the user started. Its child, the supervisor, has a session of its
//! own, and is the parent of the workers.

use std::process::Command;

use rustix::process::{Pid, kill_process};

use crate::agent::{self, Launcher};
use crate::error::{Ending, LaunchError, cannot};
use crate::events::{Event, Events};
use crate::local::{LocalCluster, LocalOptions};
use crate::plan::{Plan, Program};
use crate::worker::{self, Worker, WorkerEnv, exit_code};
use crate::worker_group::WorkerGroup;
use crate::{pmix, process_tree, reach};

/// Starts the supervisor, passes signals on to it, and gives its exit status.
pub fn guard(mut supervisor: Command) -> Result<Ending, LaunchError> {
    // A shell that ran `exec` may have left children here that are none of ours.
    let strangers = process_tree::children();
    process_tree::adopt_orphans();
    let events = Events::new(None)?;
    let mut supervisor = supervisor.spawn().map_err(cannot("start the supervisor"))?;
    loop {
        if let Some(status) = supervisor.try_wait().map_err(cannot("wait for the supervisor"))? {
            process_tree::end_descendants(&strangers);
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
    process_tree::adopt_orphans();
    let events = Events::new(Some(guard))?;
    match Launcher::detect()? {
        Some(launcher) => agent::run(program, plan, &launcher, &events),
        None => run_here(program, plan, &events),
    }
}

fn run_here(program: &Program, plan: &Plan, events: &Events) -> Result<Ending, LaunchError> {
    let command_line = worker::command_line(program, plan)?;
    let [replicas, workers] = [plan.replicas, plan.workers].map(|it| it.unwrap_or(1));
    let servers = plan.servers.unwrap_or(replicas);
    let host = if plan.host_pmix { Some(pmix::Host::start(workers, events)?) } else { None };
    let options = LocalOptions {
        servers: servers as usize,
        replicas,
        stay: true,
        http: plan.http.clone(),
        max_memory: None,
        max_disk: None,
        data: plan.data.clone(),
        reach: plan.reach.clone(),
        encrypts: plan.encrypts,
    };
    let cluster = LocalCluster::start(program, &options, || events.is_interrupted())?;
    let env = WorkerEnv {
        address: cluster.address(),
        workers,
        local_workers: workers,
        master_host: "127.0.0.1".into(),
        master_port: reach::free_port()?.into(),
    };
    let start = |rank, restarts| {
        let mut variables = env.variables(Some(cluster.token()), rank, None);
        variables
            .extend(host.as_ref().map(|it| it.variables(rank)).transpose()?.unwrap_or_default());
        Worker::start(&command_line, variables, rank, restarts)
    };
    let servers = cluster.pids();
    let mut group = WorkerGroup::new(plan, 0..workers as usize, &start);
    loop {
        // An abort comes before the exits that it causes.
        if let Some(fault) = host.as_ref().and_then(|host| host.fault(group.ended())) {
            group.fail(fault);
        }
        let running = group.poll();
        for (pid, status) in std::mem::take(&mut group.others) {
            if let Some(index) = servers.iter().position(|&server| server == pid)
                && cluster.depends_on(pid)
            {
                group.fail(Ending::failed(format!(
                    "server {index} ended before the workers ({status})"
                )));
            }
        }
        if !running {
            break;
        }
        if let Event::Signal(signal) = events.next() {
            group.end(signal);
        }
    }
    Ok(group.shut_down(|| events.is_interrupted()).unwrap_or_default())
}
