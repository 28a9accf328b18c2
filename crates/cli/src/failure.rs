//! Errors, as exit statuses.

use std::io::Write;

use shardwell::ErrorKind;
use shardwell_launch::LaunchError;
use shardwell_server::StartError;
use shardwell_wire::messages::Refusal;

const FAILED: u8 = 1;
const WRONG_CALL: u8 = 2;
const INTERRUPTED: u8 = 130;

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

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        shardwell::Error::from(refusal).into()
    }
}

impl From<LaunchError> for Failure {
    fn from(error: LaunchError) -> Self {
        match error {
            LaunchError::Invalid(why) => Self::wrong_call(why),
            LaunchError::Failed(why) => Self::new(why),
            LaunchError::Interrupted => Self { code: INTERRUPTED, why: None },
        }
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        LaunchError::from(error).into()
    }
}
