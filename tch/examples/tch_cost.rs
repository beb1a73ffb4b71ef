//! The time of both passes on the CPU in f32: by a direct call, through the tch op, and through
//! PyTorch's own attention. The arguments are the lengths of one causal document.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringattn::{Attention, Config, Documents, Solo, View};
use ringattn_tch::{Inputs, Tape};
use tch::Tensor;
use tch::kind::FLOAT_CPU;

const HEADS: [usize; 3] = [8, 2, 2];
const DIM: usize = 64;
const RUNS: usize = 20;

/// Prints the best time.
fn measure(name: &str, tokens: usize, passes: impl Fn() -> Result<()>) -> Result<()> {
    let best = (0..RUNS).try_fold(Duration::MAX, |best, _| {
        let start = Instant::now();
        passes().map(|()| best.min(start.elapsed()))
    })?;
    println!("{tokens:>6} tokens  {name:<8} {:>10.3} ms", best.as_secs_f64() * 1e3);
    Ok(())
}

fn main() -> Result<()> {
    for argument in std::env::args().skip(1) {
        let tokens: usize = argument.parse().with_context(|| format!("{argument} is no length"))?;
        let attention = Attention::new(ringattn::Device::cpu(), Solo)?;
        let config = Config::new(HEADS[0], HEADS[1], DIM).causal();
        let plan = attention.plan(&Documents::from_lengths(&[tokens])?, &config)?;
        let random = |heads| Tensor::randn([tokens, heads, DIM].map(|n| n as i64), FLOAT_CPU);
        let [q, k, v] = HEADS.map(|heads| random(heads).set_requires_grad(true));

        let values = |x: &Tensor| Vec::<f32>::try_from(x.detach().flatten(0, 2));
        let values = [values(&q)?, values(&k)?, values(&v)?];
        let view = |input: usize| View::from_slice(&values[input], [tokens, HEADS[input], DIM]);
        let views = [view(0)?, view(1)?, view(2)?];
        measure("direct", tokens, || {
            let inputs = ringattn::Inputs::new(&views[0], &views[1], &views[2]);
            let saved = attention.forward(&plan, &inputs)?;
            Ok(attention.backward(&plan, &inputs, &saved, &views[0]).map(drop)?)
        })?;

        let backward =
            |out: Tensor| Tensor::f_run_backward(&[out.sum(None)], &[&q, &k, &v], false, false);
        measure("op", tokens, || {
            let out = Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v))?.out;
            Ok(backward(out).map(drop)?)
        })?;
        measure("PyTorch", tokens, || {
            let [q, k, v] = [&q, &k, &v].map(|x| x.transpose(0, 1).unsqueeze(0));
            let out = Tensor::f_scaled_dot_product_attention(
                &q,
                &k,
                &v,
                None::<Tensor>,
                0.0,
                true,
                None,
                true,
            )?;
            Ok(backward(out).map(drop)?)
        })?;
    }
    Ok(())
}
