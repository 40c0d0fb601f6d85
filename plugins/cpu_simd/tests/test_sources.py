"""Checks that compile the C++ sources themselves."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
FLAGS = {"portable": [], "avx2": AVX2, "avx512": AVX512, "avx512_vnni": [*AVX512, "-mavx512vnni"]}
FLAGS["neon"] = ["-march=armv8.2-a+dotprod"]
WORST_ERROR = {"exp": 2e-7, "tanh": 5e-7, "quick_exp": 1, "normal_cdf": 1}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86-64")


def run(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compile_for(target, *arguments, compiler="c++"):
    macros = [f'-DKC_TARGET_HEADER="simd/{target}.h"', f"-DKC_TARGET={target}"]
    macros.append(f"-DKC_FLOAT_TARGET={target.removesuffix('_vnni')}")
    run(compiler, "-std=c++17", "-ffp-contract=off", f"-I{ROOT / 'csrc'}", *macros, *FLAGS[target], *arguments)


def assert_accurate(report):
    errors = {name: float(error) for name, error in map(str.split, report.splitlines())}
    assert all(errors[name] <= worst for name, worst in WORST_ERROR.items()), errors


def test_elementary_functions_are_accurate_and_keep_their_limits(variant, native, tmp_path):
    native("gated_activation")
    compile_for(variant, "-O1", ROOT / "tests/math_check.cpp", "-o", tmp_path / "check")
    assert_accurate(run(tmp_path / "check"))


def exports(source, target, folder):
    """Unoptimized, every inline function that is used shows as a symbol, whatever a compiler would have inlined."""
    compile_for(target, "-O0", "-DKC_SYMBOL=entry", "-c", source, "-o", folder / "kernel.o")
    symbols = [
        line.split(maxsplit=2)[1:] for line in run("nm", "-C", "--defined-only", folder / "kernel.o").splitlines()
    ]
    assert not [name for _, name in symbols if re.search("_GLOBAL__sub_I|static_initialization", name)]
    shared = [(kind, name) for kind, name in symbols if kind.isupper() or kind in "uvw"]
    return [(kind, name) for kind, name in shared if not name.startswith("DW.ref.")]


def each_source(folder):
    return pytest.mark.parametrize("source", sorted((ROOT / folder).glob("*.cpp")), ids=lambda path: path.stem)


@on_x86
@each_source("csrc/kernels")
def test_wide_code_cannot_leak_into_the_baseline(source, tmp_path):
    assert [name for _, name in exports(source, "avx512_vnni", tmp_path)] == ["kc::entry"]


@on_x86
@each_source("csrc/shared")
def test_shared_code_exports_only_functions_named_after_its_target(source, tmp_path):
    target = "avx512_vnni" if re.search("^// targets: .*avx512_vnni", source.read_text(), re.MULTILINE) else "avx512"
    symbols = exports(source, target, tmp_path)
    assert symbols
    assert [(kind, name) for kind, name in symbols if kind != "T" or not name.startswith(f"kc::{target}::")] == []
