//! The planner against a mask that is evaluated pair by pair.

mod case;
mod ring;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use case::{Case, Pairs, case};
use proptest::prelude::{ProptestConfig, Strategy as Generator};
use proptest::test_runner::RngSeed;
use proptest::{prop_assert, prop_assert_eq, proptest};

use super::heads::Heads;
use super::holding::{Holding, Placed, SIDES, Side};
use super::span::{Span, Visibility};
use super::sub_batch::SubBatch;
use crate::rows::Rows;
use crate::{Batch, Config, Documents, Schedule, Sharding, Strategy};

fn self_attention() -> impl Generator<Value = Case> {
    case().prop_filter("", |case| !case.build().0.has_separate_keys())
}

fn shard(documents: &Documents, config: &Config, ranks: usize, kind: u64) -> Sharding {
    let scattered = |token: usize| {
        crate::group::fingerprint((kind, token / (1 + kind as usize % 3))) as usize % ranks
    };
    match kind % 5 {
        0 => Sharding::contiguous(documents, ranks),
        1 => Sharding::zigzag(documents, ranks),
        2 => Sharding::balanced(documents, &[config], ranks),
        3 => Sharding::from_owners(
            documents,
            &Vec::from_iter((0..documents.tokens()).map(|token| token % ranks)),
            ranks,
        ),
        _ => Sharding::from_owners(
            documents,
            &Vec::from_iter((0..documents.tokens()).map(scattered)),
            ranks,
        ),
    }
    .unwrap()
}

/// The spans' pairs as rows and columns. Panics if they break the promises of `Visibility`.
fn expand(spans: &[Span], [row_runs, column_runs]: [&[Range<u32>]; 2]) -> Pairs {
    assert!(spans.is_sorted_by_key(|span| span.rows.start));
    let is_in_one = |runs: &[Range<u32>], inner: Range<u32>| {
        runs.iter().any(|run| run.start <= inner.start && inner.end <= run.end)
    };
    let mut pairs = Pairs::new();
    for span in spans {
        let before = pairs.len();
        assert!(is_in_one(row_runs, span.rows.clone()));
        assert!(is_in_one(column_runs, span.start.column..span.interval(span.rows.end - 1).end));
        for row in span.rows.clone() {
            assert!(!span.interval(row).is_empty());
            for column in span.interval(row) {
                assert!(pairs.insert((row as usize, column as usize)), "a pair is covered twice");
            }
        }
        assert_eq!(span.pairs(), (pairs.len() - before) as u64);
    }
    pairs
}

/// The longest runs of consecutive rows with one label.
fn runs_of(labelled: impl Iterator<Item = (usize, usize)>) -> Vec<Range<u32>> {
    let labelled = Vec::from_iter(labelled);
    let runs = labelled.chunk_by(|a, b| (a.0 + 1, a.1) == *b);
    runs.map(|run| run[0].0 as u32..run[run.len() - 1].0 as u32 + 1).collect()
}

