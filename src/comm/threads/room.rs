//! Where the threads of one world, and of all groups split from it, meet.
//!
//! A rank has an endpoint for each of its groups, and here a message's peer is an endpoint.
//!
//! A sender lends its memory by posting an [`Offer`]. The receiver copies from it on its own
//! stream, and the sender's stream then waits for that copy. Threads wait for each other, but never
//! for a device.

use std::fmt::Display;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::board::{Board, Endpoint, Offer, OfferState};
use crate::comm::{Exchange, Incoming, Outgoing, failure};
use crate::device::runtime::Marker;
use crate::{Error, Result};

pub(super) struct Room {
    deadline: Duration,
    board: Mutex<Board>,
}

/// Holds an endpoint until it is dropped.
pub(super) struct Member {
    pub room: Arc<Room>,
    pub endpoint: usize,
    /// The rank in the first, unsplit communicator, which is the one that errors name.
    pub world_rank: usize,
    wakeup: Arc<Condvar>,
}

impl Room {
    pub fn new(deadline: Duration) -> Arc<Self> {
        Arc::new(Self { deadline, board: Mutex::default() })
    }

    /// The world ranks whose errors best explain the first failure, the best first: one that left
    /// too early, and the one that failed first or first saw another fail.
    pub fn suspects(&self) -> impl Iterator<Item = usize> {
        let board = self.board.lock();
        board.leaver.into_iter().chain(board.witness())
    }

    /// Makes a rank leave all its endpoints.
    pub fn dismiss(&self, world_rank: usize) {
        let mut board = self.board.lock();
        for endpoint in 0..board.endpoints.len() {
            if board.endpoints[endpoint].world_rank == world_rank {
                board.leave(endpoint);
            }
        }
    }
}

impl Member {
    /// Takes the next endpoint.
    pub fn new(room: &Arc<Room>, world_rank: usize) -> Arc<Self> {
        let (mut board, wakeup) = (room.board.lock(), Arc::<Condvar>::default());
        board.endpoints.push(Endpoint {
            world_rank,
            wakeup: wakeup.clone(),
            ..Endpoint::default()
        });
        Arc::new(Self {
            room: room.clone(),
            endpoint: board.endpoints.len() - 1,
            world_rank,
            wakeup,
        })
    }

    pub fn exchange(&self, mut exchange: Exchange<'_>) -> Result<()> {
        let started = Instant::now();
        // The sort is stable, so the messages for one rank keep their order.
        exchange.sends.sort_by_key(|outgoing| outgoing.peer);
        let loan = self.lend(&exchange)?;
        for incoming in &exchange.receives {
            self.receive(incoming, exchange.tag, started)?;
        }
        for (index, outgoing) in exchange.sends.iter().enumerate() {
            drop(self.wait_for(outgoing.peer, started, |board| {
                let state = &board.offers(self.endpoint)[index].state;
                matches!(state, OfferState::Returned(_)).then_some(())
            })?);
        }
        drop(loan);
        self.check()
    }

