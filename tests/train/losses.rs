//! Loss weights, sums by document and gradient norms.

use super::*;

#[test]
fn a_shard_without_labels() {
    for (shards, expected) in [([(0.0, 0), (6.0, 3)], 2.0), ([(0.0, 0); 2], 0.0)] {
        let losses = on_ranks(2, |world| {
            let (sum, labels) = shards[world.rank()];
            let scale = LossScale::per_token(world, labels, Reduction::Sum)?;
            assert!(scale.weight().is_finite());
            scale.mean(sum)
        });
        assert_eq!(losses, [expected; 2]);
    }
}

#[test]
fn the_mean_is_of_tokens_and_not_of_means() {
    let micro_batches = [(1, 4.0), (9, 1.0)];
    for ranks in 1..=4 {
        on_ranks(ranks, |world| {
            let mut shards = Vec::new();
            for (labels, loss) in micro_batches {
                let documents = lengths(&[labels + 1]);
                let targets = Targets::next_token(&documents, &vec![0; labels + 1])?;
                shards.push((
                    targets.shard(&Sharding::zigzag(&documents, ranks)?, world.rank())?,
                    loss,
                ));
            }
            let labels = shards.iter().map(|(targets, _)| targets.len()).sum();
            let scale = LossScale::per_token(world, labels, Reduction::Sum)?;
            let (mut sum, mut weighted) = (0.0, [0.0]);
            for (targets, loss) in &shards {
                sum += targets.len() as f64 * loss;
                weighted[0] += f64::from(scale.row_weights(targets).iter().sum::<f32>()) * loss;
            }
            world.sum_scalars(&mut weighted)?;
            assert_close(scale.mean(sum)?, 1.3);
            assert_close(weighted[0], 1.3);
            Ok(())
        });
    }
}

#[test]
fn summed_and_averaged_gradients_equal_one_process() {
    // Each label's loss is (w - x)² at w = 0.
    let labels: [&[f64]; 4] = [&[1.0], &[2.0, 3.0, 4.0], &[], &[5.0, 6.0, 7.0, 8.0]];
    for (reduction, divisor) in [(Reduction::Sum, 1.0), (Reduction::Mean, 4.0)] {
        on_ranks(4, |world| {
            let ours = labels[world.rank()];
            let scale = LossScale::per_token(world, ours.len(), reduction)?;
            let mut gradient = [ours.iter().map(|x| -2.0 * x * scale.weight()).sum()];
            world.sum_scalars(&mut gradient)?;
            assert_close(gradient[0] / divisor, -9.0);
            assert_close(scale.mean(ours.iter().map(|x| x * x).sum())?, 25.5);
            Ok(())
        });
    }
}

#[test]
fn a_loss_on_sums_by_document_is_not_multiplied_by_the_ranks() {
    // One pair in each group. A token's log-probability is w × token at w = 0.1, so the margin
    // is -0.9, and the loss is -ln sigmoid(margin).
    let (documents, tokens) = (lengths(&[4, 4]), [0, 1, 2, 3, 0, 4, 5, 6]);
    let slope = -1.0 / (1.0 + (-0.9_f64).exp());
    for (groups, degree, reduction) in
        [(1, 1, Reduction::Sum), (1, 3, Reduction::Sum), (2, 2, Reduction::Mean)]
    {
        let in_groups = Vec::from_iter((0..groups).flat_map(|_| Threads::new(degree).unwrap()));
        on_ranks(groups * degree, |world| {
            let mesh = Mesh::new(world.rank(), world.size(), degree)?;
            let group = Group::new(Device::cpu(), in_groups[world.rank()].clone())?;
            let sharding = Sharding::zigzag(&documents, degree)?;
            let targets =
                Targets::next_token(&documents, &tokens)?.shard(&sharding, group.rank())?;
            let values = Vec::from_iter(targets.tokens().iter().map(|&token| 0.1 * token as f32));
            let sums = targets.document_sums(&group, &values)?;
            assert_close(sums[0] - sums[1], -0.9);

            let scale = LossScale::per_sample(world, &mesh, 1, reduction)?;
            let d_sums = [slope, -slope].map(|d_sum| d_sum * scale.weight());
            let terms = targets.documents().iter().zip(targets.tokens());
            let mut gradient =
                [terms.map(|(&of, &token)| d_sums[of as usize] * f64::from(token)).sum()];
            world.sum_scalars(&mut gradient)?;
            let divisor = if reduction == Reduction::Mean { world.size() } else { 1 };
            assert_close(gradient[0] / divisor as f64, slope * -9.0);
            assert_close(scale.mean(0.7)?, 0.7);
            Ok(())
        });
    }
}

#[test]
fn the_gradient_norm_is_that_of_the_sum() {
    for partials in [[[3_f32, 0.0], [0.0, 4.0]], [[10.0, -1.0], [-7.0, 5.0]]] {
        let results = on_ranks(2, |world| {
            let mut gradient = partials[world.rank()];
            let parameters =
                gradient.chunks_mut(1).map(|one| ViewMut::from_slice(one, [1]).unwrap());
            Ok((sum_gradients(world, parameters)?, gradient))
        });
        assert_eq!(results, [(5.0, [3.0, 4.0]); 2]);
    }
}

#[test]
fn a_rank_with_bad_input_stops_the_others() -> Result<()> {
    let documents = lengths(&[4]);
    let (whole, sharding) =
        (Targets::next_token(&documents, &[1; 4])?, Sharding::contiguous(&documents, 2)?);
    let outcomes = Threads::run(2, |communicator| {
        let targets = whole.shard(&sharding, communicator.rank())?;
        Ok::<_, Error>(targets.document_sums(&Group::new(Device::cpu(), communicator)?, &[0.0; 2]))
    })?;
    outcomes.into_iter().for_each(|outcome| assert_refused(outcome, "the number of values is 2"));

    on_ranks(2, |group| Ok(whole.document_sums(group, &[0.0; 3]))).into_iter().for_each(
        |outcome| {
            assert_refused(outcome, "must be a shard");
        },
    );
    let alone = Group::new(Device::cpu(), Solo)?;
    assert_refused(
        LossScale::per_sample(&alone, &Mesh::new(0, 4, 2)?, 1, Reduction::Sum),
        "world is 1",
    );
    Ok(())
}
