use std::path::Path;

const SOURCE: &str = "harness/redirect.bpf.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let object = Path::new(&std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("redirect.bpf.o");
    // clang's BPF target does not look where Debian keeps asm/types.h.
    let architecture = std::env::var("CARGO_CFG_TARGET_ARCH").expect("cargo sets the architecture");
    libbpf_cargo::SkeletonBuilder::new()
        .source(SOURCE)
        .obj(object)
        .clang_args([format!("-I/usr/include/{architecture}-linux-gnu")])
        .build()
        .expect("cannot compile the bare loop's XDP program: install clang");
}
