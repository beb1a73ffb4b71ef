//! Across ranks, parameters get the gradients of one rank.

use ringattn::train::Targets;

use super::*;

/// One rank's share of a sequence, and the parameters of a small model.
pub struct Rank {
    pub attention: Attention,
    pub plan: Plan,
    sharding: Sharding,
    /// `[rows, 2, 8]`.
    pub x: Tensor,
    /// Two elementwise weights, and sinks.
    parameters: [Tensor; 3],
}

impl Rank {
    pub fn new(communicator: impl Communicator) -> Result<Self> {
        let (attention, sharding, plan) = planned(communicator, &Config::new(2, 2, 8).causal())?;
        let whole = Vec::<f32>::try_from(random(1, &[TOKENS * 16]))?;
        let x = Tensor::from_slice(&sharding.shard(attention.group().rank(), &whole, 0.0)?);
        let parameters = [variable(2, &[2, 8]), variable(3, &[2, 8]), variable(4, &[2])];
        Ok(Self { attention, plan, sharding, x: x.reshape([-1, 2, 8]), parameters })
    }

    pub fn index(&self) -> usize {
        self.attention.group().rank()
    }

    fn layer(&self, tape: &Tape, which: usize, x: &Tensor) -> Result<Tensor> {
        let x = x * &self.parameters[which];
        Ok(tape.attend(&self.plan, Inputs::new(&x, &x, &x).sinks(&self.parameters[2]))?.out)
    }

    pub fn two_layers(&self, tape: &Tape) -> Result<Tensor> {
        self.layer(tape, 1, &self.layer(tape, 0, &self.x)?)
    }
}

/// Every rank of three must get the gradients that one rank gets.
#[track_caller]
fn assert_as_one_rank(loss: impl Fn(&Rank, &Tape) -> Result<Tensor> + Sync) -> Result<()> {
    let gradients = |communicator| {
        let rank = Rank::new(communicator)?;
        let tape = Tape::new(&rank.attention);
        let loss = loss(&rank, &tape)?;
        tape.backward(&loss)?;
        ringattn_tch::sum_gradients(rank.attention.group(), &rank.parameters)?;
        anyhow::Ok(joined(rank.parameters.iter().map(Tensor::grad)))
    };
    let expected = Threads::run(1, gradients)?;
    Threads::run(3, gradients)?.iter().for_each(|found| assert_close(found, &expected[0], 1e-5));
    Ok(())
}

#[test]
fn a_rank_whose_loss_is_a_constant_enters_backward() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let out = rank.two_layers(tape)?;
        let tokens = rank.sharding.shard(rank.index(), &Vec::from_iter(0..TOKENS), -1)?;
        let last_of_first_document = tokens.iter().position(|&token| token == OFFSETS[1] - 1);
        Ok(last_of_first_document.map_or(0_f32.into(), |row| loss_of(&out.get(row as i64))))
    })
}

#[test]
fn backward_passes_keep_their_order_when_graphs_differ() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let loss = |which| anyhow::Ok(rank.layer(tape, which, &rank.x)?.square().sum(None));
        let (first, second) = (loss(0)?, loss(1)?);
        Ok(if rank.index() == 1 { second + first.neg().neg() } else { first + second })
    })
}

#[test]
fn a_loss_on_gathered_rows_counts_once() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        Ok(loss_of(&tape.gather(&rank.sharding, &rank.two_layers(tape)?)?))
    })
}

#[test]
fn partial_losses_on_gathered_rows_add_up() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let whole = tape.gather_for_partial_losses(&rank.sharding, &rank.two_layers(tape)?)?;
        Ok(match (rank.sharding.ranks(), rank.index()) {
            (1, _) => loss_of(&whole),
            (_, 0) => 0_f32.into(),
            (_, index) => loss_of(&whole) * (index as f64 / 3.0),
        })
    })
}

/// With two heads, one of three ranks gets none.
#[test]
fn a_layer_between_two_all_to_alls_sees_all_tokens() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let whole = tape.tokens_to_heads(&rank.sharding, &rank.two_layers(tape)?)?;
        let mixed = if whole.numel() == 0 { whole.detach() } else { whole.cumsum(0, None) };
        Ok(tape.heads_to_tokens(&rank.sharding, &mixed, 2)?.square().sum(None))
    })
}

#[test]
fn a_rank_that_gathers_constants_still_passes_on_its_gradient() -> Result<()> {
    let gradients = Threads::run(2, |communicator| {
        let rank = Rank::new(communicator)?;
        let tape = Tape::new(&rank.attention);
        let local = rank.x.detach().set_requires_grad(rank.index() == 0);
        let loss = tape.gather_for_partial_losses(&rank.sharding, &local)?.sum(None);
        tape.backward(&loss)?;
        anyhow::Ok(local.grad())
    })?;
    assert_eq!(gradients[0].double_value(&[0, 0, 0]), 2.0);
    assert!(!gradients[1].defined());
    Ok(())
}

#[test]
fn a_dpo_loss_on_sums_by_document_counts_once() -> Result<()> {
    assert_as_one_rank(|rank, tape| {
        let targets = Targets::next_token(&documents(), &[0; TOKENS as usize])?;
        let targets = targets.shard(&rank.sharding, rank.index())?;
        let rows = Vec::from_iter(targets.rows().iter().copied().map(i64::from));
        let by_row = rank.two_layers(tape)?.sum_dim_intlist(&[1, 2][..], false, None);
        let sums =
            tape.document_sums(&targets, &by_row.index_select(0, &Tensor::from_slice(&rows)))?;
        Ok(-(sums.get(0) - sums.get(2)).log_sigmoid())
    })
}

#[test]
fn only_a_parameter_that_no_rank_used_gets_no_gradient() -> Result<()> {
    Threads::run(2, |communicator| {
        let rank = Rank::new(communicator)?;
        rank.parameters[rank.index()].sum(None).backward();
        let norm = ringattn_tch::sum_gradients(rank.attention.group(), &rank.parameters)?;
        assert_eq!(norm, 32_f64.sqrt());
        assert_eq!(
            rank.parameters.map(|parameter| parameter.grad().defined()),
            [true, true, false]
        );
        Ok(())
    })
    .map(drop)
}
