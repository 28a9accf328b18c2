//! A read that goes in the same round trip as a write, and sees what the write has done.

use std::collections::HashMap;

use super::chunks::Piece;
use super::pull::Read;
use crate::Result;
use crate::routing::{Request, Split, Topology};
use crate::transport::Response;

/// It is sent once, with the write's first try. Its failure is not the write's.
pub(crate) struct FollowUp<'a> {
    read: Read<'a, 'a, f32>,
    /// Its requests that have no reply. Absent before they are sent.
    unanswered: Option<usize>,
}

impl<'a> FollowUp<'a> {
    pub(crate) fn new(read: Read<'a, 'a, f32>) -> Self {
        Self { read, unanswered: None }
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.unanswered == Some(0)
    }
}

/// A write, and perhaps its follow-up.
pub(super) struct Followed<'a, 'b, W> {
    pub(super) write: &'a mut W,
    /// Of the write's tables.
    pub(super) names: Vec<&'a str>,
    pub(super) follow_up: Option<&'a mut FollowUp<'b>>,
}

pub(super) enum Tag {
    Write(Piece),
    Read(Piece),
}

impl<W: Split<Tag = Piece>> Split for Followed<'_, '_, W> {
    type Tag = Tag;

    /// A server answers in order, so each read goes right behind the last write to its tables.
    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, Tag>>> {
        let writes = self.write.split(topology)?;
        let mut turns = Vec::new();
        if let Some(FollowUp { read, unanswered: unanswered @ None }) =
            self.follow_up.as_deref_mut()
        {
            let mut last_writes = HashMap::new();
            for (turn, Request { server, tag, .. }) in writes.iter().enumerate() {
                last_writes.extend(tag.tables().map(|at| ((*server, self.names[at]), turn)));
            }
            let names = read.names();
            let reads = read.split(topology)?;
            *unanswered = Some(reads.len());
            for Request { server, tag, call } in reads {
                let after =
                    tag.tables().filter_map(|at| last_writes.get(&(server, names[at]))).max();
                let turn = after.map_or(0, |turn| 2 * turn + 2);
                turns.push((turn, Request { server, tag: Tag::Read(tag), call: call.optional() }));
            }
        }
        for (turn, Request { server, tag, call }) in writes.into_iter().enumerate() {
            turns.push((2 * turn + 1, Request { server, tag: Tag::Write(tag), call }));
        }
        turns.sort_by_key(|(turn, _)| *turn);
        Ok(turns.into_iter().map(|(_, request)| request).collect())
    }

    fn accept(
        &mut self,
        topology: &Topology,
        server: usize,
        tag: Tag,
        response: Response,
    ) -> Result<()> {
        match (tag, self.follow_up.as_deref_mut()) {
            (Tag::Write(piece), _) => return self.write.accept(topology, server, piece, response),
            (Tag::Read(piece), Some(FollowUp { read, unanswered: Some(unanswered) })) => {
                *unanswered -= usize::from(read.accept(topology, server, piece, response).is_ok());
            }
            (Tag::Read(_), _) => unreachable!("only a follow-up that was sent has replies"),
        }
        Ok(())
    }
}
