//! The emulator, as a driver. `docs/emulator.md` lists what it checks.

mod ffi;
mod memory;
mod queue;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::memory::{Allocation, with_range};
use self::queue::{Command, Fault, Point, Queue};
use super::driver::{Driver, Family, Kernel, Launch, Properties, TensorMapBytes, TensorMapSpec};
use crate::device::runtime::{Event, Place, Runtime, Stream};
use crate::{Error, Result};

/// The events of all devices, because one device may wait for another's.
static EVENTS: Mutex<BTreeMap<usize, Point>> = Mutex::new(BTreeMap::new());

pub(crate) fn open(family: Family) -> Result<Arc<dyn Driver>> {
    let mut gpu = Emulated::new(family, setting("RINGATTN_EMULATOR_SEED")?.unwrap_or(0));
    if let Some(kib) = setting("RINGATTN_EMULATOR_SHARED_KIB")? {
        gpu.shared_memory = (kib as usize) << 10;
    }
    Ok(Arc::new(gpu))
}

fn setting(name: &'static str) -> Result<Option<u64>> {
    let parse =
        |text: String| text.parse().map_err(|_| Error::invalid(name, text, "a whole number"));
    std::env::var(name).ok().map(parse).transpose()
}

/// Names a device, a stream or an event.
fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn refusal(call: &'static str) -> impl Fn(String) -> Error {
    move |message| Error::Driver { call, message }
}

fn point_of(event: Event, call: &'static str) -> Result<Point> {
    let point = EVENTS.lock().get(&event.0).cloned();
    point.ok_or_else(|| format!("{event:?} is gone")).map_err(refusal(call))
}

struct Emulated {
    /// Also the handle of the caller's stream.
    id: usize,
    family: Family,
    shared_memory: usize,
    fault: Fault,
    streams: Mutex<BTreeMap<usize, Arc<Queue>>>,
    /// Chooses the order of lanes, warps and streams.
    random: Mutex<ChaCha8Rng>,
}

impl Emulated {
    fn new(family: Family, seed: u64) -> Self {
        let (id, fault) = (new_handle(), Fault::default());
        let streams = Mutex::new([(id, Queue::new(&fault))].into());
        // The least shared memory among the GPUs that the family serves.
        let shared_memory = if family == Family::Sm80 { 99 << 10 } else { 227 << 10 };
        Self {
            id,
            family,
            shared_memory,
            fault,
            streams,
            random: Mutex::new(ChaCha8Rng::seed_from_u64(seed)),
        }
    }

    fn queue(&self, stream: Stream) -> Result<Arc<Queue>> {
        let queue = self.streams.lock().get(&stream.0).cloned();
        queue.ok_or_else(|| format!("{stream:?} is not this device's")).map_err(refusal("a call"))
    }

    fn enqueue(
        &self,
        stream: Stream,
        call: &'static str,
        task: impl FnOnce() -> std::result::Result<(), String> + Send + 'static,
    ) -> Result<()> {
        let queue = self.queue(stream)?;
        queue.push(Command::Work(call, Box::new(task)));
        queue.check()
    }
}

impl Drop for Emulated {
    fn drop(&mut self) {
        self.streams.get_mut().values().for_each(|queue| queue.end().reach());
    }
}

impl Runtime for Emulated {
    fn name(&self) -> String {
        let (major, minor) = self.properties().compute_capability;
        format!("emulated GPU (sm_{major}{minor})")
    }

    fn place(&self) -> Place {
        Place::Emulated { device: self.id }
    }

    fn stream(&self) -> Stream {
        Stream(self.id)
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let allocation = Allocation::reserve(self.id, bytes).ok_or(Error::OutOfMemory { bytes })?;
        let [address, _] = allocation.bounds();
        let task = move || {
            allocation.make_live();
            Ok(())
        };
        self.queue(self.stream())?.push(Command::Bookkeeping("allocate", Box::new(task)));
        Ok(address)
    }

    unsafe fn free(&self, address: u64, bytes: usize) {
        if let Ok(queue) = self.queue(self.stream()) {
            queue.push(Command::Bookkeeping(
                "free",
                Box::new(move || memory::release(address, bytes)),
            ));
        }
    }

    unsafe fn write(&self, stream: Stream, to: u64, from: &[u8]) -> Result<()> {
        let staged = from.to_vec();
        self.enqueue(stream, "write", move || {
            // SAFETY: `with_range` vouches for the destination, and the caller for its privacy.
            with_range(to, staged.len(), |to| unsafe {
                to.copy_from(staged.as_ptr(), staged.len())
            })
        })
    }

