//! Memory, streams and events: what every device offers besides its kernels.

use std::sync::Arc;

use crate::Result;

/// A queue of work that runs in order. On a GPU this is a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stream(pub usize);

/// A point in a stream. On a GPU this is a `CUevent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Event(pub usize);

/// Where memory lives and what orders access to it. Tensors are usable at their own place only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    Cuda {
        context: usize,
        stream: Stream,
    },
    #[cfg(feature = "emulator")]
    Emulated {
        device: usize,
    },
}

/// Allocations start on a multiple of this.
pub(crate) const ALIGNMENT: usize = crate::plan::buffers::ALIGNMENT;

/// May be called from any thread. Only [`read`](Self::read) and [`synchronize`](Self::synchronize)
/// wait for the device, and [`write`](Self::write) if many megabytes are still on their way.
pub(crate) trait Runtime: Send + Sync {
    /// The device's name, such as "NVIDIA H100 80GB HBM3".
    fn name(&self) -> String;

    fn place(&self) -> Place;

    /// The caller's stream.
    fn stream(&self) -> Stream;

    /// Whether the caller's stream is being captured into a graph.
    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
    }

    /// Makes this the calling thread's device, for a library that takes it from there.
    fn make_current(&self) -> Result<()> {
        Ok(())
    }

    /// Keeps this thread's later calls from spoiling a graph that another thread is capturing.
    fn ignore_captures(&self) -> Result<()> {
        Ok(())
    }

    /// Allocates `bytes` bytes, at least one. They have arbitrary contents, and are ready in the
    /// order of the caller's stream.
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Frees in the order of the caller's stream.
    ///
    /// # Safety
    /// The arguments are those of one live allocation, and no other stream still uses it.
    unsafe fn free(&self, address: u64, bytes: usize);

    /// Copies from the host. `from` may be reused as soon as this returns.
    ///
    /// # Safety
    /// The destination is valid, and used by nothing else, when `stream` reaches this copy.
    unsafe fn write(&self, stream: Stream, to: u64, from: &[u8]) -> Result<()>;

    /// Copies to the host, and waits for the copy.
    ///
    /// # Safety
    /// The source is valid, and written by nothing else, when `stream` reaches this copy.
    unsafe fn read(&self, stream: Stream, to: &mut [u8], from: u64) -> Result<()>;

    /// Copies from this device, or from another of the same kind.
    ///
    /// # Safety
    /// The ranges are disjoint, valid and free of races when `stream` reaches this copy.
    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()>;

    /// A high-priority stream that only events order against the others.
    fn create_stream(&self) -> Result<Stream>;

    /// Destroys a stream. Work already in it still runs.
    ///
    /// # Safety
    /// `stream` came from [`create_stream`](Self::create_stream) and is not used again.
    unsafe fn destroy_stream(&self, stream: Stream);

    /// Marks the present end of `stream`.
    fn record(&self, stream: Stream) -> Result<Event>;

    /// Holds back later work in `stream` until `event`, which may be another device's.
    fn wait(&self, stream: Stream, event: Event) -> Result<()>;

    /// Whether `event`'s stream has passed it. The device must be [current](Self::make_current).
    fn is_passed(&self, event: Event) -> Result<bool>;

    /// Destroys an event. Waits for it that are already enqueued still hold.
    ///
    /// # Safety
    /// `event` came from [`record`](Self::record) and is not used again.
    unsafe fn destroy_event(&self, event: Event);

    fn synchronize(&self, stream: Stream) -> Result<()>;
}

/// An allocation that is freed, in stream order, when dropped.
pub(crate) struct Buffer {
    runtime: Arc<dyn Runtime>,
    address: u64,
    bytes: usize,
}

impl Buffer {
    pub fn new(runtime: &Arc<dyn Runtime>, bytes: usize) -> Result<Self> {
        let address = if bytes == 0 { ALIGNMENT as u64 } else { runtime.allocate(bytes)? };
        Ok(Self { runtime: runtime.clone(), address, bytes })
    }

    pub fn upload(runtime: &Arc<dyn Runtime>, data: &[u8]) -> Result<Self> {
        let buffer = Self::new(runtime, data.len())?;
        if !data.is_empty() {
            // SAFETY: the allocation is fresh and as long as `data`.
            unsafe { runtime.write(runtime.stream(), buffer.address, data)? };
        }
        Ok(buffer)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: this owns the allocation, and calls join their other streams before they end.
            unsafe { self.runtime.free(self.address, self.bytes) }
        }
    }
}

/// An event that is destroyed when dropped.
pub(crate) struct Marker {
    runtime: Arc<dyn Runtime>,
    event: Event,
}

impl Marker {
    pub fn record(runtime: &Arc<dyn Runtime>, stream: Stream) -> Result<Self> {
        Ok(Self { runtime: runtime.clone(), event: runtime.record(stream)? })
    }

    pub fn event(&self) -> Event {
        self.event
    }

    /// See [`Runtime::is_passed`].
    pub fn is_passed(&self) -> Result<bool> {
        self.runtime.is_passed(self.event)
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: this owns the event.
        unsafe { self.runtime.destroy_event(self.event) }
    }
}