    fn lend<'a>(&'a self, exchange: &'a Exchange<'_>) -> Result<Loan<'a>> {
        let mut offers = Vec::with_capacity(exchange.sends.len());
        if let Some(first) = exchange.sends.first() {
            let runtime = &first.device.runtime;
            let written = Arc::new(Marker::record(runtime, first.stream)?);
            offers.extend(exchange.sends.iter().map(|outgoing| Offer {
                to: outgoing.peer,
                tag: exchange.tag,
                address: outgoing.address,
                bytes: outgoing.bytes,
                device_kind: discriminant(&runtime.place()),
                written: written.clone(),
                state: OfferState::Open,
            }));
        }
        let mut board = self.room.board.lock();
        board.check(self.world_rank)?;
        if board.endpoints[self.endpoint].offers.is_some() {
            return Err(failure::two_threads(self.world_rank));
        }
        board.endpoints[self.endpoint].offers = Some(offers);
        for outgoing in &exchange.sends {
            board.wake(outgoing.peer, self.endpoint);
        }
        Ok(Loan { member: self, sends: &exchange.sends })
    }

    fn receive(&self, incoming: &Incoming<'_>, tag: u64, started: Instant) -> Result<()> {
        let (sender, stream, runtime) = (incoming.peer, incoming.stream, &incoming.device.runtime);
        let (mut board, index) =
            self.wait_for(sender, started, |board| board.next_offer(sender, self.endpoint))?;
        let rank = board.endpoints[sender].world_rank;
        let offer = &mut board.offers(sender)[index];
        offer.check(incoming, tag).map_err(|about| Error::Disagreement { rank, about })?;
        offer.state = OfferState::Borrowed;
        let (source, written) = (offer.address, offer.written.event());
        drop(board);

        let mut borrow = Borrow { member: self, sender, index, copied: None };
        runtime.wait(stream, written)?;
        // SAFETY: sizes and kinds of device agree. The source is complete after `written`, and its
        // owner's stream goes no further until the copy that `borrow` reports has run.
        unsafe { runtime.copy(stream, incoming.address, source, incoming.bytes)? };
        // If no event can be recorded, the copy must finish before the sender gets its memory back.
        let copied =
            Marker::record(runtime, stream).inspect_err(|_| _ = runtime.synchronize(stream));
        borrow.copied = Some(copied?);
        Ok(())
    }

    /// Sleeps until `find` succeeds, which only `peer` can bring about.
    fn wait_for<T>(
        &self,
        peer: usize,
        started: Instant,
        find: impl Fn(&mut Board) -> Option<T>,
    ) -> Result<(MutexGuard<'_, Board>, T)> {
        let deadline = self.room.deadline;
        let mut board = self.room.board.lock();
        loop {
            board.check(self.world_rank)?;
            if let Some(found) = find(&mut board) {
                return Ok((board, found));
            }
            let time_left = deadline.saturating_sub(started.elapsed());
            // `peer` may itself be waiting. The rank at the end of that chain is the one to blame.
            let chain =
                std::iter::successors(Some(peer), |&endpoint| board.endpoints[endpoint].awaits);
            let last = chain.last().unwrap_or(peer);
            let cause = match board.endpoints[last] {
                _ if last == self.endpoint => {
                    let about = "the order of calls: each waits for the other".into();
                    return Err(Error::Disagreement {
                        rank: board.endpoints[peer].world_rank,
                        about,
                    });
                }
                Endpoint { has_left: true, world_rank, .. } => {
                    board.leaver = Some(world_rank);
                    failure::of_rank(world_rank, &failure::LEFT)
                }
                Endpoint { world_rank, .. } if time_left.is_zero() => {
                    failure::timeout([world_rank], deadline)
                }
                _ => {
                    board.endpoints[self.endpoint].awaits = Some(peer);
                    self.wakeup.wait_for(&mut board, time_left);
                    board.endpoints[self.endpoint].awaits = None;
                    continue;
                }
            };
            board.fail(self.world_rank, &cause, &cause);
        }
    }

    pub fn check(&self) -> Result<()> {
        self.room.board.lock().check(self.world_rank)
    }

    /// Fails all groups. This rank keeps getting `cause`, and the others are told who failed.
    pub fn fail_with(&self, cause: &Error) {
        let echo = failure::of_rank(self.world_rank, cause);
        self.room.board.lock().fail(self.world_rank, cause, &echo);
    }

    /// Fails all groups, and tells every rank the same.
    pub fn abort(&self, reason: &dyn Display) {
        let cause = failure::of_rank(self.world_rank, reason);
        self.room.board.lock().fail(self.world_rank, &cause, &cause);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.room.board.lock().leave(self.endpoint);
    }
}

/// Takes an endpoint's offers back, however its exchange ends.
struct Loan<'a> {
    member: &'a Member,
    sends: &'a [Outgoing<'a>],
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let Member { endpoint, room, wakeup, .. } = self.member;
        let mut board = room.board.lock();
        // No deadline is needed: a receiver that has borrowed an offer waits for nobody.
        let is_borrowed = |offer: &&Offer| matches!(offer.state, OfferState::Borrowed);
        while let Some(holder) =
            board.offers(*endpoint).iter().find(is_borrowed).map(|offer| offer.to)
        {
            board.endpoints[*endpoint].awaits = Some(holder);
            wakeup.wait(&mut board);
        }
        let offers = board.endpoints[*endpoint].offers.take().unwrap_or_default();
        drop(board);
        for (offer, outgoing) in offers.iter().zip(self.sends) {
            if let OfferState::Returned(Some(copied)) = &offer.state
                && let Err(error) = outgoing.device.runtime.wait(outgoing.stream, copied.event())
            {
                // A device that refuses a wait is lost, and will not touch the memory again.
                self.member.abort(&error);
            }
        }
    }
}

/// Returns an offer to its sender, however the copy ends.
struct Borrow<'a> {
    member: &'a Member,
    sender: usize,
    index: usize,
    copied: Option<Marker>,
}

impl Drop for Borrow<'_> {
    fn drop(&mut self) {
        let mut board = self.member.room.board.lock();
        board.offers(self.sender)[self.index].state = OfferState::Returned(self.copied.take());
        board.wake(self.sender, self.member.endpoint);
    }
}
