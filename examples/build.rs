//! Generates the examples' stubs, for which no protoc is needed, and gathers the manual's code.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    let protos = ["greeter", "numbers", "blocks", "pages", "shards"]
        .map(|name| format!("../proto/{name}.proto"));
    rdma_rpc_build::configure()
        .build_dyn(true)
        .compile_protos(&protos, &["../proto"])?;
    fs::write(
        Path::new(&env::var("OUT_DIR")?).join("manual.rs"),
        manual()?,
    )?;

    // Only tonic-both needs the rest: tonic's own stubs for the greeter.
    let folder = Path::new(&env::var("OUT_DIR")?).join("tonic");
    fs::create_dir_all(&folder)?;
    tonic_prost_build::configure()
        .out_dir(folder)
        .build_transport(false)
        .extern_path(".greeter.v1", "::rdma_rpc_examples::pb")
        .compile_fds(protox::compile(&protos[..1], ["../proto"])?)?;
    Ok(())
}

/// A function for each block of Rust in these pages, for `tests/manual` to compile.
fn manual() -> Result<String, Box<dyn Error>> {
    let read = |path: &str| {
        println!("cargo::rerun-if-changed={path}");
        fs::read_to_string(path)
    };
    let (given, mut code) = (read("tests/manual/given.txt")?, String::new());
    for page in [
        "README",
        "docs/guide",
        "docs/balancing",
        "docs/gpu",
        "docs/grpc",
        "docs/operations",
        "docs/rails",
    ] {
        let (text, name) = (
            read(&format!("../{page}.md"))?,
            page.replace('/', "_").to_lowercase(),
        );
        assert!(text.contains("```rust\n"), "{page}.md has no code");
        for (number, rest) in text.split("```rust\n").enumerate().skip(1) {
            let (block, _) = rest.split_once("```").ok_or("a block has no end")?;
            code += &format!(
                "async fn {name}_{number}() -> Outcome {{\n{given}{{\n{block}}}\nOk(())\n}}\n"
            );
        }
    }
    Ok(code)
}
