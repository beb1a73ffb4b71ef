//! Planning: pure functions from a sharded batch and a config to each rank's work and transfers.
//!
//! A [`Schedule`] splits a batch into [sub-batches](sub_batch), groups ranks into [teams]
//! that trade tokens for [heads], and [searches](search) for the choice of least
//! [cost]. A rank's [own schedule](rank_schedule) then lists its stages. Every rank derives
//! the same schedule, in integer arithmetic.
#![forbid(unsafe_code)]

mod assignment;
mod boundaries;
pub(crate) mod buffers;
mod choice;
mod cost;
pub(crate) mod heads;
pub(crate) mod holding;
mod links;
pub(crate) mod rank_schedule;
mod restrict;
pub(crate) mod returns;
mod schedule;
mod search;
pub(crate) mod span;
mod stages;
mod sub_batch;
mod teams;
#[cfg(test)]
mod tests;

pub use cost::RankCost;
pub use schedule::Schedule;
