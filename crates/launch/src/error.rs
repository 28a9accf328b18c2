//! How a run or a launch ends.

/// An exit status, and a line that explains it unless another process has.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Ending {
    #[prost(uint32, tag = "1")]
    pub code: u32,
    #[prost(string, tag = "2")]
    pub why: String,
}

impl Ending {
    pub(crate) fn failed(why: impl ToString) -> Self {
        Self { code: 1, why: why.to_string() }
    }
}

impl From<LaunchError> for Ending {
    fn from(error: LaunchError) -> Self {
        match error {
            LaunchError::Invalid(why) => Self { code: 2, why },
            LaunchError::Failed(why) => Self::failed(why),
            LaunchError::Interrupted => Self { code: 130, why: String::new() },
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    /// The arguments or the environment are wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
    #[error("interrupted")]
    Interrupted,
}

impl From<shardwell_server::StartError> for LaunchError {
    fn from(error: shardwell_server::StartError) -> Self {
        match error {
            shardwell_server::StartError::Invalid(why) => Self::Invalid(why),
            error => Self::Failed(error.to_string()),
        }
    }
}

/// Makes an error of the system say what was being tried.
pub(crate) fn cannot<E: std::fmt::Display>(
    what: impl std::fmt::Display,
) -> impl FnOnce(E) -> LaunchError {
    move |error| LaunchError::Failed(format!("cannot {what}: {error}"))
}
