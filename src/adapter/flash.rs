//! Calls in the style of flash-attn, whose signatures leave no room for a handle or a plan.

use std::cell::RefCell;

use super::memory::rows_heads_dim;
use super::{Framework, Inputs, Tape};
use crate::{AsView, Attention, Config, Documents, Plan, Result, Solo};

/// flash-attn's arguments besides tensors.
#[derive(Clone, Debug)]
pub struct Options {
    /// The factor of `q·k`. The default is `head_dim^-0.5`.
    pub scale: Option<f32>,
    /// How many earlier and later keys a query sees. `None` is no limit, and 0 later keys is causal
    /// attention.
    pub window: [Option<usize>; 2],
    /// The bound on scaled scores, or 0 for none.
    pub softcap: f32,
    /// ALiBi's slopes, one for each query head.
    pub alibi_slopes: Option<Vec<f32>>,
    /// Dropout's probability and its seed.
    pub dropout: Option<(f32, u64)>,
}

/// Attention on one rank, over the documents that these offsets into q and k describe. Each thread
/// keeps its last few plans.
pub fn attend<F: Framework, I: Copy + PartialEq + TryInto<i128>>(
    [q, k, v]: [&F::Tensor; 3],
    [query_offsets, key_offsets]: [&[I]; 2],
    options: Options,
) -> Result<F::Tensor, F::Error> {
    let shape = |name, tensor| rows_heads_dim(name, &F::describe(name, tensor)?.shape);
    let [rows, heads, qk_dim] = shape("q", q)?;
    let [key_rows, kv_heads, v_dim] = shape("v", v)?;
    let mut documents = Documents::from_cu_seqlens(query_offsets)?.padded_to(rows)?;
    if (query_offsets, rows) != (key_offsets, key_rows) {
        documents = documents.with_keys(key_offsets, key_rows)?;
    }

    let mut config = Config::new(heads, kv_heads, qk_dim).v_dim(v_dim).scale(options.scale);
    [config.mask.window_left, config.mask.window_right] = options.window;
    config.softcap = (options.softcap != 0.0).then_some(options.softcap);
    config.alibi_slopes = options.alibi_slopes;
    let mut inputs = Inputs::new(q, k, v);
    if let Some((probability, seed)) = options.dropout {
        (config, inputs) = (config.dropout(probability), inputs.seed(seed));
    }

    let (attention, plan) = planned::<F>(q, documents, &config)?;
    Ok(Tape::<F>::new(&attention).attend(&plan, inputs)?.out)
}

/// Enough for a few kinds of layer on a few devices.
const PLANS_KEPT: usize = 8;

struct Planned {
    attention: Attention,
    documents: Documents,
    plan: Plan,
}

thread_local! {
    /// This thread's plans, oldest first.
    static PLANS: RefCell<Vec<Planned>> = const { RefCell::new(Vec::new()) };
}

/// Finds or makes a handle on the device of `q`, and its plan for these documents.
fn planned<F: Framework>(
    q: &F::Tensor,
    documents: Documents,
    config: &Config,
) -> Result<(Attention, Plan)> {
    F::dtype("q", q)?;
    let memory = F::read(q, [0].into())?;
    let is_here = |kept: &&Planned| memory.view().on(kept.attention.group().device(), "q").is_ok();
    PLANS.with_borrow_mut(|plans| {
        let mut here = plans.iter().rev().filter(is_here);
        let is_equal =
            |kept: &&Planned| kept.documents == documents && kept.plan.config() == config;
        if let Some(kept) = here.clone().find(is_equal) {
            return Ok((kept.attention.clone(), kept.plan.clone()));
        }
        let attention = match here.next() {
            Some(kept) => kept.attention.clone(),
            None => Attention::new(F::open(&F::describe("q", q)?.device)?, Solo)?,
        };
        let plan = attention.plan(&documents, config)?;
        plans.drain(..plans.len().saturating_sub(PLANS_KEPT - 1));
        plans.push(Planned { attention: attention.clone(), documents, plan: plan.clone() });
        Ok((attention, plan))
    })
}
