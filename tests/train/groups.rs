//! Rank groups, samplers and micro-batches.

use std::iter::once;

use proptest::prelude::*;
use ringattn::{MaskRange, RangeKind};

use super::*;

#[test]
fn evaluation_counts_each_sample_once() -> Result<()> {
    let sampler = Sampler::new(3, 2)?;
    let draws = [sampler.epoch(0, 0)?, sampler.epoch(0, 1)?];
    let draws =
        draws.map(|draws| Vec::from_iter(draws.iter().map(|draw| (draw.index, draw.repeat))));
    assert_eq!(draws, [[(0, false), (2, false)], [(1, false), (0, true)]]);
    Ok(())
}

#[test]
fn the_order_depends_on_seed_and_epoch_alone() -> Result<()> {
    let order = |seed, epoch| Sampler::new(50, 1)?.shuffled(seed).epoch(epoch, 0);
    assert_ne!(order(1, 0)?, order(1, 1)?);
    assert_ne!(order(1, 1)?, order(2, 0)?);
    let odd_draws = Vec::from_iter(order(1, 3)?.into_iter().skip(1).step_by(2));
    assert_eq!(Sampler::new(50, 2)?.shuffled(1).epoch(3, 1)?, odd_draws);
    Ok(())
}

#[test]
fn micro_batches_have_even_cost() -> Result<()> {
    let sizes = Vec::from_iter((0..400_usize).map(|index| 16 + (index * 7919 % 45).pow(2)));
    let partition = Partition::new(&lengths(&sizes), &[&causal()], 16384, 4)?;
    let batches = Vec::from_iter((0..4).flat_map(|group| partition.micro_batches(group).unwrap()));
    assert_eq!(batches.len(), sizes.iter().sum::<usize>().div_ceil(16384).next_multiple_of(4));
    let pairs = |&index: &usize| sizes[index] * (sizes[index] + 1) / 2;
    let costs = Vec::from_iter(
        batches.iter().map(|batch| batch.indices().iter().map(pairs).sum::<usize>()),
    );
    let (most, total) = (costs.iter().max().unwrap(), costs.iter().sum::<usize>());
    assert!((most * costs.len()) as f64 <= 1.01 * total as f64, "{costs:?}");
    Ok(())
}

#[test]
fn the_cost_follows_the_mask() -> Result<()> {
    let documents = lengths(&[40, 20, 20, 10, 10]);
    let with_the_longest = |config| {
        let partition = Partition::new(&documents, &[&config], 100, 2)?;
        let batches =
            [0, 1].map(|group| partition.micro_batches(group).unwrap()[0].indices().to_vec());
        Ok::<_, Error>(batches.into_iter().find(|indices| indices[0] == 0).unwrap().len())
    };
    assert_eq!(with_the_longest(causal())?, 1);
    assert_eq!(with_the_longest(causal().window_left(1))?, 2);
    Ok(())
}

#[test]
fn micro_batches_keep_their_documents_masks() -> Result<()> {
    let range = |rows: std::ops::Range<usize>| MaskRange::new(rows.clone(), rows, RangeKind::Full);
    let masked = |documents: Documents, first: usize| {
        documents.with_bidirectional(once(first..first + 2))?.with_ranges([range(first..first + 3)])
    };
    let partition = Partition::new(&masked(lengths(&[4, 5]), 5)?, &[&causal()], 5, 1)?;
    let second = partition.micro_batches(0)?.iter().find(|batch| batch.indices() == [1]);
    assert_eq!(second.unwrap().documents(), &masked(lengths(&[5]), 1)?);

    let partition = Partition::new(&Documents::clean_and_noised(&[3, 3])?, &[&causal()], 6, 2)?;
    assert_eq!(partition.micro_batches(1)?[0].documents(), &Documents::clean_and_noised(&[3])?);
    Ok(())
}

#[test]
fn a_micro_batch_without_tokens_gives_each_rank_a_row_and_no_target() -> Result<()> {
    let documents = Documents::from_position_ids(&[1, 0, 1])?;
    let partition = Partition::new(&documents, &[&causal()], 8, 3)?;
    for group in [1, 2] {
        let batch = &partition.micro_batches(group)?[0];
        let labels = batch.select(&[IGNORE, 7, 8])?;
        assert_eq!((batch.documents().tokens(), &*labels), (0, &[7][..]));
        assert!(Targets::next_token(batch.documents(), &labels)?.is_empty());
        let sharding = Sharding::balanced(batch.documents(), &[&causal()], 2)?;
        assert_eq!(sharding.shard(1, &labels, 0)?, [0]);
    }
    Ok(())
}

