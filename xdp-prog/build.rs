//! Builds the XDP program that the library embeds: first a C header from the Rust definitions, then the BPF objects.

use std::env;
use std::path::{Path, PathBuf};

const CBINDGEN_CONFIG: &str = "cbindgen.toml";
/// The files whose definitions the C code gets.
const RUST_SOURCES: [&str; 3] =
    ["../userspace/engine/src/limits.rs", "../userspace/engine/src/rules/layout.rs", "src/layout.rs"];
const BPF_SOURCES: &str = "src/bpf";

fn main() {
    for input in RUST_SOURCES.into_iter().chain([CBINDGEN_CONFIG, BPF_SOURCES]) {
        println!("cargo::rerun-if-changed={input}");
    }
    let out_dir = PathBuf::from(cargo_variable("OUT_DIR"));
    generate_header(&out_dir);
    compile(&out_dir, "steer.bpf.o", "-DREADS_STRIPPED_TAG=0");
    compile(&out_dir, "steer-device-bound.bpf.o", "-DREADS_STRIPPED_TAG=1");
}

fn cargo_variable(name: &str) -> String {
    env::var(name).expect("cargo sets it")
}

fn generate_header(out_dir: &Path) {
    let config = cbindgen::Config::from_file(CBINDGEN_CONFIG).expect("cbindgen's config is valid");
    let mut builder = cbindgen::Builder::new().with_config(config);
    for source in RUST_SOURCES {
        builder = builder.with_src(source);
    }
    let header = builder.generate().unwrap_or_else(|error| panic!("cannot generate the XDP program's header: {error}"));
    header.write_to_file(out_dir.join("generated.h"));
}

fn compile(out_dir: &Path, object: &str, define: &str) {
    let generated_headers = format!("-I{}", out_dir.display());
    // Debian keeps <asm/types.h> under the architecture's name, where clang does not look when it targets BPF.
    let system_headers = format!("-I/usr/include/{}-linux-gnu", cargo_variable("CARGO_CFG_TARGET_ARCH"));
    libbpf_cargo::SkeletonBuilder::new()
        .source(Path::new(BPF_SOURCES).join("steer.bpf.c"))
        .obj(out_dir.join(object))
        .clang_args(["-Wall", "-Werror", "-mcpu=v3", define, &generated_headers, &system_headers])
        .build()
        .unwrap_or_else(|error| panic!("cannot compile the XDP program (is clang installed?): {error:#}"));
}
