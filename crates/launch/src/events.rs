//! What a supervisor waits for.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::error::{LaunchError, cannot};
use crate::process_tree;
use crate::protocol::Instruction;

pub(crate) const TICK: Duration = Duration::from_millis(50);

pub(crate) enum Event {
    /// A signal that asks the run to end.
    Signal(Signal),
    /// Something has changed that is worth a look, such as a child's end.
    Wake,
    /// From the leader of a launcher's tasks, or `None` when the connection to it is lost.
    Instruction(Option<Instruction>),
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
            let event = |it| if it == Signal::CHILD { Event::Wake } else { Event::Signal(it) };
            let signals = signals.forever().filter_map(Signal::from_named_raw);
            signals.map(event).try_for_each(|event| sender.send(event))
        });
        Ok(events)
    }

    /// Waits at most a tick. If the guard process has died, the event is a SIGKILL.
    pub(crate) fn next(&self) -> Event {
        match self.guard.is_some_and(process_tree::is_orphaned) {
            true => Event::Signal(Signal::KILL),
            false => self.receiver.recv_timeout(TICK).unwrap_or(Event::Wake),
        }
    }

    /// Whether the run should end. It discards all other events.
    pub(crate) fn is_interrupted(&self) -> bool {
        self.receiver.try_iter().any(|event| matches!(event, Event::Signal(_)))
            || self.guard.is_some_and(process_tree::is_orphaned)
    }
}
