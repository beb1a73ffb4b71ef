//! Tensors and tables as kernels read them, and the alignment that they need.

use std::mem::offset_of;

use super::params::{self, TYPE_BF16, TYPE_F16, TYPE_F32, Tensor};
use crate::device::kernels;
use crate::device::raw::Raw;
use crate::{DType, Error, Result};

/// What copies to and from shared memory need of addresses and strides, in bytes.
pub(super) const VECTOR_BYTES: usize = 16;
/// A tensor map's strides stay below this.
pub(super) const STRIDE_BYTES_LIMIT: usize = 1 << 40;

impl Tensor {
    pub(super) fn if_present(raw: Option<Raw>) -> Self {
        raw.map_or_else(Self::default, Self::from)
    }
}

/// The host fills tables of `$host`, which kernels read as `$device`.
macro_rules! assert_same_layout {
    ($host:ty, $device:ty: $($field:ident),*) => {
        const _: () = {
            assert!(size_of::<$host>() == size_of::<$device>());
            $(assert!(offset_of!($host, $field) == offset_of!($device, $field));)*
        };
    };
}
assert_same_layout!(kernels::Token, params::Token: index, position);
assert_same_layout!(kernels::Run, params::Run: first_selected, first_row);

impl From<Raw> for Tensor {
    fn from(raw: Raw) -> Self {
        // An axis of one entry may have any stride, but a tensor map checks it all the same.
        let bytes = |stride: usize, entries: usize| {
            let row = (raw.dim * raw.dtype.size()).next_multiple_of(VECTOR_BYTES);
            (if entries > 1 { stride * raw.dtype.size() } else { row }) as u64
        };
        Self {
            address: raw.address,
            row_bytes: bytes(raw.row_stride, raw.rows),
            head_bytes: bytes(raw.head_stride, raw.heads),
            dim: raw.dim as u32,
            element_type: match raw.dtype {
                DType::Bf16 => TYPE_BF16,
                DType::F16 => TYPE_F16,
                DType::F32 => TYPE_F32,
            },
        }
    }
}

pub(super) fn check_alignment(name: &'static str, tensor: &Raw, alignment: usize) -> Result<()> {
    if tensor.is_empty() {
        return Ok(());
    }
    if !tensor.address.is_multiple_of(alignment as u64) {
        let found = format!("address {:#x}", tensor.address);
        return Err(Error::tensor(
            name,
            found,
            format!("a multiple of {alignment} bytes on a GPU"),
        ));
    }
    let axes =
        [("token", tensor.row_stride, tensor.rows), ("head", tensor.head_stride, tensor.heads)];
    for (axis, stride, entries) in axes {
        let bytes = stride.saturating_mul(tensor.dtype.size());
        let fits = (1..STRIDE_BYTES_LIMIT).contains(&bytes);
        if entries > 1 && !(fits && bytes.is_multiple_of(alignment)) {
            let elements = alignment / tensor.dtype.size();
            let expected =
                format!("a positive multiple of {elements} elements, below 2^39, on a GPU");
            return Err(Error::tensor(name, format!("a {axis} stride of {stride}"), expected));
        }
    }
    Ok(())
}
