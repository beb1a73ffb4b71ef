//! Streams that run work only when something needs its result.
//!
//! A consumer that forgot to wait therefore runs before its producer. To expose the opposite
//! mistake too, some waits are eager: the awaited stream runs first, ahead of all work that it did
//! not itself wait for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::first_failure::FirstFailure;
use crate::{Error, Result};

/// As on a GPU, the host cannot run ahead for ever. This bounds the memory that waits to be freed.
const MAX_BACKLOG: usize = 1024;

/// A device's first fault, which all its later calls return.
pub(super) type Fault = Arc<FirstFailure>;

type Task = Box<dyn FnOnce() -> std::result::Result<(), String> + Send>;

pub(super) enum Command {
    /// Skipped after a fault.
    Work(&'static str, Task),
    /// Runs even after a fault.
    Bookkeeping(&'static str, Task),
    Wait {
        point: Point,
        eager: bool,
    },
}

/// The moment when a queue has finished its first `commands` commands.
#[derive(Clone)]
pub(super) struct Point {
    queue: Arc<Queue>,
    commands: usize,
}

pub(super) struct Queue {
    fault: Fault,
    /// Locked while a command runs. No thread holds the backlogs of two queues at once.
    backlog: Mutex<VecDeque<Command>>,
    finished: AtomicUsize,
}

impl Queue {
    pub fn new(fault: &Fault) -> Arc<Self> {
        Arc::new(Self { fault: fault.clone(), backlog: Mutex::default(), finished: 0.into() })
    }

    pub fn check(&self) -> Result<()> {
        self.fault.check()
    }

    pub fn push(self: &Arc<Self>, command: Command) {
        let mut backlog = self.backlog.lock();
        backlog.push_back(command);
        if backlog.len() > MAX_BACKLOG {
            let commands = self.finished.load(Ordering::Acquire) + MAX_BACKLOG / 2;
            drop(backlog);
            Point { queue: self.clone(), commands }.reach();
        }
    }

    pub fn end(self: &Arc<Self>) -> Point {
        let backlog = self.backlog.lock();
        Point {
            queue: self.clone(),
            commands: self.finished.load(Ordering::Acquire) + backlog.len(),
        }
    }

    fn run(&self, command: Command) {
        let outcome = match command {
            Command::Work(..) if self.check().is_err() => Ok(()),
            Command::Work(call, task) | Command::Bookkeeping(call, task) => {
                task().map_err(|message| Error::Driver { call, message })
            }
            // What a faulty device produced must not pass for a result.
            Command::Wait { point, .. } => point.queue.check(),
        };
        if let Err(error) = outcome {
            self.fault.record(&error);
        }
        self.finished.fetch_add(1, Ordering::Release);
    }
}

impl Point {
    fn is_reached(&self) -> bool {
        self.queue.finished.load(Ordering::Acquire) >= self.commands
    }

    /// Runs the work that comes before this point, in any queue, and no other.
    pub fn reach(&self) {
        while !self.is_reached() {
            let mut backlog = self.queue.backlog.lock();
            let left = self.commands.saturating_sub(self.queue.finished.load(Ordering::Acquire));
            let source =
                backlog.iter().take(left).enumerate().find_map(|(ahead, command)| match command {
                    Command::Wait { point, eager }
                        if (ahead == 0 || *eager) && !point.is_reached() =>
                    {
                        Some(point.clone())
                    }
                    _ => None,
                });
            if let Some(source) = source {
                drop(backlog);
                source.reach();
            } else if let Some(command) = (left > 0).then(|| backlog.pop_front()).flatten() {
                self.queue.run(command);
            }
        }
    }
}
