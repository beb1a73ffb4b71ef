//! The fate that all of a job's ranks share. Rank 0 relays it over the rendezvous's connections.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::rendezvous::Wires;
use super::wire::Notice;
use crate::comm::failure;
use crate::{Error, Result};

/// How long a broken transport waits to hear which rank broke it.
const EXPLANATION_DELAY: Duration = Duration::from_secs(1);

/// One rank's view. A communicator and all that are split from it have the same.
pub(super) struct Job {
    rank: usize,
    /// Empty if the job did not start from a rendezvous.
    wires: Wires,
    /// Notices are sent under this lock, so no thread can act on a failure, and end the process,
    /// before the other ranks have been told.
    state: Mutex<State>,
    failed: Condvar,
}

struct State {
    failure: Option<Error>,
    has_left: bool,
    tallies: Vec<Tally>,
}

/// Messages to and from one rank. One that has left is awaited only if its count is the smaller.
#[derive(Clone, Default)]
struct Tally {
    counted_here: u64,
    counted_there_on_leaving: Option<u64>,
}

/// Keeps a rank in its job.
pub(super) struct Membership(pub Arc<Job>);

impl Membership {
    pub fn new(rank: usize, ranks: usize, wires: Wires) -> Result<Self> {
        let tallies = vec![Tally::default(); ranks];
        let state = Mutex::new(State { failure: None, has_left: false, tallies });
        let membership = Self(Arc::new(Job { rank, wires, state, failed: Condvar::new() }));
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
        let state = job.state.lock();
        if state.failure.is_none() {
            let messages = Vec::from_iter(state.tallies.iter().map(|tally| tally.counted_here));
            job.announce_departure(job.rank, &messages);
        }
        drop(state);
        job.disconnect();
    }
}

impl Job {
    pub fn check(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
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
        // NCCL sees a connection break, but not whose it was or why.
        if matches!(cause, Error::Communication(_)) && !self.wires.is_empty() {
            self.failed.wait_while_for(
                &mut state,
                |state| state.failure.is_none(),
                EXPLANATION_DELAY,
            );
        }
        self.fail(&mut state, cause.clone(), self.rank, &cause);
        state.failure.clone().unwrap_or(cause)
    }

    /// Notes one message to or from each of `peers`.
    pub fn count(&self, peers: &[usize]) -> Result<()> {
        let mut state = self.state.lock();
        for &peer in peers {
            state.tallies[peer].counted_here += 1;
            self.check_tally(&mut state, peer);
        }
        state.failure.clone().map_or(Ok(()), Err)
    }

    pub fn disconnect(&self) {
        // Or this rank's own listeners would blame the other end.
        self.state.lock().has_left = true;
        self.wires.values().for_each(|wire| wire.close());
    }

    fn listen(&self, peer: usize) {
        loop {
            match self.wires[&peer].receive(None) {
                Ok(Notice::Failed { rank, reason }) => return self.blame(rank, &reason),
                Ok(Notice::Left { rank, messages }) => {
                    self.note_departure(rank, &messages);
                    if rank == peer {
                        return;
                    }
                }
                _ => return self.blame(peer, &failure::VANISHED),
            }
        }
    }

    fn note_departure(&self, rank: usize, messages: &[u64]) {
        let mut state = self.state.lock();
        let Some(tally) = state.tallies.get_mut(rank) else { return };
        tally.counted_there_on_leaving = messages.first().copied();
        self.check_tally(&mut state, rank);
        if self.rank == 0 {
            self.announce_departure(rank, messages);
        }
    }

    fn announce_departure(&self, rank: usize, messages: &[u64]) {
        for (&peer, wire) in self.wires.iter().filter(|(peer, _)| **peer != rank) {
            let needed = if peer == 0 { Some(messages) } else { messages.get(peer..=peer) };
            _ = wire.send(&Notice::Left { rank, messages: needed.unwrap_or_default().into() });
        }
    }

    fn check_tally(&self, state: &mut State, peer: usize) {
        let Tally { counted_here, counted_there_on_leaving } = state.tallies[peer];
        if counted_there_on_leaving.is_some_and(|there| there < counted_here) {
            self.fail(state, failure::of_rank(peer, &failure::LEFT), peer, &failure::LEFT);
        }
    }

    fn fail(&self, state: &mut State, cause: Error, rank: usize, reason: &dyn Display) {
        if state.failure.is_some() || state.has_left {
            return;
        }
        tracing::error!("{cause}");
        state.failure = Some(cause);
        let notice = Notice::Failed { rank, reason: reason.to_string() };
        self.wires.values().for_each(|wire| _ = wire.send(&notice));
        self.failed.notify_all();
    }
}
