//! The end of a Python process. `_exit.py` says when each of these is called.
#![allow(unsafe_code)]

use std::sync::Once;

use pyo3::prelude::*;
use shardwell::internal::exit;

/// Sends all that this process has yet to send, and leaves its handles usable.
#[pyfunction]
pub(crate) fn settle(py: Python<'_>) {
    py.detach(exit::settle);
}

/// Settles once Python has shut down. After Ctrl-C it then ends by a signal, which runs no hook.
#[pyfunction]
pub(crate) fn settle_after_shutdown() {
    extern "C" fn call() {
        exit::settle();
        exit::end_failed();
    }

    static REGISTERED: Once = Once::new();
    // SAFETY: the GIL is held, and `call` does not use Python. If its table is full, only the case
    // of Ctrl-C goes without.
    REGISTERED.call_once(|| _ = unsafe { pyo3::ffi::Py_AtExit(Some(call)) });
}

/// Ends jobs and connections before `os._exit`, and returns the status to give it.
#[pyfunction]
pub(crate) fn conclude(py: Python<'_>, status: i32) -> i32 {
    py.detach(|| exit::conclude(status))
}

/// Python only prints what an exit handler raises, so lost writes must fail the exit by themselves.
pub(crate) fn report_if_ending(error: &shardwell::Error) {
    let ask = |py: Python<'_>| py.import("shardwell._exit")?.call_method0("is_ending")?.is_truthy();
    // Asking fails once Python is taking its modules apart.
    if !matches!(Python::try_attach(ask), Some(Ok(false))) {
        exit::report_loss(error);
    }
}
