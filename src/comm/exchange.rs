//! What a communicator is given to move.

use cudarc::driver::sys::CUstream;

use crate::device::runtime::{Place, Stream};
use crate::{Device, Error, Result, Tensor};

/// Sends and receives that must progress together.
#[derive(Debug)]
#[non_exhaustive]
pub struct Exchange<'a> {
    /// Equal in the exchanges at both ends of a message if the ranks make the same calls in the
    /// same order. A transport that can compare tags should.
    pub tag: u64,
    /// What this rank sends.
    pub sends: Vec<Outgoing<'a>>,
    /// What this rank receives.
    pub receives: Vec<Incoming<'a>>,
}

impl<'a> Exchange<'a> {
    /// An exchange of your own, to test a transport with. Its tensors are all on one device.
    pub fn new(tag: u64, sends: Vec<Outgoing<'a>>, receives: Vec<Incoming<'a>>) -> Self {
        Self { tag, sends, receives }
    }
}

/// Contiguous device memory to be sent to a rank.
#[derive(Debug)]
pub struct Outgoing<'a>(pub(crate) Message<'a>);

/// Contiguous device memory to be filled by a rank.
#[derive(Debug)]
pub struct Incoming<'a>(pub(crate) Message<'a>);

/// What the two directions of a transfer have in common.
///
/// The memory is valid in the order of the stream, for work enqueued before the exchange returns.
#[derive(Debug)]
pub struct Message<'a> {
    pub(crate) peer: usize,
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    /// This and the stream are the same for all messages of an exchange.
    pub(crate) device: &'a Device,
    pub(crate) stream: Stream,
}

impl<'a> Message<'a> {
    fn new(peer: usize, tensor: &'a Tensor) -> Result<Self> {
        let (device, bytes) = (tensor.device(), tensor.raw().bytes());
        if bytes == 0 {
            return Err(Error::tensor("a message", "no elements", "at least one"));
        }
        Ok(Self { peer, address: tensor.address(), bytes, device, stream: device.runtime.stream() })
    }

    /// The rank at the other end.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The device address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The stream that orders the exchange, if the device is a GPU.
    pub fn cuda_stream(&self) -> Option<CUstream> {
        matches!(self.device.runtime.place(), Place::Cuda { .. })
            .then_some(self.stream.0 as CUstream)
    }
}

impl<'a> Outgoing<'a> {
    /// Sends all of `tensor`, in the order of its device's stream.
    pub fn new(peer: usize, tensor: &'a Tensor) -> Result<Self> {
        Message::new(peer, tensor).map(Self)
    }

    /// Waits for the data and copies it to the host, for transports that cannot reach the device.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut data = vec![0; self.bytes];
        // SAFETY: the message's memory is valid and unchanging on its stream.
        unsafe { self.device.runtime.read(self.stream, &mut data, self.address)? };
        Ok(data)
    }
}

impl<'a> Incoming<'a> {
    /// Fills all of `tensor`, in the order of its device's stream.
    pub fn new(peer: usize, tensor: &'a mut Tensor) -> Result<Self> {
        tensor.forget_origin();
        Message::new(peer, tensor).map(Self)
    }

    /// Fills the message from the host.
    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        if data.len() != self.bytes {
            let (peer, sent, bytes) = (self.peer, data.len(), self.bytes);
            let problem = format!("rank {peer} sent {sent} bytes where {bytes} were expected");
            return Err(Error::Communication(problem));
        }
        // SAFETY: the lengths are equal, and nothing else uses the message's memory on its stream.
        unsafe { self.device.runtime.write(self.stream, self.address, data) }
    }
}

impl<'a> std::ops::Deref for Outgoing<'a> {
    type Target = Message<'a>;

    fn deref(&self) -> &Message<'a> {
        &self.0
    }
}

impl<'a> std::ops::Deref for Incoming<'a> {
    type Target = Message<'a>;

    fn deref(&self) -> &Message<'a> {
        &self.0
    }
}
