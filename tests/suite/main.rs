//! The tests of attention's results. Every device runs the same ones, through the public API alone.
//!
//! Tests are named `DEVICE::file::test`. Those of a device that is absent are reported as ignored,
//! unless it is the GPU and `RINGATTN_REQUIRE_GPU` is set. On the simulator the GPU's are marked
//! `[simulated]`. To add a test, write a `fn(Backend) -> Result<()>` and list it in its file's
//! `register`.
//!
//! With `--names-from-stdin` it runs each test as its name arrives, for `tools/runner`.

/// Adds functions to a suite under their own names, for every device or for those that `only` takes.
macro_rules! tests {
    ($suite:ident $(, only $filter:path)?: $($test:ident),* $(,)?) => {
        let applies = |_backend| true $(&& $filter(_backend))?;
        $($suite.add_for(applies, stringify!($test), $test);)*
    };
}

mod batches;
mod collectives;
mod comparer;
mod corpus;
mod cross;
mod delta;
mod draw;
mod dropout;
mod edges;
mod gpu;
mod harness;
mod isolation;
mod kernels;
mod masks;
mod max_logit;
mod packs;
mod parity;
mod property;
mod ranks;
mod recipes;
mod strides;

use std::process::ExitCode;
use std::sync::Arc;

use clap::ValueEnum;
use libtest_mimic::{Arguments, Trial};
use ringattn_support::backend::{Backend, is_simulated};

/// Parts of the names of tests that would take the simulator hours.
const TOO_LARGE_TO_SIMULATE: [&str; 2] = ["thousand_repeats", "past_2_31"];

struct Suite {
    /// Each device, and whether its tests run.
    backends: Vec<(Backend, bool)>,
    has_simulated_gpu: bool,
    /// The file whose tests are being added.
    file: &'static str,
    trials: Vec<Trial>,
}

impl Suite {
    fn add(
        &mut self,
        name: &str,
        test: impl Fn(Backend) -> anyhow::Result<()> + Send + Sync + 'static,
    ) {
        self.add_for(|_| true, name, test);
    }

    fn add_for(
        &mut self,
        applies: impl Fn(Backend) -> bool,
        name: &str,
        test: impl Fn(Backend) -> anyhow::Result<()> + Send + Sync + 'static,
    ) {
        let test = Arc::new(test);
        for &(backend, runs) in self.backends.iter().filter(|&&(backend, _)| applies(backend)) {
            let test = test.clone();
            let run = move || test(backend).map_err(|error| format!("{error:#}").into());
            let trial = Trial::test(format!("{backend}::{}::{name}", self.file), run);
            self.trials.push(if backend.is_gpu() && self.has_simulated_gpu {
                let is_too_large = TOO_LARGE_TO_SIMULATE.iter().any(|part| name.contains(part));
                trial.with_kind("simulated").with_ignored_flag(is_too_large)
            } else {
                trial.with_ignored_flag(!runs)
            });
        }
    }
}

/// Stops at the first test that does not pass, because a kernel's fault ends the whole context.
fn run_named(mut trials: Vec<Trial>) -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::default() };
    for name in std::io::stdin().lines().map_while(Result::ok) {
        let named = trials.extract_if(.., |trial| trial.name() == name).collect();
        if libtest_mimic::run(&arguments, named).num_passed != 1 {
            return ExitCode::FAILURE;
        }
        println!("passed {name}");
    }
    ExitCode::SUCCESS
}

fn main() -> ExitCode {
    let may_skip = std::env::var_os("RINGATTN_REQUIRE_GPU").is_none();
    let gpu = Backend::Cuda.open();
    let has_simulated_gpu = gpu.as_ref().is_ok_and(is_simulated);
    let no_gpu = gpu.err().filter(|_| may_skip);
    let runs = |backend: Backend| match backend {
        Backend::Cpu => true,
        Backend::Cuda | Backend::CudaSm80 => no_gpu.is_none(),
        Backend::EmulatedSm90 | Backend::EmulatedSm80 => cfg!(feature = "emulator"),
    };
    let backends = Backend::value_variants().iter().map(|&backend| (backend, runs(backend)));
    let mut suite =
        Suite { backends: backends.collect(), has_simulated_gpu, file: "", trials: Vec::new() };

    macro_rules! register {
        ($($file:ident),*) => {$(
            suite.file = stringify!($file);
            $file::register(&mut suite);
        )*};
    }
    register!(
        comparer,
        parity,
        edges,
        isolation,
        delta,
        max_logit,
        packs,
        kernels,
        ranks,
        masks,
        cross,
        property,
        batches,
        dropout,
        strides,
        collectives,
        recipes,
        gpu
    );

    if std::env::args().skip(1).eq(["--names-from-stdin"]) {
        return run_named(suite.trials);
    }
    let conclusion = libtest_mimic::run(&Arguments::from_args(), suite.trials);
    if let Some(reason) = no_gpu.filter(|_| conclusion.num_ignored > 0) {
        eprintln!("The GPU's tests were not run: {reason:#}");
    }
    if has_simulated_gpu && conclusion.num_passed + conclusion.num_failed > 0 {
        eprintln!("The GPU was simulated: no test ran on a real one.");
    }
    conclusion.exit_code()
}
