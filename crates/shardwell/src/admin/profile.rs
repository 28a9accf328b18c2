//! Records every server's requests, and writes them as one Chrome trace.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use shardwell_memory::Buffer;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{self, Work, request};
use shardwell_wire::observe::traffic::Span;

use super::short_deadline;
use crate::transport::{Endpoint, Purpose, Response};
use crate::{Cluster, Error, ErrorKind, Result};

/// A profile that is being recorded, from [`Cluster::profile`]. Dropping it leaves the file empty.
#[derive(Debug)]
pub struct Profile {
    cluster: Cluster,
    id: u64,
    /// Those that record.
    servers: Vec<Endpoint>,
    path: PathBuf,
    file: File,
    start_nanos: u64,
}

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::invalid(format!("cannot write {path:?}: {error}"))
}

impl Cluster {
    /// Starts the profiler on every server, in place of any that runs. The trace goes to `path`.
    pub fn profile(&self, path: impl AsRef<Path>) -> Result<Profile> {
        let client = self.client();
        let path = path.as_ref().to_owned();
        let deadline = self.begin()?;
        let id = shardwell_model::random_u64();
        let file = File::create(&path).map_err(cannot_write(&path))?;
        let start_nanos = shardwell_model::wall_micros() * 1000;
        client.state(&deadline)?;
        let start = request::Call::Profile(messages::Profile { id, stop: false });
        // Dropping it stops those that have started, if another cannot.
        let mut profile =
            Profile { cluster: self.clone(), id, servers: Vec::new(), path, file, start_nanos };
        client.retry(&deadline, |topology, deadline| {
            profile.servers.clone_from(&topology.servers);
            client.ask_all(&topology.servers, &start, Purpose::Read, deadline).map(drop)
        })?;
        Ok(profile)
    }
}

impl Profile {
    /// Stops recording, writes the trace, and gives the number of requests in it.
    ///
    /// A server that no longer has its part is named so in the trace. It is an error if none has.
    pub fn finish(mut self) -> Result<u64> {
        let client = self.cluster.client();
        let flushed = self.cluster.begin();
        let deadline = client.deadline();
        let servers = std::mem::take(&mut self.servers);
        let mut out = BufWriter::new(&self.file);
        let failed = cannot_write(&self.path);
        let mut count = 0;
        let mut errors = Vec::new();
        out.write_all(b"{\"traceEvents\":[").map_err(&failed)?;
        for (number, server) in servers.iter().enumerate() {
            let (name, arrays) = match client.ask(server, self.stop(), Purpose::Read, &deadline) {
                Ok(Response { answer: Answer::Trace(trace), arrays }) if trace.is_full => {
                    (format!("{}, until its profile was full", server.name), arrays)
                }
                Ok(response) => (server.name.clone(), response.arrays),
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Err(error) => {
                    let name = error.to_string();
                    errors.push(error);
                    (name, Buffer::default())
                }
            };
            let spans: &[Span] = bytemuck::try_cast_slice(&arrays).unwrap_or_default();
            let title = serde_json::json!({ "ph": "M", "name": "process_name", "pid": number + 1, "args": { "name": name } });
            write!(out, "{}\n{title}", if number > 0 { "," } else { "" }).map_err(&failed)?;
            spans
                .iter()
                .try_for_each(|span| self.write(&mut out, number + 1, span))
                .map_err(&failed)?;
            count += spans.len() as u64;
        }
        out.write_all(b"\n]}\n").and_then(|()| out.flush()).map_err(&failed)?;
        if errors.len() == servers.len() { Err(errors.remove(0)) } else { flushed.map(|_| count) }
    }

    fn stop(&self) -> request::Call {
        request::Call::Profile(messages::Profile { id: self.id, stop: true })
    }

    /// A slice for the request, and within it one for each of its laps.
    fn write(&self, out: &mut impl Write, process: usize, span: &Span) -> io::Result<()> {
        let &Span { connection, ids, bytes, laps, .. } = span;
        let work = Work::try_from(span.work as i32).unwrap_or_default();
        let mut slice = |name: &str, start: u64, nanos: u64, args: std::fmt::Arguments<'_>| {
            let [start, length] = [start, nanos].map(|nanos| nanos as f64 / 1e3);
            let place = format_args!(
                r#""pid":{process},"tid":{connection},"ts":{start:.3},"dur":{length:.3}"#
            );
            write!(out, ",\n{{\"ph\":\"X\",\"name\":\"{name}\",{place}{args}}}")
        };
        let mut start = span.start_nanos.saturating_sub(self.start_nanos);
        slice(
            &work.name(),
            start,
            laps.iter().sum(),
            format_args!(r#","args":{{"ids":{ids},"bytes":{bytes}}}"#),
        )?;
        let working = if matches!(work, Work::Pull | Work::GraphRead | Work::Search) {
            "lookup"
        } else {
            "update"
        };
        for (name, nanos) in
            ["queueing", "network", "queueing", working, "backups", "network"].into_iter().zip(laps)
        {
            if nanos > 0 {
                slice(name, start, nanos, format_args!(""))?;
            }
            start += nanos;
        }
        Ok(())
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        let client = self.cluster.client();
        let _ = client.ask_all(
            &self.servers,
            &self.stop(),
            Purpose::BestEffort,
            &short_deadline(client),
        );
    }
}
