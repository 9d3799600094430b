//! A backlog returns from disk in order, so one server's pace holds up all others' messages in it. In time its own are
//! moved to the end of the backlog. That rewrites them, so it is done less and less often while the cause lasts.

/// In nanoseconds, like all that follow.
const FIRST_PATIENCE: u64 = 1_000_000_000;
const MOST_PATIENCE: u64 = 300_000_000_000;
/// The cause has ended when nothing was held up for this long.
const FORGET: u64 = 5_000_000_000;

#[derive(Default)]
pub(super) struct ReturnDelay {
    /// When it began to hold others up, unless its messages have been moved since.
    since: Option<u64>,
    last_held: u64,
    patience: u64,
}

impl ReturnDelay {
    /// A message from the disk waits for this server, while another has room.
    pub(super) fn note_held(&mut self, is_moving: bool, now: u64) {
        if now > std::mem::replace(&mut self.last_held, now) + FORGET {
            self.since = None;
            self.patience = FIRST_PATIENCE;
        }
        if !is_moving {
            self.since.get_or_insert(now);
        } else if self.since.take().is_some() {
            self.patience = MOST_PATIENCE.min(2 * self.patience);
        }
    }

    pub(super) fn is_too_long(&self, now: u64) -> bool {
        self.since.is_some_and(|since| now > since + self.patience)
    }
}
