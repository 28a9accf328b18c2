//! Gives the calls on a connection their windows: parts of the memory that it shares with its node.
//!
//! Replies come in order, so the memory is used as a ring. A reply takes its request's place.

use shardwell_memory::SharedMemory;
use shardwell_model::limits::LEAST_SHARED_BYTES;
use shardwell_wire::messages::Window;

use super::call::Call;

/// Where a call's arrays go.
pub(super) enum Place {
    Frame,
    Window(Window),
    /// There will be room once earlier calls are answered.
    Later,
}

/// Places `call`, and copies its payload in. `earlier` are the calls that await their replies.
pub(super) fn place(
    memory: &SharedMemory,
    earlier: &[Call<'_>],
    call: &Call<'_>,
    is_last: bool,
) -> Place {
    let mut taken = earlier.iter().filter_map(|call| call.request.window);
    let first = taken.next();
    let needed = call.most_bytes().next_multiple_of(64);
    let (offset, bytes) = match first {
        _ if needed > memory.bytes() => return Place::Frame,
        // Its reply may be of any size.
        None if is_last => (0, memory.bytes()),
        _ if needed < LEAST_SHARED_BYTES => return Place::Frame,
        None => (0, needed),
        Some(first) => {
            let last = taken.next_back().unwrap_or(first);
            let start = first.offset as usize;
            let end = (last.offset + last.bytes) as usize;
            match last.offset < first.offset {
                true if end + needed <= start => (end, needed),
                false if needed <= start => (0, needed),
                false if end + needed <= memory.bytes() => (end, needed),
                _ => return Place::Later,
            }
        }
    };
    let mut window = Window { offset: offset as u32, bytes: bytes as u32, payload_bytes: 0 };
    if call.payload_bytes() >= LEAST_SHARED_BYTES {
        memory.write(offset, &call.payload);
        window.payload_bytes = call.payload_bytes() as u32;
    }
    Place::Window(window)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use shardwell_wire::messages::{Pull, request};

    use super::*;

    #[test]
    fn the_windows_of_unanswered_calls_never_overlap() {
        let (memory, _) = SharedMemory::create(100 << 10).unwrap();
        let mut waiting: Vec<Call<'_>> = Vec::new();
        for turn in 0..2000 {
            let bytes = shardwell_model::mix(turn) as usize % (110 << 10);
            let mut call = Call::new(request::Call::Pull(Pull::default())).expecting(bytes);
            let window = loop {
                match place(&memory, &waiting, &call, turn % 7 == 0) {
                    Place::Later => drop(waiting.remove(0)),
                    Place::Frame => break None,
                    Place::Window(window) => break Some(window),
                }
            };
            if let Some(new) = window {
                assert!(memory.holds(new.offset as usize, new.bytes as usize));
                assert!(new.bytes as usize >= bytes);
                for old in waiting.iter().filter_map(|call| call.request.window) {
                    assert!(
                        old.offset + old.bytes <= new.offset
                            || new.offset + new.bytes <= old.offset
                    );
                }
            }
            call.encode(window);
            waiting.push(call);
        }
    }
}
