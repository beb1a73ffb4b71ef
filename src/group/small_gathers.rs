//! All-gathers of a few values from each rank, in a logarithmic number of exchanges.

use std::iter::successors;
use std::sync::atomic::Ordering::Relaxed;

use super::transfer::Transfer;
use super::{Group, fingerprint};
use crate::tensor::select::Pick;
use crate::{DType, Error, Result, Tensor};

/// Each exchange of `gather_rows` multiplies the number of rows that a rank has by this.
const FAN: usize = 16;

impl Group {
    /// Every rank's `values`, in rank order. Waits for the device if there are several.
    ///
    /// The ranks also compare their histories here. A transport that cannot compare tags, such as
    /// NCCL, would otherwise let different calls with messages of equal size pass unnoticed.
    pub(crate) fn gather_host(&self, values: &[u64], tag: u64) -> Result<Vec<u64>> {
        if self.size() == 1 {
            return Ok(values.to_vec());
        }
        let history = fingerprint((self.0.history.load(Relaxed), tag));
        let (me, ranks, width) = (self.rank(), self.size(), 1 + values.len());
        let mut all = [&[history], values].concat();
        all.resize(ranks * width, 0);
        let words = bytemuck::cast_slice::<u64, f32>(&all);
        let table = Tensor::from_slice(self.device(), words, [ranks, 1, 2 * width])?;
        self.gather_rows(&table, tag)?;
        bytemuck::cast_slice_mut(&mut all).copy_from_slice(&table.to_vec::<f32>()?);
        all.rotate_right(me * width);
        self.0.communicator.check()?;
        if let Some(rank) = all.chunks(width).position(|theirs| theirs[0] != history) {
            return Err(Error::Disagreement {
                rank,
                about: "the calls so far, or their arguments".into(),
            });
        }
        Ok(all.chunks(width).flat_map(|theirs| &theirs[1..]).copied().collect())
    }

    /// Fills row `i` of a new f32 `table` with row 0 of the rank `i` places ahead. In that order
    /// each message is one run of rows (Bruck's gather).
    pub(super) fn gather_rows(&self, table: &Tensor, tag: u64) -> Result<()> {
        let (me, ranks) = (self.rank(), self.size());
        for known in successors(Some(1), |known| Some(known * FAN)).take_while(|&n| n < ranks) {
            let mut transfer = Transfer::new(0);
            for distance in (known..ranks.min(known * FAN)).step_by(known) {
                let rows = |first| Pick::range(first..first + known.min(ranks - distance));
                transfer.send((me + ranks - distance) % ranks, table.raw(), rows(0), DType::F32);
                transfer.receive((me + distance) % ranks, table.raw(), rows(distance), DType::F32);
            }
            // SAFETY: the table is the caller's alone, and no row is both sent and received.
            unsafe { self.transfer(&transfer, tag)? };
        }
        Ok(())
    }
}
