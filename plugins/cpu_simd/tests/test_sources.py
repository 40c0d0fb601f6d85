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


def run(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compile_for(target, *arguments, compiler="c++"):
    header = f'-DKC_TARGET_HEADER="simd/{target}.h"'
    run(compiler, "-std=c++17", "-ffp-contract=off", f"-I{ROOT / 'csrc'}", header, *FLAGS[target], *arguments)


def assert_accurate(report):
    errors = {name: float(error) for name, error in map(str.split, report.splitlines())}
    assert all(errors[name] <= worst for name, worst in WORST_ERROR.items()), errors


def test_elementary_functions_are_accurate_and_keep_their_limits(variant, native, tmp_path):
    native("gated_activation")
    compile_for(variant, "-O1", ROOT / "tests/math_check.cpp", "-o", tmp_path / "check")
    assert_accurate(run(tmp_path / "check"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86-64")
@pytest.mark.parametrize("source", sorted((ROOT / "csrc/kernels").glob("*.cpp")), ids=lambda path: path.stem)
def test_wide_code_cannot_leak_into_the_baseline(source, tmp_path):
    """Unoptimized, every inline function that is used shows as a symbol, whatever a compiler would have inlined."""
    compile_for("avx512_vnni", "-O0", "-DKC_SYMBOL=entry", "-c", source, "-o", tmp_path / "kernel.o")
    symbols = [
        line.split(maxsplit=2)[1:] for line in run("nm", "-C", "--defined-only", tmp_path / "kernel.o").splitlines()
    ]
    shared = [name for kind, name in symbols if kind.isupper() or kind in "uvw"]
    assert [name for name in shared if not name.startswith("DW.ref.")] == ["kc::entry"]
    assert not [name for _, name in symbols if re.search("_GLOBAL__sub_I|static_initialization", name)]
