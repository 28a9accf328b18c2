//! One participant in a federation.

use std::sync::{Arc, Mutex};

use shardwell_federated::Rules;
use shardwell_model::limits::MAX_REPORT_BYTES;
use shardwell_wire::federated::ask::Aim;
use shardwell_wire::federated::fetch::Part;
use shardwell_wire::federated::participant_call::Action;
use shardwell_wire::federated::response::Body;
use shardwell_wire::federated::{self as messages, Ask, Participant};
use shardwell_wire::table::settings::check_name_of;

use super::channel::{Attempt, Channel, participant_call};
use super::download::{Download, FixedCache};
use super::masking::{Agreement, Masking};
use super::task::Link;
use super::{Model, Task, Values, to_text};
use crate::threads::lock;
use crate::transport::Call;
use crate::{Cluster, Error, ErrorKind, Options, Result};

/// One participant. It only dials out, and finds a coordinator that was started again.
#[derive(Clone)]
pub struct Client {
    link: Link,
    name: String,
    report: Arc<Mutex<Values>>,
    fixed: FixedCache,
    /// The least that it takes part with, or 0.
    threshold: u32,
}

/// What a client does when it asks for work.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// It waits for a task, and takes it.
    Next,
    /// It waits until there is a task to take.
    Await,
    /// It takes a task if there is one.
    Poll,
}

enum Found {
    Task(Box<(Task, Model)>),
    Ready,
    Nothing,
}

#[derive(Default)]
struct Downloads {
    model: Download<f32>,
    extra: Download<u8>,
    fixed: Download<u8>,
}

impl Client {
    /// Connects to the coordinator at `address`, or to whichever of several with commas that is.
    /// `options` has the client's own token, and `name` is the federation's or the client's.
    pub fn connect(address: &str, name: &str, options: Options, report: Values) -> Result<Self> {
        check_name_of("federation", name).map_err(Error::invalid)?;
        if options.token.as_deref().and_then(Participant::of).is_none() {
            return Err(Error::new(
                ErrorKind::Unauthorized,
                "the token is none that enroll gives to a client",
            ));
        }
        let cluster = Cluster::lazy(address, Options { is_participant: true, ..options }, 0)?;
        let link = Link {
            channel: Channel::new(cluster),
            done: Arc::default(),
            masking: Masking::default(),
        };
        let client = Self {
            link,
            name: name.into(),
            report: Arc::default(),
            fixed: FixedCache::default(),
            threshold: 0,
        };
        client.report(report).map(|()| client)
    }

    /// Has it refuse any task that is not under secure aggregation with at least this threshold.
    pub fn insisting_on(self, threshold: u32) -> Self {
        Self { threshold, ..self }
    }

    /// Has it hold the same copy of the fixed tensors as another client in this process.
    #[doc(hidden)]
    pub fn beside(self, other: &Self) -> Self {
        Self { fixed: other.fixed.clone(), ..self }
    }

    /// Adds numbers or strings to what the selector sees of this client.
    pub fn report(&self, values: Values) -> Result<()> {
        if let Some((name, value)) =
            values.iter().find(|(_, it)| !it.is_number() && !it.is_string())
        {
            return Err(Error::invalid(format!(
                "a report holds numbers and strings, and {name:?} is {value}"
            )));
        }
        {
            let mut known = lock(&self.report);
            let report = known.clone().into_iter().chain(values).collect();
            if to_text(&report).len() > MAX_REPORT_BYTES {
                return Err(Error::invalid(format!(
                    "a report is at most {MAX_REPORT_BYTES} bytes as JSON"
                )));
            }
            *known = report;
        }
        self.link.channel.retry(true, |attempt| self.ask(attempt, Aim::Report, 0)).map(drop)
    }

    /// Gives up the last task, and waits for the next and its model. `None` means that it is finished.
    pub fn next_task(&self) -> Result<Option<(Task, Model)>> {
        Ok(if let Found::Task(task) = self.find(Goal::Next)? { Some(*task) } else { None })
    }

    /// Waits as `next_task` does, and leaves the task for `poll_task`. Returns false if it is finished.
    #[doc(hidden)]
    pub fn await_task(&self) -> Result<bool> {
        Ok(matches!(self.find(Goal::Await)?, Found::Ready))
    }

