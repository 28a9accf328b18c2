//! Runs a function when the process exits, which may turn a success into a failure.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;

/// Takes the exit status, and returns the one that the process should have.
type Hook = fn(i32) -> i32;

/// Has `hook` run at exit, in this process and in its forks.
#[cfg(target_env = "gnu")]
pub(super) fn register(hook: &'static Hook) -> io::Result<()> {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
    }

    extern "C" fn call(status: c_int, hook: *mut c_void) {
        // SAFETY: this is the static reference that is registered below.
        let hook = unsafe { *hook.cast::<Hook>() };
        // A parent sees only the low byte.
        let status = status & 0xff;
        let wanted = on_new_thread(hook, status);
        if wanted != status {
            // SAFETY: glibc lets a handler call `exit`, and then runs the handlers that remain.
            unsafe { libc::exit(wanted) };
        }
    }

    // SAFETY: `call` takes the pointer for what it is, and only reads through it.
    match unsafe { on_exit(call, std::ptr::from_ref(hook).cast_mut().cast()) } {
        0 => Ok(()),
        _ => Err(io::ErrorKind::OutOfMemory.into()),
    }
}

/// Other C libraries keep the status to themselves, so `hook` runs as for a success.
#[cfg(not(target_env = "gnu"))]
pub(super) fn register(hook: &'static Hook) -> io::Result<()> {
    static HOOK: std::sync::OnceLock<Hook> = std::sync::OnceLock::new();

    extern "C" fn call() {
        let wanted = HOOK.get().map_or(0, |&hook| on_new_thread(hook, 0));
        if wanted != 0 {
            // SAFETY: both calls are allowed in an exit handler, unlike a second `exit`.
            unsafe {
                libc::fflush(std::ptr::null_mut::<c_void>().cast());
                libc::_exit(wanted as c_int);
            }
        }
    }

    HOOK.get_or_init(|| *hook);
    // SAFETY: `call` is a plain function.
    match unsafe { libc::atexit(call) } {
        0 => Ok(()),
        _ => Err(io::ErrorKind::OutOfMemory.into()),
    }
}

/// The exiting thread has lost its thread-local values, which calls use.
fn on_new_thread(hook: Hook, status: i32) -> i32 {
    match std::thread::Builder::new().spawn(move || hook(status)) {
        Ok(thread) => thread.join().unwrap_or(status.max(1)),
        Err(_) => hook(status),
    }
}
