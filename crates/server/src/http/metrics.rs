//! A survey in Prometheus's text format.

use std::collections::BTreeMap;

use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use shardwell_model::ErrorKind;
use shardwell_wire::federated;
use shardwell_wire::messages::{Following, JobUsage, Slot, State, Traffic, Usage};
use shardwell_wire::observe::traffic::LATENCY_BOUNDS;

use super::survey::Survey;

type Labels<'a> = &'a [(&'a str, &'a str)];

/// By name: the help, the type and the series.
#[derive(Default)]
struct Families(BTreeMap<&'static str, (&'static str, MetricType, Vec<Metric>)>);

pub(super) fn render(survey: &Survey) -> String {
    let mut all = Families::default();
    for (server, usage) in &survey.usages {
        all.add(
            "server_up",
            "Whether the server answers.",
            &[("server", server)],
            f64::from(usage.is_ok()),
        );
        usage.iter().for_each(|usage| all.of_server(server, usage));
    }
    if let Some(list) = &survey.jobs {
        all.of_cluster(&survey.state, &list.jobs);
        list.federations.iter().for_each(|it| all.of_federation(it));
    }
    let family = |(name, (help, kind, metrics)): (&str, (&str, _, _))| {
        let mut family = MetricFamily::default();
        family.set_name(format!("shardwell_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        family
    };
    let families: Vec<_> = all.0.into_iter().map(family).collect();
    prometheus::TextEncoder.encode_to_string(&families).expect("each has a name and a series")
}

impl Families {
    fn push(
        &mut self,
        name: &'static str,
        help: &'static str,
        kind: MetricType,
        labels: Labels<'_>,
        mut metric: Metric,
    ) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        self.0.entry(name).or_insert((help, kind, Vec::new())).2.push(metric);
    }

    /// It is a counter if its name says so, and otherwise a gauge.
    fn add(&mut self, name: &'static str, help: &'static str, labels: Labels<'_>, value: f64) {
        let mut metric = Metric::default();
        let mut counter = Counter::default();
        let mut gauge = Gauge::default();
        counter.set_value(value);
        gauge.set_value(value);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        self.push(
            name,
            help,
            if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE },
            labels,
            metric,
        );
    }

    fn add_all<const N: usize>(
        &mut self,
        labels: Labels<'_>,
        all: [(&'static str, &'static str, u64); N],
    ) {
        all.into_iter().for_each(|(name, help, value)| self.add(name, help, labels, value as f64));
    }

    fn of_server(&mut self, server: &str, usage: &Usage) {
        self.add_all(
            &[("server", server)],
            [
                ("connections", "Open connections.", usage.connections),
                ("resident_bytes", "The process's memory.", usage.resident_bytes),
                ("staged_steps", "Steps whose gradients wait on the server.", usage.steps),
            ],
        );
        if usage.max_memory > 0 {
            self.add_all(
                &[("server", server)],
                [("max_memory_bytes", "The server's budget.", usage.max_memory)],
            );
        }
        if let Some(disk) = &usage.disk {
            let labels = [("server", server)];
            self.add_all(
                &labels,
                [
                    ("disk_bytes", "The log and the cold rows.", disk.bytes),
                    ("max_disk_bytes", "The most that those may take.", disk.max_bytes),
                    ("row_hits_total", "Rows found in memory while it was short.", disk.hits),
                    ("row_misses_total", "Rows that requests read from the disk.", disk.misses),
                    ("disk_reads_total", "Reads of cold rows from the disk.", disk.reads),
                    ("damaged_rows_total", "Cold rows that could not be read.", disk.damaged),
                    ("mended_rows_total", "Cold rows that replicas gave back.", disk.mended),
                ],
            );
            let help = "How long requests have waited for the disk.";
            self.add("disk_wait_seconds_total", help, &labels, disk.waited_micros as f64 / 1e6);
        }
        if let Some(following) = &usage.following {
            self.of_follower(server, following);
        }
        for table in &usage.tables {
            self.add_all(
                &[("server", server), ("table", &table.name)],
                [
                    (
                        "table_rows",
                        "Rows, a dense table's blocks or a graph's nodes, without backups.",
                        table.rows,
                    ),
                    ("table_edges", "A graph's edges, without backups.", table.edges),
                    ("table_cold_rows", "Rows on disk only, with backups.", table.cold_rows),
                    ("table_bytes", "The table's memory, with backups.", table.bytes),
                    (
                        "table_waiting_ids",
                        "Ids that have been seen but not admitted.",
                        table.waiting,
                    ),
                    ("table_evicted_rows_total", "Rows that max_rows has removed.", table.evicted),
                    ("table_expired_rows_total", "Rows that ttl has removed.", table.expired),
                    (
                        "table_dropped_rows_total",
                        "Times that a row found no memory.",
                        table.dropped,
                    ),
                ],
            );
        }
        usage.traffic.iter().for_each(|traffic| self.of_traffic(server, traffic));
    }

    fn of_follower(&mut self, server: &str, following: &Following) {
        let labels = [("server", server)];
        self.add_all(
            &labels,
            [
                (
                    "follower_ready",
                    "Whether the follower has all its tables.",
                    following.lag_micros.is_some().into(),
                ),
                (
                    "follower_problems",
                    "What keeps it from catching up.",
                    following.problems.len() as u64,
                ),
            ],
        );
        if let Some(micros) = following.lag_micros {
            let help = "The follower has every change that is older than this.";
            self.add("follower_lag_seconds", help, &labels, micros as f64 / 1e6);
        }
        if following.checkpoint > 0 {
            let help = "The number of the checkpoint that the follower serves.";
            self.add("follower_checkpoint", help, &labels, following.checkpoint as f64);
        }
    }

    fn of_traffic(&mut self, server: &str, traffic: &Traffic) {
        let labels = [("server", server), ("kind", &traffic.work().name())];
        self.add_all(
            &labels,
            [
                ("request_ids_total", "Distinct ids in requests.", traffic.ids),
                ("received_bytes_total", "The arrays of requests.", traffic.received_bytes),
                ("sent_bytes_total", "The arrays of replies.", traffic.sent_bytes),
            ],
        );
        for ((kind, reason), &count) in ErrorKind::ALL.into_iter().zip(&traffic.refusals) {
            // These two are there from the start, so that the first refusal shows in a rate.
            if count > 0 || matches!(kind, ErrorKind::MemoryFull | ErrorKind::InvalidInput) {
                let labels = [labels[0], labels[1], ("reason", reason)];
                self.add(
                    "refused_requests_total",
                    "Requests that were refused, in whole or in part.",
                    &labels,
                    count as f64,
                );
            }
        }
        let mut metric = Metric::default();
        let mut histogram = Histogram::default();
        let mut below = 0;
        let bucket = |(&micros, count): (&u64, &u64)| {
            let mut bucket = Bucket::default();
            below += count;
            bucket.set_cumulative_count(below);
            bucket.set_upper_bound(micros as f64 / 1e6);
            bucket
        };
        histogram.set_bucket(LATENCY_BOUNDS.iter().zip(&traffic.buckets).map(bucket).collect());
        histogram.set_sample_count(traffic.buckets.iter().sum());
        histogram.set_sample_sum(traffic.nanos as f64 / 1e9);
        metric.set_histogram(histogram);
        self.push(
            "request_duration_seconds",
            "From a request's header to the end of its reply.",
            MetricType::HISTOGRAM,
            &labels,
            metric,
        );
    }

    fn of_federation(&mut self, usage: &federated::Usage) {
        let labels = [("federation", &usage.name[..])];
        let last = usage.history.last().copied().unwrap_or_default();
        self.add_all(
            &labels,
            [
                ("federation_rounds_total", "Rounds that have ended.", usage.completed),
                (
                    "federation_enrolled_clients",
                    "Clients that have a token.",
                    usage.enrolled.into(),
                ),
                (
                    "federation_training_clients",
                    "Clients whose updates are awaited.",
                    usage.training.into(),
                ),
                (
                    "federation_counted_clients",
                    "Updates in the last round's model.",
                    last.counted.into(),
                ),
                (
                    "federation_dropped_clients",
                    "Clients that the last round dropped.",
                    last.dropped.into(),
                ),
            ],
        );
        if let Some(spending) = &usage.spending {
            self.add(
                "federation_epsilon",
                "The privacy that has been spent.",
                &labels,
                spending.epsilon,
            );
        }
        if let Some(loss) = last.loss {
            self.add("federation_loss", "The last round's mean of the metric loss.", &labels, loss);
        }
    }

    fn of_cluster(&mut self, state: &State, jobs: &[JobUsage]) {
        let is_up = |node_id: &u64| state.member(*node_id).is_some_and(|it| it.is_up());
        let missing = |slot: &Slot| slot.missing_copies(state.replicas, is_up) as u64;
        self.add_all(
            &[],
            [
                (
                    "servers",
                    "Servers that are up.",
                    state.servers.iter().filter(|it| it.is_up()).count() as u64,
                ),
                (
                    "missing_copies",
                    "Copies that slots should have and do not.",
                    state.slots().iter().map(missing).sum(),
                ),
                (
                    "moving_slots",
                    "Slots that are being copied or handed over.",
                    state.slots_where(Slot::is_moving).len() as u64,
                ),
                (
                    "lost_tables",
                    "Tables that must be restored or dropped.",
                    state.tables.iter().filter(|it| it.lost > 0).count() as u64,
                ),
            ],
        );
        if state.saved_micros > 0 {
            let age = shardwell_model::wall_micros().saturating_sub(state.saved_micros);
            self.add("checkpoint_age_seconds", "Since the last save ended.", &[], age as f64 / 1e6);
        }
        // Of two jobs with one name, the newer counts.
        let named =
            jobs.iter().filter_map(|job| Some((&job.settings.as_ref()?.name, &job.workers)));
        for (job, workers) in BTreeMap::from_iter(named) {
            for (rank, worker) in workers.iter().enumerate() {
                let labels = [("job_name", &job[..]), ("rank", &rank.to_string())];
                self.add("worker_steps", "The rank's steps.", &labels, worker.steps as f64);
                self.add(
                    "worker_lost",
                    "Whether the rank was lost.",
                    &labels,
                    f64::from(!worker.why.is_empty()),
                );
                self.add(
                    "step_wait_seconds_total",
                    "Waiting for other ranks, and for steps to be applied.",
                    &labels,
                    worker.waited_micros as f64 / 1e6,
                );
            }
        }
    }
}
