//! Compiles the shim against the libtorch that torch-sys found.

use std::env::var_os;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=src/shim.cpp");
    println!("cargo::rerun-if-env-changed=LIBTORCH_INCLUDE");
    // torch-sys sets this, unless it is built for documentation and nothing will be linked.
    let Some(libraries) = var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from) else { return };
    let root = var_os("LIBTORCH_INCLUDE").map_or_else(|| libraries.join(".."), PathBuf::from);
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .define("GLOG_USE_GLOG_EXPORT", None)
        .flag("-isystem")
        .flag(root.join("include"))
        .file("src/shim.cpp")
        .compile("ringattn_shim");
}
