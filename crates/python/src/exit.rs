//! The process's exit status, which Python shows to no exit handler, but glibc does.
#![allow(unsafe_code)]

use std::io;

/// Runs `work` with the exit status, after Python has shut down. The process waits for it.
#[cfg(target_env = "gnu")]
pub(crate) fn at_exit(work: impl FnOnce(i32) + Send + 'static) -> io::Result<()> {
    use std::ffi::{c_int, c_void};

    type Handler = Box<dyn FnOnce(i32)>;

    unsafe extern "C" {
        fn on_exit(function: unsafe extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
    }

    unsafe extern "C" fn call(status: c_int, handler: *mut c_void) {
        // SAFETY: this is the box that is leaked below, and glibc calls each handler once.
        let handler = unsafe { Box::from_raw(handler.cast::<Handler>()) };
        // A parent sees only the low byte.
        handler(status & 0xff);
    }

    // The exiting thread has lost its thread-local values by then, so another does the work.
    let (sender, receiver) = std::sync::mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || receiver.recv().map(work))?;
    let pid = std::process::id();
    let handler: Handler = Box::new(move |status| {
        // A fork inherits the handler, but not the thread.
        if pid != std::process::id() {
            std::mem::forget((sender, thread));
        } else if sender.send(status).is_ok() {
            let _ = thread.join();
        }
    });
    // SAFETY: `call` takes the pointer for what it is, and Python never unloads an extension.
    match unsafe { on_exit(call, Box::into_raw(Box::new(handler)).cast()) } {
        0 => Ok(()),
        _ => Err(io::ErrorKind::OutOfMemory.into()),
    }
}

/// Other C libraries keep the status to themselves, so `work` runs now, as for a success.
#[cfg(not(target_env = "gnu"))]
pub(crate) fn at_exit(work: impl FnOnce(i32) + Send + 'static) -> io::Result<()> {
    work(0);
    Ok(())
}
