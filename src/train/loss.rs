//! Losses and gradients that do not depend on how a batch was split.

use super::{Mesh, Targets, check_length};
use crate::limits;
use crate::rows::Rows;
use crate::tensor::select::move_rows;
use crate::{AsView, Group, Result, ViewMut};

/// How the trainer combines the gradients of all ranks. Those of micro-batches are always added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// It adds them, as [`sum_gradients`] does.
    Sum,
    /// It divides their sum by the number of ranks in the world, as DDP and FSDP do.
    Mean,
}

/// Makes a step's loss the mean of its terms over all ranks and micro-batches.
///
/// Multiply each term by [`weight`](Self::weight) and add them up. Divide by nothing else.
#[derive(Clone)]
pub struct LossScale {
    world: Group,
    reduction: Reduction,
    /// The terms of the step, each counted once.
    terms: f64,
    /// How many ranks compute each term.
    copies: f64,
}

impl LossScale {
    /// For terms that one rank each computes, such as a token's loss. `labels` counts this rank's
    /// terms in all the step's micro-batches. Collective over `world`, which spans every group.
    pub fn per_token(world: &Group, labels: usize, reduction: Reduction) -> Result<Self> {
        Self::new(world, labels, 1, reduction)
    }

    /// For terms that every rank of a group computes alike from [sums by
    /// document](Targets::document_sums), such as DPO's. `samples` counts this group's terms in all
    /// the step's micro-batches. Collective over `world`.
    pub fn per_sample(
        world: &Group,
        mesh: &Mesh,
        samples: usize,
        reduction: Reduction,
    ) -> Result<Self> {
        let ranks = mesh.groups() * mesh.degree();
        world.guard(|| {
            check_length("the size of world", world.size(), "ranks in the mesh", ranks)
        })?;
        Self::new(world, samples, mesh.degree(), reduction)
    }

    fn new(world: &Group, terms: usize, copies: usize, reduction: Reduction) -> Result<Self> {
        let (mut total, copies) = ([terms as f64], copies as f64);
        world.sum_scalars(&mut total)?;
        Ok(Self { world: world.clone(), reduction, terms: total[0] / copies, copies })
    }

    /// The factor of each term. It is finite even if the step has no term at all.
    pub fn weight(&self) -> f64 {
        let ranks = match self.reduction {
            Reduction::Sum => 1,
            Reduction::Mean => self.world.size(),
        };
        ranks as f64 / self.terms.max(1.0)
    }

    /// The weight of each row, to go with [`Targets::dense`]: 0 for a row without a target.
    pub fn row_weights(&self, targets: &Targets) -> Vec<f32> {
        let mut weights = vec![0.0; targets.row_count()];
        for &row in targets.rows() {
            weights[row as usize] = self.weight() as f32;
        }
        weights
    }

    /// The loss to report, from the unweighted sum of the terms that this rank computed. Collective,
    /// and the same on every rank. With no terms it is 0.
    pub fn mean(&self, sum: f64) -> Result<f64> {
        let mut total = [sum];
        self.world.sum_scalars(&mut total)?;
        Ok(total[0] / self.copies / self.terms.max(1.0))
    }
}

impl std::fmt::Debug for LossScale {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LossScale").field("weight", &self.weight()).finish_non_exhaustive()
    }
}

/// Sums partial gradients over `world` in place, and returns the norm of the sums: the true
/// gradient norm, which no function of the ranks' own norms gives. Collective.
///
/// It copies each sum to the host for the norm. To avoid that, call [`Group::sum`] and take the
/// norm in your framework afterwards.
pub fn sum_gradients<'a>(
    world: &Group,
    gradients: impl IntoIterator<Item = ViewMut<'a>>,
) -> Result<f64> {
    let mut squares = 0.0;
    for mut gradient in gradients {
        world.sum(gradient.reborrow())?;
        let values = world.guard(|| {
            let view = gradient.view();
            let rows = limits::check("rows of a gradient", view.shape()[0], u32::MAX as usize)?;
            let all = Rows::from(0..rows);
            move_rows(world.device(), &view, &all, &all, rows)?.to_f32()
        })?;
        squares += values.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>();
    }
    world.synchronize()?;
    Ok(squares.sqrt())
}
