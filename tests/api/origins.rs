//! The backward pass refuses what another kind of forward pass saved.

use ringattn::*;
use ringattn_support::problem::Operands;
use ringattn_support::ranks::widened;

use crate::fixture::refused;

const WORDS: &[&str] = &["the saved result", "another plan"];

struct Bench {
    attention: Attention,
    operands: Operands<Tensor>,
}

impl Bench {
    fn new() -> Result<Self> {
        let attention = Attention::new(Device::cpu(), Solo)?;
        Ok(Self { attention, operands: Operands::random(&Device::cpu(), 8, [2, 2, 16]) })
    }

    fn plan(&self, lengths: &[usize], config: Config) -> Result<Plan> {
        self.attention.plan(&Documents::from_lengths(lengths)?, &config)
    }

    fn d_q(&self, plan: &Plan, saved: &Saved<impl AsView>) -> Result<Vec<f64>> {
        let (inputs, upstream) = (self.operands.inputs(), self.operands.upstream().unwrap());
        widened(&self.attention.backward(plan, &inputs, saved, upstream)?.q)
    }
}

fn causal() -> Config {
    Config::new(2, 2, 16).causal()
}

#[test]
fn another_plan_is_refused_and_an_equal_one_is_not() -> Result<()> {
    let bench = Bench::new()?;
    let plan = bench.plan(&[8], causal())?;
    let saved = bench.attention.forward(&plan, &bench.operands.inputs())?;
    let copy = saved.try_map(|tensor| {
        Tensor::from_f32(&Device::cpu(), &tensor.to_f32()?, tensor.dtype(), tensor.shape())
    })?;
    for other in [bench.plan(&[8], causal().sliding_window(3))?, bench.plan(&[3, 5], causal())?] {
        refused(bench.d_q(&other, &saved), WORDS);
        refused(bench.d_q(&other, &copy), WORDS);
        refused(bench.d_q(&other, &Saved::without_remainder(&saved.out, &saved.lse)), WORDS);
    }
    assert_eq!(bench.d_q(&bench.plan(&[8], causal())?, &saved)?, bench.d_q(&plan, &saved)?);
    Ok(())
}

#[test]
fn tensors_that_are_written_again_belong_to_the_later_plan() -> Result<()> {
    let bench = Bench::new()?;
    let (first, second) = (bench.plan(&[8], causal())?, bench.plan(&[3, 5], causal())?);
    let (attention, inputs) = (&bench.attention, bench.operands.inputs());
    let mut saved = attention.forward(&first, &inputs)?;
    let by_field = Saved::without_remainder(saved.out.view_mut(), saved.lse.view_mut());
    attention.forward_into(&second, &inputs, by_field)?;
    refused(bench.d_q(&first, &saved), WORDS);
    bench.d_q(&second, &saved)?;

    attention.forward_into(&first, &inputs, saved.view_mut())?;
    refused(bench.d_q(&second, &saved), WORDS);
    assert_eq!(bench.d_q(&first, &saved)?, bench.operands.run(attention, &first)?.d_q);
    Ok(())
}

#[test]
fn another_seed_and_forgotten_sinks_are_refused() -> Result<()> {
    let bench = Bench::new()?;
    let (Bench { attention, operands }, plan) = (&bench, bench.plan(&[8], causal().dropout(0.5))?);
    let sinks = Tensor::zeros(&Device::cpu(), DType::F32, [2])?;
    let inputs = operands.inputs().sinks(&sinks).seed(1);
    let saved = attention.forward(&plan, &inputs)?;
    for other in [inputs.clone().seed(2), operands.inputs().seed(1)] {
        refused(attention.backward(&plan, &other, &saved, operands.upstream().unwrap()), WORDS);
    }
    attention.backward(&plan, &inputs, &saved, operands.upstream().unwrap())?;

    let plan = bench.plan(&[8], causal())?;
    let without_dropout = attention.forward(&plan, &operands.inputs().seed(1))?;
    bench.d_q(&plan, &without_dropout).map(drop)
}
