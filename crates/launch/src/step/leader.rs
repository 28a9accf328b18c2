//! Task 0 musters the others, holds the coordinator, and says when the step is over.

use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use shardwell_server::{Config, HttpConfig, Role, Server};
use socket2::SockRef;

use super::board::Board;
use super::link::{Card, Envelope, Link, Order, Post, Report};
use super::roles;
use crate::events::TICK;
use crate::reach::Place;
use crate::{Ending, LaunchError};

/// The most missing tasks that a message names.
const MOST_NAMED: usize = 16;

enum News {
    Came(Card, Arc<Link>),
    /// `None` when the task's connection has closed.
    From(usize, Option<Report>),
}

struct Task {
    card: Card,
    link: Arc<Link>,
}

pub(super) struct Leader {
    pub(super) listener: TcpListener,
    pub(super) board: Board,
    pub(super) token: Option<String>,
    pub(super) size: usize,
    pub(super) place: Option<Place>,
    /// Whether the first server's port is the listener's, and so the coordinator's too.
    pub(super) coordinates_in_server: bool,
    pub(super) timeout: Duration,
    pub(super) grace: Duration,
    pub(super) http: Option<HttpConfig>,
}

fn tell<'a>(tasks: impl IntoIterator<Item = &'a Task>, order: Order) {
    let envelope = Envelope { order: Some(order) };
    tasks.into_iter().for_each(|task| _ = task.link.send(&envelope));
}

/// Whether the cluster has formed, and can do without this task's server.
fn is_spare(card: &Card, coordinator: Option<&Server>) -> bool {
    let state = coordinator.map(Server::state).unwrap_or_default();
    let mut its = state.servers.iter().filter(|it| it.pid == card.pid);
    state.map.is_some() && its.all(|it| state.only_on(it.node_id).is_empty())
}

impl Leader {
    /// Returns once every task has been told to exit.
    pub(super) fn lead(self) -> Ending {
        let ((sender, news), mut present) = (channel(), Vec::new());
        let port = self.listener.local_addr().map_or(0, |address| address.port());
        let mustered = std::thread::scope(|scope| {
            scope.spawn(|| self.admit(sender));
            let mustered = self.muster(&news, &mut present);
            let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
            mustered
        });
        self.board.clone().close(true);
        let tasks: Vec<_> = present.into_iter().flatten().collect();
        let begun = mustered.and_then(|()| Ok(self.begin(&tasks, port)?));
        let ending = match &begun {
            Ok((posts, coordinator)) => self.watch(&tasks, posts, coordinator.as_ref(), &news),
            Err(ending) => ending.clone(),
        };
        tell(&tasks, Order::Exit(Ending { code: ending.code, why: String::new() }));
        ending
    }

    fn admit(&self, news: Sender<News>) {
        while let Ok((stream, _)) = self.listener.accept() {
            let (news, token) = (news.clone(), self.token.clone());
            std::thread::spawn(move || {
                let link = Arc::new(Link::accept(stream, token.as_deref()).ok()?);
                let card: Card = link.receive().ok()?;
                let task = card.rank as usize;
                news.send(News::Came(card, link.clone())).ok()?;
                while let Ok(report) = link.receive() {
                    news.send(News::From(task, Some(report))).ok()?;
                }
                news.send(News::From(task, None)).ok()
            });
        }
    }

