//! The settings of one kind of attention layer.

use crate::limits::{self, MAX_HEAD_DIM, MAX_HEADS};
use crate::{Error, Mask, Result};

/// How ranks exchange what they need of each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Local keys first, then the others' in blocks no larger than one rank's. Uses the least memory.
    Ring,
    /// All needed keys at once, for `heads_k_stride` KV heads at a time. Nothing is merged.
    AllGather,
    /// All-to-all from token shards to head shards, and back.
    Ulysses,
    /// Ulysses inside each node, and a ring between nodes.
    Hybrid {
        /// Consecutive ranks that form a node. Divides the number of ranks.
        ranks_per_node: usize,
    },
}

impl std::fmt::Display for Strategy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Ring => "ring",
            Self::AllGather => "all-gather",
            Self::Ulysses => "ulysses",
            Self::Hybrid { .. } => "hybrid",
        })
    }
}

/// The speeds that the cost model assumes. They steer the automatic choice, and nothing else.
///
/// The default is a round model of H100 nodes of eight, with NVLink and 400 Gb/s for each GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cluster {
    /// Consecutive ranks that share a node.
    pub ranks_per_node: usize,
    /// What one rank sends or receives inside its node, in GB/s.
    pub node_gb_per_s: u32,
    /// The same between nodes.
    pub network_gb_per_s: u32,
    /// The rate of attention on one rank, in TFLOP/s.
    pub tflops: u32,
}

impl Default for Cluster {
    fn default() -> Self {
        Self { ranks_per_node: 8, node_gb_per_s: 300, network_gb_per_s: 40, tflops: 720 }
    }
}

/// One kind of attention layer: heads, mask, score options and how ranks cooperate.
///
/// Its methods set the fields, which can be read back. A method that takes an optional value takes
/// a plain one too, and `None` restores the default. Values are checked when a plan or a sharding
/// is made from it.
///
/// ```
/// let softcap: Option<f32> = None; // as a model's config file has it
/// let config = ringattn::Config::new(32, 8, 128).causal().sliding_window(4096).softcap(softcap);
/// assert_eq!((config.kv_heads, config.mask.window_left, config.softcap), (8, Some(4095), None));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct Config {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The head dim of q and k.
    pub qk_dim: usize,
    /// The head dim of v and out.
    pub v_dim: usize,
    /// Which keys a query sees.
    pub mask: Mask,
    /// The factor of `q·k`.
    pub scale: f32,
    /// The bound on scaled scores.
    pub softcap: Option<f32>,
    /// ALiBi's slopes, one for each query head.
    pub alibi_slopes: Option<Vec<f32>>,
    /// The share of probabilities that are dropped.
    pub dropout: f32,
    /// Whether the forward pass reports each head's largest score.
    pub max_logit: bool,
    /// `None` leaves the choice to each plan.
    pub strategy: Option<Strategy>,
    /// `None` leaves the choice to each plan.
    pub heads_k_stride: Option<usize>,
    /// The most bytes for each rank's exchange buffers.
    pub memory_budget: Option<usize>,
    /// The machines, for the automatic choice.
    pub cluster: Cluster,
    /// Whether `sliding_window` was given 0. No `window_left` stands for that, so `check` refuses
    /// it.
    zero_window: bool,
}

