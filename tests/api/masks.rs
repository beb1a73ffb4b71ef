//! Masks and shardings of keys: what they refuse, and what can be read back.

use ringattn::RangeKind::*;
use ringattn::*;

use crate::fixture::refused;

/// Rows 0..3 and 4..8 are documents, and the rest padding.
fn two() -> Documents {
    Documents::from_cu_seqlens(&[0, 4, 8])
        .unwrap()
        .with_seqused(&[3, 4])
        .unwrap()
        .padded_to(10)
        .unwrap()
}

#[test]
#[expect(clippy::reversed_empty_ranges, reason = "they must be refused")]
fn bad_ranges_are_named() {
    for (queries, keys, words) in [
        (3..1, 0..3, ["queries of ranges[1] are 3..1", "before it starts"]),
        (0..3, 2..0, ["keys of ranges[1] are 2..0", "before it starts"]),
        (2..5, 0..3, ["queries of ranges[1] are 2..5", "document 0 has rows 0..3"]),
        (3..4, 0..3, ["queries of ranges[1] are 3..4", "document 0 has rows 0..3"]),
        (4..8, 4..usize::MAX, ["keys of ranges[1]", "document 1 has rows 4..8"]),
        (8..9, 4..8, ["queries of ranges[1] are 8..9", "end at 8"]),
        (4..8, 0..3, ["keys of ranges[1] are 0..3", "inside document 1"]),
    ] {
        let ranges = [MaskRange::new(0..3, 0..3, Causal), MaskRange::new(queries, keys, Full)];
        assert!(matches!(
            refused(two().with_ranges(ranges), &words),
            Error::Range { index: 1, .. }
        ));
    }
    let family = two().with_parents(&[-1, 0]).unwrap();
    refused(family.clone().with_ranges([MaskRange::new(0..3, 4..8, Full)]), &["inside document 0"]);
    let onto_prompt = family.with_ranges([MaskRange::new(4..8, 0..3, Full)]).unwrap();
    refused(onto_prompt.clone().with_parents(&[-1, -1]), &["keys of ranges[0]"]);
    refused(onto_prompt.with_seqused(&[3, 3]), &["queries of ranges[0]"]);
    let endless = std::iter::repeat(MaskRange::new(0..1, 0..1, Full));
    assert!(matches!(
        two().with_ranges(endless),
        Err(Error::Limit { limit: limits::MAX_RANGES, .. })
    ));
}

#[test]
fn bad_named_masks_are_named() {
    refused(two().with_bidirectional([0..2, 2..5]), &["bidirectional rows[1] are 2..5"]);
    refused(two().with_bidirectional([4..7, 6..8]), &["rows[1] are 6..8", "after 4..7"]);
    let images = two().with_bidirectional([0..2, 4..7]).unwrap();
    refused(images.with_keys(&[0, 1, 2], 2), &["bidirectional rows with separate key offsets"]);
    refused(Schedule::new(&two(), &Config::new(1, 1, 8).block_causal(0)), &["block size is 0"]);

    refused(two().with_noised_copies(&[1]), &["copies[0] is 1", "has a parent"]);
    refused(two().with_noised_copies(&[-1]), &["copies[0] is -1"]);
    refused(two().with_parents(&[-1, 0]).unwrap().with_noised_copies(&[1]), &["length 4", "not 3"]);
    let pairs = || Documents::clean_and_noised(&[3, 3]).unwrap();
    refused(pairs().with_parents(&[-1, 0, 1, 2]), &["parents[2] is 1", "not a noised copy"]);
    refused(pairs().with_parents(&[-1; 4]), &["parents[1] is -1", "the original"]);
    refused(pairs().with_prefix_lm(&[1, 1, 0, 0]), &["prefix lengths[1] is 1"]);
    refused(pairs().with_bidirectional([0..2, 3..5]), &["rows[1]", "outside noised copies"]);
    refused(pairs().select(&[0, 3]), &["chosen[1] is 3", "its parent, 2"]);
    refused(pairs().select(&[2, 0]), &["chosen[1] is 0", "at least 3"]);
}

