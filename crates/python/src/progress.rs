//! A progress bar, as the callback that long calls take.

use std::cell::RefCell;

use shardwell_checkpoint::Bar;

pub(crate) fn bar(what: &'static str) -> impl Fn(u64, u64) {
    let bar = RefCell::new(Bar::new(what));
    move |done, total| bar.borrow_mut().show(done, total)
}