#[test]
fn bad_input_is_named() -> Result<()> {
    assert_refused(Mesh::new(0, 4, 3), "degree is 3, but must be a divisor");
    assert_refused(Mesh::new(0, 4, 0), "degree is 0");
    assert_refused(Mesh::new(4, 4, 2), "rank is 4");
    assert_refused(Mesh::new(0, usize::MAX, 1), "past the limit");
    assert_refused(Sampler::new(0, 1), "samples is 0");
    assert_refused(Sampler::new(usize::MAX, 1), "past the limit");
    assert_refused(Sampler::new(3, 0), "groups is 0");
    assert_refused(Sampler::new(3, 2)?.epoch(0, 2), "group is 2");

    let (documents, layers) = (lengths(&[3, 4, 2]), [&causal()]);
    let too_small = Partition::keeping_together(&documents, &[0, 1, 1], &layers, 5, 1);
    assert_refused(too_small, "is 5, but must be at least 6, for document 1");
    assert_refused(Partition::keeping_together(&documents, &[0], &layers, 9, 1), "keys is 1");
    assert_refused(Partition::new(&documents, &[], 9, 1), "layers is empty");
    assert_refused(Partition::new(&documents, &[&Config::new(0, 1, 1)], 9, 1), "heads is 0");
    assert_refused(Partition::new(&documents, &layers, 9, usize::MAX), "past the limit");
    assert_refused(Partition::new(&documents, &layers, 9, 1)?.micro_batches(1), "group is 1");
    let crossed = documents.with_keys(&[0, 1, 2, 3], 3)?;
    assert_refused(Partition::new(&crossed, &layers, 9, 1), "separate key offsets");
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn groups_share_an_epoch_equally(samples in 1..30_usize, groups in 1..9_usize, seed: u64) {
        let sampler = Sampler::new(samples, groups)?.shuffled(seed);
        let mut counted = Vec::new();
        for group in 0..groups {
            let draws = sampler.epoch(2, group)?;
            prop_assert_eq!(draws.len(), samples.div_ceil(groups));
            counted.extend(draws.iter().filter(|draw| !draw.repeat).map(|draw| draw.index));
        }
        counted.sort_unstable();
        prop_assert!(counted.into_iter().eq(0..samples));
    }

    #[test]
    fn a_partition_keeps_its_promises(
        entries in prop::collection::vec((0..20_usize, 0..12_i64, 0..200_usize), 0..40),
        budget in prop_oneof![0..150_usize, Just(usize::MAX)],
        groups in 1..5_usize,
    ) {
        let sizes = Vec::from_iter(entries.iter().map(|entry| entry.0));
        let parents = Vec::from_iter((0..).zip(&entries).map(|(index, entry)| {
            if (1..3).contains(&entry.1) { (index - entry.1).max(-1) } else { -1 }
        }));
        let keys = Vec::from_iter(entries.iter().map(|entry| entry.2));
        let prefixes = Vec::from_iter(sizes.iter().map(|size| size / 8));
        let documents = lengths(&sizes).with_parents(&parents)?.with_prefix_lm(&prefixes)?;
        let partition = match Partition::keeping_together(&documents, &keys, &[&causal()], budget, groups) {
            Err(Error::Invalid { name: "the token budget", .. }) if budget < documents.tokens() => return Ok(()),
            other => other?,
        };

        let rows = Vec::from_iter(0..documents.rows());
        let (mut order, mut target_tokens) = (Vec::<usize>::new(), Vec::<u32>::new());
        for group in 0..groups {
            let batches = partition.micro_batches(group)?;
            prop_assert_eq!(batches.len(), partition.micro_batches(0)?.len().max(1));
            for batch in batches {
                prop_assert!(batch.documents().tokens() <= budget);
                prop_assert_eq!(batch.documents().position_ids(), batch.select(&documents.position_ids())?);
                prop_assert!(batch.indices().iter().all(|&ours| order.iter().all(|&earlier| keys[earlier] != keys[ours])));
                target_tokens.extend(Targets::next_token(batch.documents(), &batch.select(&rows)?)?.tokens());
                order.extend(batch.indices());
            }
        }
        prop_assert!(partition.inverse_order().into_iter().map(|place| order[place]).eq(0..sizes.len()));
        let mut expected = Targets::next_token(&documents, &rows)?.tokens().to_vec();
        expected.sort_unstable();
        target_tokens.sort_unstable();
        prop_assert_eq!(target_tokens, expected);
    }
}