    /// Waits for the rest even after a task has brought a failure, so that all hear of it.
    fn muster(&self, news: &Receiver<News>, present: &mut Vec<Option<Task>>) -> Result<(), Ending> {
        present.resize_with(self.size, || None);
        let (start, mut failure, mut count) = (Instant::now(), None, 0);
        while count < self.size {
            match news.recv_timeout(self.timeout.saturating_sub(start.elapsed())) {
                Ok(News::Came(card, link)) => {
                    let Some(place @ None) = present.get_mut(card.rank as usize) else {
                        let why = format!(
                            "task {} of {} came twice, or is beyond that",
                            card.rank, self.size
                        );
                        return Err(Ending::failed(why));
                    };
                    failure = failure.or(card.failure.clone().map(|it| Ending {
                        why: format!("task {} on {}: {}", card.rank, card.host, it.why),
                        ..it
                    }));
                    (*place, count) = (Some(Task { card, link }), count + 1);
                }
                Ok(News::From(task, _)) => {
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

    fn begin(&self, tasks: &[Task], port: u16) -> Result<(Vec<Post>, Option<Server>), LaunchError> {
        let mut posts = roles::deal(&tasks.iter().map(|it| it.card.clone()).collect::<Vec<_>>())?;
        // The two ends of a connection from another machine are addresses that are known to work.
        let is_remote = |task: &&Task| task.card.loopback_id != tasks[0].card.loopback_id;
        let reached_at = tasks.iter().filter(is_remote).find_map(|it| it.link.0.local_addr().ok());
        let own = self.place.unwrap_or(reached_at.map_or(Place::LOOPBACK, |it| Place::at(it.ip())));
        let ip_of = |task: &Task| {
            let seen = task.link.0.peer_addr().ok().filter(|_| is_remote(&task));
            let ip: IpAddr = seen.map_or(own.advertised, |it| it.ip());
            task.card.advertised.clone().unwrap_or_else(|| ip.to_string())
        };
        let servers = posts.iter().filter(|post| post.rank.is_none()).count();
        let config = own.config(Role::Coordinator { servers }, 0, self.token.as_deref());
        let config =
            Config { replicas: Some(posts[0].replicas), http: self.http.clone(), ..config };
        let coordinator =
            (!self.coordinates_in_server).then(|| Server::start(config)).transpose()?;
        coordinator.iter().for_each(crate::announce);
        let port = coordinator.as_ref().map_or(port, |it| it.address().port());
        let master =
            &tasks[posts.iter().position(|post| post.rank == Some(0)).expect("there is a worker")];
        for (post, task) in posts.iter_mut().zip(tasks) {
            (post.ip, post.chain.address) =
                (ip_of(task), SocketAddr::new(own.advertised, port).to_string());
            (post.chain.master_host, post.chain.master_port) =
                (ip_of(master), master.card.free_port);
            tell([task], Order::Begin(post.clone()));
        }
        Ok((posts, coordinator))
    }

    /// Until the workers have ended. Gives the first failure.
    fn watch(
        &self,
        tasks: &[Task],
        posts: &[Post],
        coordinator: Option<&Server>,
        news: &Receiver<News>,
    ) -> Ending {
        let mut working: Vec<_> = posts.iter().map(|post| post.rank.is_some()).collect();
        let (mut failure, mut deadline) = (None, None);
        while working.contains(&true) {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                let task = working.iter().position(|&it| it).unwrap_or(0);
                return failure.unwrap_or(Ending::failed(format!(
                    "task {task} did not end when it was told to"
                )));
            }
            let Ok(News::From(task, report)) = news.recv_timeout(TICK) else { continue };
            let ending = report.map_or_else(
                || {
                    let role =
                        posts[task].rank.map_or("a server".into(), |rank| format!("rank {rank}"));
                    let done = posts[task].rank.is_some() && !working[task];
                    let why =
                        format!("task {task} on {}, which was {role}, died", tasks[task].card.host);
                    Some(if done { Ending::default() } else { Ending::failed(why) })
                },
                |report| report.ending,
            );
            working[task] &= ending.is_none();
            if let Some(ending) = &ending
                && posts[task].rank.is_none()
                && is_spare(&tasks[task].card, coordinator)
            {
                tracing::warn!("{}; the other servers go on", ending.why);
                continue;
            }
            if ending.as_ref().is_some_and(|ending| ending.code == 0) {
                continue;
            }
            failure = failure.or(ending);
            deadline.get_or_insert_with(|| {
                tell(tasks, Order::WindDown(true));
                Instant::now() + self.grace + super::SLACK
            });
        }
        failure.unwrap_or_default()
    }
}
