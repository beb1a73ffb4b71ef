//! Which forward pass wrote a result.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A hash of all that the host knows of a forward pass. Equal plans give equal origins.
pub(crate) type Origin = NonZeroU64;

/// The origin of a tensor's contents, if it is known.
#[derive(Default)]
pub(crate) struct OriginCell(AtomicU64);

impl OriginCell {
    pub fn get(&self) -> Option<Origin> {
        Origin::new(self.0.load(Relaxed))
    }

    pub fn set(&self, origin: Option<Origin>) {
        self.0.store(origin.map_or(0, Origin::get), Relaxed);
    }
}
