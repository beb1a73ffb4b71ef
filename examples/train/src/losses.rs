//! Each task's loss, as a plain sum of its terms.
//!
//! Log-ratios are the policy's log-probabilities less the reference's, for this rank's targets.

use candle_core::{Result, Tensor};
use ringattn::candle::Tape;
use ringattn::train::Targets;

use crate::data::Row;

const DPO_BETA: f64 = 0.1;
const GRPO_CLIP: f32 = 0.2;

/// A term for each of this rank's targets. With none, the tape still runs the backward pass.
pub fn sft(log_probabilities: &Tensor) -> Result<Tensor> {
    if log_probabilities.elem_count() == 0 {
        return Tensor::new(0_f32, log_probabilities.device());
    }
    log_probabilities.sum_all()?.neg()
}

/// A term for each pair. Row 0 of the batch has the chosen answers, and row 1 the rejected ones.
pub fn dpo(tape: &Tape, targets: &[Targets], log_ratios: &[Tensor]) -> Result<Tensor> {
    let by_answer = |row: usize| tape.document_sums(&targets[row], &log_ratios[row]);
    let margins = ((by_answer(0)? - by_answer(1)?)? * DPO_BETA)?;
    candle_nn::ops::sigmoid(&margins)?.log()?.sum_all()?.neg()
}

/// A term for each completion: the mean of its tokens' clipped objective.
pub fn grpo(tape: &Tape, row: &Row, targets: &Targets, log_ratios: &Tensor) -> Result<Tensor> {
    let advantages = targets.documents().iter().map(|&index| row.advantages[index as usize]);
    let advantages = Tensor::from_iter(advantages, log_ratios.device())?;
    let ratios = log_ratios.exp()?;
    let clipped = ratios.clamp(1.0 - GRPO_CLIP, 1.0 + GRPO_CLIP)?;
    let objective = (ratios * &advantages)?.minimum(&(clipped * &advantages)?)?;

    let lengths =
        row.documents.cu_seqlens().array_windows().map(|[start, end]| (end - start) as f32);
    let lengths = Tensor::from_iter(lengths, log_ratios.device())?;
    (tape.document_sums(targets, &objective)? / lengths)?.sum_all()?.neg()
}
