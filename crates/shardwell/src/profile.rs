//! Records every server's requests, and writes them as one Chrome trace.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{self, Work, request};
use shardwell_wire::observe::traffic::Span;

use crate::net::{Endpoint, Purpose};
use crate::survey::impatience;
use crate::{Cluster, Error, Result};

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
        let (client, path) = (self.client(), path.as_ref().to_owned());
        let (patience, id) = (client.begin()?, shardwell_model::random_u64());
        let file = File::create(&path).map_err(cannot_write(&path))?;
        let start_nanos = shardwell_model::wall_micros() * 1000;
        client.state(&patience)?;
        let start = request::Call::Profile(messages::Profile { id, stop: false });
        // Dropping it stops those that have started, if another cannot.
        let mut profile =
            Profile { cluster: self.clone(), id, servers: Vec::new(), path, file, start_nanos };
        client.routed(&patience, |topology, patience| {
            profile.servers.clone_from(&topology.servers);
            client.ask_all(&topology.servers, &start, Purpose::Read, patience).map(drop)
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
        let (flushed, patience) = (client.begin(), client.patience());
        let (mut out, failed) = (BufWriter::new(&self.file), cannot_write(&self.path));
        let (mut count, mut errors, servers) = (0, Vec::new(), std::mem::take(&mut self.servers));
        out.write_all(b"{\"traceEvents\":[").map_err(&failed)?;
        for (number, server) in servers.iter().enumerate() {
            let mut asked = client.ask(server, self.stop(), Purpose::Survey, &patience)?;
            let (name, answer) = (&server.name, asked.take_answer());
            let spans: &[Span] =
                bytemuck::try_cast_slice(&asked.calls[0].arrays).unwrap_or_default();
            let name = match answer {
                Ok(Answer::Trace(trace)) if trace.is_full => {
                    format!("{name}, until its profile was full")
                }
                Ok(_) => name.clone(),
                Err(error) => {
                    let name = error.to_string();
                    errors.push(error);
                    name
                }
            };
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
            let [start, length] = [start, nanos].map(|it| it as f64 / 1e3);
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
        let working =
            if matches!(work, Work::Pull | Work::GraphRead) { "lookup" } else { "update" };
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
        let _ = client.ask_all(&self.servers, &self.stop(), Purpose::Survey, &impatience(client));
    }
}
