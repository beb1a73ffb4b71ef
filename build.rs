//! Compiles the kernels: for GPUs with nvcc, and for the emulator with the host's compiler.

#[path = "build/compile.rs"]
mod compile;
#[path = "build/emulator.rs"]
mod emulator;
#[path = "build/nvcc.rs"]
mod nvcc;

use std::process::ExitCode;

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=cuda");
    let mut outcome = nvcc::build();
    if cfg!(feature = "emulator") {
        outcome = outcome.and_then(|()| emulator::build());
    }
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