    /// Neither this nor its task waits for other clients, so one thread can do the work of many.
    #[doc(hidden)]
    pub fn poll_task(&self) -> Result<Option<(Task, Model)>> {
        Ok(if let Found::Task(task) = self.find(Goal::Poll)? { Some(*task) } else { None })
    }

    /// Closes its connections.
    pub fn close(&self) -> Result<()> {
        self.link.channel.cluster.close()
    }

    fn find(&self, goal: Goal) -> Result<Found> {
        self.link.masking.reveal(&self.link.channel)?;
        let mut downloads = Downloads::default();
        self.link.channel.retry(true, |attempt| {
            loop {
                let wait_millis = if goal == Goal::Poll { 0 } else { attempt.wait_millis() };
                match self.ask(attempt, Aim::Work, wait_millis)? {
                    Some(Body::Task(task)) => {
                        if let Some(found) = self.take(attempt, task, goal, &mut downloads)? {
                            return Ok(found);
                        }
                    }
                    Some(Body::Finish(_)) if goal != Goal::Poll => {
                        // The driver waits a moment for this, and may be gone before the answer.
                        return match self.ask(attempt, Aim::Leave, 0) {
                            Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
                            _ => Ok(Found::Nothing),
                        };
                    }
                    _ => {}
                }
                if goal == Goal::Poll {
                    return Ok(Found::Nothing);
                }
            }
        })
    }

    /// Nothing if the attempt goes on without this client.
    fn take(
        &self,
        attempt: &mut Attempt<'_>,
        mut task: messages::Task,
        goal: Goal,
        downloads: &mut Downloads,
    ) -> Result<Option<Found>> {
        let settings = Arc::new(task.settings.take().unwrap_or_default());
        let terms = task.terms.take().unwrap_or_default();
        settings.check().map_err(|_| Error::unexpected("a federation's settings"))?;
        let (ticket, threshold) = (task.ticket, settings.threshold);
        if threshold < self.threshold {
            let offered =
                if threshold == 0 { "none".into() } else { format!("one of {threshold}") };
            let why = format!(
                "insists on secure aggregation with a threshold of {}, and the federation has {offered}",
                self.threshold
            );
            self.link.give_up(ticket, &format!("it {why}"));
            self.ask(attempt, Aim::Work, 0)?;
            return Err(Error::invalid(format!("this client {why}")));
        }
        if settings.is_secure() {
            match self.link.masking.agree(attempt, ticket, threshold, goal != Goal::Poll)? {
                Agreement::Reached => {}
                Agreement::Pending => return Ok(None),
                Agreement::Refused(why) => {
                    self.link.give_up(ticket, &why);
                    return Ok(None);
                }
            }
        }
        if goal == Goal::Await {
            return Ok(Some(Found::Ready));
        }
        let versions = task.versions.unwrap_or_default();
        let call = &|fetch| participant_call(Action::Fetch(fetch));
        downloads.model.go_on(
            attempt,
            Part::Model,
            [ticket, versions.model],
            settings.layout().words(),
            call,
        )?;
        downloads.extra.go_on(
            attempt,
            Part::Extra,
            [0, versions.extra],
            versions.extra_bytes as usize,
            call,
        )?;
        let fixed =
            self.fixed.get(&mut downloads.fixed, attempt, versions.fixed, &settings, call)?;
        let model =
            Model { settings: settings.clone(), words: downloads.model.take(), fixed: Some(fixed) };
        self.link.give_up(ticket, "");
        let rules = Rules::new(settings, terms);
        let task = Task::new(
            self.link.clone(),
            task,
            rules,
            &model,
            downloads.extra.take(),
            goal == Goal::Next,
        )?;
        Ok(Some(Found::Task((task, model).into())))
    }

    fn ask(&self, attempt: &mut Attempt<'_>, aim: Aim, wait_millis: u32) -> Result<Option<Body>> {
        let (done, excuse) = lock(&self.link.done).clone();
        let report = to_text(&lock(&self.report));
        let ask =
            Ask { aim: aim.into(), name: self.name.clone(), report, done, excuse, wait_millis };
        Ok(attempt.send(vec![Call::new(participant_call(Action::Ask(ask)))])?.0)
    }
}
