//! One rank of a group whose other ranks do not exist.

use std::sync::Arc;

use parking_lot::Mutex;
use rand::SeedableRng;
use ringattn::half::bf16;
use ringattn::{
    Attention, Communicator, DType, Device, Exchange, Plan, Result, Sharding, Strategy,
};

use crate::problem::Array;
use crate::workloads::Workload;

/// What the rank receives from its absent peers.
#[derive(Clone, Copy)]
pub enum Replies {
    /// Each peer sends what it was sent, so all agree on a plan.
    Echo,
    /// N(0, 1) values. A GPU draws less power on zeros, and so runs faster than on real data.
    Noise,
    /// The buffers keep what they hold, at no cost.
    Nothing,
}

pub struct LoneRank {
    rank: usize,
    size: usize,
    replies: Mutex<Replies>,
}

impl LoneRank {
    pub fn new(rank: usize, size: usize) -> Arc<Self> {
        Arc::new(Self { rank, size, replies: Mutex::new(Replies::Echo) })
    }

    /// This rank's part of a ring over `workload`, with balanced sharding.
    pub fn plan_ring(
        self: &Arc<Self>,
        device: &Device,
        workload: &Workload,
    ) -> Result<(Attention, Plan)> {
        let config = workload.config();
        let sharding = Sharding::balanced(&workload.documents()?, &[&config], self.size)?;
        let attention = Attention::new(device.clone(), self.clone())?;
        let plan = attention.plan(&sharding, &config.strategy(Strategy::Ring))?;
        Ok((attention, plan))
    }

    pub fn reply_with(&self, replies: Replies) {
        *self.replies.lock() = replies;
    }
}

impl Communicator for LoneRank {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&self, exchange: Exchange<'_>) -> Result<()> {
        let mut receives = exchange.receives.into_iter();
        match *self.replies.lock() {
            Replies::Echo => {
                let sent = exchange.sends[0].read()?;
                receives.try_for_each(|mut incoming| incoming.write(&sent))
            }
            Replies::Noise => receives.try_for_each(|mut incoming| {
                let shape = [incoming.bytes() / size_of::<bf16>(), 1, 1];
                let mut generator = rand_chacha::ChaCha8Rng::seed_from_u64(0);
                let noise = Array::random(shape, DType::Bf16, &mut generator).values;
                let noise = Vec::from_iter(noise.into_iter().map(bf16::from_f32));
                incoming.write(bytemuck::cast_slice(&noise))
            }),
            Replies::Nothing => Ok(()),
        }
    }
}
