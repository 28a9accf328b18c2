//! Errors, as exit statuses.

use std::io::Write;

use shardwell::ErrorKind;
use shardwell_launch::{Ending, LaunchError};
use shardwell_model::Error;
use shardwell_server::StartError;

const FAILED: u8 = 1;
const WRONG_CALL: u8 = 2;

pub(crate) struct Failure {
    pub(crate) code: u8,
    /// Absent if another process has already said why.
    pub(crate) why: Option<String>,
}

impl Failure {
    pub(crate) fn new(why: impl ToString) -> Self {
        Self { code: FAILED, why: Some(why.to_string()) }
    }

    pub(crate) fn wrong_call(why: impl ToString) -> Self {
        Self { code: WRONG_CALL, ..Self::new(why) }
    }

    pub(crate) fn report(self) -> u8 {
        if let Some(why) = self.why {
            let _ = writeln!(std::io::stderr(), "shardwell: {why}");
        }
        self.code
    }
}

impl From<shardwell::Error> for Failure {
    fn from(error: shardwell::Error) -> Self {
        if error.kind() == ErrorKind::InvalidInput {
            Self::wrong_call(error)
        } else {
            Self::new(error)
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        shardwell::Error::from(error).into()
    }
}

impl From<Ending> for Failure {
    fn from(Ending { code, why }: Ending) -> Self {
        Self { code: code as u8, why: Some(why).filter(|why| !why.is_empty()) }
    }
}

impl From<LaunchError> for Failure {
    fn from(error: LaunchError) -> Self {
        Ending::from(error).into()
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        LaunchError::from(error).into()
    }
}
