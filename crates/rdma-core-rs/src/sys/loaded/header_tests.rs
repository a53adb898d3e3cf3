//! Holds every declaration of this binding against the C headers, for x86-64 and aarch64.
//!
//! Each becomes a `_Static_assert`, so a cross compiler can check it with nothing run. The numbers
//! are those of the machine that runs the test. They hold on both, since the declarations use only
//! pointers and integers that the two lay out alike.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{constants::CONSTANTS, functions::EXPORTED, inline::OPERATIONS, structs::STRUCTS};
use crate::sys;

const COMPILERS: [&str; 2] = ["x86_64-linux-gnu-gcc", "aarch64-linux-gnu-gcc"];

const PRELUDE: &str = "
#include <stddef.h>
#include <rdma/rdma_cma.h>
#define MEMBER(type, field) __typeof__(((type *)0)->field)
";

pub(super) enum Extent {
    Whole,
    Prefix,
    Padded,
}

pub(super) struct Struct {
    pub(super) name: &'static str,
    pub(super) c_type: &'static str,
    pub(super) extent: Extent,
    pub(super) size: usize,
    pub(super) align: usize,
    pub(super) fields: &'static [Field],
}

pub(super) struct Field {
    pub(super) name: &'static str,
    pub(super) offset: usize,
    pub(super) size: usize,
}

/// The types are as Rust writes them.
pub(super) struct Function {
    pub(super) name: &'static str,
    pub(super) version: &'static str,
    pub(super) arguments: &'static [&'static str],
    pub(super) result: &'static str,
}

/// Lets a macro follow a default with an optional override.
pub(super) const fn last(choices: &[&'static str]) -> &'static str {
    choices[choices.len() - 1]
}

impl Struct {
    fn claims(&self) -> Vec<String> {
        let (c, size, align) = (self.c_type, self.size, self.align);
        let mut claims = vec![match self.extent {
            Extent::Whole => format!("sizeof({c}) == {size} && _Alignof({c}) == {align}"),
            Extent::Prefix => format!("sizeof({c}) >= {size} && _Alignof({c}) >= {align}"),
            Extent::Padded => format!("sizeof({c}) <= {size} && _Alignof({c}) <= {align}"),
        }];
        let named = self.fields.iter().filter(|it| !it.name.starts_with('_'));
        claims.extend(named.map(|Field { name, offset, size }| {
            format!("offsetof({c}, {name}) == {offset} && sizeof(MEMBER({c}, {name})) == {size}")
        }));
        claims
    }
}

impl Function {
    /// That `pointer`, a C expression, points to a function like this one.
    fn claim(&self, pointer: &str) -> String {
        let mut arguments = Vec::from_iter(self.arguments.iter().map(|it| c_type(it)));
        if arguments.is_empty() {
            arguments.push("void".into());
        }
        let (result, arguments) = (c_type(self.result), arguments.join(", "));
        format!("__builtin_types_compatible_p(__typeof__({pointer}), {result} (*)({arguments}))")
    }
}

fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(target) = rust.strip_prefix("*mut") {
        return format!("{} *", c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*const") {
        return format!("{} const *", c_type(target));
    }
    if let Some(declared) = STRUCTS.iter().find(|it| it.name == rust) {
        return declared.c_type.into();
    }
    match rust {
        "c_void" | "c_char" | "c_int" => rust["c_".len()..].into(),
        "c_uint" => "unsigned".into(),
        "u8" => "uint8_t".into(),
        "usize" => "size_t".into(),
        "ibv_event_type" => format!("enum {rust}"),
        _ => match rust.strip_suffix("::Type") {
            Some(name) => format!("enum {name}"),
            None => format!("struct {rust}"),
        },
    }
}

/// What `compiler` has against `claims`, if anything.
fn objections(compiler: &str, claims: &[String]) -> Option<String> {
    // A cross compiler finds its own libc first, and rdma-core's headers suit every architecture.
    let mut child = Command::new(compiler)
        .args("-fsyntax-only -idirafter /usr/include -x c -".split(' '))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|_| panic!("this test needs {compiler}, which scripts/test installs"));
    let mut input = child.stdin.take().unwrap();
    let mut source = PRELUDE.to_owned();
    source.extend(
        claims
            .iter()
            .map(|it| format!("_Static_assert({it}, \"{it}\");\n")),
    );
    std::thread::spawn(move || input.write_all(source.as_bytes()));
    let output = child.wait_with_output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

#[track_caller]
fn assert_in_c(claims: impl IntoIterator<Item = String>) {
    let claims = Vec::from_iter(claims);
    for compiler in COMPILERS {
        if let Some(objections) = objections(compiler, &claims) {
            panic!("{compiler} disagrees:\n{objections}");
        }
    }
}

#[test]
fn structs_are_laid_out_as_in_c() {
    assert_in_c(STRUCTS.iter().flat_map(Struct::claims));
}

#[test]
fn constants_have_their_values_in_c() {
    let for_both_bindings = [
        ("RDMA_OPTION_ID", sys::OPTION_LEVEL_ID.into()),
        ("RDMA_OPTION_ID_TOS", sys::OPTION_TOS.into()),
        ("RDMA_OPTION_ID_REUSEADDR", sys::OPTION_REUSEADDR.into()),
        ("RDMA_OPTION_ID_AFONLY", sys::OPTION_AFONLY.into()),
        ("RDMA_OPTION_ID_ACK_TIMEOUT", sys::OPTION_ACK_TIMEOUT.into()),
        ("IBV_FORK_UNNEEDED", sys::FORK_UNNEEDED.into()),
        ("IBV_LINK_LAYER_ETHERNET", sys::LINK_LAYER_ETHERNET.into()),
        (
            "IBV_ACCESS_RELAXED_ORDERING",
            sys::ACCESS_RELAXED_ORDERING.into(),
        ),
        (
            "offsetof(struct ibv_async_event, event_type)",
            std::mem::offset_of!(sys::AsyncEvent, kind) as i64,
        ),
    ];
    let all = CONSTANTS.iter().chain(&for_both_bindings);
    assert_in_c(all.map(|(name, value)| format!("{name} == {value}")));
}

#[test]
fn functions_have_their_types_in_c() {
    let exported = EXPORTED.iter().map(|it| it.claim(&format!("&{}", it.name)));
    let in_table = |it: &Function| it.claim(&format!("((struct ibv_context_ops *)0)->{}", it.name));
    assert_in_c(exported.chain(OPERATIONS.iter().map(in_table)));
}

#[test]
fn each_compiler_is_for_its_own_architecture_and_can_object() {
    let x86_64 = ["sizeof(pthread_mutex_t) == 40".to_owned()];
    let objected = COMPILERS.map(|compiler| objections(compiler, &x86_64));
    assert_eq!(objected[0], None);
    assert!(
        objected[1]
            .as_ref()
            .unwrap()
            .contains("static assertion failed")
    );
}

#[cfg(target_env = "gnu")]
#[test]
fn each_symbol_is_found_in_the_version_that_was_declared() {
    use std::ffi::CString;

    super::load().expect("this test needs libibverbs and librdmacm");
    for function in EXPORTED {
        let [name, version] = [function.name, function.version].map(|it| CString::new(it).unwrap());
        // SAFETY: the strings are terminated, and the results are only compared.
        let (found, declared) = unsafe {
            (
                libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()),
                libc::dlvsym(libc::RTLD_DEFAULT, name.as_ptr(), version.as_ptr()),
            )
        };
        assert_eq!(found, declared, "{name:?} is not {version:?}");
    }
}
