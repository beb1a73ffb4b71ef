//! The state that a room's threads share under its lock: what each offers, and whom it waits for.

use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use parking_lot::Condvar;

use crate::comm::Incoming;
use crate::device::runtime::{Marker, Place};
use crate::first_failure::FirstFailure;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Board {
    pub endpoints: Vec<Endpoint>,
    /// What all ranks but the witness are told.
    failure: FirstFailure,
    /// The world rank that reported that failure, and the error that it keeps getting itself.
    witness: Option<(usize, Error)>,
    /// The world rank whose leaving was that failure, if it was one.
    pub leaver: Option<usize>,
}

/// One rank's presence in one group.
#[derive(Default)]
pub(super) struct Endpoint {
    pub world_rank: usize,
    /// Each endpoint has its own, so that a message wakes only its receiver.
    pub wakeup: Arc<Condvar>,
    /// The sends of the exchange in progress, if there is one, in the order of their receivers.
    pub offers: Option<Vec<Offer>>,
    /// The endpoint that this one sleeps on.
    pub awaits: Option<usize>,
    pub has_left: bool,
}

/// A message whose sender waits for the receiver to copy it.
pub(super) struct Offer {
    pub to: usize,
    pub tag: u64,
    pub address: u64,
    pub bytes: usize,
    pub device_kind: Discriminant<Place>,
    pub written: Arc<Marker>,
    pub state: OfferState,
}

pub(super) enum OfferState {
    Open,
    /// The receiver is enqueuing its copy, so the offer cannot be retracted.
    Borrowed,
    /// Holds the end of the copy, if one is still in a stream.
    Returned(Option<Marker>),
}

impl Board {
    pub fn check(&self, world_rank: usize) -> Result<()> {
        match &self.witness {
            Some((witness, cause)) if *witness == world_rank => Err(cause.clone()),
            _ => self.failure.check(),
        }
    }

    pub fn witness(&self) -> Option<usize> {
        self.witness.as_ref().map(|&(world_rank, _)| world_rank)
    }

    /// Unless a failure came before, `witness` gets `cause` from now on, and all others `echo`.
    pub fn fail(&mut self, witness: usize, cause: &Error, echo: &Error) {
        if self.failure.record(echo) {
            self.witness = Some((witness, cause.clone()));
            self.endpoints.iter().for_each(|endpoint| _ = endpoint.wakeup.notify_all());
        }
    }

    /// Wakes `sleeper` if it is waiting for `waker`, and leaves it asleep if it waits for another.
    pub fn wake(&mut self, sleeper: usize, waker: usize) {
        if self.endpoints[sleeper].awaits.take_if(|awaited| *awaited == waker).is_some() {
            self.endpoints[sleeper].wakeup.notify_all();
        }
    }

    pub fn leave(&mut self, endpoint: usize) {
        if !std::mem::replace(&mut self.endpoints[endpoint].has_left, true) {
            (0..self.endpoints.len()).for_each(|sleeper| self.wake(sleeper, endpoint));
        }
    }

    pub fn offers(&mut self, endpoint: usize) -> &mut [Offer] {
        self.endpoints[endpoint].offers.as_deref_mut().unwrap_or_default()
    }

    pub fn next_offer(&mut self, from: usize, to: usize) -> Option<usize> {
        let offers = self.offers(from);
        // A rank takes its offers in order, so its open ones come last.
        let key = |offer: &Offer| (offer.to, matches!(offer.state, OfferState::Open));
        let index = offers.partition_point(|offer| key(offer) < (to, true));
        offers.get(index).is_some_and(|offer| offer.to == to).then_some(index)
    }
}

impl Offer {
    /// The error says what the two ends disagree about.
    pub fn check(&self, incoming: &Incoming<'_>, tag: u64) -> Result<(), String> {
        if self.device_kind != discriminant(&incoming.device.runtime.place()) {
            Err(format!("the kind of device, which here is {}", incoming.device.name()))
        } else if self.tag != tag {
            Err("which call comes next, or its arguments".into())
        } else if self.bytes != incoming.bytes {
            Err(format!(
                "a message: {} bytes were sent and {} expected",
                self.bytes, incoming.bytes
            ))
        } else {
            Ok(())
        }
    }
}
