//! `shardwell run` as one of a launcher's tasks.
//!
//! The launcher carries only task 0's address and a token. All else is settled over a connection
//! to that task, which so knows who is missing, and hears at once of any death.

mod board;
mod launcher;
mod leader;
mod link;
mod meeting;
mod roles;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use shardwell_server::{Phase, Role, Server, default_max_memory, parse_max_memory};

pub(crate) use self::launcher::Launcher;
pub(crate) use self::link::Order;
use self::link::{Card, Envelope, Link, Post, Report};
use self::meeting::Meeting;
use crate::crew::Crew;
use crate::events::{Event, Events};
use crate::reach::{self, Place};
use crate::worker::{self, Worker};
use crate::{Ending, LaunchError, Plan, Program, cannot};

/// What a wait on another task is given beyond that task's own limit.
const SLACK: Duration = Duration::from_secs(5);

pub(crate) fn take_part(
    program: &Program,
    plan: &Plan,
    launcher: &Launcher,
    events: &Events,
) -> Result<Ending, LaunchError> {
    let meeting = Meeting::new(launcher, plan)?;
    // What is wrong here goes to the leader, so that no task waits for this one.
    let (place, command_line, failure) = match prepare(program, plan, &meeting) {
        Ok((place, command_line)) => (place, command_line, None),
        Err(error) => {
            (meeting.serve_at.map(|it| Place::at(it.ip())), Vec::new(), Some(error.into()))
        }
    };
    let (leader, board) = match meeting.rank {
        0 => meeting
            .convene(place, plan)
            .map(|(leader, board)| (Some(std::thread::spawn(|| leader.lead())), board))?,
        _ => (None, meeting.board.clone()),
    };
    let (link, token) = meeting.attend(board, events)?;
    if leader.is_none() {
        meeting.board.clone().close(false);
    }
    let card = Card {
        rank: meeting.rank,
        host: reach::host_name(),
        loopback_id: reach::loopback_id(),
        advertised: place.map(|place| place.advertised.to_string()),
        free_port: reach::free_port()?.into(),
        has_command: !command_line.is_empty(),
        servers: plan.servers,
        workers: plan.workers,
        replicas: plan.replicas,
        pid: std::process::id(),
        failure,
    };
    link.send(&card).map_err(cannot("reach task 0"))?;
    let link = Arc::new(link);
    let (orders, sender) = (link.clone(), events.sender.clone());
    std::thread::spawn(move || {
        while let Ok(Envelope { order: order @ Some(_) }) = orders.receive() {
            sender.send(Event::Order(order))?;
        }
        sender.send(Event::Order(None))
    });
    let deadline = Some(Instant::now() + meeting.timeout + SLACK);
    let mut task =
        Task { plan, events, link, token, deadline, post: None, winding_down: false, ending: None };
    task.play(&meeting, place, &command_line);
    let ending = task.ending.unwrap_or_default();
    // Only the leader says why. One that is cut short has nothing to say.
    Ok(leader.filter(|_| ending.why.is_empty()).and_then(|it| it.join().ok()).unwrap_or(ending))
}

fn prepare(
    program: &Program,
    plan: &Plan,
    meeting: &Meeting,
) -> Result<(Option<Place>, Vec<OsString>), LaunchError> {
    if plan.host_pmix {
        let why = "--mpi pmix is for one machine, and this is one of a launcher's tasks";
        return Err(LaunchError::Invalid(why.into()));
    }
    let listed = meeting.serve_at.map(|it| it.ip());
    let listed = listed.map(|ip| if ip.is_loopback() { Place::at(ip) } else { Place::behind(ip) });
    let idle = plan.command.is_empty() || listed.is_some();
    let command_line = if idle { Vec::new() } else { worker::command_line(program, plan)? };
    Ok((plan.reach.place()?.or(listed), command_line))
}

struct Task<'a> {
    plan: &'a Plan,
    events: &'a Events,
    link: Arc<Link>,
    token: Option<String>,
    /// When it stops waiting for the leader.
    deadline: Option<Instant>,
    post: Option<Post>,
    winding_down: bool,
    ending: Option<Ending>,
}