    unsafe fn read(&self, stream: Stream, to: &mut [u8], from: u64) -> Result<()> {
        self.synchronize(stream)?;
        // SAFETY: `with_range` vouches for the source, and the caller that nothing writes it.
        with_range(from, to.len(), |from| unsafe { from.copy_to(to.as_mut_ptr(), to.len()) })
            .map_err(refusal("read"))
    }

    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.enqueue(stream, "copy", move || {
            if to.abs_diff(from) < bytes as u64 {
                return Err(format!("{bytes} bytes at {to:#x} and at {from:#x} overlap"));
            }
            with_range(from, bytes, |from| {
                // SAFETY: `with_range` vouches for both, and the caller that there is no race.
                with_range(to, bytes, |to| unsafe { to.copy_from(from, bytes) })
            })?
        })
    }

    fn create_stream(&self) -> Result<Stream> {
        let handle = new_handle();
        self.streams.lock().insert(handle, Queue::new(&self.fault));
        Ok(Stream(handle))
    }

    unsafe fn destroy_stream(&self, stream: Stream) {
        let queue = self.streams.lock().remove(&stream.0);
        queue.inspect(|queue| queue.end().reach());
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        let (handle, point) = (new_handle(), self.queue(stream)?.end());
        EVENTS.lock().insert(handle, point);
        Ok(Event(handle))
    }

    fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        let point = point_of(event, "wait")?;
        let eager = self.random.lock().random();
        self.queue(stream)?.push(Command::Wait { point, eager });
        Ok(())
    }

    /// Streams run only on demand, so asking runs the stream up to the event.
    fn is_passed(&self, event: Event) -> Result<bool> {
        point_of(event, "a query")?.reach();
        Ok(true)
    }

    unsafe fn destroy_event(&self, event: Event) {
        EVENTS.lock().remove(&event.0);
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        let queue = self.queue(stream)?;
        queue.end().reach();
        queue.check()
    }
}

impl Driver for Emulated {
    fn properties(&self) -> Properties {
        let (compute_capability, l2_bytes) = match self.family {
            Family::Sm80 => ((8, 6), 6 << 20),
            Family::Sm90 => ((9, 0), 50 << 20),
        };
        let (multiprocessors, shared_memory) = (ffi::MULTIPROCESSORS, self.shared_memory);
        Properties { compute_capability, multiprocessors, shared_memory, l2_bytes }
    }

    fn check_family(&self, family: Family) -> Result<()> {
        if family == Family::Sm90 && self.family != family {
            return Err(Error::Unsupported(format!("{family:?} kernels on an {}", self.name())));
        }
        Ok(())
    }

    fn kernel(&self, family: Family, name: &str, shared_memory: usize) -> Result<Kernel> {
        let limit = self.properties().shared_memory;
        match ffi::find_kernel(family, name) {
            None => Err(format!("{family:?} has no kernel `{name}`")),
            Some(_) if shared_memory > limit => {
                Err(format!("{name} asks for {shared_memory} bytes of shared memory, of {limit}"))
            }
            Some(handle) => Ok(Kernel { handle, shared_memory }),
        }
        .map_err(refusal("loading a kernel"))
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMapBytes> {
        ffi::encode_tensor_map(spec).map_err(refusal("encoding a tensor map"))
    }

    unsafe fn launch(&self, stream: Stream, launch: Launch<'_>) -> Result<()> {
        let launch = ffi::OwnedLaunch::new(launch).map_err(refusal("launch"))?;
        let (device, seed) = (self.id, self.random.lock().random());
        self.enqueue(stream, "an emulated kernel", move || {
            let live = memory::live_on(device);
            let bounds: Vec<_> = live.iter().map(|allocation| allocation.bounds()).collect();
            // SAFETY: `live` is sorted, and keeps the allocations until the kernel ends.
            unsafe { launch.run(&bounds, seed) }
        })
    }

    unsafe fn zero(&self, stream: Stream, address: u64, bytes: usize) -> Result<()> {
        self.enqueue(stream, "zero", move || {
            // SAFETY: `with_range` vouches for the range, and the caller for its privacy.
            with_range(address, bytes, |to| unsafe { to.write_bytes(0, bytes) })
        })
    }
}
