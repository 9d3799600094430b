//! Compiles the XDP program, which the library embeds.

use std::env;
use std::path::Path;

fn main() {
    let variable = |name| env::var(name).expect("cargo sets it");
    // Debian keeps <asm/types.h> under the architecture's name, where clang does not look when it targets BPF.
    let headers = format!("-I/usr/include/{}-linux-gnu", variable("CARGO_CFG_TARGET_ARCH"));
    libbpf_cargo::SkeletonBuilder::new()
        .source("src/bpf/steer.bpf.c")
        .obj(Path::new(&variable("OUT_DIR")).join("steer.bpf.o"))
        .clang_args(["-Wall", "-Werror", "-mcpu=v3", &headers])
        .build()
        .unwrap_or_else(|error| panic!("cannot compile the XDP program (is clang installed?): {error:#}"));
    println!("cargo::rerun-if-changed=src/bpf");
}