impl Task<'_> {
    fn play(&mut self, meeting: &Meeting, place: Option<Place>, command_line: &[OsString]) {
        while self.post.is_none() && self.ending.is_none() {
            self.listen();
        }
        let Some(post) = self.post.clone() else { return };
        let mut server = None;
        match post.rank {
            Some(rank) => self.work(&post, rank as usize, command_line),
            None => match self.serve(&post, meeting, place) {
                Ok(started) => server = Some(started),
                Err(error) => self.report(Some(error.into())),
            },
        }
        // A launcher may kill all tasks when one exits, so none does before the step is over.
        while self.ending.is_none() {
            self.listen();
            let ended = match server.as_ref().map(|it| it.wait(&Phase::Serving, Duration::ZERO)) {
                Some(Phase::Failed(why)) => why,
                Some(Phase::Stopped) => "it was stopped".into(),
                _ => continue,
            };
            server = None;
            self.report(Some(Ending::failed(format!(
                "the server of task {} ended: {ended}",
                meeting.rank
            ))));
        }
    }

    fn work(&mut self, post: &Post, rank: usize, command_line: &[OsString]) {
        let variables = post.chain.variables(self.token.as_deref(), post.local_rank as usize);
        let start = |rank, restarts| Worker::start(command_line, variables.clone(), rank, restarts);
        let mut crew = Crew::new(self.plan, [rank], &start);
        while crew.tend() {
            self.listen().into_iter().for_each(|signal| crew.end(signal));
        }
        let ending = crew.disband(|| self.listen() == Some(Signal::KILL));
        self.report(Some(ending.unwrap_or_default()));
    }

    fn serve(
        &self,
        post: &Post,
        meeting: &Meeting,
        place: Option<Place>,
    ) -> Result<Server, LaunchError> {
        let place = place.map_or_else(|| reach::resolve(&post.ip).map(Place::at), Ok)?;
        let role = match (meeting.serve_at, meeting.rank) {
            (Some(_), 0) => Role::First { servers: (meeting.size - post.chain.workers) as usize },
            _ => Role::Join { coordinator: post.chain.address.clone() },
        };
        let mut config =
            place.config(role, meeting.serve_at.map_or(0, |it| it.port()), self.token.as_deref());
        config.replicas = Some(post.replicas);
        config.http = self.plan.http.clone().filter(|_| matches!(config.role, Role::First { .. }));
        let given = shardwell_wire::transport::variable("SHARDWELL_MAX_MEMORY")
            .map_err(LaunchError::Invalid)?;
        let given =
            given.map(|it| parse_max_memory(&it)).transpose().map_err(LaunchError::Invalid)?;
        config.max_memory = given.or(Some(default_max_memory() / u64::from(post.local_servers)));
        Ok(Server::start(config).inspect(crate::announce)?)
    }

    fn report(&self, ending: Option<Ending>) {
        let _ = self.link.send(&Report { ending });
    }

    /// Waits up to a tick, and gives the signal that a worker should get.
    fn listen(&mut self) -> Option<Signal> {
        let (signal, ending) = match self.events.next() {
            Event::Signal(Signal::KILL) => {
                (Signal::KILL, Some(Ending::failed("this task was killed")))
            }
            Event::Signal(signal) => {
                self.report(None);
                (signal, None)
            }
            Event::Order(Some(Order::Begin(post))) => {
                (self.post, self.deadline) =
                    (Some(post), self.deadline.filter(|_| self.winding_down));
                return None;
            }
            Event::Order(Some(Order::WindDown(_))) if self.winding_down => return None,
            Event::Order(Some(Order::WindDown(_))) => (Signal::TERM, None),
            Event::Order(Some(Order::Exit(ending))) => (Signal::KILL, Some(ending)),
            Event::Order(None) => {
                (Signal::TERM, Some(Ending::failed("task 0, which leads the run, died")))
            }
            Event::Nudge if self.deadline.is_some_and(|deadline| Instant::now() > deadline) => {
                (Signal::KILL, Some(Ending::failed("task 0, which leads the run, does not answer")))
            }
            Event::Nudge => return None,
        };
        if !std::mem::replace(&mut self.winding_down, true) {
            self.deadline = Some(Instant::now() + self.plan.grace + 2 * SLACK);
        }
        self.ending = self.ending.take().or(ending);
        Some(signal)
    }
}
