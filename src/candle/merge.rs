//! Two results over disjoint sets of keys, as one.

use candle_core::{D, DType, Result, Tensor};

use super::{Candle, Tape};
use crate::adapter::memory::{Form, Operand};
use crate::adapter::{Backward, Op, collective};
use crate::{Error, Saved};

impl Tape<'_> {
    /// [`Attention::merge`](crate::Attention::merge) of two results of [`attend`](Self::attend),
    /// with a differentiable out and LSE. Give sinks to one of the two only.
    pub fn merge(&self, first: &Saved<Tensor>, second: &Saved<Tensor>) -> Result<Saved<Tensor>> {
        let group = self.attention.group();
        collective(group, || {
            for (name, ours, theirs) in
                [("out", &first.out, &second.out), ("lse", &first.lse, &second.lse)]
            {
                if ours.dims() != theirs.dims() {
                    let expected = format!("{:?}, as in the first part", ours.dims());
                    Err(Error::tensor(name, format!("shape {:?}", theirs.dims()), expected))?;
                }
            }
            let operands = |part: &Saved<Tensor>| {
                let out = Operand::<Candle>::strided("out", &part.out, group.device())?;
                Result::Ok(Saved::without_remainder(out, Operand::statistic("lse", &part.lse)?))
            };
            let parts = [operands(first)?, operands(second)?];
            let [a, b] = parts.each_ref().map(|part| part.try_map(Operand::read));
            let merged = self.attention.merge(&a?, &b?)?;
            let outputs = [
                Form::of("out", &first.out)?.filled(group.device(), merged.out)?,
                Form::of("lse", &first.lse)?.filled(group.device(), merged.lse)?,
            ];

            let inputs = [&first.out, &first.lse, &second.out, &second.lse];
            let kept = inputs.map(Tensor::detach).into();
            let op = Op::new(&inputs, outputs, Backward::Local, differentiate);
            let [out, lse] = self.record(Op { kept, ..op })?;
            Ok(Saved::without_remainder(out, lse))
        })
    }
}

/// With weights `a + b = 1`, out is `a × first + b × second`, and `a` is the sigmoid of how far the
/// first LSE is above the second.
fn differentiate(parts: &[Tensor], upstream: &[Option<Tensor>]) -> Result<Vec<Option<Tensor>>> {
    let (outs, lses) = ([&parts[0], &parts[2]], [&parts[1], &parts[3]]);
    let gradient = |index: usize| match &upstream[index] {
        Some(gradient) => gradient.to_dtype(DType::F32),
        None => Tensor::zeros(parts[index].shape(), DType::F32, parts[index].device()),
    };
    let (d_out, d_lse) = (gradient(0)?, gradient(1)?);
    // LSE has the heads first, and out has them after the rows.
    let axes = lses[0].rank();
    let heads_first = Vec::from_iter((0..axes).map(|axis| (axis + axes - 1) % axes));
    let heads_last = Vec::from_iter((0..axes).map(|axis| (axis + 1) % axes));

    let weight = |ours: &Tensor, theirs: &Tensor| {
        let sigmoid = ((theirs - ours)?.exp()? + 1.0)?.recip()?;
        // If neither part sees a key, the difference is NaN.
        ours.eq(f32::NEG_INFINITY)?.where_cond(&ours.zeros_like()?, &sigmoid)
    };
    let weights = [weight(lses[0], lses[1])?, weight(lses[1], lses[0])?];
    let gap = (outs[0].to_dtype(DType::F32)? - outs[1].to_dtype(DType::F32)?)?;
    let pull = (gap * &d_out)?.sum(D::Minus1)?.permute(heads_first)?;
    let pull = ((pull * &weights[0])? * &weights[1])?;

    let mut gradients = Vec::new();
    for (weight, pull) in weights.iter().zip([pull.clone(), pull.neg()?]) {
        let by_row = weight.permute(&*heads_last)?.unsqueeze(D::Minus1)?;
        gradients.push(Some(d_out.broadcast_mul(&by_row)?.to_dtype(outs[0].dtype())?));
        gradients.push(Some(((weight * &d_lse)? + pull)?));
    }
    Ok(gradients)
}
