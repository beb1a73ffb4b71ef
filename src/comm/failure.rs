//! The checks and the words for failure that the communicators share.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use super::{Communicator, Exchange};
use crate::{Error, Result};

/// Long enough for a rank that writes a checkpoint while the others wait.
pub(super) const DEFAULT_DEADLINE: Duration = Duration::from_secs(600);

pub(crate) const PANICKED: &str = "it panicked";
pub(super) const LEFT: &str = "it left the group while another rank waited for it";
pub(super) const VANISHED: &str = "its process was killed or ended, or its connection was lost";

pub(crate) fn of_rank(rank: usize, reason: &dyn Display) -> Error {
    Error::RankFailed { rank, reason: reason.to_string() }
}

pub(super) fn timeout(ranks: impl IntoIterator<Item = usize>, deadline: Duration) -> Error {
    const MOST_NAMED: usize = 8;
    let ranks = BTreeSet::from_iter(ranks);
    let named = Vec::from_iter(ranks.iter().take(MOST_NAMED).map(usize::to_string)).join(", ");
    let waiting_for = match ranks.len() {
        1 => format!("rank {named}"),
        count if count <= MOST_NAMED => format!("ranks {named}"),
        count => format!("ranks {named} and {} more", count - MOST_NAMED),
    };
    Error::Timeout { waiting_for, deadline }
}

pub(super) fn two_threads(rank: usize) -> Error {
    Error::Communication(format!("two threads used the communicator of rank {rank} at once"))
}

pub(super) fn check_deadline(deadline: Duration) -> Result<()> {
    if deadline.is_zero() {
        return Err(Error::invalid("the deadline", "0 s", "positive"));
    }
    Ok(())
}

/// Refuses a message whose peer is not another rank, as a wrapper that misreports its rank or size
/// would pass on. Also refuses a hand-built exchange that mixes streams.
pub(super) fn check_messages(
    exchange: &Exchange<'_>,
    communicator: &impl Communicator,
) -> Result<()> {
    let (rank, size) = (communicator.rank(), communicator.size());
    let sends = exchange.sends.iter().map(|outgoing| &outgoing.0);
    let mut first_order = None;
    for message in sends.chain(exchange.receives.iter().map(|incoming| &incoming.0)) {
        let (peer, order) = (message.peer, (message.device.runtime.place(), message.stream));
        if peer == rank || peer >= size {
            return Err(Error::invalid(
                "a message's peer",
                peer,
                format!("below {size} and not {rank}"),
            ));
        }
        if order != *first_order.get_or_insert(order) {
            let found = format!("on {:?}", order.0);
            return Err(Error::invalid(
                "a message",
                found,
                "on the device and stream of the first",
            ));
        }
    }
    Ok(())
}
