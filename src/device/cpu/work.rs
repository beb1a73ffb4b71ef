//! How threads share a launch.

use parking_lot::{Condvar, Mutex};
use rayon::prelude::*;

/// Runs each task on some thread, with that thread's own worker.
///
/// Tasks are taken in order, and a taken task is running. So a task may wait for an earlier
/// one, provided that `run` itself does not call rayon.
pub(super) fn share<Task, Worker>(
    tasks: impl Iterator<Item = Task> + Send,
    new_worker: impl Fn() -> Worker + Sync,
    run: impl Fn(&mut Worker, Task) + Sync,
) {
    let tasks = Mutex::new(tasks.fuse());
    let take_next = || tasks.lock().next();
    (0..rayon::current_num_threads()).into_par_iter().for_each(|_| {
        let mut worker = None;
        while let Some(task) = take_next() {
            run(worker.get_or_insert_with(&new_worker), task);
        }
    });
}

/// Lets threads use one resource one at a time, in the order of their numbers from 0.
#[derive(Default)]
pub(super) struct Sequencer {
    served: Mutex<usize>,
    advanced: Condvar,
}

impl Sequencer {
    pub fn run_in_order(&self, number: usize, work: impl FnOnce()) {
        let mut served = self.served.lock();
        self.advanced.wait_while(&mut served, |served| *served != number);
        work();
        *served += 1;
        self.advanced.notify_all();
    }
}