/// The tensors have `gap` rows of padding after every second document.
fn assert_spans_match(
    case: &Case,
    sub_batch: &SubBatch,
    tokens: [&Rows; 2],
    visible: &Pairs,
    gap: usize,
) {
    // By side, each token with its row and its document.
    let located = [0, 1].map(|side| {
        let lengths = case.documents.iter().map(|entry| entry.rows[side].len());
        let documents =
            Vec::from_iter(lengths.enumerate().flat_map(|(at, length)| vec![at; length]));
        let locate = |(local, token): (usize, usize)| {
            (token, (local + documents[token] / 2 * gap, documents[token]))
        };
        BTreeMap::from_iter(tokens[side].iter().enumerate().map(locate))
    });
    let rows = located
        .each_ref()
        .map(|side| Rows::from_iter(side.values().map(|&(row, _)| row as u32..row as u32 + 1)));
    let [queries, keys] = [0, 1].map(|side| Placed { tokens: tokens[side], rows: &rows[side] });
    let queries = sub_batch.queries(queries);
    let block = sub_batch.block(&queries, keys);

    let root = |document| case.lineage(document).pop();
    assert_eq!(
        queries.samples,
        runs_of(located[0].values().map(|&(row, at)| (row, root(at).unwrap())))
    );
    assert_eq!(block.documents, runs_of(located[1].values().copied()));
    let held =
        |(query, key): &(usize, usize)| Some((located[0].get(query)?.0, located[1].get(key)?.0));
    let expected = Pairs::from_iter(visible.iter().filter_map(held));
    assert_eq!(expand(&block.visibility.by_query, [&queries.samples, &block.documents]), expected);
    let by_key = expand(&block.visibility.by_key, [&block.documents, &queries.samples]);
    assert_eq!(Pairs::from_iter(by_key.into_iter().map(|(key, query)| (query, key))), expected);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn spans_on_one_rank_are_the_mask(case in case(), gap in 0..3usize) {
        let (documents, config) = case.build();
        let sub_batch = &SubBatch::split(&Batch::from(&documents), &config)[0];
        let (tokens, visible) = (SIDES.map(|side| &sub_batch.holdings(side)[0].tokens), case.visible());
        assert_spans_match(&case, sub_batch, tokens, &visible, gap);
        prop_assert_eq!(sub_batch.pairs(tokens[0]), visible.len() as u64);
    }

    /// Otherwise the steps in which a query meets its keys would depend on how its bands were joined.
    #[test]
    fn the_intervals_of_a_query_in_one_document_never_touch(case in case()) {
        let ((documents, config), mut bands) = (case.build(), Vec::new());
        config.mask.bands(&documents, [0, 0], &mut bands);
        let of_rows = bands.iter().flat_map(|band| band.rows.clone().map(|row| (row, band.reach(row..row + 1))));
        let starts = BTreeSet::from_iter(of_rows.clone().map(|(row, keys)| (row, keys.start)));
        for (row, keys) in of_rows {
            let ends_document = case.documents.iter().any(|one| one.rows[1].end == keys.end as usize);
            prop_assert!(ends_document || !starts.contains(&(row, keys.end)));
        }
    }

    #[test]
    fn selected_documents_keep_their_masks(case in self_attention(), picks: u8) {
        let (documents, config) = case.build();
        let picked = (0..documents.count()).filter(|at| picks >> at & 1 == 1);
        let chosen = Vec::from_iter(BTreeSet::from_iter(picked.flat_map(|at| case.lineage(at))));
        let rows = chosen.iter().flat_map(|&at| case.documents[at].rows[0].clone());
        let moved = BTreeMap::from_iter(rows.zip(0..));
        let kept = |(query, key)| Some((*moved.get(&query)?, moved[&key]));
        let schedule = Schedule::new(&documents.select(&chosen).unwrap(), &config).unwrap();
        let work = schedule.of_rank(0, |_| ()).unwrap().remove(0).1;
        let found = expand(&work.blocks[0].visibility.by_query, [&work.samples, &work.blocks[0].documents]);
        prop_assert_eq!(found, Pairs::from_iter(case.visible().into_iter().filter_map(kept)));
    }

    #[test]
    fn spans_between_any_two_ranks_are_the_mask(case in case(), ranks in 1..6usize, kind: u64, gap in 0..3usize) {
        let (documents, config) = case.build();
        let sub_batch = &SubBatch::split(&Batch::from(&shard(&documents, &config, ranks, kind)), &config)[0];
        let visible = case.visible();
        for Holding { tokens: queries, .. } in sub_batch.holdings(Side::Query) {
            for keys in sub_batch.holdings(Side::Key) {
                assert_spans_match(&case, sub_batch, [queries, &keys.tokens], &visible, gap);
            }
            let mine = Vec::from_iter(visible.iter().filter(|(query, _)| queries.iter().any(|own| own == *query)));
            prop_assert_eq!(sub_batch.pairs(queries), mine.len() as u64);
            let needed = BTreeSet::from_iter(mine.iter().map(|(_, key)| *key));
            prop_assert_eq!(BTreeSet::from_iter(sub_batch.needed_by(queries).iter()), needed);
        }
    }

    #[test]
    fn shardings_deal_each_token_once_and_evenly(case in self_attention(), ranks in 1..10usize, kind in 0..3u64, padding in 0..4usize) {
        let (documents, config) = case.build();
        let (tokens, rows) = (documents.tokens(), documents.tokens() + padding);
        let sharding = shard(&documents.padded_to(rows).unwrap(), &config, ranks, kind);
        prop_assert_eq!(sharding.rows_per_rank(), rows.div_ceil(ranks));
        prop_assert_eq!(sharding.all_real_runs().flatten().map(|run| run.tokens.len()).sum::<usize>(), tokens);
        let values = Vec::from_iter((0..rows).map(|row| (row < tokens).then_some(row)));
        let shards = Vec::from_iter((0..ranks).map(|rank| sharding.shard(rank, &values, None).unwrap()));
        prop_assert!(shards.iter().all(|shard| shard.iter().flatten().is_sorted()));
        prop_assert_eq!(sharding.unshard(&shards, None).unwrap(), values);
    }

    #[test]
    fn shardings_deal_each_key_once_and_evenly(case in case(), ranks in 1..10usize, kind: u64) {
        let (documents, config) = case.build();
        let keys = shard(&documents, &config, ranks, kind).keys();
        let held = (0..ranks).flat_map(|rank| keys.tokens_of(rank).unwrap()).flatten();
        let mut held = Vec::from_iter(held);
        held.sort_unstable();
        prop_assert!(held.into_iter().eq(0..documents.key_rows()));
        prop_assert!(!documents.has_separate_keys() || keys.rows_per_rank() == documents.key_rows().div_ceil(ranks));
    }

    #[test]
    fn stages_cover_the_mask_and_both_ends_of_a_link_agree(case in case(), ranks in 1..9usize, kind: u64, strategy in 0..4usize) {
        let (documents, config) = case.build();
        let hybrid = Strategy::Hybrid { ranks_per_node: if ranks % 2 == 0 { 2 } else { 1 } };
        let config = config.strategy([Strategy::Ring, Strategy::AllGather, Strategy::Ulysses, hybrid][strategy]);
        let schedule = Schedule::new(&shard(&documents, &config, ranks, kind), &config).unwrap();
        let (mut pairs, mut sent, mut received) = (0, BTreeSet::new(), BTreeSet::new());
        for rank in 0..ranks {
            let (own, work) = schedule.of_rank(rank, Rows::len).unwrap().remove(0);
            let spans = work.blocks.iter().flat_map(|block| &block.visibility.by_query);
            let computed = spans.map(Span::pairs).sum::<u64>() * own.heads.query.len() as u64;
            prop_assert_eq!(computed, schedule.cost(rank).unwrap().pairs);
            pairs += computed;
            for (index, stage) in own.stages.iter().enumerate() {
                sent.extend(stage.hops.iter().flat_map(|hop| &hop.targets).map(|target| (index, rank, target.rank, target.rows)));
                received.extend(stage.hops.iter().flat_map(|hop| &hop.sources).map(|source| (index, source.rank, rank, source.block_rows)));
            }
        }
        prop_assert_eq!(pairs, (case.visible().len() * config.heads) as u64);
        prop_assert_eq!(sent, received);
    }
}

