//! What the ops need of an autograd framework.

use std::fmt::Display;

use crate::{AsView, DType, Device, Error, Group, Layout, Result, ViewMut};

/// An autograd framework. A value of the type is what one [`Tape`](super::Tape) knows of its graph.
pub trait Framework: Default + 'static {
    /// The framework's tensor.
    type Tensor;
    /// Where a tensor lives.
    type Device: Clone + Send + Sync;
    /// New dense memory, which an op fills before it becomes a tensor.
    type Storage;
    /// What a backward pass returns.
    type Gradients;
    /// The error that the framework's ops return.
    type Error: From<Error> + Display;

    /// The device that works on the tensors of `device`, in the order of the framework's stream.
    fn open(device: &Self::Device) -> Result<Device>;

    /// Refuses a tensor that is not plain strided memory. `name` is for the error.
    fn describe(name: &'static str, tensor: &Self::Tensor) -> Result<Description<Self::Device>>;

    /// Refuses a type that has no [`DType`].
    fn dtype(name: &'static str, tensor: &Self::Tensor) -> Result<DType>;

    /// Views a tensor's memory from its first element on. Refuses a layout that leaves that memory.
    fn read(tensor: &Self::Tensor, layout: Layout) -> Result<impl AsView>;

    /// Allocates from the framework's own pool. The ops write each element that is ever read.
    fn allocate(
        device: &Self::Device,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self::Storage, Self::Error>;

    /// Views new storage for writing, with the checks of [`read`](Self::read).
    fn write(storage: &mut Self::Storage, layout: Layout) -> Result<ViewMut<'_>>;

    /// Makes filled storage a tensor outside the graph.
    fn constant(storage: Self::Storage) -> Self::Tensor;

    /// A tensor outside the graph that shares this one's memory.
    fn detach(tensor: &Self::Tensor) -> Result<Self::Tensor, Self::Error>;

    /// A dense copy in new memory, outside the graph.
    fn dense_copy(tensor: &Self::Tensor) -> Result<Self::Tensor, Self::Error>;

    /// Converts to f32, differentiably.
    fn to_f32(tensor: &Self::Tensor) -> Result<Self::Tensor, Self::Error>;

    /// `count` differentiable f32 sums: value `i` goes into sum `indices[i]`, in a fixed order.
    fn sum_by_index(
        values: &Self::Tensor,
        indices: &[u32],
        count: usize,
    ) -> Result<Self::Tensor, Self::Error>;

    /// Puts an op into the graph, and returns its outputs. All that its backward pass does must run
    /// within [`collective`](super::collective).
    fn record(&self, group: &Group, op: Op<'_, Self>) -> Result<Vec<Self::Tensor>, Self::Error>;

    /// Differentiates `loss`. Runs the backward pass of every op that was recorded as collective,
    /// last first, whether or not `loss` depends on it.
    fn backward(self, loss: &Self::Tensor) -> Result<Self::Gradients, Self::Error>;
}

/// How a framework's tensor lies in memory.
#[derive(Clone, Debug)]
pub struct Description<D> {
    /// The extent of each axis.
    pub shape: Vec<usize>,
    /// The stride of each axis, in elements.
    pub strides: Vec<usize>,
    /// The device that holds the memory.
    pub device: D,
}

/// An op that has run forward, for [`Framework::record`].
#[non_exhaustive]
pub struct Op<'a, F: Framework> {
    /// The tensors that get gradients.
    pub inputs: &'a [&'a F::Tensor],
    /// The results, which become tensors that depend on the inputs.
    pub outputs: Vec<F::Storage>,
    /// Tensors outside the graph that the backward pass reads.
    pub kept: Vec<F::Tensor>,
    /// Whether the backward pass reads the outputs too.
    pub keeps_outputs: bool,
    /// Whether the backward pass needs other ranks.
    pub backward: Backward,
    /// The backward pass.
    pub differentiate: Box<Differentiate<F>>,
}

/// Takes the kept tensors followed by any kept outputs, and the gradient of each output that the
/// loss used. Gives the gradient of each input, or `None` for zero.
pub type Differentiate<F> =
    dyn Fn(&[Tensor<F>], &[Option<Tensor<F>>]) -> Fallible<Vec<Option<Tensor<F>>>, F> + Send + Sync;

pub(super) type Tensor<F> = <F as Framework>::Tensor;
pub(super) type Fallible<T, F> = Result<T, <F as Framework>::Error>;

/// Whether an op's backward pass needs other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backward {
    /// The pass runs on this rank alone.
    Local,
    /// The pass needs other ranks, and runs if an input depends on a variable. That must hold on
    /// all ranks or on none.
    Collective,
    /// The pass needs other ranks, and runs even if this rank's inputs are constants, since another
    /// rank's may not be.
    AlwaysCollective,
}

impl<'a, F: Framework> Op<'a, F> {
    /// An op that keeps no tensor for its backward pass.
    pub(crate) fn new(
        inputs: &'a [&'a F::Tensor],
        outputs: impl IntoIterator<Item = super::memory::Output<F>>,
        backward: Backward,
        differentiate: impl Fn(
            &[F::Tensor],
            &[Option<F::Tensor>],
        ) -> Fallible<Vec<Option<F::Tensor>>, F>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self {
            inputs,
            outputs: outputs.into_iter().map(|output| output.storage).collect(),
            kept: Vec::new(),
            keeps_outputs: false,
            backward,
            differentiate: Box::new(differentiate),
        }
    }
}

impl<F: Framework> std::fmt::Debug for Op<'_, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Op").field("backward", &self.backward).finish_non_exhaustive()
    }
}
