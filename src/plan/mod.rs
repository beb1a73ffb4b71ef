//! Planning: pure functions from documents, a mask and a sharding to work and transfers.
#![forbid(unsafe_code)]

pub(crate) mod rows;
pub(crate) mod span;
