//! Counts the steps that loops take, so that tests can bound a request's work without a clock.

#[cfg(test)]
thread_local! {
    static STEPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Records that this many items were visited or moved. It does nothing outside tests.
#[inline(always)]
pub(crate) fn count(_steps: usize) {
    #[cfg(test)]
    STEPS.set(STEPS.get() + _steps);
}

/// The steps that `call` takes.
#[cfg(test)]
pub(crate) fn of<T>(call: impl FnOnce() -> T) -> usize {
    let before = STEPS.get();
    call();
    STEPS.get() - before
}
