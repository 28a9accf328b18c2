//! Errors as Python's exceptions, and Ctrl-C as an error.

use std::cell::RefCell;
use std::collections::HashMap;

use numpy::PyArray1;
use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError};
use pyo3::marker::Ungil;
use pyo3::prelude::*;
use shardwell::ErrorKind;

pyo3::import_exception!(shardwell, CorruptCheckpointError);
pyo3::import_exception!(shardwell, InvalidInputError);
pyo3::import_exception!(shardwell, MemoryFullError);
pyo3::import_exception!(shardwell, NotFoundError);
pyo3::import_exception!(shardwell, OutcomeUnknownError);
pyo3::import_exception!(shardwell, ShardwellError);
pyo3::import_exception!(shardwell, UnauthorizedError);
pyo3::import_exception!(shardwell, UnavailableError);
pyo3::import_exception!(shardwell, WorkerLostError);

thread_local! {
    /// What a signal handler raised, on its way out through the client.
    static INTERRUPTION: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// What was raised while a notice was logged, until the call next asks for an interrupt.
    static RAISED_IN_LOG: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs Python's signal handlers, and says whether one raised.
pub(crate) fn interrupted() -> bool {
    let check = || Python::try_attach(|py| py.check_signals().err()).flatten();
    let raised = RAISED_IN_LOG.take().or_else(check);
    raised.map(interrupt).is_some()
}

/// Gives a warning to the logger `shardwell`, which by default prints it.
pub(crate) fn log(notice: &str) {
    Python::try_attach(|py| {
        let logger =
            py.import("logging").and_then(|it| it.call_method1("getLogger", ("shardwell",)));
        let logged = logger.and_then(|it| it.call_method1("warning", ("shardwell: %s", notice)));
        // A signal handler may raise in any Python code, and the call must still hear of it.
        if let Err(error) = logged {
            RAISED_IN_LOG.set(Some(error));
        }
    });
}

/// Has the call that is under way raise this, once it has given up.
pub(crate) fn interrupt(error: PyErr) {
    INTERRUPTION.set(Some(error));
}

pub(crate) fn interruption() -> PyErr {
    INTERRUPTION.take().unwrap_or_else(|| PyKeyboardInterrupt::new_err(()))
}

pub(crate) fn invalid(why: impl ToString) -> PyErr {
    InvalidInputError::new_err(why.to_string())
}

pub(crate) fn unavailable(why: impl ToString) -> PyErr {
    UnavailableError::new_err(why.to_string())
}

pub(crate) fn exception(error: impl Into<shardwell::Error>) -> PyErr {
    let error = error.into();
    if error.is_of_earlier_write() {
        crate::exit::report_if_ending(&error);
    }
    let message = error.to_string();
    match error.kind() {
        ErrorKind::InvalidInput => InvalidInputError::new_err(message),
        ErrorKind::NotFound => NotFoundError::new_err(message),
        ErrorKind::Unavailable => UnavailableError::new_err(message),
        ErrorKind::OutcomeUnknown => OutcomeUnknownError::new_err(message),
        ErrorKind::MemoryFull => {
            let refused = |py: Python<'_>| {
                let array = |ids: &[i64]| PyArray1::from_slice(py, ids).unbind();
                error
                    .refused()
                    .iter()
                    .map(|(name, ids)| (name.clone(), array(ids)))
                    .collect::<HashMap<_, _>>()
            };
            MemoryFullError::new_err((message, Python::attach(refused)))
        }
        ErrorKind::WorkerLost => WorkerLostError::new_err((message, error.ranks().to_vec())),
        ErrorKind::CorruptCheckpoint => CorruptCheckpointError::new_err(message),
        ErrorKind::Unauthorized => UnauthorizedError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::Interrupted => interruption(),
        _ => ShardwellError::new_err(message),
    }
}

/// Makes a call of the client's without the GIL.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> shardwell::Result<T> + Ungil + Send,
) -> PyResult<T> {
    py.detach(call).map_err(exception)
}
