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

use crate::node::Node;

const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Survey {
    pub(super) state: State,
    /// By address.
    pub(super) usages: Vec<(String, Result<Usage, String>)>,
    /// If the survey speaks for the cluster.
    pub(super) jobs: Option<JobList>,
}

async fn ask(node: Arc<Node>, other: Member, call: Call) -> Result<Answer, String> {
    let answer = timeout(PATIENCE, node.forward(&other, call, 0, Default::default())).await;
    let answer = answer
        .map_or_else(|_| Err("no answer".into()), |it| it.map_err(|trouble| trouble.to_string()));
    answer
        .map(|it| it.0)
        .map_err(|why| format!("the server at {} is unavailable: {why}", other.address))
}

impl Survey {
    /// Unless it is to be `whole`, a server speaks only for itself, so that scraping every one
    /// counts nothing twice. A coordinator without rows always speaks for all.
    pub(super) async fn take(node: &Arc<Node>, whole: bool) -> Self {
        let state = node.state();
        let servers = if whole || node.shard().is_err() {
            &state.servers[..]
        } else {
            std::slice::from_ref(&node.member)
        };
        let measure = |it: &Member| {
            (
                it.address.clone(),
                tokio::spawn(ask(node.clone(), it.clone(), Call::Measure(Measure::default()))),
            )
        };
        let (asked, mut usages) = (Vec::from_iter(servers.iter().map(measure)), Vec::new());
        let jobs = match (node.coordinator(), state.coordinator.clone().filter(|_| whole)) {
            (Ok(own), _) => Some(own.list(node, None).unwrap_or_default()),
            (_, Some(other)) => {
                match ask(node.clone(), other, Call::ListJobs(ListJobs::default())).await {
                    Ok(Answer::JobList(list)) => Some(list),
                    _ => None,
                }
            }
            _ => None,
        };
        for (address, answer) in asked {
            usages.push((
                address,
                match answer.await {
                    Ok(Ok(Answer::Usage(usage))) => Ok(usage),
                    // Its tables are locked by long work, but it is up, and its counters need no lock.
                    Ok(Err(_)) if !whole && node.shard().is_ok() => {
                        let mut usage = Usage::default();
                        node.counters.add_to(&mut usage);
                        Ok(usage)
                    }
                    Ok(Err(why)) => Err(why),
                    _ => Err(crate::node::bug().message),
                },
            ));
        }
        Self { state, usages, jobs }
    }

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
        let (counters, micros) =
            (serde_json::Map::from_iter(counters), shardwell_model::wall_micros());
        let saved = self.state.saved_micros;
        let status = summarize(
            self.state,
            self.usages.into_iter().map(|it| it.1).collect(),
            self.jobs.unwrap_or_default(),
        );
        json!({ "status": status, "counters": counters, "bounds": LATENCY_BOUNDS, "micros": micros, "saved": saved }).to_string()
    }
}
