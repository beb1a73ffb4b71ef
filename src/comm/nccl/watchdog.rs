//! The two threads that look after a link, since the rank's own may be stuck behind a transfer.
//!
//! Any call of the driver can wait for a lock whose holder waits for that transfer, as loading a
//! kernel does. So one thread asks the driver which transfers have finished, and another, which
//! never calls it while a transfer may run, keeps the deadline and aborts.
//!
//! Each link has its own pair of threads: one abort can wait for the GPU, and so for another link's
//! abort.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::link::Link;
use crate::Result;

const INTERVAL: Duration = Duration::from_millis(10);

/// Dropping it closes the link, and waits for nothing.
pub(super) struct Watchdog {
    _threads: [mpsc::Sender<Infallible>; 2],
}

impl Watchdog {
    pub fn start(link: &Arc<Link>) -> Result<Self> {
        let deadline = spawn(link, "nccl watchdog", |link, rest| {
            while rest() && link.watch().is_ok() {}
            link.close();
        })?;
        let progress = spawn(link, "nccl progress", |link, rest| {
            let mut outcome = link.library.enter_in_background(&link.device);
            while outcome.is_ok() && rest() {
                outcome = link.job.check().and_then(|()| link.retire_finished());
            }
            _ = outcome.inspect_err(|cause| link.job.abort(cause));
        })?;
        Ok(Self { _threads: [deadline, progress] })
    }
}

/// Starts a thread. `body` gets a function that sleeps briefly and returns whether to go on, which
/// it should until the returned sender is dropped.
fn spawn(
    link: &Arc<Link>,
    name: &str,
    body: fn(&Link, &dyn Fn() -> bool),
) -> Result<mpsc::Sender<Infallible>> {
    let (own, (keep, kept)) = (link.clone(), mpsc::channel());
    let rest = move || kept.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout);
    link.job.spawn_awaited(name, move || body(&own, &rest))?;
    Ok(keep)
}
