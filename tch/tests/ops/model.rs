//! Training a small model of residual layers, with a plain `loss.backward()`.

use ringattn::Strategy;
use ringattn::train::{LossScale, Reduction, Targets};
use tch::nn::{OptimizerConfig, Sgd, VarStore};

use super::*;

const VOCABULARY: i64 = 11;
const WIDTH: i64 = 32;
/// One for each layer. Local and global layers alternate.
const WINDOWS: [i64; 4] = [3, TOKENS, 3, TOKENS];
const STEPS: usize = 4;

#[derive(Clone, Copy)]
enum Attend {
    Pytorch,
    Ringattn(Strategy),
}

struct Model {
    embedding: Tensor,
    /// The weights of qkv, of out, and of the MLP's two layers.
    layers: Vec<[Tensor; 4]>,
}

impl Model {
    fn new(store: &VarStore) -> Self {
        let mut seeds = 0..;
        let mut weight = |rows: i64, columns: i64| {
            let seed = seeds.next().unwrap();
            let values = random(seed, &[rows, columns]) * 2.0 / (columns as f64).sqrt();
            store.root().var_copy(&seed.to_string(), &values)
        };
        let shapes = [(64, WIDTH), (WIDTH, 32), (48, WIDTH), (WIDTH, 48)];
        let layers = WINDOWS.map(|_| shapes.map(|(rows, columns)| weight(rows, columns))).into();
        Self { embedding: weight(VOCABULARY, WIDTH), layers }
    }

    fn logits(
        &self,
        tokens: &Tensor,
        attend: impl Fn(usize, [&Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let linear = |x: &Tensor, weight: &Tensor| x.matmul(&weight.tr());
        let norm = |x: &Tensor| x.rms_norm([WIDTH], None::<Tensor>, 1e-5);
        let mut x = self.embedding.index_select(0, tokens);
        for (layer, [qkv, out, up, down]) in self.layers.iter().enumerate() {
            let qkv = linear(&norm(&x), qkv).reshape([-1, 8, 8]).split_with_sizes([4, 2, 2], 1);
            x = &x + linear(&attend(layer, [&qkv[0], &qkv[1], &qkv[2]])?.flatten(1, 2), out);
            x = &x + linear(&linear(&norm(&x), up).silu(), down);
        }
        Ok(linear(&norm(&x), &self.embedding))
    }
}

/// Each step's loss, and the gradient of each weight.
type Steps = Vec<(f64, Vec<Tensor>)>;

fn train(communicator: Threads, attend: Attend) -> Result<Steps> {
    let (rank, mut config) = (communicator.rank(), Config::new(4, 2, 8).causal());
    if let Attend::Ringattn(strategy) = attend {
        config = config.strategy(strategy);
    }
    let (attention, sharding, _) = planned(communicator, &config)?;
    let plan = |window| attention.plan(&sharding, &config.clone().window_left(window as usize));
    let plans = WINDOWS.map(plan).into_iter().collect::<Result<Vec<_>, _>>()?;
    let text = Vec::from_iter((0..TOKENS).map(|token| token * token % VOCABULARY));
    let tokens = Tensor::from_slice(&sharding.shard(rank, &text, 0)?);
    let targets = Targets::next_token(&documents(), &text)?.shard(&sharding, rank)?;
    let labels = Tensor::from_slice(&targets.dense(-100)?);
    let scale = LossScale::per_token(attention.group(), targets.len(), Reduction::Sum)?;

    let store = VarStore::new(Device::Cpu);
    let (model, mut optimizer) = (Model::new(&store), Sgd::default().build(&store, 0.05)?);
    let mut step = |_| {
        let tape = Tape::new(&attention);
        let logits = model.logits(&tokens, |layer, [q, k, v]| match attend {
            Attend::Pytorch => Ok(pytorch_attention([q, k, v], &causal_mask(WINDOWS[layer]))),
            Attend::Ringattn(_) => Ok(tape.attend(&plans[layer], Inputs::new(q, k, v))?.out),
        })?;
        let loss =
            logits.cross_entropy_loss::<Tensor>(&labels, None, tch::Reduction::Sum, -100, 0.0);
        optimizer.zero_grad();
        (&loss * scale.weight()).backward();

        let weights = store.trainable_variables();
        let norm = ringattn_tch::sum_gradients(attention.group(), &weights)?;
        let gradients = Vec::from_iter(weights.iter().map(|weight| weight.grad().copy()));
        assert_close(&Tensor::from(norm), &joined(weights.iter().map(Tensor::grad)).norm(), 1e-5);
        optimizer.step();
        Ok((scale.mean(loss.double_value(&[]))?, gradients))
    };
    (0..STEPS).map(&mut step).collect()
}

fn on_ranks(ranks: usize, attend: Attend) -> Result<Vec<Steps>> {
    Threads::run(ranks, |communicator| train(communicator, attend))
}

#[track_caller]
fn assert_same(found: &Steps, expected: &Steps) {
    assert!(expected[STEPS - 1].0 < expected[0].0 - 0.1, "the loss does not fall");
    for ((loss, gradients), (expected_loss, expected)) in found.iter().zip(expected) {
        approx::assert_abs_diff_eq!(loss, expected_loss, epsilon = 1e-5);
        gradients
            .iter()
            .zip(expected)
            .for_each(|(found, expected)| assert_close(found, expected, 1e-4));
    }
}

#[test]
fn gradients_equal_those_of_pytorchs_attention() -> Result<()> {
    let expected = on_ranks(1, Attend::Pytorch)?;
    assert_same(&on_ranks(1, Attend::Ringattn(Strategy::Ring))?[0], &expected[0]);
    Ok(())
}

#[test]
fn three_ranks_equal_one() -> Result<()> {
    let expected = on_ranks(1, Attend::Ringattn(Strategy::Ring))?;
    for strategy in [Strategy::Ring, Strategy::AllGather, Strategy::Ulysses] {
        for found in on_ranks(3, Attend::Ringattn(strategy))? {
            assert_same(&found, &expected[0]);
        }
    }
    Ok(())
}
