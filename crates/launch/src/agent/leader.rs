//! Task 0 waits for the other tasks, gives each its role, holds the coordinator, and ends the run.

use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use shardwell_server::{Config, HttpConfig, Role, Server};
use socket2::SockRef;

use super::connection::ControlConnection;
use super::roles;
use super::store::RendezvousStore;
use crate::error::{Ending, LaunchError};
use crate::events::TICK;
use crate::protocol::{Assignment, Envelope, Instruction, Registration, Report};
use crate::reach::BindAddress;

/// The most missing tasks that a message names.
const MOST_NAMED: usize = 16;

enum AgentEvent {
    Registered(Registration, Arc<ControlConnection>),
    /// `None` when the task's connection has closed.
    Reported(usize, Option<Report>),
}

struct RegisteredTask {
    registration: Registration,
    connection: Arc<ControlConnection>,
}

pub(super) struct Leader {
    pub(super) listener: TcpListener,
    pub(super) store: RendezvousStore,
    pub(super) token: Option<String>,
    pub(super) size: usize,
    pub(super) bind: Option<BindAddress>,
    /// Whether the first server's port is the listener's, and so the coordinator's too.
    pub(super) coordinates_in_server: bool,
    pub(super) timeout: Duration,
    pub(super) grace: Duration,
    pub(super) http: Option<HttpConfig>,
    pub(super) encrypts: bool,
    pub(super) data: Option<PathBuf>,
}

fn instruct<'a>(tasks: impl IntoIterator<Item = &'a RegisteredTask>, instruction: Instruction) {
    let envelope = Envelope { instruction: Some(instruction) };
    for task in tasks {
        let _ = task.connection.send(&envelope);
    }
}

/// Whether the cluster has formed, and can do without this task's server.
fn is_spare(registration: &Registration, coordinator: Option<&Server>) -> bool {
    let state = coordinator.map(Server::state).unwrap_or_default();
    let mut its = state.servers.iter().filter(|it| it.pid == registration.pid);
    state.map.is_some() && its.all(|it| state.only_on(it.node_id).is_empty())
}

impl Leader {
    /// Returns once every task has been told to exit.
    pub(super) fn lead(self) -> Ending {
        let (sender, events) = channel();
        let mut present = Vec::new();
        let port = self.listener.local_addr().map_or(0, |address| address.port());
        let registered = std::thread::scope(|scope| {
            scope.spawn(|| self.accept_agents(sender));
            let registered = self.await_registrations(&events, &mut present);
            let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
            registered
        });
        self.store.clone().close(true);
        let tasks: Vec<_> = present.into_iter().flatten().collect();
        let begun = registered.and_then(|()| Ok(self.begin(&tasks, port)?));
        let ending = match &begun {
            Ok((assignments, coordinator)) => {
                self.watch(&tasks, assignments, coordinator.as_ref(), &events)
            }
            Err(ending) => ending.clone(),
        };
        instruct(&tasks, Instruction::Exit(Ending { code: ending.code, why: String::new() }));
        ending
    }

    fn accept_agents(&self, events: Sender<AgentEvent>) {
        let tls = shardwell_tls::bound::listener();
        while let Ok((stream, _)) = self.listener.accept() {
            let tls = tls.clone();
            let events = events.clone();
            let token = self.token.clone();
            std::thread::spawn(move || {
                let connection =
                    Arc::new(ControlConnection::accept(stream, tls, token.as_deref()).ok()?);
                let registration: Registration = connection.receive().ok()?;
                let task = registration.rank as usize;
                events.send(AgentEvent::Registered(registration, connection.clone())).ok()?;
                while let Ok(report) = connection.receive() {
                    events.send(AgentEvent::Reported(task, Some(report))).ok()?;
                }
                events.send(AgentEvent::Reported(task, None)).ok()
            });
        }
    }

    /// Waits for every task, even after a task has brought a failure, so that all hear of it.
    fn await_registrations(
        &self,
        events: &Receiver<AgentEvent>,
        present: &mut Vec<Option<RegisteredTask>>,
    ) -> Result<(), Ending> {
        present.resize_with(self.size, || None);
        let start = Instant::now();
        let mut failure = None;
        let mut count = 0;
        while count < self.size {
            match events.recv_timeout(self.timeout.saturating_sub(start.elapsed())) {
                Ok(AgentEvent::Registered(registration, connection)) => {
                    let Some(entry @ None) = present.get_mut(registration.rank as usize) else {
                        let why = format!(
                            "task {} of {} came twice, or is beyond that",
                            registration.rank, self.size
                        );
                        return Err(Ending::failed(why));
                    };
                    failure = failure.or(registration.failure.clone().map(|it| Ending {
                        why: format!(
                            "task {} on {}: {}",
                            registration.rank, registration.host, it.why
                        ),
                        ..it
                    }));
                    *entry = Some(RegisteredTask { registration, connection });
                    count += 1;
                }
                Ok(AgentEvent::Reported(task, _)) => {
                    return Err(failure.unwrap_or(Ending::failed(format!(
                        "task {task} was ended as the run started"
                    ))));
                }
                Err(_) => {
                    let missing = (0..self.size).filter(|&task| present[task].is_none());
                    let named: Vec<_> =
                        missing.take(MOST_NAMED).map(|it| format!("task {it}")).collect();
                    return Err(failure.unwrap_or(Ending::failed(format!(
                        "only {count} of {} tasks came within {:?}; missing: {}",
                        self.size,
                        self.timeout,
                        named.join(", ")
                    ))));
                }
            }
        }
        failure.map_or(Ok(()), Err)
    }

