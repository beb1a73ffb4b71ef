//! A case for each GPU kernel, and for each path through one.
//!
//! `the_suite_reaches_each_path` in `src/device/cuda/tiles/tests.rs` checks that these shapes do.

use anyhow::Result;
use ringattn::{Config, DType, Strategy};

use crate::Suite;
use crate::harness::*;

const DIMS: [(usize, usize); 5] = [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)];

pub fn register(suite: &mut Suite) {
    type Case = fn(Backend, Heads) -> Result<()>;
    let mut add = |name: &str, case: Case, (qk_dim, v_dim), dtype| {
        let heads = Heads { v_dim, dtype, ..Heads::new(2, 1, qk_dim) };
        let name = format!("{name}::dim_{qk_dim}_{dtype}");
        suite.add_for(
            |backend| backend != Backend::Cpu,
            &name,
            move |backend| case(backend, heads),
        );
    };
    for dims in DIMS {
        for dtype in [DType::Bf16, DType::F16] {
            add("plain", plain, dims, dtype);
            add("general", general, dims, dtype);
            add("few_queries", few_queries, dims, dtype);
        }
        add("cut_items", cut_items, dims, DType::Bf16);
        add("blind_tiles", blind_tiles, dims, DType::Bf16);
        add("several_blocks", several_blocks, dims, DType::Bf16);
        add("gradients_in_f32", gradients_in_f32, dims, DType::Bf16);
        add("extreme_among_ordinary", extreme_among_ordinary, dims, DType::Bf16);
        add("one_key_cancels", one_key_cancels, dims, DType::Bf16);
    }
    add("narrow_window", narrow_window, DIMS[0], DType::Bf16);
    add("narrow_window", narrow_window, DIMS[0], DType::F16);
    add("cut_items_in_f32", cut_items_in_f32, DIMS[1], DType::F16);
    for dims in &DIMS[..4] {
        add("cut_query_items", cut_query_items, *dims, DType::Bf16);
    }
    suite.add_for(
        |backend| backend == Backend::Cpu,
        "extreme_among_ordinary",
        |backend| extreme_among_ordinary(backend, Heads::new(2, 1, 128)),
    );
}

/// Lengths at which one, two or three items of keys add to a tile's dQ, and at which an item's first
/// step has every width.
const MIXED: [usize; 4] = [150, 5, 30, 270];

fn plain(backend: Backend, heads: Heads) -> Result<()> {
    check(backend, &Problem::causal(&MIXED, heads)?).map(drop)
}

fn general(backend: Backend, heads: Heads) -> Result<()> {
    let options = |config: Config| config.softcap(3.0).alibi([0.01, 0.1]).dropout(0.2);
    check(backend, &Problem::causal(&MIXED, heads)?.with_options(options)).map(drop)
}

/// On sm_90 a narrow window has a forward kernel of its own, and some of its backward steps meet
/// only one half of an item's keys.
fn narrow_window(backend: Backend, heads: Heads) -> Result<()> {
    let problem = Problem::causal(&MIXED, Heads { query: 4, ..heads })?.with_sinks();
    check(backend, &problem.with_options(|config| config.window_left(99))).map(drop)
}

/// Few queries over many keys make sm_80 take the split backward pass, up to head dim 256.
fn few_queries(backend: Backend, heads: Heads) -> Result<()> {
    let problem = Problem::causal(&[70], Heads { query: 1, ..heads })?;
    check(backend, &problem.with_keys(&[0, 900], 0)?).map(drop)
}

fn cut_items(backend: Backend, heads: Heads) -> Result<()> {
    check(backend, &Problem::causal(&[450], Heads { query: 8, ..heads })?).map(drop)
}

/// Whole tiles of queries see nothing, and under the window whole items of keys are unseen.
fn blind_tiles(backend: Backend, heads: Heads) -> Result<()> {
    check(backend, &Problem::causal(&[400], heads)?.with_keys(&[0, 140], 0)?.with_sinks())?;
    let problem = Problem::causal(&[40], heads)?.with_options(|config| config.window_left(20));
    check(backend, &problem.with_keys(&[0, 400], 0)?).map(drop)
}

/// A rank of a ring computes one block of keys after another, and sm_80 chooses the fused or the split
/// backward pass for each. The last rank has nine queries of a long document, so a split pass
/// continues the sums of a fused one. The first rank has few keys of it, and both its passes are fused.
fn several_blocks(backend: Backend, heads: Heads) -> Result<()> {
    let problem =
        Problem::full(&[200, 80, 80, 40, 409, 130, 130, 131], Heads { query: 1, ..heads })?;
    let ring = Setup { ranks: 3, strategy: Some(Strategy::Ring), ..SOLO };
    ring.check(backend, &problem, &Expected::new(&problem)?).map(drop)
}

/// Ranks that share a KV head keep their parts of dK and dV in f32.
const SHARED_KV_HEAD: Setup = Setup { ranks: 2, strategy: Some(Strategy::Ulysses), ..SOLO };

fn gradients_in_f32(backend: Backend, heads: Heads) -> Result<()> {
    let problem = Problem::causal(&[150, 5, 30], heads)?;
    SHARED_KV_HEAD.check(backend, &problem, &Expected::new(&problem)?).map(drop)
}

fn cut_items_in_f32(backend: Backend, heads: Heads) -> Result<()> {
    let problem = Problem::causal(&[450], Heads { query: 16, ..heads })?;
    SHARED_KV_HEAD.check(backend, &problem, &Expected::new(&problem)?).map(drop)
}

/// Few queries meet many keys of other ranks, so sm_90 cuts its forward items into pieces.
fn cut_query_items(backend: Backend, heads: Heads) -> Result<()> {
    let problem = Problem::causal(&[120], heads)?.with_keys(&[0, 7200], 0)?.with_sinks();
    let ring = Setup { ranks: 3, strategy: Some(Strategy::Ring), ..SOLO };
    ring.check(backend, &problem, &Expected::new(&problem)?).map(drop)
}

/// Each query sees only itself, so its dS is 0. Huge operands magnify whatever is left of it.
fn one_key_cancels(backend: Backend, heads: Heads) -> Result<()> {
    let mut problem = Problem::causal(&[300], heads)?.with_options(|config| config.window_left(0));
    problem.operands.q.values.fill(133_120.0);
    problem.operands.k.values.fill(133_120.0);
    let results = SOLO.run(backend, &problem)?;
    close("d_q", &results.d_q, &vec![0.0; results.d_q.len()], 0.0)?;
    close("d_k", &results.d_k, &vec![0.0; results.d_k.len()], 0.0)
}

/// A token with huge scores gets its own value and gradient, and leaves the rest of its tile exact.
fn extreme_among_ordinary(backend: Backend, heads: Heads) -> Result<()> {
    let mut problem = Problem::causal(&[5, 1, 9], heads)?;
    let Operands { q, k, .. } = &mut problem.operands;
    for array in [q, k] {
        let width = array.width();
        array.values[5 * width..][..width].fill(133_120.0);
    }
    let (results, expected) = (SOLO.run(backend, &problem)?, Expected::new(&problem)?);
    close("out", &results.out, &expected.exact.out, expected.tolerances[0])?;
    close("d_q", &results.d_q, &expected.exact.d_q, expected.tolerances[2])?;
    close("d_k", &results.d_k, &expected.exact.d_k, expected.tolerances[3])?;
    close("d_v", &results.d_v, &expected.exact.d_v, expected.tolerances[4])
}
