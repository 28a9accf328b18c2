//! Many reads in flight from one thread, through Linux's native asynchronous I/O. Docker's default
//! profile allows that, and forbids io_uring.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use libc::c_long;

/// The reads in flight.
const DEPTH: usize = 256;
/// A submission waits for so many places, since each one costs a call and rings the device.
const LEAST_SUBMITTED: usize = 32;

/// The kernel's `iocb`. The fields that depend on byte order are zeros.
#[derive(Default)]
#[repr(C)]
struct Request {
    data: u64,
    key_and_flags: u64,
    /// 0 is a read.
    opcode: u16,
    priority: i16,
    descriptor: u32,
    buffer: u64,
    bytes: u64,
    offset: u64,
    reserved: [u64; 2],
}

/// The kernel's `io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Event {
    data: u64,
    request: u64,
    result: i64,
    second_result: i64,
}

pub(crate) struct Queue(libc::c_ulong);

impl Queue {
    /// There is none if the system lacks the calls, or `fs.aio-max-nr` is used up.
    pub(crate) fn new() -> Option<Self> {
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes one word to `context`.
        let status = unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) };
        (status == 0).then(|| Self(context))
    }

    /// Fills each buffer from its offset. Says of each whether it was filled.
    pub(crate) fn read(&mut self, file: &File, reads: &mut [(u64, &mut [u8])]) -> Vec<bool> {
        let request = |(at, (offset, buffer)): (usize, &mut (u64, &mut [u8]))| Request {
            data: at as u64,
            descriptor: file.as_raw_fd() as u32,
            buffer: buffer.as_mut_ptr().expose_provenance() as u64,
            bytes: buffer.len() as u64,
            offset: *offset,
            ..Request::default()
        };
        let requests = Vec::from_iter(reads.iter_mut().enumerate().map(request));
        let pointers = Vec::from_iter(requests.iter().map(std::ptr::from_ref));
        let mut filled = vec![false; requests.len()];
        let mut events = [Event::default(); DEPTH];
        let (mut next, mut in_flight) = (0, 0);
        while next < requests.len() || in_flight > 0 {
            let batch = &pointers[next..requests.len().min(next + DEPTH - in_flight)];
            if !batch.is_empty() {
                // SAFETY: the requests name buffers that `reads` lends for this whole call, which
                // does not end while any is in flight.
                let taken = unsafe {
                    libc::syscall(libc::SYS_io_submit, self.0, batch.len(), batch.as_ptr())
                };
                // A request that is refused stays unfilled.
                next += taken.max(1) as usize;
                in_flight += taken.max(0) as usize;
            }
            let least = if next < requests.len() { LEAST_SUBMITTED } else { DEPTH };
            for event in self.wait(least.min(in_flight), &mut events) {
                let at = event.data as usize;
                filled[at] = event.result == requests[at].bytes as i64;
                in_flight -= 1;
            }
        }
        filled
    }

    fn wait<'a>(&mut self, least: usize, events: &'a mut [Event; DEPTH]) -> &'a [Event] {
        let forever = std::ptr::null::<libc::timespec>();
        // SAFETY: the kernel writes at most `DEPTH` events.
        let count: c_long = unsafe {
            libc::syscall(
                libc::SYS_io_getevents,
                self.0,
                least,
                DEPTH,
                events.as_mut_ptr(),
                forever,
            )
        };
        if count < 0 && io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
            // Unwinding would free buffers that the kernel may still fill.
            std::process::abort();
        }
        &events[..count.max(0) as usize]
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the context is this queue's own, and has nothing in flight.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.0) };
    }
}
