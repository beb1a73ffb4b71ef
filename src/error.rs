//! The crate's one error type.

use std::fmt::Display;
use std::ops::Range;
use std::time::Duration;

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. Bad input is reported before any work starts.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One entry of a list, such as `cu_seqlens`, is wrong.
    #[error("{list}[{index}] is {value}, but must be {expected}")]
    Entry {
        /// The list's name.
        list: &'static str,
        /// The entry's place in it.
        index: usize,
        /// What the entry holds.
        value: i128,
        /// What it may hold.
        expected: String,
    },
    /// One of a list of ranges is reversed, or does not lie where it must.
    #[error("{list}[{index}] are {rows:?}, but must be {expected}")]
    Range {
        /// The list's name.
        list: &'static str,
        /// The range's place in it.
        index: usize,
        /// The rows that it names.
        rows: Range<usize>,
        /// Where they may lie.
        expected: String,
    },
    /// An option or argument has a value that makes no sense.
    #[error("{name} is {value}, but must be {expected}")]
    Invalid {
        /// The option or argument.
        name: &'static str,
        /// Its value.
        value: String,
        /// What it may be.
        expected: String,
    },
    /// A tensor's shape, type, strides, alignment or device does not suit the call.
    #[error("{name} has {found}, but needs {expected}")]
    Tensor {
        /// The tensor's name.
        name: &'static str,
        /// The property at fault, with its value.
        found: String,
        /// What the call needs.
        expected: String,
    },
    /// A size is past one of the crate's [`limits`](crate::limits).
    #[error("{value} {what} is past the limit of {limit}")]
    Limit {
        /// What was counted.
        what: &'static str,
        /// The count.
        value: u128,
        /// The largest count allowed.
        limit: usize,
    },
    /// The request is well formed, but this device or group cannot run it.
    #[error("unsupported: {0}")]
    Unsupported(String),
    /// Something that the call needs is absent: compiled kernels, a driver, a GPU or NCCL.
    #[error("unavailable: {0}")]
    Unavailable(String),
    /// The device has too little free memory. On a single rank the handle stays usable. Among
    /// several, this fails the group, as any error does.
    #[error("out of device memory: could not allocate {bytes} bytes")]
    OutOfMemory {
        /// The size of the failed allocation.
        bytes: usize,
    },
    /// The driver, or the emulator in its place, reported a fault.
    #[error("{call} failed: {message}")]
    Driver {
        /// The call or kernel.
        call: &'static str,
        /// The driver's words.
        message: String,
    },
    /// Another rank asked for something else than this one did.
    #[error("rank {rank} disagrees with this rank about {about}")]
    Disagreement {
        /// The first rank that differs.
        rank: usize,
        /// What differs.
        about: String,
    },
    /// A rank of the group failed, so this call and all later ones on the group fail.
    #[error("rank {rank} failed: {reason}")]
    RankFailed {
        /// The rank.
        rank: usize,
        /// What happened there.
        reason: String,
    },
    /// Other ranks did not answer in time. Later calls on the group fail too.
    #[error("gave up after {deadline:?} waiting for {waiting_for}")]
    Timeout {
        /// The ranks or the event awaited.
        waiting_for: String,
        /// How long the wait was allowed to take.
        deadline: Duration,
    },
    /// The transport between ranks failed, or broke its contract.
    #[error("communication failed: {0}")]
    Communication(String),
    /// An autograd framework failed within one of this crate's ops. These are its words.
    #[error("{0}")]
    Framework(String),
}

impl Error {
    pub(crate) fn entry(
        list: &'static str,
        index: usize,
        value: i128,
        expected: impl Display,
    ) -> Self {
        Self::Entry { list, index, value, expected: expected.to_string() }
    }

    pub(crate) fn range(
        list: &'static str,
        index: usize,
        rows: &Range<usize>,
        expected: impl Display,
    ) -> Self {
        Self::Range { list, index, rows: rows.clone(), expected: expected.to_string() }
    }

    pub(crate) fn invalid(name: &'static str, value: impl Display, expected: impl Display) -> Self {
        Self::Invalid { name, value: value.to_string(), expected: expected.to_string() }
    }

    pub(crate) fn tensor(name: &'static str, found: impl Display, expected: impl Display) -> Self {
        Self::Tensor { name, found: found.to_string(), expected: expected.to_string() }
    }
}
