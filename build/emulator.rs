//! Builds the emulator, and the kernels as host code for it.

pub fn build() -> crate::compile::Result<()> {
    Ok(())
}
