//! Across ranks, parameters get the gradients of one rank.

use ringattn::candle::{Inputs, Tape, sum_gradients};
use ringattn::train::Targets;
use ringattn::{Config, Documents, MaskRange, Plan, RangeKind, Saved, Sharding, Threads};

use super::*;

const TOKENS: usize = 14;

/// One rank's share of a sequence, and the parameters of a small model.
struct Rank {
    attention: Attention,
    sharding: Sharding,
    plan: Plan,
    /// `[rows, 2, 8]`.
    x: Tensor,
    /// Two elementwise weights, and sinks.
    parameters: [Var; 3],
}

impl Rank {
    fn new(communicator: Threads, config: &Config) -> Result<Self> {
        let documents = Documents::from_lengths(&[11, TOKENS - 11])?;
        let sharding = Sharding::contiguous(&documents, communicator.size())?;
        let whole = random(1, TOKENS * 16).to_vec1::<f32>()?;
        let x = sharding.shard(communicator.rank(), &whole, 0.0)?;
        let x = Tensor::from_vec(x, (sharding.rows_per_rank(), 2, 8), &Device::Cpu)?;
        let attention = attention(communicator)?;
        let plan = attention.plan(&sharding, config)?;
        let parameters = [random(2, (2, 8)), random(3, (2, 8)), random(4, 2)];
        let parameters = parameters.map(|values| Var::from_tensor(&values).unwrap());
        Ok(Self { attention, sharding, plan, x, parameters })
    }

    fn index(&self) -> usize {
        self.attention.group().rank()
    }

    /// A layer with weight `which`, which attends, or replays `saved`.
    fn layer(
        &self,
        tape: &Tape,
        which: usize,
        x: &Tensor,
        saved: Option<&Saved<Tensor>>,
    ) -> Result<Saved<Tensor>> {
        let x = x.broadcast_mul(&self.parameters[which])?;
        let inputs = Inputs::new(&x, &x, &x).sinks(&self.parameters[2]).seed(which as u64);
        saved.map_or_else(
            || tape.attend(&self.plan, inputs),
            |saved| tape.replay(&self.plan, inputs, saved),
        )
    }

    fn two_layers(&self, tape: &Tape) -> Result<Tensor> {
        Ok(self.layer(tape, 1, &self.layer(tape, 0, &self.x, None)?.out, None)?.out)
    }

    /// The loss of this rank's rows among the tokens from `first` on, if it has any.
    fn loss_from(&self, first: usize, out: &Tensor) -> Result<Option<Tensor>> {
        let weights =
            Vec::from_iter((0..TOKENS).map(|token| token.saturating_sub(first - 1) as f32));
        let weights = self.sharding.shard(self.index(), &weights, 0.0)?;
        let has_labels = weights.iter().any(|&weight| weight > 0.0);
        let loss = (out.sqr()?.sum((1, 2))? * Tensor::new(weights, &Device::Cpu)?)?.sum_all()?;
        Ok(has_labels.then_some(loss))
    }

    /// The summed gradients of all parameters, in one vector.
    fn summed(&self, mut gradients: GradStore) -> Result<Tensor> {
        let norm = sum_gradients(self.attention.group(), &self.parameters, &mut gradients)?;
        let each =
            self.parameters.iter().map(|parameter| gradients.get(parameter).unwrap().flatten_all());
        let all = Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)?;
        assert!(norm > 1e-3);
        assert_abs_diff_eq!(values(&all.norm()?)[0], norm, epsilon = 1e-6 * norm);
        Ok(all)
    }
}

fn on_ranks<T: Send>(
    ranks: usize,
    config: &Config,
    body: impl Fn(&Rank) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    Threads::run(ranks, |communicator| body(&Rank::new(communicator, config)?))
}

fn causal() -> Config {
    Config::new(2, 2, 8).causal()
}

/// Every rank of three and of four must get the gradients that one rank gets.
#[track_caller]
fn assert_as_one_rank(loss: impl Fn(&Rank, &Tape) -> Result<Tensor> + Sync) -> Result<()> {
    let gradients = |rank: &Rank| {
        let tape = Tape::new(&rank.attention);
        let loss = loss(rank, &tape)?;
        rank.summed(tape.backward(&loss)?)
    };
    let expected = on_ranks(1, &causal(), gradients)?.remove(0);
    let bound = 1e-5 * values(&expected.norm()?)[0];
    for ranks in [3, 4] {
        for found in on_ranks(ranks, &causal(), gradients)? {
            assert_close(&found, &expected, bound);
        }
    }
    Ok(())
}

