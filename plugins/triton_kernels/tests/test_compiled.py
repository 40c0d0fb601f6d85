"""What the launchers would compile on each card compiles, fits it, and loads 16 bytes at a time."""

import os
from dataclasses import replace

import pytest
import torch
from gpu_check import cards, compiler, models

ARCHITECTURES = list(cards.PROCESSORS)
KERNELS = {
    *compiler.MEMORY_BOUND,
    "cross_entropy_reduce",
    *compiler.PRODUCTS,
    "join_splits",
    "join_sums",
}


@pytest.mark.emulated
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kernel_compiles_and_fits(arch, python):
    lines = python("-m", "gpu_check.compiler", arch, *["--all"] * ("KC_ALL_CASES" in os.environ)).splitlines()
    assert {line.split()[0] for line in lines[:-1]} == KERNELS
    assert lines[-1].endswith(" 0 unfit")


@pytest.mark.emulated
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_a_growing_cache_stops_compiling(arch, python):
    """Sizes that change with every token must not reach Triton's specialization."""
    code = f"""
import torch
from gpu_check import cards, compiler, models
launched, backend = compiler.stub_driver({arch!r}), cards.register_on_the_cpu({arch!r})
for keys in (2, 3, 15, 16, 17, 100, 511, 512, 513, 1024, 4001, 40_000):
    for each in models.workloads(models.SMOL, torch.float16, 1, keys):
        if each.label in ("attention", "cached_attention"):
            compiler.run_on_empty_tensors(each, f"{{backend}}/decode")
for tokens in (1, 2, 16, 17, 1000):
    for each in models.workloads(models.SMOL, torch.float16, tokens, tokens):
        if each.op in ("rms_norm", "gated_activation"):
            compiler.run_on_empty_tensors(each, f"{{backend}}/triton")
print(*sorted({{each.hash: each.name for each in launched}}.values()))
"""
    assert python("-c", code).split() == [
        "attend",
        "attend",
        "gated_forward",
        "join_splits",
        "norm_forward",
        "turn_and_store",
    ]


@pytest.mark.emulated
def test_sizes_of_one_compile_though_triton_makes_them_constants(python):
    code = """
import torch, kernel_core as kc
from gpu_check import cards, compiler, models
launched, backend = compiler.stub_driver("sm_90"), cards.register_on_the_cpu("sm_90")
kc.configure(disable=compiler.through_torch(backend))
for training in (False, True):
    for each in models.workloads(models.Model("ones", 1, 1, 1, 1, 1, 1), torch.float16, 1, 1, training=training):
        if each.op in models.WITH_A_BACKWARD_KERNEL if training else each.op != "linear":
            compiler.run_on_empty_tensors(each, backend)
        if each.label == "quantized_linear int4":
            compiler.run_on_empty_tensors(each, f"{backend}/tiled")
print(*{each.name for each in launched})
"""
    assert set(python("-c", code).split()) == KERNELS - {"join_splits", "join_sums", "norm_row_sums"}


@pytest.mark.emulated
@pytest.mark.parametrize(("arch", "instruction"), [("sm_90", "__assertfail"), ("gfx942", "s_trap")])
def test_the_check_of_targets_is_in_the_binary(arch, instruction, python):
    code = f"""
import torch, kernel_core as kc
from gpu_check import cards, compiler
launched, backend = compiler.stub_driver({arch!r}), cards.register_on_the_cpu({arch!r})
kc.ops.cross_entropy(torch.empty(4, 128_256, dtype=torch.bfloat16), torch.arange(4), reduction="none", backend=backend)
print(launched[0].asm.get("ptx") or launched[0].asm["amdgcn"])
"""
    assert instruction in python("-c", code)


@pytest.mark.emulated
@pytest.mark.parametrize("arch", ["sm_90", "gfx1100"])
def test_a_tile_that_is_too_large_is_noticed(arch, python):
    code = f"""
import torch
from gpu_check import cards, compiler, models
from kernel_core_triton import Tile
launched, backend = compiler.stub_driver({arch!r}), cards.register_on_the_cpu({arch!r})
cards.target_for({arch!r}).tuning.int8_matmul[16] = Tile(128, 128, 32, warps=1)
workload = {{each.label: each for each in models.workloads(models.SMOL, torch.float16, 1, 1)}}["quantized_matmul int8"]
compiler.run_on_empty_tensors(workload, backend)
print(compiler.faults(compiler.inspected(launched[0]), workload, {arch!r}))
"""
    assert "spills registers" in python("-c", code)


def test_each_limit_on_a_binary_can_fail():
    workload = next(models.workloads(models.LLAMA_3, torch.bfloat16, 1, 1))
    unfit = compiler.Binary("project", 1024, 255, 8, 65 * 1024, wide_loads=False, narrow_loads=64, matrix_units=False)
    assert len(compiler.faults(unfit, workload, "gfx942")) == 4
    assert compiler.faults(replace(unfit, name="attend"), workload, "gfx942")[3:] == [
        "loads many single values",
        "uses no matrix unit",
    ]
    assert "needs too much shared memory" not in compiler.faults(unfit, workload, "gfx950")


@pytest.mark.emulated
def test_a_plan_hands_the_driver_what_tritons_own_launch_does(python, tmp_path):
    """Through Triton's real launcher, down to the bytes that the driver's library gets."""
    code = f"""
import ctypes, pathlib, torch, kernel_core as kc
from gpu_check import cards, stub
library, seen = stub.start(pathlib.Path({str(tmp_path)!r})), []
from kernel_core_triton._kernels.norms import norm_forward

@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint32), ctypes.POINTER(ctypes.c_void_p))
def noting(configuration, arguments):
    sizes = [8, 8, 8, 4, 4, 4, 4, 4, 4, 4]  # three addresses, five integers and two floats
    seen.append([*configuration[:7], *[ctypes.string_at(arguments[n], size) for n, size in enumerate(sizes)]])

ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(noting, ctypes.c_void_p).value
backend = cards.register_on_the_cpu("sm_90")
for _ in range(2):
    x, weight = torch.empty(7, 8192).half()[:, :4096], torch.empty(4096).half()
    out = kc.ops.rms_norm(x, weight, 0.25, offset=1.0, backend=f"{{backend}}/triton")
    arguments = x, None, weight, None, out, None, None, None, (0,), (8192, 1), None, 1, 0, 7, 4096, 0.25, 1.0
    norm_forward[(7,)](*arguments, False, False, ROWS=1, BLOCK=4096, num_warps=8, num_stages=1)
    assert seen.pop() == (ours := seen.pop()), ours
    assert ours[9] == out.data_ptr().to_bytes(8, "little") and ours[-1] == bytes([0, 0, 128, 63]), ours
print(len(norm_forward.device_caches[0][0]), ctypes.c_long.in_dll(library, "launches").value)
"""
    assert python("-c", code, TRITON_HOME=str(tmp_path)).split() == ["1", "4"]
