//! Padding, positions and targets.

use super::*;

#[test]
fn labels_do_not_cross_documents() -> Result<()> {
    let targets = Targets::next_token(&lengths(&[3, 2]), &[1, 2, 3, 7, 8])?;
    assert_eq!(targets.dense(IGNORE)?, [2, 3, IGNORE, 8, IGNORE]);
    Ok(())
}

#[test]
fn labels_shift_before_sharding() -> Result<()> {
    let documents = lengths(&[8]);
    let targets = Targets::next_token(&documents, &[0, 1, 2, 3, 4, 5, 6, 7])?;
    let sharding = Sharding::zigzag(&documents, 2)?;
    assert_eq!(targets.shard(&sharding, 0)?.dense(IGNORE)?, [1, 2, 7, IGNORE]);
    assert_eq!(targets.shard(&sharding, 1)?.dense(IGNORE)?, [3, 4, 5, 6]);
    Ok(())
}

#[test]
fn prompts_padding_and_open_prefixes_have_no_targets() -> Result<()> {
    let documents = lengths(&[4, 0, 3]).padded_to(8)?.with_prefix_lm(&[0, 0, 2])?;
    let targets = Targets::next_token(&documents, &[IGNORE, IGNORE, 3, 4, 5, 6, 7, 8])?;
    assert_eq!(targets.dense(-1)?, [-1, 3, 4, -1, -1, 7, -1, -1]);
    assert_eq!(targets.documents(), [0, 0, 2]);
    Ok(())
}

#[test]
fn rows_that_see_their_label_and_noised_copies_have_no_targets() -> Result<()> {
    let labels = Vec::from_iter(0..8);
    let images = lengths(&[8]).with_bidirectional([1..4, 4..6])?;
    assert_eq!(Targets::next_token(&images, &labels)?.tokens(), [1, 4, 6, 7]);
    let diffusion = Documents::clean_and_noised(&[4])?;
    assert_eq!(Targets::next_token(&diffusion, &labels)?.tokens(), [1, 2, 3]);
    Ok(())
}

#[test]
fn a_shared_prompt_predicts_the_first_token_of_each_completion() -> Result<()> {
    let (prompt, completion) = ([IGNORE; 3], |index: i64| [10 + index, 20 + index]);
    let shared =
        lengths(&[3, 2, 2, 2, 2, 2, 2, 2, 2]).with_parents(&[-1, 0, 0, 0, 0, 0, 0, 0, 0])?;
    let labels = Vec::from_iter(prompt.into_iter().chain((0..8).flat_map(completion)));
    let targets = Targets::next_token(&shared, &labels)?;
    assert_eq!(targets.rows()[..9], [2, 2, 2, 2, 2, 2, 2, 2, 3]);
    assert_eq!(targets.tokens()[..8], [10, 11, 12, 13, 14, 15, 16, 17]);
    assert_refused(targets.dense(IGNORE), "row 2 has several targets");

    // A model of one attention layer, whose loss is the squared distance to the token.
    let loss = |documents: &Documents, labels: &[i64]| -> Result<f64> {
        let attention = Attention::new(Device::cpu(), Solo)?;
        let embedded = labels.iter().zip(documents.position_ids());
        let x = Vec::from_iter(embedded.map(|(&label, at)| (label as f32 + at as f32).sin()));
        let x = Tensor::from_slice(&Device::cpu(), &x, [x.len()])?;
        let plan = attention.plan(documents, &causal())?;
        let out = attention.forward(&plan, &Inputs::new(&x, &x, &x))?.out.to_f32()?;
        let targets = Targets::next_token(documents, labels)?;
        let term =
            |(&row, &token)| (f64::from(out[row as usize]) - f64::from(token) / 20.0).powi(2);
        Ok(targets.rows().iter().zip(targets.tokens()).map(term).sum::<f64>()
            / targets.len() as f64)
    };
    let copies =
        Vec::from_iter((0..8).flat_map(|index| prompt.into_iter().chain(completion(index))));
    assert_close(loss(&shared, &labels)?, loss(&lengths(&[5; 8]), &copies)?);
    Ok(())
}

#[test]
fn an_empty_parent_passes_on_its_own_parents_last_row() -> Result<()> {
    let documents = lengths(&[2, 0, 1]).with_parents(&[-1, 0, 1])?;
    assert_eq!(Targets::next_token(&documents, &[5, 6, 7])?.dense(IGNORE)?, [6, 7, IGNORE]);
    assert_eq!(documents.position_ids(), [0, 1, 2]);
    Ok(())
}

