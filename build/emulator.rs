//! Builds the emulator, and the kernels as host code for it.

use std::env;
use std::path::PathBuf;

use crate::compile::{self, Job, Result};

const KERNEL_UNIT: &str = "cuda/emulator/kernel_unit.cc";

/// Folders of kernels, and the family that runs each. 0 is both.
const KERNELS: [(&str, u32); 4] =
    [("cuda/sm90", 90), ("cuda/sm80", 80), ("cuda/common", 0), ("cuda/emulator/tests", 0)];

pub fn build() -> Result<()> {
    let mut library = cc::Build::new();
    // Optimised in every profile: the whole test suite runs on it.
    library
        .cpp(true)
        .std("c++17")
        .opt_level(3)
        .debug(false)
        .warnings(false)
        .inherit_rustflags(false);
    let compiler = library.try_get_compiler()?;
    let job = |sources: Vec<PathBuf>, arguments: &[String]| {
        let mut command = compiler.to_command();
        command.args(["-c", "-Icuda", "-fno-strict-aliasing", "-ffp-contract=fast"]);
        command.args(["-fno-math-errno", "-fno-trapping-math", "-Wno-unknown-pragmas"]);
        // A shadow stack would take a switch of fibers for an attack.
        command.args(
            env::var("TARGET")
                .is_ok_and(|t| t.starts_with("x86"))
                .then_some("-fcf-protection=none"),
        );
        // Lets calls within a file be inlined, although the code is position independent.
        command.arg("-fvisibility=hidden");
        command.args(vector_extensions()).args(arguments);
        Job { command, sources, extension: "o" }
    };

    let mut jobs = Vec::new();
    for (folder, family) in KERNELS {
        for source in compile::sources(folder, "cu") {
            let path = format!("-DKERNEL_SOURCE={:?}", source.strip_prefix("cuda")?);
            let arguments = [path, format!("-DKERNEL_FAMILY={family}"), KERNEL_UNIT.into()];
            jobs.push(job(vec![source, KERNEL_UNIT.into()], &arguments));
        }
    }
    for source in compile::sources("cuda/emulator", "cpp") {
        let arguments = [source.display().to_string()];
        jobs.push(job(vec![source], &arguments));
    }

    let version = compiler.to_command().arg("--version").output();
    let version = version.map_err(|error| format!("the emulator needs a C++ compiler: {error}"))?;
    let objects = compile::run(jobs, &String::from_utf8_lossy(&version.stdout))?;
    library.objects(objects.into_iter().map(|compiled| compiled.output));
    // Nothing refers to a kernel's object, which registers itself.
    library.link_lib_modifier("+whole-archive");
    Ok(library.try_compile("ringattn_emulator")?)
}

/// Those of this machine, if the emulator is to run on it.
fn vector_extensions() -> &'static [&'static str] {
    #[cfg(target_arch = "x86_64")]
    if env::var("HOST") == env::var("TARGET") {
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            return &["-mfma", "-mbmi2", "-mavx512bw", "-mavx512vl"];
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            return &["-mfma", "-mavx2"];
        }
    }
    &[]
}
