"""Conformance of the variants that this CPU cannot run, and of all of them under the sanitizers.

`pytest -m emulated -k "neon and rope"` builds and runs one op in one mode. KC_ALL_CASES=1 goes beyond the edge sizes.
"""

import os
import platform
from dataclasses import replace
from functools import cache
from itertools import product
from unittest.mock import patch

import pytest
import torch
from kernel_core_cpu_simd import _kernels, _native

import kernel_core as kc
from kernel_core.testing import assert_conforms, assert_matches

from .. import test_product_gradients as product_gradients
from .. import test_products as products
from ..test_attention import assert_generated_calls_match
from ..test_attention_gradients import assert_generated_gradients_match
from ..test_sources import assert_accurate, compile_for
from .builds import ARM_COMPILER, ROOT, SOURCES, build, require, run
from .remote import Driver, Interpreter, is_runnable, load_binary

pytestmark = pytest.mark.emulated

OPS = sorted(set(SOURCES.values()))
MODES = ["neon", "cortex_a53", "avx512", "sanitized", "nehalem", "haswell"]
# The other modes run variants whose gradients the conformance suite checks on this CPU.
MODES_WITH_GRADIENTS = {"neon", "avx512", "sanitized"}
# An OpenBLAS that is pinned to a later core runs AVX while NumPy is imported. Ivy Bridge has that, and still no AVX2.
WITHOUT_AVX2 = "IvyBridge" if os.environ.get("OPENBLAS_CORETYPE") else "Nehalem"
QEMU_CPUS = {"neon": "neoverse-n1", "cortex_a53": "cortex-a53", "nehalem": WITHOUT_AVX2, "haswell": "Haswell"}
BEST_VARIANT = {"neon": "neon", "cortex_a53": "portable", "avx512": "avx512", "nehalem": "portable", "haswell": "avx2"}


def require_x86():
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 Python")