#[test]
fn positions_of_a_slice() -> Result<()> {
    let owners = [0, 0, 1, 1, 1, 1, 1, 1, 0, 0];
    let sharding = Sharding::from_owners(&lengths(&[3, 2, 4, 1]), &owners, 2)?;
    assert_eq!(sharding.position_ids(1)?, [2, 0, 1, 0, 1, 2]);
    Ok(())
}

#[test]
fn offsets_from_positions() -> Result<()> {
    assert_eq!(Documents::from_position_ids(&[0, 1, 2, 0, 0, 1])?.cu_seqlens(), [0, 3, 4, 6]);
    assert_eq!(Documents::from_position_ids::<u32>(&[])?.cu_seqlens(), [0]);
    Ok(())
}

#[test]
fn left_padded_positions_as_collators_fill_them() -> Result<()> {
    for fill in [1, -1] {
        let documents = Documents::from_position_ids(&[fill, fill, 0, 1, 2, 0, 1])?;
        assert_eq!(
            (documents.cu_seqlens(), documents.seqused()),
            (&[0, 2, 5, 7][..], vec![0, 3, 2])
        );
        let targets = Targets::next_token(&documents, &[9, 9, 3, 4, 5, 6, 7])?;
        assert_eq!(targets.dense(-1)?, [-1, -1, 4, 5, -1, 7, -1]);

        // Flattened, the second row's padding would seem to continue the first row's last document.
        let rows = [[0, 1, 0], [fill, 0, 1], [fill; 3]];
        let mask = PaddingMask::from_position_ids(rows.as_flattened(), [3, 3])?;
        assert_eq!(mask, PaddingMask::new(&[1, 1, 2, 0, 1, 1, 0, 0, 0], [3, 3])?);
    }
    assert_eq!(Documents::from_position_ids(&[1, 1])?.tokens(), 0);
    Ok(())
}

#[test]
fn a_mask_may_number_its_segments() -> Result<()> {
    let mask = PaddingMask::new(&[1, 1, 2, 2, 0, 0, 2, 0, 2, 5], [2, 5])?;
    assert_eq!(mask.documents().cu_seqlens(), [0, 2, 4, 6, 7]);
    assert_eq!(mask.unpad(b"aabb..c.cd")?, b"aabbccd");
    Ok(())
}

#[test]
fn unpad_shard_gather_and_pad_give_the_input_back() -> Result<()> {
    let padded = [1_f32, 2.0, 3.0, 0.0, 4.0, 5.0, 0.0, 0.0];
    let mask = PaddingMask::new(&padded.map(|token| token != 0.0), [2, 4])?;
    let sharding = Sharding::contiguous(mask.documents(), 2)?;
    let shards =
        [0, 1].map(|rank| sharding.shard(rank, &mask.unpad(&padded).unwrap(), -1.0).unwrap());
    assert_eq!(shards, [[1.0, 2.0, 3.0], [4.0, 5.0, -1.0]]);
    assert_eq!(mask.pad(&sharding.unshard(&shards, -1.0)?, 0.0)?, padded);

    let on_device = on_ranks(2, |group| {
        let device = group.device();
        let packed = mask.unpad_tensor(device, Tensor::from_slice(device, &padded, [8])?)?;
        let whole = group.gather(&sharding, &group.shard(&sharding, &packed)?)?;
        mask.pad_tensor(device, whole)?.to_f32()
    });
    assert_eq!(on_device, [padded, padded]);
    Ok(())
}

#[test]
fn left_padding_is_not_attended_to() -> Result<()> {
    let (device, mask) = (Device::cpu(), PaddingMask::new(&[0, 0, 1, 1], [1, 4])?);
    let unpad =
        |values: [f32; 4]| mask.unpad_tensor(&device, Tensor::from_slice(&device, &values, [4])?);
    let (q, v) = (unpad([0.0; 4])?, unpad([100.0, 100.0, 1.0, 2.0])?);
    let attention = Attention::new(device.clone(), Solo)?;
    let plan = attention.plan(mask.documents(), &causal())?;
    let out = attention.forward(&plan, &Inputs::new(&q, &q, &v))?.out;
    assert_eq!(mask.pad_tensor(&device, out)?.to_f32()?, [0.0, 0.0, 1.0, 1.5]);
    Ok(())
}