    fn begin(
        &self,
        tasks: &[RegisteredTask],
        port: u16,
    ) -> Result<(Vec<Assignment>, Option<Server>), LaunchError> {
        let mut assignments =
            roles::assign(&tasks.iter().map(|it| it.registration.clone()).collect::<Vec<_>>())?;
        // The two ends of a connection from another machine are addresses that are known to work.
        let is_remote = |task: &&RegisteredTask| {
            task.registration.loopback_id != tasks[0].registration.loopback_id
        };
        let reached_at =
            tasks.iter().filter(is_remote).find_map(|it| it.connection.socket.local_addr().ok());
        let own = self
            .bind
            .unwrap_or(reached_at.map_or(BindAddress::LOOPBACK, |it| BindAddress::at(it.ip())));
        let ip_of = |task: &RegisteredTask| {
            let seen =
                if is_remote(&task) { task.connection.socket.peer_addr().ok() } else { None };
            let ip: IpAddr = seen.map_or(own.advertised, |it| it.ip());
            task.registration.advertised.clone().unwrap_or_else(|| ip.to_string())
        };
        let servers = assignments.iter().filter(|assignment| assignment.rank.is_none()).count();
        let config = own.config(Role::Coordinator { servers }, 0, self.token.as_deref());
        let config = Config {
            replicas: Some(assignments[0].replicas),
            http: self.http.clone(),
            encrypts: self.encrypts,
            data: self.data.as_deref().map(crate::data::of_coordinator).transpose()?,
            ..config
        };
        let coordinator = if self.coordinates_in_server {
            None
        } else {
            Some(Server::start(config).inspect(crate::output::announce)?)
        };
        let port = coordinator.as_ref().map_or(port, |it| it.address().port());
        let master = &tasks[assignments
            .iter()
            .position(|assignment| assignment.rank == Some(0))
            .expect("there is a worker")];
        for (assignment, task) in assignments.iter_mut().zip(tasks) {
            assignment.ip = ip_of(task);
            assignment.env.address = SocketAddr::new(own.advertised, port).to_string();
            assignment.env.master_host = ip_of(master);
            assignment.env.master_port = master.registration.free_port;
            instruct([task], Instruction::Begin(assignment.clone()));
        }
        Ok((assignments, coordinator))
    }

    /// Waits until the workers have ended, and returns the first failure.
    fn watch(
        &self,
        tasks: &[RegisteredTask],
        assignments: &[Assignment],
        coordinator: Option<&Server>,
        events: &Receiver<AgentEvent>,
    ) -> Ending {
        let mut working: Vec<_> =
            assignments.iter().map(|assignment| assignment.rank.is_some()).collect();
        let mut failure = None;
        let mut deadline = None;
        while working.contains(&true) {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                let task = working.iter().position(|&it| it).unwrap_or(0);
                return failure.unwrap_or(Ending::failed(format!(
                    "task {task} did not end when it was told to"
                )));
            }
            let Ok(AgentEvent::Reported(task, report)) = events.recv_timeout(TICK) else {
                continue;
            };
            let ending = report.map_or_else(
                || {
                    let role = assignments[task]
                        .rank
                        .map_or("a server".into(), |rank| format!("rank {rank}"));
                    let done = assignments[task].rank.is_some() && !working[task];
                    let why = format!(
                        "task {task} on {}, which was {role}, died",
                        tasks[task].registration.host
                    );
                    Some(if done { Ending::default() } else { Ending::failed(why) })
                },
                |report| report.ending,
            );
            working[task] &= ending.is_none();
            if let Some(ending) = &ending
                && assignments[task].rank.is_none()
                && is_spare(&tasks[task].registration, coordinator)
            {
                tracing::warn!("{}; the other servers go on", ending.why);
                continue;
            }
            if ending.as_ref().is_some_and(|ending| ending.code == 0) {
                continue;
            }
            failure = failure.or(ending);
            deadline.get_or_insert_with(|| {
                instruct(tasks, Instruction::WindDown(true));
                Instant::now() + self.grace + super::SLACK
            });
        }
        failure.unwrap_or_default()
    }
}
