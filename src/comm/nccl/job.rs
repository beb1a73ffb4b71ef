//! Tells all of a job's ranks when one fails or leaves. Rank 0 relays the news over the connections
//! that the rendezvous made.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::NcclId;
use super::link::pause;
use super::rendezvous::Wires;
use super::wire::Notice;
use crate::comm::failure;
use crate::first_failure::FirstFailure;
use crate::{Error, Result};

/// How long a broken transport waits to hear which rank broke it.
const EXPLANATION_DELAY: Duration = Duration::from_secs(1);
/// How long after a failure anyone waits for NCCL's abort. That stops transfers at once, but may
/// then wait for other ranks for ever.
const ABORT_PATIENCE: Duration = Duration::from_secs(5);

/// What one rank knows of its job. A communicator shares it with all that are split from it.
pub(super) struct Job {
    rank: usize,
    deadline: Duration,
    /// Empty if the job did not start from a rendezvous.
    wires: Wires,
    /// Notices are sent under this lock, so no thread can act on a failure, and end the process,
    /// before the other ranks have been told.
    state: Mutex<State>,
    failed: Condvar,
}

#[derive(Default)]
struct State {
    failure: FirstFailure,
    failed_at: Option<Instant>,
    has_left: bool,
    /// For each communicator that this rank holds, a tally for each member, by its rank in the job.
    tallies: HashMap<NcclId, HashMap<usize, Tally>>,
    awaited_threads: usize,
}

/// How many messages this rank and one peer have exchanged, as each end counts them. If the peer
/// left with the smaller count, this rank is waiting for a message that will never come.
#[derive(Default)]
struct Tally {
    counted_here: u64,
    counted_there_on_leaving: Option<u64>,
}

/// Keeps a rank in its job. Dropping it says goodbye to the others.
pub(super) struct Membership(pub Arc<Job>);

impl Membership {
    pub fn new(rank: usize, wires: Wires, deadline: Duration) -> Result<Self> {
        let job = Job { rank, deadline, wires, state: Mutex::default(), failed: Condvar::new() };
        let membership = Self(Arc::new(job));
        for &peer in membership.0.wires.keys() {
            let job = membership.0.clone();
            super::spawn("nccl control", move || job.listen(peer))
                .inspect_err(|cause| membership.0.abort(cause))?;
        }
        Ok(membership)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let job = &self.0;
        // The process may end right after this, and would lose what NCCL has yet to send.
        job.await_closing(|| job.state.lock().awaited_threads == 0);
        let state = job.state.lock();
        job.wires.values().for_each(|wire| _ = wire.send(&Notice::Goodbye));
        drop(state);
        job.disconnect();
    }
}

impl Job {
    pub fn check(&self) -> Result<()> {
        self.state.lock().failure.check()
    }

    /// Fails the job because of this rank, unless it has failed already.
    pub fn abort(&self, cause: &Error) {
        self.fail(&mut self.state.lock(), cause.clone(), self.rank, cause);
    }

    pub fn blame(&self, rank: usize, reason: &dyn Display) {
        self.fail(&mut self.state.lock(), failure::of_rank(rank, reason), rank, reason);
    }

    /// Fails the job, and returns its first failure, which need not be `cause`.
    pub fn report(&self, cause: Error) -> Error {
        let mut state = self.state.lock();
        // NCCL sees a connection break, but not whose it was or why, so wait for a better reason.
        if matches!(cause, Error::Communication(_)) && !self.wires.is_empty() {
            self.failed.wait_while_for(
                &mut state,
                |state| state.failure.check().is_ok(),
                EXPLANATION_DELAY,
            );
        }
        self.fail(&mut state, cause.clone(), self.rank, &cause);
        state.failure.check().err().unwrap_or(cause)
    }

    /// Starts a new communicator's tallies. Call it before connecting, when no member can have
    /// left.
    pub fn join(&self, id: NcclId, members: &[usize]) {
        let tallies = members.iter().map(|&rank| (rank, Tally::default())).collect();
        self.state.lock().tallies.insert(id, tallies);
    }

    /// Notes one message to or from each of `peers`.
    pub fn count(&self, id: NcclId, peers: &[usize]) -> Result<()> {
        let mut state = self.state.lock();
        for &peer in peers {
            self.update_tally(&mut state, id, peer, |tally| tally.counted_here += 1);
        }
        state.failure.check()
    }

