//! How ranks reach each other.

mod exchange;
pub(crate) mod failure;
mod nccl;
#[cfg(test)]
mod tests;
mod threads;

pub use exchange::{Exchange, Incoming, Message, Outgoing};
pub use nccl::*;
pub use threads::*;

use crate::{Error, Result};

/// One rank's link to the others of its group.
///
/// The crate has [`Solo`], [`Threads`] and [`Nccl`]. For your own, three methods are enough. A
/// faulty implementation can give wrong numbers, but safe code cannot break memory safety here.
pub trait Communicator: Send + Sync + 'static {
    /// This rank's index, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Performs all the sends and receives together, in the order of the exchange's stream: work
    /// enqueued there afterwards finds the data. It need not wait for the device.
    ///
    /// Messages between two ranks match first in, first out. None is empty or addressed to this
    /// rank. A rank with nothing to move skips the call.
    fn exchange(&self, exchange: Exchange<'_>) -> Result<()>;

    /// Fails, from then on, once any rank of the group is known to have failed.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Tells the other ranks that this one has failed, so that they stop waiting for it.
    fn abort(&self, _cause: &Error) {}

    /// How many of a GPU's multiprocessors transfers use. Attention leaves them free meanwhile.
    fn multiprocessors(&self) -> usize {
        0
    }
}

impl<C: Communicator + ?Sized> Communicator for std::sync::Arc<C> {
    fn rank(&self) -> usize {
        (**self).rank()
    }

    fn size(&self) -> usize {
        (**self).size()
    }

    fn exchange(&self, exchange: Exchange<'_>) -> Result<()> {
        (**self).exchange(exchange)
    }

    fn check(&self) -> Result<()> {
        (**self).check()
    }

    fn abort(&self, cause: &Error) {
        (**self).abort(cause);
    }

    fn multiprocessors(&self) -> usize {
        (**self).multiprocessors()
    }
}

/// The communicator of a single rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Solo;

impl Communicator for Solo {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn exchange(&self, _exchange: Exchange<'_>) -> Result<()> {
        Err(Error::Communication("a single rank has no one to exchange with".into()))
    }
}
