use std::path::Path;

fn main() {
    let out_dir = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    // clang's BPF target does not look where Debian keeps asm/types.h.
    let architecture = std::env::var("CARGO_CFG_TARGET_ARCH").expect("cargo sets the architecture");
    for name in ["answer", "redirect"] {
        let source = format!("harness/{name}.bpf.c");
        println!("cargo::rerun-if-changed={source}");
        libbpf_cargo::SkeletonBuilder::new()
            .source(source)
            .obj(Path::new(&out_dir).join(format!("{name}.bpf.o")))
            .clang_args([format!("-I/usr/include/{architecture}-linux-gnu")])
            .build()
            .expect("cannot compile the benchmarks' XDP programs: install clang");
    }
}
