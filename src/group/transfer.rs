//! The one way rows move between ranks: copy them into messages, exchange those, copy them out.

use super::Group;
use super::streams::Streams;
use crate::comm::Message;
use crate::device::kernels::{RowCopy, Selection};
use crate::device::raw::Raw;
use crate::plan::buffers::ALIGNMENT;
use crate::tensor::select::Pick;
use crate::{DType, Exchange, Incoming, Outgoing, Result};

/// A range of device memory, from whose front tensors are carved.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arena {
    pub address: u64,
    pub bytes: usize,
}

impl Arena {
    /// # Panics
    /// If the range is used up. Sizes come from the plan, so that would be a fault of this crate.
    pub fn tensor(&mut self, dtype: DType, shape: [usize; 3]) -> Raw {
        let tensor = Raw::dense(self.address, dtype, shape);
        let bytes = tensor.bytes().next_multiple_of(ALIGNMENT);
        assert!(bytes <= self.bytes, "a buffer was planned too small");
        (self.address, self.bytes) = (self.address + bytes as u64, self.bytes - bytes);
        tensor
    }
}

/// Some rows of a tensor, to or from one rank.
#[derive(Clone, Copy, Debug)]
struct PeerRows {
    rank: usize,
    selection: Selection,
    rows: usize,
    /// The type that they travel in.
    wire: DType,
    add: bool,
}

impl PeerRows {
    fn shape(&self) -> [usize; 3] {
        [self.rows, self.selection.tensor.heads, self.selection.tensor.dim]
    }

    /// The rows themselves, if they already have the form of a message.
    fn in_place(&self) -> Option<Raw> {
        let Selection { tensor, runs } = self.selection;
        (runs.is_none() && tensor.is_dense() && tensor.dtype == self.wire && !self.add)
            .then_some(tensor)
    }
}

/// Sends and receives that progress together. Between two ranks they match in the order given.
/// A rank may send to itself. Additions are made in the order given, and no other receive may
/// write rows that a second one writes or adds to.
pub(crate) struct Transfer {
    /// The address of the run table that the picks come from.
    table: u64,
    sends: Vec<PeerRows>,
    receives: Vec<PeerRows>,
}

impl Transfer {
    pub fn new(table: u64) -> Self {
        Self { table, sends: Vec::new(), receives: Vec::new() }
    }

    pub fn send(&mut self, rank: usize, tensor: Raw, rows: Pick, wire: DType) {
        self.sends.extend(self.entry(rank, tensor, rows, wire, false));
    }

    pub fn receive(&mut self, rank: usize, tensor: Raw, rows: Pick, wire: DType) {
        self.receives.extend(self.entry(rank, tensor, rows, wire, false));
    }

    pub fn receive_and_add(&mut self, rank: usize, tensor: Raw, rows: Pick, wire: DType) {
        self.receives.extend(self.entry(rank, tensor, rows, wire, true));
    }

    fn entry(
        &self,
        rank: usize,
        tensor: Raw,
        rows: Pick,
        wire: DType,
        add: bool,
    ) -> Option<PeerRows> {
        let is_empty = rows.rows == 0 || tensor.is_empty();
        (!is_empty).then(|| PeerRows {
            rank,
            selection: rows.of(tensor, self.table),
            rows: rows.rows,
            wire,
            add,
        })
    }

    /// The staging memory that rank `me` needs for this.
    pub fn staging_bytes(&self, me: usize) -> usize {
        let entries = self.sends.iter().chain(&self.receives);
        let staged = entries.filter(|entry| entry.rank != me && entry.in_place().is_none());
        staged
            .map(|entry| {
                Raw::dense(0, entry.wire, entry.shape()).bytes().next_multiple_of(ALIGNMENT)
            })
            .sum()
    }
}

impl Streams<'_> {
    /// Enqueues `transfer` on the transfer stream, and says whether any other rank takes part.
    ///
    /// # Safety
    /// When the stream gets there, the tensors, the run table and `staging` are valid, nothing else
    /// writes what is sent, and nothing else uses `staging` or the rows received.
    pub unsafe fn run(&self, transfer: &Transfer, mut staging: Arena) -> Result<bool> {
        let (device, me, stream) = (self.group.device(), self.group.rank(), self.transfer);
        // SAFETY: each side is one of the caller's entries, or staging carved for that entry.
        let copy = |copies: &[RowCopy]| unsafe { device.kernels.copy_rows(stream, copies) };
        let mut copies = Vec::new();
        let mut wire = |entry: &PeerRows| {
            entry.in_place().unwrap_or_else(|| staging.tensor(entry.wire, entry.shape()))
        };
        let message = |entry: &PeerRows, wire: Raw| Message {
            peer: entry.rank,
            address: wire.address,
            bytes: wire.bytes(),
            device,
            stream,
        };

        let mut exchange = Exchange { tag: self.tag, sends: Vec::new(), receives: Vec::new() };
        for entry in transfer.sends.iter().filter(|entry| entry.rank != me) {
            let wire = wire(entry);
            if entry.in_place().is_none() {
                copies.push(RowCopy::new(entry.selection, wire.into(), entry.rows));
            }
            exchange.sends.push(Outgoing(message(entry, wire)));
        }
        copy(&copies)?;
        let mut to_self = transfer.sends.iter().filter(|entry| entry.rank == me);
        let arrivals = Vec::from_iter(transfer.receives.iter().map(|entry| {
            if entry.rank == me {
                return to_self.next().map(|sent| sent.selection);
            }
            let wire = wire(entry);
            exchange.receives.push(Incoming(message(entry, wire)));
            entry.in_place().is_none().then_some(wire.into())
        }));

        let is_remote = !(exchange.sends.is_empty() && exchange.receives.is_empty());
        if is_remote {
            self.group.0.communicator.exchange(exchange)?;
        }
        copies.clear();
        for (entry, from) in transfer.receives.iter().zip(arrivals) {
            match from {
                Some(from) if entry.add => {
                    copy(&[RowCopy::adding(from, entry.selection, entry.rows)])?
                }
                Some(from) => copies.push(RowCopy::new(from, entry.selection, entry.rows)),
                None => {}
            }
        }
        copy(&copies)?;
        Ok(is_remote)
    }
}

impl Group {
    /// Runs `transfer` as a call of its own, in the order of the caller's stream.
    ///
    /// # Safety
    /// In the order of the caller's stream, the tensors and the run table are valid, nothing else
    /// writes what is sent, and nothing else uses the rows received.
    pub(super) unsafe fn transfer(&self, transfer: &Transfer, tag: u64) -> Result<()> {
        let bytes = transfer.staging_bytes(self.rank());
        let workspace = self.workspace(bytes)?;
        let streams = Streams::open(self, &workspace, true, tag)?;
        // SAFETY: the transfer stream starts behind the caller's, which waits for it in the end.
        unsafe { streams.run(transfer, Arena { address: workspace.address, bytes })? };
        streams.close()
    }
}