impl Config {
    /// Full attention with `heads` query heads over `kv_heads` key and value heads.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            qk_dim: head_dim,
            v_dim: head_dim,
            mask: Mask::default(),
            scale: default_scale(head_dim),
            softcap: None,
            alibi_slopes: None,
            dropout: 0.0,
            max_logit: false,
            strategy: None,
            heads_k_stride: None,
            memory_budget: None,
            cluster: Cluster::default(),
            zero_window: false,
        }
    }

    /// Every setting, for ranks to compare.
    pub(crate) fn bits(&self) -> impl std::hash::Hash {
        let Self {
            heads,
            kv_heads,
            qk_dim,
            v_dim,
            mask,
            scale,
            softcap,
            alibi_slopes,
            dropout,
            max_logit,
            strategy,
            heads_k_stride,
            memory_budget,
            cluster,
            zero_window,
        } = self;
        let slopes = alibi_slopes.as_deref().map(bytemuck::cast_slice::<f32, u32>);
        let scores = (scale.to_bits(), softcap.map(f32::to_bits), slopes, dropout.to_bits());
        let ranks = (strategy, heads_k_stride, memory_budget, cluster);
        ([heads, kv_heads, qk_dim, v_dim], mask, zero_window, scores, max_logit, ranks)
    }

    /// Gives v and out a head dim of their own.
    pub fn v_dim(self, v_dim: impl Into<Option<usize>>) -> Self {
        Self { v_dim: v_dim.into().unwrap_or(self.qk_dim), ..self }
    }

    /// A query sees no later key.
    pub fn causal(self) -> Self {
        Self { mask: Mask { causal: true, ..self.mask }, ..self }
    }

    /// Causal from block to block: a query also sees the later keys of its own block. Blocks of
    /// `tokens` positions start at position 0. With `None` it is plainly causal.
    pub fn block_causal(self, tokens: impl Into<Option<usize>>) -> Self {
        Self { mask: Mask { block: tokens.into(), ..self.mask }, ..self }.causal()
    }

    /// A query sees at most `keys` earlier keys, besides its own.
    pub fn window_left(self, keys: impl Into<Option<usize>>) -> Self {
        Self { mask: Mask { window_left: keys.into(), ..self.mask }, zero_window: false, ..self }
    }

    /// A query sees at most `keys` later keys.
    pub fn window_right(self, keys: impl Into<Option<usize>>) -> Self {
        Self { mask: Mask { window_right: keys.into(), ..self.mask }, ..self }
    }

    /// The left window as decoders' configs count it, with the query's own key:
    /// `window_left(keys - 1)`. It hides no later key, so an encoder needs
    /// [`symmetric_window`](Self::symmetric_window).
    pub fn sliding_window(self, keys: impl Into<Option<usize>>) -> Self {
        let keys = keys.into();
        let earlier = keys.map(|keys| keys.saturating_sub(1));
        Self { zero_window: keys == Some(0), ..self.window_left(earlier) }
    }

    /// An encoder's window: a query sees its own key, and at most `keys` on each side of it.
    pub fn symmetric_window(self, keys: impl Into<Option<usize>>) -> Self {
        let keys = keys.into();
        self.window_left(keys).window_right(keys)
    }

    /// Windows do not bind the first `tokens` positions: every query sees those keys, and those
    /// queries see every key. The causal rule and chunks still apply to them.
    pub fn global_tokens(self, tokens: impl Into<Option<usize>>) -> Self {
        Self { mask: Mask { global_tokens: tokens.into().unwrap_or(0), ..self.mask }, ..self }
    }

    /// A query sees only keys in its own chunk. Chunks of `tokens` positions start at position 0.
    pub fn chunked(self, tokens: impl Into<Option<usize>>) -> Self {
        Self { mask: Mask { chunk: tokens.into(), ..self.mask }, ..self }
    }

    /// The positive factor of `q·k`. The default is `head_dim^-0.5`.
    pub fn scale(self, scale: impl Into<Option<f32>>) -> Self {
        Self { scale: scale.into().unwrap_or(default_scale(self.qk_dim)), ..self }
    }

    /// Replaces each scaled score `s` with `cap × tanh(s / cap)`.
    pub fn softcap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { softcap: cap.into(), ..self }
    }

    /// Subtracts `slope × |distance|` from each score, after softcap. One slope for each query head.
    pub fn alibi(self, slopes: impl Into<Vec<f32>>) -> Self {
        Self { alibi_slopes: Some(slopes.into()), ..self }
    }

    /// Drops this share of the probabilities. Each call then needs a [seed](crate::Inputs::seed).
    pub fn dropout(self, probability: impl Into<Option<f32>>) -> Self {
        Self { dropout: probability.into().unwrap_or(0.0), ..self }
    }

    /// Asks for [each head's largest score](crate::Saved::max_logit), as MuonClip needs it.
    ///
    /// On a GPU this can change the last bit of out, since the softmax then never puts off a rescale.
    pub fn max_logit(self) -> Self {
        Self { max_logit: true, ..self }
    }

    /// Overrides the automatic choice of strategy.
    pub fn strategy(self, strategy: impl Into<Option<Strategy>>) -> Self {
        Self { strategy: strategy.into(), ..self }
    }

    /// Overrides the automatic choice of how many KV heads travel at once. Divides `kv_heads`.
    /// Larger means fewer launches and more memory.
    pub fn heads_k_stride(self, kv_heads: impl Into<Option<usize>>) -> Self {
        Self { heads_k_stride: kv_heads.into(), ..self }
    }

    /// Bounds each rank's [exchange buffers](crate::RankCost::buffer_bytes), counted for 16-bit
    /// tensors. Planning fails if no allowed choice fits.
    pub fn memory_budget(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { memory_budget: bytes.into(), ..self }
    }

    /// Describes the machines, for the automatic choice.
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster, ..self }
    }

    /// Query heads for each KV head.
    pub(crate) fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub(crate) fn check(&self) -> Result<()> {
        let counts = [
            ("heads", self.heads),
            ("kv_heads", self.kv_heads),
            ("head_dim", self.qk_dim),
            ("v_dim", self.v_dim),
            ("sliding_window", usize::from(!self.zero_window)),
            ("the block size", self.mask.block.unwrap_or(1)),
            ("the chunk size", self.mask.chunk.unwrap_or(1)),
            ("the cluster's ranks_per_node", self.cluster.ranks_per_node),
            ("the cluster's node_gb_per_s", self.cluster.node_gb_per_s as usize),
            ("the cluster's network_gb_per_s", self.cluster.network_gb_per_s as usize),
            ("the cluster's tflops", self.cluster.tflops as usize),
        ];
        if let Some((name, _)) = counts.into_iter().find(|&(_, count)| count == 0) {
            return Err(Error::invalid(name, 0, "at least 1"));
        }
        limits::check("heads", self.heads, MAX_HEADS)?;
        limits::check("elements of a head", self.qk_dim.max(self.v_dim), MAX_HEAD_DIM)?;
        check_divisor("kv_heads", self.kv_heads, "heads", self.heads)?;
        if let Some(stride) = self.heads_k_stride {
            check_divisor("heads_k_stride", stride, "kv_heads", self.kv_heads)?;
        }
        self.check_scores()
    }

    fn check_scores(&self) -> Result<()> {
        // The range keeps the factors that kernels derive, such as scale / softcap, normal in f32.
        for (name, value) in [("scale", self.scale), ("softcap", self.softcap.unwrap_or(1.0))] {
            if !(1e-12..=1e12).contains(&value) {
                return Err(Error::invalid(name, value, "from 1e-12 to 1e12"));
            }
        }
        if !(0.0..1.0).contains(&self.dropout) {
            return Err(Error::invalid("dropout", self.dropout, "at least 0 and below 1"));
        }
        let Some(slopes) = &self.alibi_slopes else { return Ok(()) };
        if slopes.len() != self.heads {
            let expected = format!("{}, the number of heads", self.heads);
            return Err(Error::invalid("the number of ALiBi slopes", slopes.len(), expected));
        }
        match slopes.iter().find(|slope| !(-1e12..=1e12).contains(*slope)) {
            Some(slope) => Err(Error::invalid("an ALiBi slope", slope, "from -1e12 to 1e12")),
            None => Ok(()),
        }
    }
}

fn default_scale(head_dim: usize) -> f32 {
    (head_dim as f64).powf(-0.5) as f32
}

/// Checks a model's kinds of layer, of which there must be at least one.
pub(crate) fn check_layers(layers: &[&Config]) -> Result<()> {
    if layers.is_empty() {
        return Err(Error::invalid("the list of layers", "empty", "at least one config"));
    }
    layers.iter().try_for_each(|layer| layer.check())
}

pub(crate) fn check_divisor(name: &'static str, part: usize, of: &str, whole: usize) -> Result<()> {
    if whole.checked_rem(part) != Some(0) {
        return Err(Error::invalid(name, part, format!("a divisor of {of} ({whole})")));
    }
    Ok(())
}
