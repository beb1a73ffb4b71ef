//! The CPU back end.

use super::Device;

pub(super) fn open() -> Device {
    todo!()
}
