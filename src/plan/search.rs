//! The search for the best strategy and stride, which all ranks make alike.

use super::assignment::Assignment;
use super::buffers::RowBytes;
use super::choice::Choice;
use super::heads::HeadCount;
use super::span::Pass;
use super::sub_batch::SubBatch;
use super::teams::Teams;
use crate::config::check_divisor;
use crate::{Batch, Config, DType, Error, RankCost, Result, Strategy};

/// Without a budget, buffers as large as a rank's own tensors must save one part in this many of
/// the time.
const MEMORY_IS_WORTH_ONE_IN: u128 = 25;

/// The best choice that the config allows, with its teams in each sub-batch.
pub(super) fn choose(
    batch: &Batch,
    config: &Config,
    sub_batches: &[SubBatch],
) -> Result<(Choice, Vec<Teams>)> {
    let mut best = None;
    for (members, strategies) in candidates(config, batch.ranks())? {
        let teams = Vec::from_iter(
            sub_batches
                .iter()
                .map(|sub_batch| Teams::new(sub_batch, members, config.cluster.ranks_per_node)),
        );
        let choices = strategies.into_iter().flat_map(|strategy| {
            strides(config, batch.ranks())
                .map(move |stride| Choice::new(config, strategy, members, stride))
        });
        let scored = choices.map(|choice| {
            let costs = (0..batch.ranks()).map(|rank| {
                Assignment::total_cost(Assignment::all(config, sub_batches, &teams, &choice, rank))
            });
            (score(batch, config, costs), choice)
        });
        if let Some((score, choice)) = scored.min_by_key(|(score, _)| *score)
            && best.as_ref().is_none_or(|(best, _, _)| score < *best)
        {
            best = Some((score, choice, teams));
        }
    }
    let ((excess, _), choice, teams) =
        best.expect("a checked config allows a strategy and a stride");
    if let Some(budget) = config.memory_budget.filter(|_| excess > 0) {
        let expected = format!(
            "at least {} bytes, the least that an allowed choice needs",
            budget as u64 + excess
        );
        return Err(Error::invalid("memory_budget", budget, expected));
    }
    Ok((choice, teams))
}

/// The bytes over the budget, then a measure of the slowest rank's time. Less is better.
fn score(batch: &Batch, config: &Config, costs: impl Iterator<Item = RankCost>) -> (u64, u128) {
    let (bytes, time) = costs.fold((0, 0), |(bytes, time), cost| {
        (cost.buffer_bytes.max(bytes), cost.modelled_time.as_nanos().max(time))
    });
    if let Some(budget) = config.memory_budget {
        return (bytes.saturating_sub(budget as u64), time);
    }
    let heads = HeadCount { query: config.heads, kv: config.kv_heads };
    let heads = heads.of_rows([batch.rows_per_rank(), batch.key_rows_per_rank()]);
    let tensors = batch.sequences_at_once()
        * RowBytes::new(config, DType::Bf16, false).inputs(Pass::Backward, heads);
    (0, time * (MEMORY_IS_WORTH_ONE_IN * tensors as u128 + u128::from(bytes)))
}

/// The strategies to weigh, by the size of their teams. The first wins a tie.
fn candidates(config: &Config, ranks: usize) -> Result<Vec<(usize, Vec<Strategy>)>> {
    let hybrid = |ranks_per_node| (ranks_per_node, vec![Strategy::Hybrid { ranks_per_node }]);
    let ulysses = (ranks, vec![Strategy::Ulysses]);
    Ok(match config.strategy {
        Some(Strategy::Ulysses) => vec![ulysses],
        Some(Strategy::Hybrid { ranks_per_node }) => {
            check_divisor("ranks_per_node", ranks_per_node, "the ranks", ranks)?;
            vec![hybrid(ranks_per_node)]
        }
        Some(strategy) => vec![(1, vec![strategy])],
        None if ranks == 1 => vec![(1, vec![Strategy::Ring])],
        None => {
            let node = config.cluster.ranks_per_node;
            let has_nodes = node > 1 && node < ranks && ranks.is_multiple_of(node);
            let plain = [(1, vec![Strategy::Ring, Strategy::AllGather]), ulysses];
            plain.into_iter().chain(has_nodes.then(|| hybrid(node))).collect()
        }
    })
}

/// The strides to weigh, largest first. A single rank has nothing to buffer.
fn strides(config: &Config, ranks: usize) -> impl Iterator<Item = usize> {
    let fixed = config.heads_k_stride.or((ranks == 1).then_some(config.kv_heads));
    let divisors =
        (1..=config.kv_heads).rev().filter(|&stride| config.kv_heads.is_multiple_of(stride));
    divisors.filter(move |&stride| fixed.is_none_or(|fixed| fixed == stride))
}
