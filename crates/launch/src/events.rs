//! What a supervisor waits for.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::step::Order;
use crate::{LaunchError, cannot, family};

pub(crate) const TICK: Duration = Duration::from_millis(50);

pub(crate) enum Event {
    /// It asks for an end.
    Signal(Signal),
    /// Something has changed that is worth a look, such as a child's end.
    Nudge,
    /// From the leader of a step, or `None` when the connection to it is lost.
    Order(Option<Order>),
}

pub(crate) struct Events {
    pub(crate) sender: Sender<Event>,
    receiver: Receiver<Event>,
    guard: Option<u32>,
}

impl Events {
    pub(crate) fn new(guard: Option<u32>) -> Result<Self, LaunchError> {
        let signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGCHLD]);
        let mut signals = signals.map_err(cannot("handle signals"))?;
        let (sender, receiver) = channel();
        let events = Self { sender: sender.clone(), receiver, guard };
        std::thread::spawn(move || {
            let event = |it| if it == Signal::CHILD { Event::Nudge } else { Event::Signal(it) };
            let signals = signals.forever().filter_map(Signal::from_named_raw);
            signals.map(event).try_for_each(|event| sender.send(event))
        });
        Ok(events)
    }

    /// Comes within a tick. A guard that is gone counts as a kill.
    pub(crate) fn next(&self) -> Event {
        match self.guard.is_some_and(family::is_orphaned) {
            true => Event::Signal(Signal::KILL),
            false => self.receiver.recv_timeout(TICK).unwrap_or(Event::Nudge),
        }
    }

    /// For a time when nothing but a signal matters.
    pub(crate) fn is_interrupted(&self) -> bool {
        self.receiver.try_iter().any(|event| matches!(event, Event::Signal(_)))
            || self.guard.is_some_and(family::is_orphaned)
    }
}
