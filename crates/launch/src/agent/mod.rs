//! The agent: `shardwell run` in one of a launcher's tasks, where it runs a server or a worker.
//!
//! The launcher carries only task 0's address and a token. All else is settled over a connection
//! to that task, the leader, which therefore knows who is missing, and hears at once of any death.

mod connection;
mod launcher;
mod leader;
mod rendezvous;
mod roles;
mod store;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use shardwell_server::{DataConfig, Phase, Role, Server, default_max_memory};

use self::connection::ControlConnection;
pub(crate) use self::launcher::Launcher;
use self::rendezvous::Rendezvous;
use crate::data;
use crate::error::{Ending, LaunchError, cannot};
use crate::events::{Event, Events};
use crate::plan::{Plan, Program};
use crate::protocol::{Assignment, Envelope, Instruction, Registration, Report};
use crate::reach::{self, BindAddress};
use crate::worker::{self, Worker};
use crate::worker_group::WorkerGroup;

/// How much longer than another task's own timeout this one waits for it.
const SLACK: Duration = Duration::from_secs(5);

pub(crate) fn run(
    program: &Program,
    plan: &Plan,
    launcher: &Launcher,
    events: &Events,
) -> Result<Ending, LaunchError> {
    let rendezvous = Rendezvous::new(launcher, plan)?;
    // What is wrong here goes to the leader, so that no task waits for this one.
    let (bind, command_line, failure) = match prepare(program, plan, &rendezvous) {
        Ok((bind, command_line)) => (bind, command_line, None),
        Err(error) => {
            (rendezvous.serve_at.map(|it| BindAddress::at(it.ip())), Vec::new(), Some(error.into()))
        }
    };
    let (leader, store) = match rendezvous.rank {
        0 => rendezvous
            .listen_as_leader(bind, plan)
            .map(|(leader, store)| (Some(std::thread::spawn(|| leader.lead())), store))?,
        _ => (None, rendezvous.store.clone()),
    };
    let (connection, token) = rendezvous.connect_to_leader(store, events)?;
    if leader.is_none() {
        rendezvous.store.clone().close(false);
    }
    let registration = Registration {
        rank: rendezvous.rank,
        host: reach::host_name(),
        loopback_id: reach::loopback_id(),
        advertised: bind.map(|bind| bind.advertised.to_string()),
        free_port: reach::free_port()?.into(),
        has_command: !command_line.is_empty(),
        servers: plan.servers,
        workers: plan.workers,
        replicas: plan.replicas,
        pid: std::process::id(),
        failure,
    };
    connection.send(&registration).map_err(cannot("reach task 0"))?;
    let connection = Arc::new(connection);
    let instructions = connection.clone();
    let sender = events.sender.clone();
    std::thread::spawn(move || {
        while let Ok(Envelope { instruction: instruction @ Some(_) }) = instructions.receive() {
            sender.send(Event::Instruction(instruction))?;
        }
        sender.send(Event::Instruction(None))
    });
    let deadline = Some(Instant::now() + rendezvous.timeout + SLACK);
    let mut agent = Agent {
        plan,
        events,
        connection,
        token,
        deadline,
        assignment: None,
        winding_down: false,
        ending: None,
    };
    agent.take_role(&rendezvous, bind, &command_line);
    let ending = agent.ending.unwrap_or_default();
    // Only the leader prints why the run ended, unless this task has a reason of its own.
    match leader {
        Some(leader) if ending.why.is_empty() => Ok(leader.join().unwrap_or(ending)),
        _ => Ok(ending),
    }
}

fn prepare(
    program: &Program,
    plan: &Plan,
    rendezvous: &Rendezvous,
) -> Result<(Option<BindAddress>, Vec<OsString>), LaunchError> {
    if plan.host_pmix {
        let why = "--mpi pmix is for one machine, and this is one of a launcher's tasks";
        return Err(LaunchError::Invalid(why.into()));
    }
    let listed = rendezvous.serve_at.map(|it| it.ip());
    let listed = listed
        .map(|ip| if ip.is_loopback() { BindAddress::at(ip) } else { BindAddress::behind(ip) });
    let idle = plan.command.is_empty() || listed.is_some();
    let command_line = if idle { Vec::new() } else { worker::command_line(program, plan)? };
    Ok((plan.reach.bind_address()?.or(listed), command_line))
}

struct Agent<'a> {
    plan: &'a Plan,
    events: &'a Events,
    connection: Arc<ControlConnection>,
    token: Option<String>,
    /// When the agent stops waiting for the leader.
    deadline: Option<Instant>,
    assignment: Option<Assignment>,
    winding_down: bool,
    ending: Option<Ending>,
}