#[test]
fn a_striped_prompt_has_one_span_for_all_its_adjacent_completions() {
    let (children, ranks) = (100, 8);
    let documents = Documents::from_lengths(&[vec![64], vec![8; children]].concat()).unwrap();
    let documents = documents.with_parents(&[vec![-1], vec![0; children]].concat()).unwrap();
    let config = Config::new(1, 1, 8).causal().strategy(Strategy::Ring);
    let schedule = Schedule::new(&shard(&documents, &config, ranks, 3), &config).unwrap();
    for rank in 0..ranks {
        for block in schedule.of_rank(rank, |_| ()).unwrap().remove(0).1.blocks {
            let prompt = &block.documents[0];
            // The first completion's row may go on with the prompt's attention to itself.
            let joins = |queries: Range<u32>, keys: Range<u32>| {
                queries.end > 64 / ranks as u32 + 1 && prompt.contains(&keys.start)
            };
            let Visibility { by_query, by_key } = &block.visibility;
            let by_key = by_key.iter().filter(|span| joins(span.columns(), span.rows.clone()));
            let by_query = by_query.iter().filter(|span| joins(span.rows.clone(), span.columns()));
            assert_eq!([by_key.count(), by_query.count()], [1, 1]);
        }
    }
}

#[test]
fn members_share_out_every_query_head_with_its_own_kv_head() {
    for (kv_heads, group, members) in
        (0..9 * 7 * 20).map(|n| (1 + n % 9, 1 + n / 9 % 7, 1 + n / 63))
    {
        let config = Config::new(kv_heads * group, kv_heads, 8);
        let mut dealt = Vec::new();
        for heads in (0..members).map(|member| Heads::of_member(&config, member, members)) {
            for chunk in (0..kv_heads).map(|index| heads.chunk(index, 2)) {
                let kv_of =
                    |query: usize| chunk.kv.start + (query - chunk.query.start) / chunk.group();
                dealt.extend(chunk.query.clone().map(|query| (query, kv_of(query))));
            }
        }
        assert_eq!(dealt, Vec::from_iter((0..config.heads).map(|query| (query, query / group))));
    }
}
