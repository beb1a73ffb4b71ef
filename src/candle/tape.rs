//! Ops in candle's graph, with a backward pass that keeps ranks in step.
//!
//! candle's custom ops have one output and at most three inputs. So an op here is several nodes:
//! scalar *links* that take in its inputs two at a time, and one node for each output, which hangs
//! on the last link. Outputs leave their gradients in a [`Shared`], the last link runs the real
//! backward pass, and each link hands out the gradients of its inputs. Only zeros flow along links.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use candle_core::backend::BackendStorage;
use candle_core::backprop::GradStore;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
    Var, bail,
};
use parking_lot::Mutex;

use super::collective;
use super::memory::Output;
use crate::{Attention, Group};

/// The ops of one forward pass. Make one for each micro-batch, and end it with
/// [`backward`](Self::backward).
///
/// candle visits only what the loss depends on, in an order that follows the graph's shape, and
/// both may differ between ranks. A tape chains its collective ops, so that every rank runs all
/// their backward passes, last first. Ranks must agree on which calls depend on a variable.
///
/// ```
/// use candle_core::{Device, Var};
/// use ringattn::candle::{Inputs, Tape};
/// use ringattn::{Attention, Config, Documents, Solo};
///
/// let attention = Attention::new(ringattn::candle::device(&Device::Cpu)?, Solo)?;
/// let plan = attention.plan(&Documents::from_lengths(&[5, 3])?, &Config::new(4, 4, 16).causal())?;
/// let x = Var::randn(0_f32, 1.0, (8, 4, 16), &Device::Cpu)?;
///
/// let tape = Tape::new(&attention);
/// let out = tape.attend(&plan, Inputs::new(&x, &x, &x))?.out;
/// let gradients = tape.backward(&out.sum_all()?)?;
/// assert!(gradients.get(&x).is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Tape<'a> {
    pub(super) attention: &'a Attention,
    /// The last link of the latest op whose backward pass needs other ranks.
    chain: Mutex<Option<Tensor>>,
}

/// Whether an op's backward pass needs other ranks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Backward {
    Local,
    /// If an input depends on a variable, which holds on all ranks or none.
    Collective,
    /// Even if this rank's inputs are constants, since another's may not be.
    AlwaysCollective,
}

impl<'a> Tape<'a> {
    /// A tape for tensors on the candle device that `attention`'s was [made from](super::device).
    pub fn new(attention: &'a Attention) -> Self {
        Self { attention, chain: Mutex::new(None) }
    }

    /// As `loss.backward()`, but joins the other ranks in the backward pass of every op, even
    /// where this rank's loss is a constant because its rows have no labels.
    pub fn backward(self, loss: &Tensor) -> Result<GradStore> {
        collective(self.attention.group(), || match self.chain.into_inner() {
            Some(link) => loss.broadcast_add(&link.to_dtype(loss.dtype())?)?.backward(),
            None => loss.backward(),
        })
    }

    /// Turns the outputs of an op into tensors that depend on `inputs`.
    ///
    /// `gradients` maps the outputs and their gradients, if the loss used them, to one gradient for
    /// each input.
    pub(super) fn record<const N: usize>(
        &self,
        inputs: &[&Tensor],
        outputs: [Output; N],
        backward: Backward,
        gradients: impl Fn(&[Tensor], &[Option<Tensor>]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Result<[Tensor; N]> {
        let group = self.attention.group();
        let backward = if group.size() > 1 { backward } else { Backward::Local };
        if backward != Backward::AlwaysCollective && !inputs.iter().any(|input| input.track_op()) {
            return Ok(outputs.map(Output::into_tensor));
        }
        let shared = Arc::new(Shared {
            group: group.clone(),
            gradients: Box::new(gradients),
            outputs: OnceLock::new(),
            passes: Mutex::default(),
        });

        let mut chain = self.chain.lock();
        let mut link = match (backward, &*chain) {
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
            *chain = Some(link.clone());
        }

        let outputs = outputs.into_iter().enumerate().map(|(index, output)| {
            link.apply_op1(Outlet {
                shared: shared.clone(),
                index,
                output: Mutex::new(Some(output)),
            })
        });
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        // Detached, or the graph would own itself.
        shared.outputs.get_or_init(|| outputs.iter().map(Tensor::detach).collect());
        Ok(std::array::from_fn(|index| outputs[index].clone()))
    }
}

type Gradients = dyn Fn(&[Tensor], &[Option<Tensor>]) -> Result<Vec<Tensor>> + Send + Sync;

/// What the nodes of one op have in common.
struct Shared {
    group: Group,
    gradients: Box<Gradients>,
    outputs: OnceLock<Vec<Tensor>>,
    /// A backward pass stays on its thread, and several may run through one graph.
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
        let outputs = self.outputs.wait();
        let mut received = self.pass(std::mem::take).of_outputs;
        let received = Vec::from_iter((0..outputs.len()).map(|index| received.remove(&index)));
        let gradients = collective(&self.group, || (self.gradients)(outputs, &received))?;
        self.pass(|pass| pass.of_inputs.extend(gradients.into_iter().enumerate()));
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
            self.shared.pass(|pass| pass.of_inputs.remove(&index)).filter(|_| input.track_op())
        };
        let zero = link.track_op().then(|| link.detach());
        Ok((zero, take(self.first, first), take(self.first + 1, second)))
    }
}

/// An output, which was computed before its node was made.
struct Outlet {
    shared: Arc<Shared>,
    index: usize,
    output: Mutex<Option<Output>>,
}

impl CustomOp1 for Outlet {
    fn name(&self) -> &'static str {
        "ringattn"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        match self.output.lock().take() {
            Some(Output { storage: Storage::Cpu(storage), shape }) => Ok((storage, shape)),
            _ => bail!("the op has no result on the CPU"),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        match self.output.lock().take() {
            Some(Output { storage: Storage::Cuda(storage), shape }) => Ok((storage, shape)),
            _ => bail!("the op has no result on the GPU"),
        }
    }

    fn bwd(&self, link: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.shared.pass(|pass| pass.of_outputs.insert(self.index, gradient.clone()));
        Ok(Some(link.detach()))
    }
}
