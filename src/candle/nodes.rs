//! Ops in candle's graph.
//!
//! candle's custom ops have one output and at most three inputs. So an op here is several nodes:
//! scalar *links* that take in its inputs two at a time, and one node for each output, which hangs
//! on the last link. Outputs leave their gradients in a [`Shared`], the last link runs the real
//! backward pass, and each link hands out the gradients of its inputs. Only zeros flow along links.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
    Var, bail,
};
use parking_lot::Mutex;

use super::Candle;
use crate::Group;
use crate::adapter::{Backward, Differentiate, Framework, Op, collective};

/// The last link of each op whose backward pass needs other ranks.
///
/// candle visits nodes in an order that follows the graph's shape, which may differ between ranks.
/// So each such op hangs on the one before it.
#[derive(Debug, Default)]
pub(super) struct Chain(Mutex<Vec<Tensor>>);

impl Chain {
    pub fn last_link(&self) -> Option<Tensor> {
        self.0.lock().last().cloned()
    }

    /// The link of the first op. A tensor that depends on any op of the chain depends on it too.
    pub fn first_link(&self) -> Option<Tensor> {
        self.0.lock().first().cloned()
    }

    pub fn record(&self, group: &Group, op: Op<'_, Candle>) -> Result<Vec<Tensor>> {
        let Op { inputs, outputs, mut kept, keeps_outputs, backward, differentiate } = op;
        if backward != Backward::AlwaysCollective && !inputs.iter().any(|input| input.track_op()) {
            return Ok(outputs.into_iter().map(Candle::constant).collect());
        }
        let shared = Arc::new(Shared {
            group: group.clone(),
            differentiate,
            output_count: outputs.len(),
            kept: OnceLock::new(),
            passes: Mutex::default(),
        });

        let mut chain = self.0.lock();
        let mut link = match (backward, chain.last()) {
            (Backward::Collective | Backward::AlwaysCollective, Some(link)) => link.clone(),
            (Backward::AlwaysCollective, None) => {
                Var::zeros((), DType::F32, inputs[0].device())?.into_inner()
            }
            _ => Tensor::zeros((), DType::F32, inputs[0].device())?,
        };
        for first in (0..inputs.len()).step_by(2) {
            let node = Link { shared: shared.clone(), first, is_last: first + 2 >= inputs.len() };
            link = link.apply_op3(inputs[first], inputs.get(first + 1).unwrap_or(&&link), node)?;
        }
        if backward != Backward::Local {
            chain.push(link.clone());
        }

        let outputs = outputs.into_iter().enumerate().map(|(index, output)| {
            link.apply_op1(Outlet {
                shared: shared.clone(),
                index,
                output: Mutex::new(Some(output)),
            })
        });
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        if keeps_outputs {
            // They are detached, since a node that held its own outputs would never be freed.
            kept.extend(outputs.iter().map(Tensor::detach));
        }
        shared.kept.get_or_init(|| kept);
        Ok(outputs)
    }
}

/// What the nodes of one op have in common.
struct Shared {
    group: Group,
    differentiate: Box<Differentiate<Candle>>,
    output_count: usize,
    kept: OnceLock<Vec<Tensor>>,
    /// The backward passes in progress, by thread: each stays on one, and several may run at once.
    passes: Mutex<HashMap<ThreadId, Pass>>,
}

/// Gradients on their way from one node to the next, by the index of their tensor.
#[derive(Default)]
struct Pass {
    of_outputs: HashMap<usize, Tensor>,
    of_inputs: HashMap<usize, Tensor>,
}

impl Shared {
    fn pass<T>(&self, access: impl FnOnce(&mut Pass) -> T) -> T {
        access(self.passes.lock().entry(thread::current().id()).or_default())
    }

    fn run_backward(&self) -> Result<()> {
        let mut received = self.pass(std::mem::take).of_outputs;
        let received = Vec::from_iter((0..self.output_count).map(|index| received.remove(&index)));
        let gradients =
            collective(&self.group, || (self.differentiate)(self.kept.wait(), &received))?;
        let indexed = (0..).zip(gradients).filter_map(|(index, gradient)| Some((index, gradient?)));
        self.pass(|pass| pass.of_inputs.extend(indexed));
        Ok(())
    }
}

/// A zero that depends on the link before it, and on inputs `first` and `first + 1`.
struct Link {
    shared: Arc<Shared>,
    first: usize,
    is_last: bool,
}

impl CustomOp3 for Link {
    fn name(&self) -> &'static str {
        "ringattn"
    }

    fn cpu_fwd(
        &self,
        link: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((link.try_clone(layout)?, ().into()))
    }

    fn cuda_fwd(
        &self,
        link: &CudaStorage,
        layout: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        Ok((link.try_clone(layout)?, ().into()))
    }

    fn bwd(
        &self,
        link: &Tensor,
        first: &Tensor,
        second: &Tensor,
        _: &Tensor,
        _: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        if self.is_last {
            self.shared.run_backward()?;
        }
        let take = |index, input: &Tensor| {
            match self.shared.pass(|pass| pass.of_inputs.remove(&index)) {
                // candle panics at a node that got no gradient.
                None if input.track_op() && !input.is_variable() => input.zeros_like().map(Some),
                gradient => Ok(gradient.filter(|_| input.track_op())),
            }
        };
        let zero = link.track_op().then(|| link.detach());
        Ok((zero, take(self.first, first)?, take(self.first + 1, second)?))
    }
}

/// An output, which was computed before its node was made.
struct Outlet {
    shared: Arc<Shared>,
    index: usize,
    output: Mutex<Option<(Storage, Shape)>>,
}

impl CustomOp1 for Outlet {
    fn name(&self) -> &'static str {
        "ringattn"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        match self.output.lock().take() {
            Some((Storage::Cpu(storage), shape)) => Ok((storage, shape)),
            _ => bail!("the op has no result on the CPU"),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        match self.output.lock().take() {
            Some((Storage::Cuda(storage), shape)) => Ok((storage, shape)),
            _ => bail!("the op has no result on the GPU"),
        }
    }

    fn bwd(&self, link: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.shared.pass(|pass| pass.of_outputs.insert(self.index, gradient.clone()));
        Ok(Some(link.detach()))
    }
}
