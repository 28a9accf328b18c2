//! Gathers what the metrics and the status page show.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{JobList, ListJobs, Measure, Member, State, Usage};
use shardwell_wire::observe::status::summarize;
use shardwell_wire::observe::traffic::LATENCY_BOUNDS;
use tokio::time::timeout;

use crate::cluster::peers::Peers;
use crate::coordinator::Leadership;
use crate::federated::Federations;
use crate::observe::counters::Counters;
use crate::sync::bug;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Survey {
    pub(super) state: State,
    /// By address.
    pub(super) usages: Vec<(String, Result<Usage, String>)>,
    /// If the survey speaks for the cluster.
    pub(super) jobs: Option<JobList>,
}

async fn ask(peers: Arc<Peers>, other: Member, call: Call) -> Result<Answer, String> {
    let why = match timeout(ANSWER_TIMEOUT, peers.ask(&other, call, 0, Default::default())).await {
        Ok(Ok((answer, _))) => return Ok(answer),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "no answer".into(),
    };
    Err(format!("the server at {} is unavailable: {why}", other.address))
}

pub(crate) struct Surveyor {
    pub(crate) member: Member,
    pub(crate) holds_rows: bool,
    pub(crate) leadership: Arc<Leadership>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) federations: Arc<Federations>,
    pub(crate) counters: Arc<Counters>,
}

impl Surveyor {
    /// Unless it is to be `whole`, a server speaks only for itself, so that scraping every one
    /// counts nothing twice. A coordinator without rows always speaks for all.
    pub(super) async fn take(&self, whole: bool) -> Survey {
        let state = self.leadership.state();
        let is_own_only = !whole && self.holds_rows;
        let servers = if is_own_only { std::slice::from_ref(&self.member) } else { &state.servers };
        let measure = |server: &Member| {
            let call = Call::Measure(Measure::default());
            (server.address.clone(), tokio::spawn(ask(self.peers.clone(), server.clone(), call)))
        };
        let asked: Vec<_> = servers.iter().map(measure).collect();
        let jobs = self.jobs(&state, whole).await;
        let mut usages = Vec::new();
        for (address, answer) in asked {
            let usage = match answer.await {
                Ok(Ok(Answer::Usage(usage))) => Ok(usage),
                // Its tables are locked by long work, but it is up, and its counters need no lock.
                Ok(Err(_)) if is_own_only => {
                    let mut usage = Usage::default();
                    self.counters.add_to(&mut usage);
                    Ok(usage)
                }
                Ok(Err(why)) => Err(why),
                _ => Err(bug().message),
            };
            usages.push((address, usage));
        }
        Survey { state, usages, jobs }
    }

    async fn jobs(&self, state: &State, whole: bool) -> Option<JobList> {
        if let Ok(coordinator) = self.leadership.coordinator() {
            let jobs = coordinator.sequencer.list(None).unwrap_or_default();
            return Some(JobList { jobs, federations: self.federations.list() });
        }
        if !whole {
            return None;
        }
        let call = Call::ListJobs(ListJobs::default());
        match ask(self.peers.clone(), state.coordinator.clone()?, call).await {
            Ok(Answer::JobList(list)) => Some(list),
            _ => None,
        }
    }
}

impl Survey {
    pub(super) fn for_page(self) -> String {
        let counters = self.usages.iter().filter_map(|(address, usage)| {
            let Usage { traffic, resident_bytes, connections, .. } = usage.as_ref().ok()?;
            let works = traffic
                .iter()
                .map(|it| (it.work().name(), json!({ "ids": it.ids, "buckets": it.buckets })));
            let works = serde_json::Map::from_iter(works);
            Some((
                address.clone(),
                json!({ "works": works, "resident": resident_bytes, "connections": connections }),
            ))
        });
        let counters = serde_json::Map::from_iter(counters);
        let micros = shardwell_model::wall_micros();
        let saved = self.state.saved_micros;
        let status = summarize(
            self.state,
            self.usages.into_iter().map(|it| it.1).collect(),
            self.jobs.unwrap_or_default(),
        );
        json!({ "status": status, "counters": counters, "bounds": LATENCY_BOUNDS, "micros": micros, "saved": saved }).to_string()
    }
}
