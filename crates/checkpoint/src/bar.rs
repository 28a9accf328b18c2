//! A progress bar.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Work that ends sooner than this shows no bar.
const QUIET: Duration = Duration::from_millis(500);

/// Progress on standard error, if that is a terminal. It vanishes when dropped.
pub struct Bar {
    what: &'static str,
    start: Instant,
    shown: Option<ProgressBar>,
}

impl Bar {
    pub fn new(what: &'static str) -> Self {
        Self { what, start: Instant::now(), shown: None }
    }

    pub fn show(&mut self, done: u64, total: u64) {
        if self.start.elapsed() < QUIET {
            return;
        }
        let bar = self.shown.get_or_insert_with(|| {
            let template = "{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left";
            let style = ProgressStyle::with_template(template).expect("a valid template");
            let bar = ProgressBar::new(total).with_style(style).with_message(self.what);
            bar.with_finish(ProgressFinish::AndClear)
        });
        bar.set_length(total);
        bar.set_position(done);
    }
}