    /// Tells the other members that this rank takes part in no more of a communicator's messages.
    pub fn leave(&self, id: NcclId) {
        let mut state = self.state.lock();
        let tallies = state.tallies.remove(&id).into_iter().flatten();
        let messages = tallies.map(|(peer, tally)| [peer as u64, tally.counted_here]).collect();
        if state.failure.check().is_ok() {
            self.announce_departure(self.rank, id, messages);
        }
    }

    /// Starts a thread that the rank waits for before it leaves the job.
    pub fn spawn_awaited(
        self: &Arc<Self>,
        name: &str,
        body: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let job = self.clone();
        self.state.lock().awaited_threads += 1;
        let started = super::spawn(name, move || {
            body();
            job.state.lock().awaited_threads -= 1;
        });
        started.inspect_err(|_| self.state.lock().awaited_threads -= 1)
    }

    /// Waits for NCCL to destroy or abort communicators, and goes on without that if it is late.
    pub fn await_closing(&self, is_closed: impl Fn() -> bool) {
        let started = Instant::now();
        while !is_closed() {
            let failed_at = self.state.lock().failed_at;
            let is_stuck = failed_at.is_some_and(|at| at.elapsed() > ABORT_PATIENCE);
            if is_stuck || started.elapsed() > self.deadline {
                return tracing::warn!("NCCL is late in closing a communicator, and is left to it");
            }
            pause(started);
        }
    }

    pub fn disconnect(&self) {
        // Without this, the rank's listeners would see their connections close and blame the peers.
        self.state.lock().has_left = true;
        self.wires.values().for_each(|wire| wire.close());
    }

    fn listen(&self, peer: usize) {
        loop {
            match self.wires[&peer].receive(None) {
                Ok(Notice::Failed { rank, reason }) => return self.blame(rank, &reason),
                Ok(Notice::Left { rank, id, messages }) => self.note_departure(rank, id, messages),
                Ok(Notice::Goodbye) => return,
                _ => return self.blame(peer, &failure::VANISHED),
            }
        }
    }

    fn note_departure(&self, rank: usize, id: NcclId, messages: Vec<[u64; 2]>) {
        let mut state = self.state.lock();
        if let Some(&[_, count]) = messages.iter().find(|[peer, _]| *peer == self.rank as u64) {
            let note = |tally: &mut Tally| tally.counted_there_on_leaving = Some(count);
            self.update_tally(&mut state, id, rank, note);
        }
        if self.rank == 0 {
            self.announce_departure(rank, id, messages);
        }
    }

    fn announce_departure(&self, rank: usize, id: NcclId, messages: Vec<[u64; 2]>) {
        let tell = |peer, messages| {
            if let Some(wire) = self.wires.get(&peer).filter(|_| peer != rank) {
                _ = wire.send(&Notice::Left { rank, id, messages });
            }
        };
        match self.rank {
            0 => messages.into_iter().for_each(|entry| tell(entry[0] as usize, vec![entry])),
            _ => tell(0, messages),
        }
    }

    /// Updates a tally, and fails the job if its peer has left too early. Does nothing if this rank
    /// has dropped the communicator.
    fn update_tally(
        &self,
        state: &mut State,
        id: NcclId,
        peer: usize,
        update: impl Fn(&mut Tally),
    ) {
        let tally = state.tallies.get_mut(&id).and_then(|tallies| tallies.get_mut(&peer));
        let Some(tally) = tally else { return };
        update(tally);
        if tally.counted_there_on_leaving.is_some_and(|there| there < tally.counted_here) {
            self.fail(state, failure::of_rank(peer, &failure::LEFT), peer, &failure::LEFT);
        }
    }

    fn fail(&self, state: &mut State, cause: Error, rank: usize, reason: &dyn Display) {
        if state.has_left || !state.failure.record(&cause) {
            return;
        }
        tracing::error!("{cause}");
        state.failed_at = Some(Instant::now());
        let notice = Notice::Failed { rank, reason: reason.to_string() };
        self.wires.values().for_each(|wire| _ = wire.send(&notice));
        self.failed.notify_all();
    }
}
