//! The log on standard error.

use tracing::level_filters::LevelFilter;

use crate::failure::Failure;
use crate::serve::variable;

pub(crate) fn start(default: LevelFilter) -> Result<(), Failure> {
    let level = variable("SHARDWELL_LOG")?.map_or(Ok(default), |level| level.parse());
    let level = level.map_err(|error| Failure::wrong_call(format!("SHARDWELL_LOG: {error}")))?;
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level);
    // With its reader gone, a report of the failure to log would itself panic.
    logger.with_target(false).log_internal_errors(false).try_init().map_err(Failure::new)
}