#[test]
fn a_rank_without_labels_enters_backward() -> Result<()> {
    // candle prunes a product with 0, and a constant has no graph at all.
    let no_loss: [fn(&Tensor) -> Result<Tensor>; 2] =
        [|out| out.sum_all()? * 0.0, |_| Tensor::new(0_f32, &Device::Cpu)];
    for no_loss in no_loss {
        assert_as_one_rank(|rank, tape| {
            let out = rank.two_layers(tape)?;
            rank.loss_from(9, &out)?.map_or_else(|| no_loss(&out), Ok)
        })?;
    }
    Ok(())
}

#[test]
fn backward_passes_keep_their_order_when_graphs_differ() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let loss = |which| {
            rank.loss_from(1, &rank.layer(tape, which, &rank.x, None)?.out).map(Option::unwrap)
        };
        let (first, second) = (loss(0)?, loss(1)?);
        if rank.index() % 2 == 0 { first + second } else { second + first }
    })
}

#[test]
fn a_loss_on_gathered_rows_counts_once() -> Result<()> {
    assert_as_one_rank(|rank, tape| loss_of(&tape.gather(&rank.sharding, &rank.two_layers(tape)?)?))
}

#[test]
fn partial_losses_on_gathered_rows_add_up() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let whole = tape.gather_for_partial_losses(&rank.sharding, &rank.two_layers(tape)?)?;
        let ranks = rank.sharding.ranks();
        loss_of(&whole)? * ((rank.index() + 1) as f64 / (ranks * (ranks + 1) / 2) as f64)
    })
}

/// With two heads, some of three or four ranks get none.
#[test]
fn a_layer_between_two_all_to_alls_sees_all_tokens() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let whole = tape.tokens_to_heads(&rank.sharding, &rank.two_layers(tape)?)?;
        assert_eq!(whole.dims(), [TOKENS, rank.attention.group().head_share(2).len(), 8]);
        let mixed = match whole.elem_count() {
            0 => whole.detach(),
            _ => whole.broadcast_mul(&whole.sum_keepdim(0)?)?,
        };
        let out = tape.heads_to_tokens(&rank.sharding, &mixed, 2)?;
        rank.loss_from(9, &out)?.map_or_else(|| Tensor::new(0_f32, &Device::Cpu), Ok)
    })
}

#[test]
fn cross_attention_under_a_mask_of_ranges() -> Result<()> {
    const KEYS: usize = 23;
    assert_as_one_rank(|rank, tape| {
        let ranges = [(0..7, 3..20, RangeKind::Causal), (11..TOKENS, 20..KEYS, RangeKind::Full)];
        let documents = rank.sharding.documents().clone().with_keys(&[0, 20, KEYS], KEYS)?;
        let documents =
            documents.with_ranges(ranges.map(|(q, k, kind)| MaskRange::new(q, k, kind)))?;
        let sharding = Sharding::contiguous(&documents, rank.sharding.ranks())?;
        let memory =
            sharding.keys().shard(rank.index(), &random(5, KEYS * 16).to_vec1::<f32>()?, 0.0)?;
        let memory = Tensor::new(memory, &Device::Cpu)?.reshape(((), 2, 8))?;
        let (q, kv) = (rank.two_layers(tape)?, memory.broadcast_mul(&rank.parameters[1])?);
        let plan = rank.attention.plan(&sharding, &Config::new(2, 2, 8))?;
        let out = tape.attend(&plan, Inputs::new(&q, &kv, &kv))?.out;
        rank.loss_from(1, &out).map(Option::unwrap)
    })
}

#[test]
fn a_rank_that_gathers_constants_still_passes_on_its_gradient() -> Result<()> {
    let gradients = on_ranks(2, &causal(), |rank| {
        let (tape, variable) = (Tape::new(&rank.attention), variable(1, TOKENS / 2));
        let local = if rank.index() == 0 { variable.clone() } else { variable.detach() };
        let loss = tape.gather_for_partial_losses(&rank.sharding, &local)?.sum_all()?;
        Ok(tape.backward(&loss)?.get(&variable).map(values))
    })?;
    assert_eq!(gradients, [Some(vec![2.0; TOKENS / 2]), None]);
    Ok(())
}