impl Agent<'_> {
    fn take_role(
        &mut self,
        rendezvous: &Rendezvous,
        bind: Option<BindAddress>,
        command_line: &[OsString],
    ) {
        while self.assignment.is_none() && self.ending.is_none() {
            self.next_signal();
        }
        let Some(assignment) = self.assignment.clone() else { return };
        let mut server = None;
        match assignment.rank {
            Some(rank) => self.work(&assignment, rank as usize, command_line),
            None => match self.serve(&assignment, rendezvous, bind) {
                Ok(started) => server = Some(started),
                Err(error) => self.report(Some(error.into())),
            },
        }
        // A launcher may kill all tasks when one exits, so none does before the run is over.
        while self.ending.is_none() {
            self.next_signal();
            let ended = match server.as_ref().map(|it| it.wait(&Phase::Serving, Duration::ZERO)) {
                Some(Phase::Failed(why)) => why,
                Some(Phase::Stopped) => "it was stopped".into(),
                _ => continue,
            };
            server = None;
            self.report(Some(Ending::failed(format!(
                "the server of task {} ended: {ended}",
                rendezvous.rank
            ))));
        }
    }

    fn work(&mut self, assignment: &Assignment, rank: usize, command_line: &[OsString]) {
        let variables = assignment.env.variables(
            self.token.as_deref(),
            assignment.local_rank as usize,
            launcher::bound_gpus(),
        );
        let start = |rank, restarts| Worker::start(command_line, variables.clone(), rank, restarts);
        let mut group = WorkerGroup::new(self.plan, [rank], &start);
        while group.poll() {
            if let Some(signal) = self.next_signal() {
                group.end(signal);
            }
        }
        let ending = group.shut_down(|| self.next_signal() == Some(Signal::KILL));
        self.report(Some(ending.unwrap_or_default()));
    }

    fn serve(
        &self,
        assignment: &Assignment,
        rendezvous: &Rendezvous,
        bind: Option<BindAddress>,
    ) -> Result<Server, LaunchError> {
        let bind = bind.map_or_else(|| reach::resolve(&assignment.ip).map(BindAddress::at), Ok)?;
        let role = match (rendezvous.serve_at, rendezvous.rank) {
            (Some(_), 0) => {
                Role::First { servers: (rendezvous.size - assignment.env.workers) as usize }
            }
            _ => Role::Join { coordinator: assignment.env.address.clone() },
        };
        let mut config =
            bind.config(role, rendezvous.serve_at.map_or(0, |it| it.port()), self.token.as_deref());
        config.replicas = Some(assignment.replicas);
        config.encrypts = self.plan.encrypts;
        let folder = |root| data::of_server(root, assignment.server_number as usize);
        config.data = self.plan.data.as_deref().map(folder).map(DataConfig::launched);
        if matches!(config.role, Role::First { .. }) {
            config.http = self.plan.http.clone();
        }
        config.max_memory = Some(default_max_memory() / u64::from(assignment.local_servers));
        let config = config.with_budgets_of_environment().map_err(LaunchError::Invalid)?;
        Ok(Server::start(config).inspect(crate::output::announce)?)
    }

    fn report(&self, ending: Option<Ending>) {
        let _ = self.connection.send(&Report { ending });
    }

    /// Waits up to a tick, and returns the signal that the worker should get, if any.
    fn next_signal(&mut self) -> Option<Signal> {
        let (signal, ending) = match self.events.next() {
            Event::Signal(Signal::KILL) => {
                (Signal::KILL, Some(Ending::failed("this task was killed")))
            }
            Event::Signal(signal) => {
                self.report(None);
                (signal, None)
            }
            Event::Instruction(Some(Instruction::Begin(assignment))) => {
                self.assignment = Some(assignment);
                if !self.winding_down {
                    self.deadline = None;
                }
                return None;
            }
            Event::Instruction(Some(Instruction::WindDown(_))) if self.winding_down => return None,
            Event::Instruction(Some(Instruction::WindDown(_))) => (Signal::TERM, None),
            Event::Instruction(Some(Instruction::Exit(ending))) => (Signal::KILL, Some(ending)),
            Event::Instruction(None) => {
                (Signal::TERM, Some(Ending::failed("task 0, which leads the run, died")))
            }
            Event::Wake if self.deadline.is_some_and(|deadline| Instant::now() > deadline) => {
                (Signal::KILL, Some(Ending::failed("task 0, which leads the run, does not answer")))
            }
            Event::Wake => return None,
        };
        if !std::mem::replace(&mut self.winding_down, true) {
            self.deadline = Some(Instant::now() + self.plan.grace + 2 * SLACK);
        }
        self.ending = self.ending.take().or(ending);
        Some(signal)
    }
}
