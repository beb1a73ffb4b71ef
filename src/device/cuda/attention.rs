//! A problem's work lists on the device, and the launches of both passes.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::family::{Call, Role};
use super::gpu::{Gpu, Loaded};
use super::params::{AttentionParams, Packing, SLICE_COLUMNS, Scoring, Tensor};
use super::scratch::{Counters, Scratch};
use super::small;
use super::tiles::{BlockLists, List, Lists, RowList, Shape, Tiling};
use crate::device::kernels::{Backward, Forward, Operands, Pass, Prepared, Problem};
use crate::device::runtime::{Buffer, Runtime, Stream};
use crate::{Result, limits};

/// Kernels count claims in 32 bits, and each block draws a few more than it uses.
const MOST_CLAIMS: usize = 1 << 31;

/// Weights of up to 2^8 still fit in f16.
const MOST_LAG: f32 = 8.0;

pub(super) struct Attention {
    gpu: Gpu,
    kernels: Vec<Loaded>,
    /// All of the parameter that is the same in each launch.
    constants: AttentionParams,
    blocks: Vec<BlockLists>,
    /// The address of each block's.
    key_tokens: Vec<u64>,
    /// Absent if the backward kernel sums no deltas.
    deltas_from_out: Option<RowList>,
    has_blind_tiles: bool,
    forward_scratch: Scratch,
    backward_scratch: Scratch,
    tables: Buffer,
    counters: Buffer,
}

impl Attention {
    pub fn new(gpu: Gpu, problem: &Problem) -> Result<Self> {
        let rows = gpu.rows_for(problem)?;
        let shape = Shape::new(problem, rows[0].dims, Tiling::of(&rows), gpu.properties);
        let mut lists = Lists::new(problem, &shape)?;
        for block in &lists.blocks {
            let queries =
                block.backward_queries.map_or(0, |list| list.len()).max(block.forward.len());
            let claims =
                (queries * shape.packs() as usize).max(block.keys.len() * problem.kv_heads);
            limits::check("tiles, over all heads", claims, MOST_CLAIMS)?;
        }
        let query_tokens = lists.tables.append(problem.tokens.iter().copied());
        let key_tokens =
            problem.blocks.iter().map(|block| lists.tables.append(block.tokens.iter().copied()));
        let key_tokens = Vec::from_iter(key_tokens);

        let runtime: Arc<dyn Runtime> = gpu.driver.clone();
        let tables = Buffer::upload(&runtime, lists.tables.bytes())?;
        let places = Counters::new(&shape, &lists);
        let counters = Buffer::new(&runtime, places.bytes)?;
        // SAFETY: the allocation is fresh, and this long.
        unsafe { gpu.driver.zero(runtime.stream(), counters.address(), places.bytes)? };

        let constants = AttentionParams {
            packing: Packing { units: lists.units as i32, ..shape.packing },
            scoring: Scoring {
                query_tokens: tables.address() + query_tokens,
                scale: problem.scale,
                softcap: problem.softcap.unwrap_or(0.0),
                scale_over_softcap: problem.softcap.map_or(0.0, |cap| problem.scale / cap),
                ..Zeroable::zeroed()
            },
            tickets: counters.address() + places.tickets,
            piece_tickets: counters.address() + places.piece_tickets,
            ..Zeroable::zeroed()
        };
        Ok(Self {
            kernels: rows.into_iter().map(|row| gpu.load(row)).collect::<Result<_>>()?,
            constants,
            key_tokens: key_tokens.into_iter().map(|offset| tables.address() + offset).collect(),
            deltas_from_out: shape.tiling.sums_deltas.then_some(lists.deltas_from_out),
            has_blind_tiles: lists.has_blind_tiles,
            forward_scratch: Scratch::new(Pass::Forward, &shape, &lists),
            backward_scratch: Scratch::new(Pass::Backward, &shape, &lists),
            blocks: lists.blocks,
            gpu,
            tables,
            counters,
        })
    }

    /// The parameters that every kernel of a pass shares.
    fn params(&self, operands: &Operands, scratch: &Scratch) -> AttentionParams {
        AttentionParams {
            q: operands.q.into(),
            k: operands.k.into(),
            v: operands.v.into(),
            scoring: Scoring {
                key_tokens: self.key_tokens[operands.block],
                slopes: operands.alibi_slopes.unwrap_or(0),
                dropout_salt: operands.dropout.map_or(0, |dropout| dropout.salt),
                dropout_threshold: operands.dropout.map_or(0, |dropout| dropout.threshold),
                dropout_gain: operands.dropout.map_or(1.0, |dropout| dropout.gain),
                first_head: operands.first_head as u32,
                ..self.constants.scoring
            },
            query_sums: operands.scratch,
            key_sums: operands.scratch + scratch.key_sums,
            queries: operands.q.rows as i32,
            keys: operands.k.rows as i32,
            key_block: operands.block as i32,
            ..self.constants
        }
    }

