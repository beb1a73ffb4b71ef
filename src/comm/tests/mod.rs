//! What every communicator promises, tested on threads and on the substitute for NCCL.

mod attention;
mod exchanges;
mod threads;

use std::sync::Arc;
use std::time::Duration;

use super::nccl::substitute::OnStream;
use super::nccl::tests::Loopback;
use super::{Communicator, Exchange, Incoming, Message, Outgoing};
use crate::device::runtime::Buffer;
use crate::{Device, Error, Nccl, NcclId, NcclOptions, Result, Threads};

/// A test that passes with this deadline did not need it: a timeout is another kind of error.
pub(super) const LONG: Duration = Duration::from_secs(60);
/// Still enough to start all ranks on a busy machine.
pub(super) const SHORT: Duration = Duration::from_secs(2);

type Rank = Arc<dyn Communicator>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
    Threads,
    LaunchedNccl,
    /// Has no control connection.
    NcclFromId,
}

impl Transport {
    const ALL: [Self; 3] = [Self::Threads, Self::LaunchedNccl, Self::NcclFromId];
    /// Those whose ranks tell each other why they failed.
    const TALKING: [Self; 2] = [Self::Threads, Self::LaunchedNccl];

    /// Runs `body` on a thread for each rank. A panic becomes an error.
    fn run<T: Send>(
        self,
        ranks: usize,
        deadline: Duration,
        body: impl Fn(Rank) -> Result<T> + Sync,
    ) -> Vec<Result<T>> {
        let options = NcclOptions::default().deadline(deadline);
        let (id, loopback) = (NcclId::new().unwrap(), Loopback::reserve());
        let start = |threads: Threads| -> Result<Rank> {
            let (rank, device) = (threads.rank(), Device::cpu());
            let nccl = match self {
                Self::Threads => return Ok(Arc::new(threads)),
                Self::LaunchedNccl => {
                    Nccl::from_launch(&device, &loopback.launch(rank, ranks), options)
                }
                Self::NcclFromId => Nccl::from_id(&device, id, rank, ranks, options),
            };
            Ok(Arc::new(OnStream(nccl?)))
        };
        // No rank fails before all have started.
        let started = std::sync::Barrier::new(ranks);
        on_threads(Threads::with_deadline(ranks, deadline).unwrap(), |threads| {
            let communicator = start(threads);
            started.wait();
            body(communicator?)
        })
    }
}

pub(super) fn on_threads<I: Send, T: Send>(
    inputs: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(inputs.into_iter().map(|input| scope.spawn(|| body(input))));
        let panicked = || Err(Error::Unsupported("the test's thread panicked".into()));
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|_| panicked())).collect()
    })
}

/// One exchange of `(peer, data)` sends and `(peer, bytes)` receives. Returns what arrived.
pub(super) fn exchange_on(
    device: &Device,
    communicator: &dyn Communicator,
    tag: u64,
    sends: &[(usize, &[u8])],
    receives: &[(usize, usize)],
) -> Result<Vec<Vec<u8>>> {
    let (runtime, stream) = (&device.runtime, device.runtime.stream());
    let sources = sends.iter().map(|(peer, data)| Ok((*peer, Buffer::upload(runtime, data)?)));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    let targets = receives.iter().map(|&(peer, bytes)| Ok((peer, Buffer::new(runtime, bytes)?)));
    let targets = targets.collect::<Result<Vec<_>>>()?;
    let message = |(peer, buffer): &(usize, Buffer)| Message {
        peer: *peer,
        address: buffer.address(),
        bytes: buffer.bytes(),
        device,
        stream,
    };
    let sends = sources.iter().map(message).map(Outgoing).collect();
    let receives = targets.iter().map(message).map(Incoming).collect();
    let outcome = communicator.exchange(Exchange { tag, sends, receives });
    // However the exchange ended, the sources are the sender's again.
    for (_, source) in &sources {
        // SAFETY: the lengths are equal, and the write is in the order of the exchange's stream.
        unsafe { runtime.write(stream, source.address(), &vec![0xEE; source.bytes()])? };
    }
    device.synchronize()?;
    outcome?;
    let arrived = targets.iter().map(|target| Outgoing(message(target)).read()).collect();
    communicator.check().and(arrived)
}

/// Passes this rank's index to the next, and returns the previous one's.
pub(super) fn ring_step(communicator: &dyn Communicator) -> Result<usize> {
    let (rank, size) = (communicator.rank(), communicator.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let sends = [(next, &[rank as u8][..])];
    Ok(exchange_on(&Device::cpu(), communicator, 1, &sends, &[(previous, 1)])?[0][0].into())
}

/// Returns the first error, having checked that it sticks.
pub(super) fn step_until_failure(communicator: &dyn Communicator) -> Result<()> {
    let error = (0..100).find_map(|_| ring_step(communicator).err()).expect("no step failed");
    assert_eq!(communicator.check(), Err(error.clone()));
    assert_eq!(ring_step(communicator), Err(error.clone()));
    Err(error)
}

#[track_caller]
pub(super) fn assert_says<T: std::fmt::Debug>(outcome: &Result<T>, words: &[&str]) {
    let text = outcome.as_ref().expect_err("this should have failed").to_string();
    assert!(words.iter().all(|word| text.contains(word)), "`{text}` lacks one of {words:?}");
}