#[test]
fn a_dpo_loss_on_sums_by_document_counts_once() -> Result<()> {
    let labels = Vec::from_iter((0..TOKENS as i64).map(|token| token - 8));
    assert_as_one_rank(|rank, tape| {
        let targets = Targets::next_token(rank.sharding.documents(), &labels)?
            .shard(&rank.sharding, rank.index())?;
        let rows = Tensor::new(targets.rows(), &Device::Cpu)?;
        let sums = tape.document_sums(
            &targets,
            &rank.two_layers(tape)?.sum((1, 2))?.index_select(&rows, 0)?,
        )?;
        ((sums.get(1)? - sums.get(0)?)?.exp()? + 1.0)?.log()
    })
}

#[test]
fn recompute_gives_the_same_gradients() -> Result<()> {
    for ranks in [1, 3] {
        on_ranks(ranks, &causal().dropout(0.25), |rank| {
            let tape = Tape::new(&rank.attention);
            let loss = rank.loss_from(1, &rank.two_layers(&tape)?)?.unwrap();
            let expected = rank.summed(tape.backward(&loss)?)?;

            for keeps_saved in [false, true] {
                // The first layer's graph is dropped, and made again once its gradient is known.
                let saved =
                    rank.layer(&Tape::new(&rank.attention), 0, &rank.x, None)?.map(Tensor::detach);
                let (tape, boundary) = (Tape::new(&rank.attention), Var::from_tensor(&saved.out)?);
                let loss = rank.loss_from(1, &rank.layer(&tape, 1, &boundary, None)?.out)?.unwrap();
                let mut gradients = tape.backward(&loss)?;

                let (tape, d_out) =
                    (Tape::new(&rank.attention), gradients.remove(&boundary).unwrap());
                let again = rank.layer(&tape, 0, &rank.x, keeps_saved.then_some(&saved))?.out;
                gradients.extend(tape.backward(&(again * d_out.detach())?.sum_all()?)?)?;
                assert_close(&rank.summed(gradients)?, &expected, 0.0);
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn checkpoints_keep_ranks_without_labels_in_step() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let checkpoint = |x: &Tensor| {
            let (plan, sharding) = (rank.plan.clone(), rank.sharding.clone());
            let [weight, _, sinks] = rank.parameters.clone();
            tape.checkpoint([x], move |tape, [x]| {
                let x = x.broadcast_mul(&weight)?;
                let out = tape.attend(&plan, Inputs::new(&x, &x, &x).sinks(&sinks))?.out;
                let mean = tape.gather_for_partial_losses(&sharding, &out)?.mean(0)?;
                Ok([out.broadcast_add(&mean)?])
            })
        };
        let [x] = checkpoint(&rank.x)?;
        let [x] = checkpoint(&rank.layer(tape, 1, &x, None)?.out)?;
        rank.loss_from(9, &x)?.map_or_else(|| Tensor::new(0_f32, &Device::Cpu), Ok)
    })
}

#[test]
fn a_checkpoint_may_not_own_the_result_of_an_earlier_call() {
    let outcome = on_ranks(2, &causal(), |rank| {
        let tape = Tape::new(&rank.attention);
        let encoded = rank.two_layers(&tape)?;
        tape.checkpoint([&rank.x], move |_, [x]| Ok([(x + &encoded)?]))
    });
    assert_refused(outcome, "must be one of its inputs");
}

#[test]
fn a_parameter_that_no_rank_used_gets_no_gradient() -> Result<()> {
    on_ranks(2, &causal(), |rank| {
        let mut gradients = rank.parameters[rank.index()].sum_all()?.backward()?;
        let norm = sum_gradients(rank.attention.group(), &rank.parameters, &mut gradients)?;
        assert_eq!(norm, 32_f64.sqrt());
        let held = rank.parameters.each_ref().map(|parameter| gradients.get(parameter).is_some());
        assert_eq!(held, [true, true, false]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_rank_with_a_bad_tensor_stops_the_others() -> Result<()> {
    // Rank 1 may hear of it while it is still planning.
    let attend = |communicator| {
        let rank = Rank::new(communicator, &causal())?;
        let x = rank.x.to_dtype([DType::F64, DType::F32][rank.index()])?;
        Tape::new(&rank.attention).attend(&rank.plan, Inputs::new(&x, &x, &x))
    };
    let outcomes = Threads::run(2, |communicator| Result::Ok(attend(communicator)))?;
    outcomes.into_iter().for_each(|outcome| assert_refused(outcome, "q has type F64"));
    Ok(())
}
