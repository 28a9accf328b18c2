//! `shardwell run`.

use std::ffi::OsString;

use shardwell_launch::{Plan, Program, Reach};
use shardwell_server::HttpConfig;
use tracing::level_filters::LevelFilter;

use crate::arguments::Run;
use crate::failure::Failure;

pub(crate) fn run(program: &Program, run: Run, arguments: &[OsString]) -> Result<(), Failure> {
    let ending = match run.guard {
        Some(guard) => {
            crate::logging::start(LevelFilter::WARN, run.watching.log_format)?;
            crate::serve::allow_open_files();
            shardwell_launch::supervise(program, &plan(run)?, guard)?
        }
        None => {
            let mut supervisor = program.command();
            let pid = std::process::id().to_string();
            supervisor.env(
                "SHARDWELL_LOG_FORMAT",
                format!("{:?}", run.watching.log_format).to_lowercase(),
            );
            supervisor.args(["run", "--guard", &pid]).args(&arguments[1..]);
            shardwell_launch::guard(supervisor)?
        }
    };
    if ending.code == 0 { Ok(()) } else { Err(ending.into()) }
}

fn plan(run: Run) -> Result<Plan, Failure> {
    // The cluster's own token is random, so the page takes the user's.
    let page = |listen| {
        shardwell_wire::transport::find_token(None).map(|token| HttpConfig { listen, token })
    };
    let http = run.watching.http.map(page).transpose().map_err(Failure::wrong_call)?;
    let reach = run.interface.map(Reach::Interface).or(run.advertise.map(Reach::Advertised));
    Ok(Plan {
        http,
        data: run.data,
        servers: run.servers.map(u32::from),
        workers: run.workers.map(u32::from),
        replicas: run.replicas,
        restarts: run.restarts,
        host_pmix: run.mpi.is_some(),
        reach: reach.unwrap_or_default(),
        encrypts: !run.no_tls,
        grace: run.grace,
        start_timeout: run.start_timeout,
        meet_in: run.meet_in,
        command: run.command,
    })
}