#[test]
fn a_noised_copy_has_the_positions_of_its_original() {
    assert_eq!(
        Documents::clean_and_noised(&[3, 1]).unwrap().position_ids(),
        [0, 1, 2, 0, 1, 2, 0, 0]
    );
}

#[test]
fn shardings_of_other_rows_are_refused() {
    let shard = |documents: &Documents, ranks| Sharding::contiguous(documents, ranks).unwrap();
    let crossed = two().with_keys(&[0, 5, 6], 6).unwrap();
    let keys = Documents::from_lengths(&[5, 1]).unwrap();
    assert_eq!(shard(&two(), 2).with_keys(&shard(&keys, 2)), Ok(shard(&crossed, 2)));
    refused(shard(&crossed, 2).with_keys(&shard(&keys, 3)), &["ranks of the keys is 3"]);
    refused(
        shard(&crossed, 2).with_keys(&shard(&two(), 2)),
        &["sharding of keys is of other rows"],
    );
    refused(
        shard(&two(), 2).with_keys(&shard(&keys.select(&[0]).unwrap(), 2)),
        &["documents of the keys is 1"],
    );
    refused(shard(&two(), 2).for_documents(&crossed), &["documents is of other rows"]);
}

#[test]
fn an_all_to_all_names_a_wrong_shape() -> Result<()> {
    let (group, sharding) = (Group::new(Device::cpu(), Solo)?, Sharding::contiguous(&two(), 1)?);
    let zeros = |rows| Tensor::zeros(group.device(), DType::F32, [rows, 4, 8]);
    refused(group.tokens_to_heads(&sharding, &zeros(9)?), &["9 rows", "10"]);
    refused(group.heads_to_tokens(&sharding, &zeros(10)?, 6), &["4 heads", "share of 6"]);
    refused(
        group.tokens_to_heads(&Sharding::contiguous(&two(), 2)?, &zeros(5)?),
        &["sharding is 2"],
    );
    Ok(())
}

#[test]
fn a_plan_reports_the_stride_in_use() -> Result<()> {
    let in_use = |lengths: &[usize], ranks, strategy, stride| {
        let config = Config::new(8, 8, 8).causal().strategy(strategy).heads_k_stride(stride);
        let sharding = Sharding::contiguous(&Documents::from_lengths(lengths)?, ranks)?;
        Threads::run(ranks, |threads| -> Result<usize> {
            Ok(Attention::new(Device::cpu(), threads)?.plan(&sharding, &config)?.heads_k_stride())
        })
    };
    assert_eq!(in_use(&[16], 2, Strategy::Ring, 2)?, [2, 2]);
    // A rank with nothing to exchange takes all its heads at once.
    assert_eq!(in_use(&[16], 1, Strategy::Ring, 2)?, [8]);
    assert_eq!(in_use(&[8, 8], 2, Strategy::Ring, 2)?, [8, 8]);
    assert_eq!(in_use(&[16], 3, Strategy::Ulysses, 8)?, [2, 3, 3]);
    Ok(())
}

#[test]
fn none_restores_a_default() {
    let plain = Config::new(4, 2, 16);
    let set = plain.clone().v_dim(8).sliding_window(0).window_right(1).global_tokens(2).chunked(3);
    let set = set.scale(0.5).softcap(9.0).dropout(0.1).strategy(Strategy::Ring);
    let unset = set.heads_k_stride(1).memory_budget(9).v_dim(None).symmetric_window(None);
    let unset = unset.global_tokens(None).chunked(None).scale(None).softcap(None).dropout(None);
    assert_eq!(unset.strategy(None).heads_k_stride(None).memory_budget(None), plain);
    assert_eq!(plain.clone().block_causal(None), plain.causal());
}
