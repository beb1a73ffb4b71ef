//! What the launch code knows about a family of attention kernels: the rows of its table.

use super::driver::{Family, Kernel};
use super::params::{AttentionParams, Instance, TILE_ROWS};
use crate::device::kernels::Problem;
use crate::device::runtime::Stream;
use crate::{DType, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Forward,
    /// The split backward pass's dQ. The fused kernel then computes only dK and dV.
    BackwardQueries,
    BackwardFused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    Plain,
    /// Can also cap, bias and drop scores.
    General,
    /// A forward kernel that takes the plain one's place under a narrow window.
    Narrow,
}

impl Variant {
    pub fn of(problem: &Problem) -> Self {
        // Every field is named, so that a new option does not compile until it has a variant.
        let Problem {
            softcap,
            tokens: for_alibi_or_dropout,
            queries: _,
            samples: _,
            computes_delta: _,
            blocks: _,
            kv_heads: _,
            group: _,
            qk_dim: _,
            v_dim: _,
            scale: _,
            window: _,
            model_group: _,
        } = problem;
        if softcap.is_none() && for_alibi_or_dropout.is_empty() {
            Self::Plain
        } else {
            Self::General
        }
    }
}

/// A row of a family's `instances.inc`. It stands for two kernels, in bf16 and f16.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    /// The table's macro, which is part of the kernels' names.
    name: &'static str,
    pub role: Role,
    /// Of QK and V. Narrower heads run on it too, filled with zeros.
    pub dims: [usize; 2],
    pub variant: Variant,
    pub sizes: Instance,
}

const UNUSED: Instance = Instance {
    tiles: 0,
    keys: 0,
    warps: 0,
    kib: 0,
    step_rows: 0,
    key_sharers: 0,
    score_columns: 0,
    query_slots: 0,
    key_slots: 0,
    value_slots: 0,
    d_out_slots: 0,
    d_q_slots: 0,
    score_groups: 0,
    score_keys: 0,
    score_registers: 0,
    gradient_registers: 0,
};

macro_rules! table {
    (@ FORWARD) => { Role::Forward };
    (@ BACKWARD_QUERIES) => { Role::BackwardQueries };
    (@ BACKWARD_FUSED) => { Role::BackwardFused };
    (@ BACKWARD_ROOMY) => { Role::BackwardFused };
    (@ plain) => { Variant::Plain };
    (@ narrow) => { Variant::Narrow };
    (@ general) => { Variant::General };
    ($($role:ident($qk:literal, $v:literal, $variant:ident $(, .$field:ident = $size:literal)*))*) => {
        &[$(Row {
            name: stringify!($role),
            role: table!(@ $role),
            dims: [$qk, $v],
            variant: table!(@ $variant),
            sizes: Instance { $($field: $size,)* ..UNUSED },
        }),*]
    };
}

/// A launch, complete but for what a family adds to its parameter.
pub(super) struct Call<'a> {
    pub stream: Stream,
    pub row: &'a Row,
    pub dtype: DType,
    pub kernel: Kernel,
    pub blocks: usize,
    pub kv_heads: usize,
    pub params: &'a AttentionParams,
}

/// How a launch's blocks come by their items. `Work` in `cuda/params.h` explains draws.
pub(super) struct Grid {
    pub blocks: usize,
    pub claims_in_draw: usize,
    pub draws: usize,
}

impl Row {
    /// Whether the keys of a forward item fit in three steps, whatever the batch.
    fn suits_window(&self, problem: &Problem) -> bool {
        let tokens = (self.sizes.tiles as usize * TILE_ROWS as usize).div_ceil(problem.model_group);
        problem.window.saturating_add(tokens) <= 3 * self.sizes.keys as usize
    }

    pub fn threads(&self) -> usize {
        32 * self.sizes.warps as usize
    }

    pub fn shared_memory(&self) -> usize {
        (self.sizes.kib as usize) << 10
    }
}

impl Family {
    pub(super) fn table(self) -> &'static [Row] {
        static SM80: &[Row] = include!(concat!(env!("OUT_DIR"), "/sm80_instances.rs"));
        static SM90: &[Row] = include!(concat!(env!("OUT_DIR"), "/sm90_instances.rs"));
        match self {
            Self::Sm80 => SM80,
            Self::Sm90 => SM90,
        }
    }

    /// The narrowest dims that hold these, among the table's rows of one variant.
    pub(super) fn dims_for(
        self,
        [qk_dim, v_dim]: [usize; 2],
        variant: Variant,
    ) -> Result<[usize; 2]> {
        let whole_vectors = qk_dim.is_multiple_of(8) && v_dim.is_multiple_of(8);
        let dims = self.table().iter().filter(|row| row.variant == variant).map(|row| row.dims);
        let holding = dims.filter(|&[qk, v]| whole_vectors && qk_dim <= qk && v_dim <= v);
        holding.min().ok_or_else(|| {
            Error::Unsupported(format!(
                "head dims {qk_dim} (QK) and {v_dim} (V): on a GPU each must be a multiple of 8, up to 512"
            ))
        })
    }

    /// The rows that can run `problem`, the fastest for each role first.
    pub(super) fn rows_for(self, problem: &Problem) -> Result<Vec<&'static Row>> {
        let variant = Variant::of(problem);
        let dims = self.dims_for([problem.qk_dim, problem.v_dim], variant)?;
        let rows_of = |variant| {
            self.table().iter().filter(move |row| (row.dims, row.variant) == (dims, variant))
        };
        let narrow = rows_of(Variant::Narrow).filter(|row| row.suits_window(problem));
        Ok(narrow.filter(|_| variant == Variant::Plain).chain(rows_of(variant)).collect())
    }

    /// Such as `sm90_forward_bf16_128_plain`.
    pub(super) fn kernel_name(self, row: &Row, dtype: DType) -> String {
        format!("{self:?}_{}_{dtype}_{}_{:?}", row.name, row.dims[0], row.variant).to_lowercase()
    }

    /// The family whose source a row's kernels are compiled from.
    pub(super) fn source_of(self, row: &Row) -> Self {
        if row.name == "BACKWARD_ROOMY" { Self::Sm80 } else { self }
    }

    /// For a list with `claims` over all heads.
    pub(super) fn grid(
        self,
        row: &Row,
        claims: usize,
        is_of_short_items: bool,
        multiprocessors: usize,
    ) -> Grid {
        match self.source_of(row) {
            // A block takes one item and ends, which also lets transfers in between.
            Self::Sm80 => Grid { blocks: claims, claims_in_draw: 1, draws: claims },
            // A block fills its multiprocessor, and draws until it finds a claim that is no item.
            Self::Sm90 => {
                // A short item is done sooner than its entries arrive. Its next head has them in L1.
                let is_plenty = claims >= 32 * multiprocessors;
                let claims_in_draw = if is_of_short_items && is_plenty { 2 } else { 1 };
                let blocks = claims.min(multiprocessors);
                Grid { blocks, claims_in_draw, draws: claims / claims_in_draw + blocks }
            }
        }
    }
}
