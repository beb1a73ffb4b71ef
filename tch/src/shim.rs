//! Safe calls of `shim.cpp`, and the callbacks of its node.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};

use ringattn::cudarc::driver::sys::CUstream;
use ringattn::{Error, Result};
use tch::Tensor;
use torch_sys::C_tensor;

#[repr(C)]
struct Tensors {
    items: *const *mut C_tensor,
    count: usize,
}

#[repr(C)]
struct Callbacks {
    state: *mut c_void,
    differentiate: unsafe extern "C" fn(
        *mut c_void,
        *const c_char,
        Tensors,
        Tensors,
        *mut *mut C_tensor,
    ) -> *const c_char,
    drop: unsafe extern "C" fn(*mut c_void),
}

/// A tensor's memory, from its first element to the end of its storage.
#[repr(C)]
pub struct Memory {
    pub address: *const c_void,
    pub bytes: usize,
}

unsafe extern "C" {
    fn ringattn_record(
        _: Callbacks,
        inputs: Tensors,
        outputs: Tensors,
        kept: Tensors,
    ) -> *const c_char;
    safe fn ringattn_differentiate_on_this_thread();
    fn ringattn_memory(tensor: *const C_tensor, memory: &mut Memory) -> *const c_char;
    fn ringattn_set_gradient(
        parameter: *const C_tensor,
        gradient: *const C_tensor,
    ) -> *const c_char;
    fn ringattn_current_stream(ordinal: c_int, stream: &mut CUstream) -> *const c_char;
}

/// # Safety
/// `message` is null, or a live C string.
unsafe fn outcome(message: *const c_char) -> Result<(), String> {
    if message.is_null() {
        return Ok(());
    }
    // SAFETY: the caller guarantees it.
    Err(unsafe { CStr::from_ptr(message) }.to_string_lossy().into())
}

/// Refuses a tensor that is not plain strided memory on the CPU or a CUDA GPU.
pub fn memory(name: &'static str, tensor: &Tensor) -> Result<Memory> {
    let mut memory = Memory { address: null(), bytes: 0 };
    // SAFETY: the tensor is borrowed.
    unsafe { outcome(ringattn_memory(tensor.as_ptr(), &mut memory)) }.map_err(|found| {
        Error::Tensor { name, found, expected: "strided memory on the CPU or a CUDA GPU".into() }
    })?;
    Ok(memory)
}

pub fn set_gradient(parameter: &Tensor, gradient: &Tensor) -> Result<()> {
    // SAFETY: the tensors are borrowed.
    unsafe { outcome(ringattn_set_gradient(parameter.as_ptr(), gradient.as_ptr())) }
        .map_err(Error::Framework)
}

/// This thread's current stream on GPU `ordinal`, which must exist.
pub fn current_stream(ordinal: usize) -> Result<CUstream> {
    let mut stream = null_mut();
    // SAFETY: libtorch checks the ordinal.
    unsafe { outcome(ringattn_current_stream(ordinal as c_int, &mut stream)) }
        .map_err(|cause| Error::Unavailable(format!("libtorch's GPU {ordinal}: {cause}")))?;
    Ok(stream)
}

/// Makes this thread run its own backward passes from now on.
pub fn differentiate_on_this_thread() {
    ringattn_differentiate_on_this_thread();
}

/// The kept tensors, and the gradient of each output that the loss used.
pub type Arguments = (Vec<Tensor>, Vec<Option<Tensor>>);

/// Gives the gradient of each input. Its argument is an error if libtorch refuses the pass.
type Differentiate = dyn Fn(Result<Arguments>) -> Result<Vec<Option<Tensor>>> + Send + Sync;

struct Node {
    inputs: usize,
    differentiate: Box<Differentiate>,
}

/// Makes `outputs` depend on `inputs`. libtorch frees `kept` after the backward pass, and refuses
/// that pass if any of them has been written since.
pub fn record(
    inputs: &[&Tensor],
    outputs: &mut [Tensor],
    kept: &[Tensor],
    differentiate: Box<Differentiate>,
) -> Result<()> {
    let state = Box::into_raw(Box::new(Node { inputs: inputs.len(), differentiate })).cast();
    let callbacks = Callbacks { state, differentiate: run_node, drop: drop_node };
    let lists = [
        Vec::from_iter(inputs.iter().map(|input| input.as_ptr().cast_mut())),
        Vec::from_iter(outputs.iter_mut().map(Tensor::as_mut_ptr)),
        Vec::from_iter(kept.iter().map(|tensor| tensor.as_ptr().cast_mut())),
    ];
    let [inputs, outputs, kept] =
        lists.each_ref().map(|list| Tensors { items: list.as_ptr(), count: list.len() });
    // SAFETY: all tensors are borrowed, and the outputs, which alone are written, exclusively.
    unsafe { outcome(ringattn_record(callbacks, inputs, outputs, kept)) }.map_err(Error::Framework)
}

impl Tensors {
    /// # Safety
    /// The list and its tensors are live.
    unsafe fn shared(&self) -> impl Iterator<Item = Tensor> {
        // SAFETY: the caller guarantees it.
        (0..self.count).map(|index| unsafe { Tensor::clone_from_ptr(*self.items.add(index)) })
    }
}

/// # Safety
/// `state` is a live [`Node`], `gradients` has a place for each of its inputs, and the rest is live.
unsafe extern "C" fn run_node(
    state: *mut c_void,
    obstacle: *const c_char,
    kept: Tensors,
    upstream: Tensors,
    gradients: *mut *mut C_tensor,
) -> *const c_char {
    thread_local! {
        static MESSAGE: RefCell<CString> = RefCell::default();
    }
    // SAFETY: the caller guarantees it. The shim deletes each gradient, as tch's own drop would.
    let run = AssertUnwindSafe(|| unsafe {
        let node = &*state.cast::<Node>();
        let upstream = upstream.shared().map(|gradient| gradient.defined().then_some(gradient));
        let arguments = (kept.shared().collect(), upstream.collect());
        let arguments = outcome(obstacle).map(|()| arguments).map_err(Error::Framework);
        for (input, gradient) in (0..node.inputs).zip((node.differentiate)(arguments)?) {
            let leak = |gradient| ManuallyDrop::<Tensor>::new(gradient).as_mut_ptr();
            *gradients.add(input) = gradient.map_or(null_mut(), leak);
        }
        Ok::<_, Error>(())
    });
    let message = match catch_unwind(run) {
        Ok(Ok(())) => return null(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the backward pass of a ringattn op panicked".into(),
    };
    MESSAGE.set(CString::new(message.replace('\0', " ")).unwrap_or_default());
    MESSAGE.with_borrow(|message| message.as_ptr())
}

/// # Safety
/// `state` is a [`Node`] that nothing else uses, now or later.
unsafe extern "C" fn drop_node(state: *mut c_void) {
    // A destructor has no one to report to, and the panic has printed its message.
    // SAFETY: the caller guarantees it.
    _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(state.cast::<Node>()) })));
}