    /// # Safety
    /// `params` came from [`params`](Self::params), and has the valid tensors that `role` needs.
    unsafe fn launch(
        &self,
        stream: Stream,
        role: Role,
        list: &List,
        operands: &Operands,
        mut params: AttentionParams,
    ) -> Result<()> {
        let loaded = self.kernels.iter().find(|loaded| loaded.row.role == role);
        let Some(loaded) = loaded.filter(|_| list.len() > 0) else { return Ok(()) };
        let kv_heads = operands.k.heads;
        let heads = match role {
            Role::Forward | Role::BackwardQueries => kv_heads * params.packing.parts as usize,
            Role::BackwardFused => kv_heads,
        };
        let Gpu { family, properties, .. } = &self.gpu;
        let free = properties.multiprocessors.saturating_sub(operands.spare_multiprocessors);
        let grid = family.grid(loaded.row, list.len() * heads, list.is_of_short_items, free.max(1));
        params.work = list.at(self.tables.address(), heads as u32);
        params.work.draws = self.counters.address();
        params.work.last_draw = grid.draws as u32 - 1;
        params.work.claims_in_draw = grid.claims_in_draw as u32;

        let (row, dtype) = (loaded.row, operands.q.dtype);
        let call = Call {
            stream,
            row,
            dtype,
            kernel: loaded.kernel(dtype),
            blocks: grid.blocks,
            kv_heads,
            params: &params,
        };
        // SAFETY: the caller vouches for the memory, and `list` was made for this row and these tensors.
        unsafe { self.gpu.launch(&call) }
    }

    /// Writes what the backward kernels expect of block 0, and says whether they are to sum the
    /// deltas that are still missing.
    ///
    /// # Safety
    /// That of [`Prepared::backward`].
    unsafe fn open_backward(&self, stream: Stream, launch: &Backward) -> Result<bool> {
        let (gpu, scratch) = (&self.gpu, launch.operands.scratch);
        // The fused kernel visits only the query tiles that meet a key.
        if self.has_blind_tiles {
            // SAFETY: the caller vouches for the memory, and the sums lie within the scratch.
            unsafe {
                small::fill(gpu, stream, launch.d_q.into(), launch.d_q.rows, 0.0)?;
                if self.blocks.len() > 1 && self.backward_scratch.key_sums > 0 {
                    gpu.driver.zero(stream, scratch, self.backward_scratch.key_sums as usize)?;
                }
            }
        }
        let Some(from) = launch.delta_from else { return Ok(false) };
        // Without a remainder, out may hold other keys' share too, which no step here can sum.
        let some = self.deltas_from_out.filter(|_| from.remainder.is_some());
        let (delta, rows) = match some {
            Some(list) => (list.of(launch.delta, self.tables.address()), list.rows),
            None => (launch.delta.into(), launch.delta.rows),
        };
        // SAFETY: the caller keeps the same contract.
        unsafe { small::deltas(gpu, stream, from, launch.d_out, delta, rows)? };
        Ok(some.is_some())
    }
}

impl Prepared for Attention {
    fn scratch_bytes(&self, pass: Pass) -> usize {
        match pass {
            Pass::Forward => self.forward_scratch.bytes,
            Pass::Backward => self.backward_scratch.bytes,
        }
    }

    unsafe fn forward(&self, stream: Stream, launch: &Forward) -> Result<()> {
        let operands = &launch.operands;
        let (list, v_dim) = (&self.blocks[operands.block].forward, operands.v.dim);
        for (slice, first) in (0..v_dim).step_by(SLICE_COLUMNS as usize).enumerate() {
            let end = v_dim.min(first + SLICE_COLUMNS as usize);
            let remainder = launch.remainder.map(|bytes| bytes.slice_dim(first / 2..end / 2));
            let mut params = AttentionParams {
                v: operands.v.slice_dim(first..end).into(),
                out: launch.out.slice_dim(first..end).into(),
                remainder: Tensor::if_present(remainder),
                lse: launch.lse.into(),
                sinks: launch.sinks.unwrap_or(0),
                query_sums: operands.scratch + (slice * self.forward_scratch.slice_bytes) as u64,
                max_logits: launch.max_logits.unwrap_or(0),
                is_last_slice: (end == v_dim).into(),
                ..self.params(operands, &self.forward_scratch)
            };
            params.scoring.most_lag = if launch.max_logits.is_some() { 0.0 } else { MOST_LAG };
            // SAFETY: the caller keeps the same contract.
            unsafe { self.launch(stream, Role::Forward, list, operands, params)? };
        }
        Ok(())
    }

    unsafe fn backward(&self, stream: Stream, launch: &Backward) -> Result<()> {
        let operands = &launch.operands;
        let lists = &self.blocks[operands.block];
        // SAFETY: the caller keeps the same contract.
        unsafe {
            let params = AttentionParams {
                lse: launch.lse.into(),
                d_out: launch.d_out.into(),
                d_lse: Tensor::if_present(launch.delta_from.and_then(|from| from.d_lse)),
                delta: launch.delta.into(),
                d_q: launch.d_q.into(),
                d_k: launch.d_k.into(),
                d_v: launch.d_v.into(),
                sinks: launch.sinks.unwrap_or(0),
                sums_deltas: (operands.block == 0 && self.open_backward(stream, launch)?).into(),
                ..self.params(operands, &self.backward_scratch)
            };
            for gradient in [launch.d_k, launch.d_v] {
                let unseen = lists.unseen_keys.of(gradient, self.tables.address());
                small::fill(&self.gpu, stream, unseen, lists.unseen_keys.rows, 0.0)?;
            }
            let Some(queries) = &lists.backward_queries else {
                return self.launch(stream, Role::BackwardFused, &lists.keys, operands, params);
            };
            self.launch(stream, Role::BackwardQueries, queries, operands, params)?;
            let without_d_q = AttentionParams { d_q: Tensor::default(), ..params };
            self.launch(stream, Role::BackwardFused, &lists.keys, operands, without_d_q)
        }
    }
}
