//! Causal attention from candle's own ops, to compare with.

use candle_core::{D, DType, Device, Result, Tensor};
use ringattn::Documents;

/// `[rows, rows]`: 0 where a query sees a key, and -inf elsewhere. Padding sees itself.
pub fn causal_mask(documents: &Documents, rows: usize, device: &Device) -> Result<Tensor> {
    let offsets = documents.cu_seqlens();
    let rows_of = |document: usize| offsets[document] as usize..offsets[document + 1] as usize;
    let mut mask = vec![f32::NEG_INFINITY; rows * rows];
    mask.iter_mut().step_by(rows + 1).for_each(|diagonal| *diagonal = 0.0);
    for document in 0..documents.count() {
        let lineage = std::iter::successors(Some(document), |&child| documents.parent(child));
        for query in rows_of(document) {
            for key in lineage.clone().flat_map(rows_of).filter(|&key| key <= query) {
                mask[query * rows + key] = 0.0;
            }
        }
    }
    Tensor::from_vec(mask, (rows, rows), device)
}

/// Takes `[batch, rows, heads, dim]` tensors and a `[batch, rows, rows]` mask.
pub fn attend(q: &Tensor, k: &Tensor, v: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let (batch, rows, heads, dim) = q.dims4()?;
    let by_head = |x: &Tensor| {
        let kv_heads = x.dim(2)?;
        let repeated = (batch, kv_heads, heads / kv_heads, rows, dim);
        x.transpose(1, 2)?.unsqueeze(2)?.expand(repeated)?.reshape((batch, heads, rows, dim))
    };
    let scores = (by_head(q)? / (dim as f64).sqrt())?.matmul(&by_head(k)?.t()?)?;
    let scores = scores.to_dtype(DType::F32)?.broadcast_add(&mask.unsqueeze(1)?)?;
    let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    let probabilities = weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
    probabilities.to_dtype(v.dtype())?.matmul(&by_head(v)?)?.transpose(1, 2)
}