class Machines:
    """Starts each mode once, with kernels for `ops`."""

    def __init__(self, ops, folder):
        self._ops, self._folder, self.started = ops, folder, []
        self.process, self._avx512 = cache(self._start), cache(self._load_avx512)

    def variants(self, mode):
        """Rows like those of `_native.variants`."""
        if mode == "avx512":
            rows = self._avx512()
        else:
            process = self.process(mode)
            rows = [(v.op, v.name, v.features, process.function(v)) for v in process.variants if v.runnable]
        return [row for row in rows if row[1] == BEST_VARIANT.get(mode, row[1])]

    def _load_avx512(self):
        require_x86()
        runnable = [is_runnable(fn) for _, name, _, fn in _native.variants if name == "avx512"]
        if runnable and all(runnable):
            return _native.variants
        require("/usr/include/simde")
        return load_binary(build("simde", self._ops, self._folder / "simde")).variants

    def _start(self, mode):
        if mode == "sanitized":
            process = self._sanitized()
        elif mode in ("neon", "cortex_a53"):
            require("qemu-aarch64")
            system = dict(CMAKE_SYSTEM_NAME="Linux", CMAKE_SYSTEM_PROCESSOR="aarch64")
            driver = build("arm", self._ops, self._folder / mode, compiler=ARM_COMPILER, **system)
            process = Driver(["qemu-aarch64", "-cpu", QEMU_CPUS[mode], driver])
        else:
            require_x86()
            require("qemu-x86_64")
            process = Interpreter(prefix=["qemu-x86_64", "-cpu", QEMU_CPUS[mode]])
        self.started.append(process)
        return process

    def _sanitized(self):
        """The widest variants that this CPU runs."""
        widest = {}
        for op, _, _, fn in sorted(_native.variants, key=lambda row: len(row[2])):
            if is_runnable(fn):
                widest[op] = fn.__doc__.split()[-1].rstrip(".")
        binary = build("sanitized", self._ops, self._folder / "sanitized", TARGETS=";".join(sorted({*widest.values()})))
        # The sanitizer must load first, and finds the C++ runtime's exception functions only if that is loaded too.
        libraries = [run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
        env = dict(LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0")
        return Interpreter(binary=[binary], env=env)


@pytest.fixture(scope="module")
def machines(request, tmp_path_factory):
    tests = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    ops = {item.callspec.params.get("op", "rms_norm") for item in tests}
    ops |= {"linear"} if "low_rank_add" in ops else set()  # its gradient is made of linear's passes
    machines = Machines(ops, tmp_path_factory.mktemp("binaries"))
    yield machines
    for process in machines.started:
        process.stop()


class StandIn:
    """A backend with cpu_simd's own declarations, over other functions."""

    def __init__(self, variants, *, gradients):
        self._variants, self._changes = variants, dict(features=()) | ({} if gradients else dict(gradient=None))

    @kc.hookimpl
    def provides_backend(self):
        return kc.Backend("stand_in", device_type="cpu")

    @kc.hookimpl
    def kernel_for_op(self, op):
        with patch.object(_kernels, "variants", self._variants):
            kernels = _kernels.kernels_for(op.name)
        return [replace(each, **self._changes) for each in kernels if each.name in {row[1] for row in self._variants}]


def grouped(*modes):
    """With `--dist loadgroup`, one worker starts each mode."""
    return [pytest.param(mode, marks=pytest.mark.xdist_group(mode)) for mode in modes]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("mode", grouped(*MODES))
def test_conforms(machines, mode, op):
    variants = machines.variants(mode)
    if op not in {row[0] for row in variants}:
        # Only a kernel that names its targets may lack one.
        assert all("// targets: " in path.read_text() for path in SOURCES if SOURCES[path] == op)
        pytest.skip(f"{op} has no variant for this CPU")
    plugin = StandIn(variants, gradients=mode in MODES_WITH_GRADIENTS)
    kc.register(plugin)
    try:
        assert_conforms("stand_in", ops=op, quick=not os.environ.get("KC_ALL_CASES"), isolate=mode == "avx512")
    finally:
        kc.unregister(plugin)


@pytest.mark.parametrize("op", ["attention"])
@pytest.mark.parametrize("mode", grouped("neon", "avx512", "sanitized"))
def test_tiles_of_every_size_meet_every_mask(machines, mode, op):
    (attention,) = [fn for name, *_, fn in machines.variants(mode) if name == op]
    assert_generated_calls_match(attention, 60 if mode == "neon" else 150)
    assert_generated_gradients_match(finder(machines, mode)("attention_backward"), 15 if mode == "neon" else 40)


def finder(machines, mode):
    """Like the `native` fixture."""
    return {op: fn for op, *_, fn in machines.variants(mode)}.__getitem__


@pytest.mark.parametrize("op", ["linear", "quantized_linear", "quantized_matmul"])
@pytest.mark.parametrize("mode", grouped("neon", "avx512", "sanitized"))
def test_products_at_every_tile_size(machines, mode, op):
    """Tiles differ between instruction sets, and the quick cases are too small to fill the widest."""
    native = finder(machines, mode)
    if op == "quantized_linear":
        for bits, rounded in product((8, 4), (False, True)):
            products.test_quantized_linear_at_every_tile_and_group_size(native, bits, rounded)
        for bits, rows in product((8, 4), (1, 9)):
            products.test_extreme_codes_and_levels_are_summed_exactly(native, bits, rows)
        for bits in (8, 4):
            product_gradients.test_codes_at_every_tile_and_group_size(native, bits)
        return
    for layout in ("dense", "transposed"):
        getattr(products, f"test_{op}_at_every_tile_size")(native, layout)
    if op == "linear":
        product_gradients.test_dense_passes_at_every_tile_size(native)
    if op == "quantized_matmul":
        for rows, transposed in product((1, 9), (False, True)):
            products.test_int8_extremes_are_exact_for_few_rows_and_many(native, rows, transposed)


STREAMING = {
    "add_rms_norm": lambda x, row: (x, x, row),
    "gated_activation": lambda x, row: (x, x),
    "layer_norm": lambda x, row: (x, row, row),
    "rms_norm": lambda x, row: (x, row),
    "rope": lambda x, row: (x, *row.chunk(2)),
    "softmax": lambda x, row: (x,),
}


@pytest.mark.parametrize("op", STREAMING)
@pytest.mark.parametrize("mode", grouped("neon", "avx512", "sanitized"))
def test_streamed_outputs(machines, mode, op):
    """These outgrow small_cache.cpp. Rows of 1032 elements start at each multiple of 16 or 32 bytes in a line."""
    torch.manual_seed(0)
    for dtype, width in product(products.FLOATS, (128, 1032, 4128)):
        arguments = STREAMING[op](torch.randn(17, width).to(dtype), torch.randn(width).to(dtype))
        assert_matches(op, finder(machines, mode)(op)(*arguments), *arguments)


@pytest.mark.parametrize("mode", grouped("nehalem", "haswell"))
def test_an_older_cpu_gets_the_next_kernel_down(machines, mode):
    process, x = machines.process(mode), torch.randn(3, 77)
    chosen, result = process.call("rms_norm", dict(x=x))
    assert chosen == BEST_VARIANT[mode]
    assert_matches("rms_norm", result, x)
    assert {each.name for each in process.variants if each.runnable} == {"portable", chosen}


@pytest.mark.parametrize(("mode", "target"), [("neon", "neon"), ("cortex_a53", "portable")])
def test_elementary_functions_on_arm(mode, target, tmp_path):
    require(ARM_COMPILER, "qemu-aarch64")
    compile_for(
        target, "-O1", "-static", ROOT / "tests/math_check.cpp", "-o", tmp_path / "check", compiler=ARM_COMPILER
    )
    assert_accurate(run("qemu-aarch64", "-cpu", QEMU_CPUS[mode], tmp_path / "check"))


@pytest.mark.parametrize("mode", grouped("neon", "cortex_a53"))
def test_only_an_arm_core_with_dot_product_gets_its_kernels(machines, mode):
    process = machines.process(mode)
    assert {each.name for each in process.variants if each.runnable} == {"portable", BEST_VARIANT[mode]}
    cpu = kc.Device("cpu", arch="arm64", features={"neon", "dot"} if mode == "neon" else {"neon"})
    rows = [(each.op, each.name, each.features, process.function(each)) for each in process.variants]
    with patch.object(_kernels, "variants", rows), kc.use(kernels=_kernels.kernels_for("rms_norm")):
        assert kc.explain("rms_norm", torch.ones(4), assume=cpu).chosen.name == BEST_VARIANT[mode]
