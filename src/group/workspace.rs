//! Device memory that belongs to one call.

use parking_lot::MutexGuard;

use super::Group;
use crate::device::runtime::Buffer;
use crate::{Error, Result};

/// Valid in the order of the caller's stream. When dropped, it goes back to its group.
///
/// No call waits for another's workspace: inside a call, rayon may run a second one on the same
/// thread, which would then wait for ever.
pub(crate) struct Workspace<'a> {
    pub address: u64,
    group: &'a Group,
    buffer: Option<Buffer>,
    /// A graph outlives the call and may run on any stream, so it gets memory of its own.
    is_captured: bool,
    _call_lock: Option<MutexGuard<'a, ()>>,
}

impl Group {
    /// Lends at least `bytes` bytes.
    pub(crate) fn workspace(&self, bytes: usize) -> Result<Workspace<'_>> {
        let runtime = &self.device().runtime;
        let is_captured = runtime.is_capturing()?;
        let _call_lock =
            (self.size() > 1).then(|| self.lock_out_other_calls(is_captured)).transpose()?;
        let spare = if is_captured { None } else { self.0.spare.lock().take() };
        let large_enough = spare.filter(|buffer| buffer.bytes() >= bytes);
        let buffer = large_enough.map_or_else(|| Buffer::new(runtime, bytes), Ok)?;
        Ok(Workspace {
            address: buffer.address(),
            group: self,
            buffer: Some(buffer),
            is_captured,
            _call_lock,
        })
    }

    fn lock_out_other_calls(&self, is_captured: bool) -> Result<MutexGuard<'_, ()>> {
        if is_captured {
            return Err(Error::Unsupported("capturing several ranks in a CUDA graph".into()));
        }
        // Calls that overlap have no order for the other ranks to follow.
        let overlap = || Error::Unsupported(format!("two calls at once on rank {}", self.rank()));
        self.0.call_lock.try_lock().ok_or_else(overlap)
    }
}

impl Drop for Workspace<'_> {
    fn drop(&mut self) {
        let mut spare = self.group.0.spare.lock();
        let size = |buffer: &Option<Buffer>| buffer.as_ref().map(Buffer::bytes);
        if !self.is_captured && size(&self.buffer) > size(&spare) {
            std::mem::swap(&mut self.buffer, &mut spare);
        }
    }
}
