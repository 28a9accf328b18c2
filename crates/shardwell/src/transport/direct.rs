//! Calls to a server in this process, which need no socket and no other thread.

use std::time::Instant;

use shardwell_wire::class::Pool;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::transport::local::InProcess;

use super::call::{Call, Stopwatch};
use super::deadline::Deadline;
use super::dial::Failure;

/// Only calls about rows gain by it, and none of those depends on its connection.
pub(super) fn suits(call: &Call<'_>) -> bool {
    call.class().pool == Pool::Rows
}

/// Returns once the call has its answer.
pub(super) fn carry_out(
    server: &dyn InProcess,
    call: &mut Call<'_>,
    deadline: &Deadline,
) -> Result<(), Failure> {
    let start = Instant::now();
    let mut failure = None;
    let mut gives_up = || {
        failure = deadline.check_interrupt().err().map(Failure::Final);
        if failure.is_none() && start.elapsed() >= deadline.time_left() {
            failure = Some(Failure::Silent);
        }
        failure.is_some()
    };
    call.first_sent.get_or_insert_with(Stopwatch::start);
    let Some((answer, arrays)) = server.call(call.request.clone(), &call.payload, &mut gives_up)
    else {
        return Err(failure.unwrap_or_else(|| Failure::Protocol("it has stopped".into())));
    };
    if call.out.is_empty() {
        call.arrays = arrays;
    } else if !matches!(answer, Answer::Refusal(_)) {
        let mut rest = &arrays[..];
        for out in &mut call.out {
            out.copy_from_slice(
                rest.split_off(..out.len()).expect("the server is of this release"),
            );
        }
    }
    call.answer = Some(answer);
    Ok(())
}