#[test]
fn holes_and_empty_rows() -> Result<()> {
    let mask = PaddingMask::new(&[1, 0, 1, 0, 0, 0], [2, 3])?;
    assert_eq!((mask.documents().cu_seqlens(), mask.indices()), (&[0, 2, 2][..], vec![0, 2]));
    assert_eq!(mask.unpad(b"aA..bB......")?, b"aAbB");
    assert_eq!(mask.pad(b"aAbB", b'.')?, b"aA..bB......");
    assert_eq!(PaddingMask::new(&[0, 0], [1, 2])?.pad(&[], 7)?, [7, 7]);
    assert_eq!(PaddingMask::new::<u8>(&[], [3, 0])?.documents().count(), 3);
    Ok(())
}

#[test]
fn bad_input_is_named() -> Result<()> {
    assert_refused(Documents::from_position_ids(&[2, 0]), "position_ids[0] is 2");
    assert_refused(Documents::from_position_ids(&[0, 1, 3]), "[2] is 3, but must be 0 or 2");
    assert_refused(
        PaddingMask::new(&[1, 2, 0, 1], [1, 4]),
        "mask[3] is 1, but must be 0, or at least 2",
    );
    assert_refused(PaddingMask::new(&[-1], [1, 1]), "mask[0] is -1");
    assert_refused(PaddingMask::from_position_ids(&[0, 1, 2, 3], [2, 2]), "position_ids[2] is 2");
    assert_refused(PaddingMask::from_position_ids(&[0], [2, 2]), "length of position_ids is 1");
    assert_refused(PaddingMask::new(&[1, 1], [1, 3]), "the length of the mask is 2");
    assert_refused(PaddingMask::new(&[1], [2, usize::MAX]), "past the limit");
    assert_refused(PaddingMask::new::<u8>(&[], [usize::MAX, 0]), "past the limit");

    let (device, mask) = (Device::cpu(), PaddingMask::new(&[1, 1, 0], [1, 3])?);
    let four_rows = Tensor::from_slice(&device, &[0_f32; 4], [4])?;
    assert_refused(mask.unpad(&[1, 2]), "the length of values is 2");
    assert_refused(mask.pad(&[1, 2, 3], 0), "the length of values is 3");
    assert_refused(mask.unpad_tensor(&device, &four_rows), "4 rows, but needs 3");
    assert_refused(mask.pad_tensor(&device, &four_rows), "4 rows, but needs 2");

    let documents = lengths(&[2]);
    assert_refused(Targets::next_token(&documents, &[1]), "the length of labels is 1");
    assert_refused(Targets::next_token(&documents, &[0, u64::MAX]), "labels[1]");
    let targets = Targets::next_token(&documents, &[1, 2])?;
    let sharding = Sharding::contiguous(&documents, 2)?;
    assert_refused(targets.shard(&sharding, 2), "rank is 2");
    assert_refused(targets.shard(&sharding, 0)?.shard(&sharding, 0), "is a shard");
    assert_refused(targets.shard(&Sharding::zigzag(&lengths(&[1, 1]), 2)?, 0), "other documents");
    Ok(())
}

#[test]
fn padding_between_documents_has_no_position_and_no_target() -> Result<()> {
    let documents = Documents::from_cu_seqlens(&[0, 3, 7, 9])?
        .with_parents(&[-1, 0, -1])?
        .with_seqused(&[2, 3, 1])?;
    assert_eq!(documents.position_ids(), [0, 1, 0, 2, 3, 4, 0, 0, 0]);
    let labels = [10, 11, 99, 13, 14, 15, 99, 17, 99];
    let targets = Targets::next_token(&documents, &labels)?;
    assert_eq!(targets.dense(-1)?, [11, 13, -1, 14, 15, -1, -1, -1, -1]);
    assert_eq!(
        targets.shard(&Sharding::zigzag(&documents, 2)?, 1)?.dense(-1)?,
        [-1, 14, 15, -1, -1]
    );
    let partition =
        ringattn::train::Partition::new(&documents, &[&ringattn::Config::new(1, 1, 8)], 6, 1)?;
    assert_eq!(partition.micro_batches(0)?[0].select(&labels)?, [10, 11, 13, 14, 15, 17]);
    Ok(())
}
