//! Tells the privileged helper whether the command that sent its request is still running. That
//! command holds the helper's standard input open while it lives, and writes nothing after the
//! request. So the input becomes readable only when the command has ended.

use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(super) fn has_ended() -> bool {
    ends_within(Some(&Timespec::default()))
}

/// Blocks until the command has ended. Returns false if that can't be found out.
pub(super) fn wait_for_end() -> bool {
    ends_within(None)
}

fn ends_within(timeout: Option<&Timespec>) -> bool {
    poll(
        &mut [PollFd::new(&std::io::stdin(), PollFlags::IN)],
        timeout,
    )
    .is_ok_and(|ready| ready > 0)
}
