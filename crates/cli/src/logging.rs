//! The log on standard error.

use shardwell_wire::transport::variable;
use tracing::level_filters::LevelFilter;

use crate::arguments::LogFormat;
use crate::failure::Failure;

pub(crate) fn start(default: LevelFilter, format: LogFormat) -> Result<(), Failure> {
    let level = variable("SHARDWELL_LOG")
        .map_err(Failure::wrong_call)?
        .map_or(Ok(default), |level| level.parse());
    let level = level.map_err(|error| Failure::wrong_call(format!("SHARDWELL_LOG: {error}")))?;
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level);
    // With its reader gone, a report of the failure to log would itself panic.
    let logger = logger.with_target(false).log_internal_errors(false);
    let started = match format {
        LogFormat::Text => logger.try_init(),
        LogFormat::Json => logger.json().flatten_event(true).try_init(),
    };
    started.map_err(Failure::new)
}
