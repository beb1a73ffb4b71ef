//! What the manual's page on training advises in words.

use super::*;

/// A layer of one weight, `q = k = v = weight × x`, whose loss is the sum of out where `counts`.
/// Returns the weight's gradient, and dV.
fn gradients(documents: &Documents, x: &[f32], counts: &[f32]) -> Result<(f32, Vec<f32>)> {
    let (device, weight) = (Device::cpu(), 0.5);
    let attention = Attention::new(device.clone(), Solo)?;
    let plan = || attention.plan(documents, &causal());
    let project =
        || Tensor::from_slice(&device, &Vec::from_iter(x.iter().map(|x| weight * x)), [x.len()]);
    let saved = project().and_then(|y| attention.forward(&plan()?, &Inputs::new(&y, &y, &y)))?;

    // Only `saved` was kept: the plan and the inputs are made again.
    let (y, d_out) = (project()?, Tensor::from_slice(&device, counts, [x.len()])?);
    let found = attention.backward(&plan()?, &Inputs::new(&y, &y, &y), &saved, &d_out)?;
    let [d_q, d_k, d_v] = [found.q.to_f32()?, found.k.to_f32()?, found.v.to_f32()?];
    Ok(((0..x.len()).map(|row| x[row] * (d_q[row] + d_k[row] + d_v[row])).sum(), d_v))
}

#[test]
fn recompute_needs_only_what_was_saved() -> Result<()> {
    // With p = sigmoid(2w²), the two rows' outs are w and w × (1 + p).
    let p = 1.0 / (1.0 + (-0.5_f64).exp());
    let (d_weight, _) = gradients(&lengths(&[2]), &[1.0, 2.0], &[1.0; 2])?;
    assert_close(d_weight.into(), 2.0 + p + p * (1.0 - p));
    Ok(())
}

#[test]
fn a_bad_sample_must_be_left_out_of_the_step_and_not_only_of_the_loss() -> Result<()> {
    let masked = gradients(&lengths(&[2, 2]), &[1.0, 2.0, f32::NAN, 3.0], &[1.0, 1.0, 0.0, 0.0])?;
    let again = gradients(&lengths(&[2]), &[1.0, 2.0], &[1.0; 2])?;
    assert!(masked.0.is_nan() && again.0.is_finite());
    assert_eq!(masked.1[..2], again.1);
    Ok(())
}
