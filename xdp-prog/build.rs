//! Compiles the XDP program, which the library embeds, with and without `bpf/tag.h`'s question to the driver.

use std::env;
use std::path::Path;

fn main() {
    let variable = |name| env::var(name).expect("cargo sets it");
    // Debian keeps <asm/types.h> under the architecture's name, where clang does not look when it targets BPF.
    let headers = format!("-I/usr/include/{}-linux-gnu", variable("CARGO_CFG_TARGET_ARCH"));
    for (object, asks) in [("steer.bpf.o", "-DASKS_FOR_TAG=0"), ("steer-asking.bpf.o", "-DASKS_FOR_TAG=1")] {
        libbpf_cargo::SkeletonBuilder::new()
            .source("src/bpf/steer.bpf.c")
            .obj(Path::new(&variable("OUT_DIR")).join(object))
            .clang_args(["-Wall", "-Werror", "-mcpu=v3", asks, &headers])
            .build()
            .unwrap_or_else(|error| panic!("cannot compile the XDP program (is clang installed?): {error:#}"));
    }
    println!("cargo::rerun-if-changed=src/bpf");
}
