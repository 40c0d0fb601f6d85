# mypy: disable-error-code="import-untyped"
"""Compile, for a GPU that is not here, exactly what the launchers would, and inspect the binaries.

`python -m gpu_check.compiler sm_90 [--only PATTERN] [--all]` lists the binaries, and exits with 1 if one is unfit.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from kernel_core_triton import _blas

import kernel_core as kc

from . import cards, models

# Their time is the time to move their tensors. The others take a few values for each row, or feed matrix units.
MEMORY_BOUND = {
    *("norm_forward", "norm_backward", "norm_row_sums", "softmax_forward", "softmax_backward", "gated_forward"),
    *("gated_backward", "rotate", "cross_entropy_forward", "cross_entropy_backward", "project"),
    "turn_and_store",
}
PRODUCTS = {"attend", "quantized_tiles", "quantized_tiles_backward", "quantized_product"}
_FEW_LOADS = 32  # of single 16-bit values, such as a mask's


@dataclass(frozen=True)
class Binary:
    name: str
    threads: int
    registers: int
    spilled: int  # bytes, or on AMD registers
    shared: int
    wide_loads: bool
    narrow_loads: int
    matrix_units: bool


def stub_driver(arch: str) -> list[Any]:
    """From now on, a launch compiles for `arch` and runs nothing. The list receives the binaries of each new plan."""
    import triton
    from triton.backends.compiler import GPUTarget

    nvidia, launched = cards.backend_of(arch) == "cuda", []
    target = GPUTarget(
        "cuda" if nvidia else "hip", int(arch[3:]) if nvidia else arch, cards.target_for(arch).tuning.warp_size
    )
    utils = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": 2**30}, load_binary=lambda *_: (0, 0, 0, 0, 2**30)
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        launcher_cls=lambda *_: lambda *_: None,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def noting(self: Any, *args: Any, **options: Any) -> Any:
        launched.append(run(self, *args, **options))
        return launched[-1]

    triton.JITFunction.run = noting
    _blas.multiply_into = lambda *_: None  # a head's products would take minutes here
    os.environ["KERNEL_CORE_GPU_CHECK"] = "debug"
    return launched


def inspected(kernel: Any) -> Binary:
    threads, shared = kernel.metadata.num_warps * kernel.metadata.target.warp_size, kernel.metadata.shared
    if "cubin" in kernel.asm:
        from triton import knobs

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        text, registers, spilled = kernel.asm["ptx"], _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        wide = r"ld\.global[\w.:]*\.(v4\.b32|v2\.b64)|cp\.async\.cg\.shared\.global.*0x10"
        narrow = r"ld\.global(\.[\w:]+)*(?<!v[24])\.b16"
        matrix = r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)"
    else:
        text = kernel.asm["amdgcn"]
        registers, spilled = _number(r"\.vgpr_count:\s*(\d+)", text), _number(r"\.vgpr_spill_count:\s*(\d+)", text)
        spilled = spilled or _number(r"\.private_segment_fixed_size:\s*(\d+)", text)
        wide, matrix = r"(global|buffer)_load_(dwordx4|b128)", r"\bv_(mfma|wmma)"
        narrow = r"(global|buffer)_load_(ushort|u16|d16|short)"
    loads = bool(re.search(wide, text)), len(re.findall(narrow, text))
    return Binary(kernel.name, threads, registers, spilled, shared, *loads, bool(re.search(matrix, text)))


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))


def through_torch(backend: str) -> list[str]:
    """The kernels that go ahead of Triton's, and that would compute on the CPU."""
    names = {name for op in kc.ops.__all__ for name in cards.kernel_names(cards.backend_of(backend), op)}
    return [f"{backend}/{name}" for name in names if re.search("torch|sdpa|blas", name)]


def run_on_empty_tensors(workload: models.Workload, backend: str) -> None:
    """Nothing touches the tensors' pages, so real sizes cost no memory. Targets are read, and must be classes."""

    def empty(name: str, spec: kc.TensorSpec) -> torch.Tensor:
        tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype)
        return tensor.zero_() if name == "target" else tensor

    arguments = models.made(workload.specs, empty)
    result = getattr(kc.ops, workload.op)(**arguments, backend=backend)
    outputs = result if isinstance(result, tuple) else (result,)
    if outputs[0].requires_grad:
        leaves = [each for each in arguments.values() if getattr(each, "requires_grad", False)]
        torch.autograd.grad(outputs, leaves, [torch.empty_like(each) for each in outputs])


def _steps(model: models.Model, dtype: torch.dtype) -> Iterator[tuple[str, models.Workload]]:
    phases = {
        "decode": (1, 4001),
        "batch": (8, 4000),
        "chunk": (48, 4000),
        "prefill": (2048, 2048),
        "training": (2048, 2048),
    }
    for phase, (tokens, keys) in phases.items():
        for each in models.workloads(model, dtype, tokens, keys, training=phase == "training"):
            yield f"{model.name} {str(dtype).removeprefix('torch.')} {phase} {each.label}", each


def _extras(dtype: torch.dtype) -> Iterator[tuple[str, models.Workload]]:
    """The paths that the models leave out."""

    def spec(*shape: int) -> kc.TensorSpec:
        return kc.TensorSpec(shape, dtype=dtype, requires_grad=True)

    def fixed(*shape: int) -> kc.TensorSpec:
        return kc.TensorSpec(shape, dtype=dtype)

    def turned(outputs: int, inputs: int) -> kc.TensorSpec:
        return kc.TensorSpec((outputs, inputs), (1, outputs), dtype)

    centring = dict(norm="layer", norm_weight=fixed(768), norm_bias=fixed(768))
    table, zero = fixed(2048, 32), kc.TensorSpec((1, 1), dtype=torch.int32)
    calls: dict[str, dict[str, Any]] = {
        "rms_norm of Llama-3-405B": dict(x=spec(2048, 16_384), weight=spec(16_384)),
        "layer_norm of MT-NLG": dict(x=spec(2048, 20_480), weight=spec(20_480), bias=spec(20_480)),
        "softmax of scores": dict(x=spec(8, 12, 512, 512)),
        "rope of GPT-J": dict(x=spec(1, 16, 2048, 256), cos=table, sin=table, interleaved=True),
        "norm_linear of GPT-2": dict(
            x=fixed(1, 768), weight=turned(3072, 768), bias=fixed(3072), activation="gelu_tanh", **centring
        ),
        "norm_linear of GPT-2 in int8": dict(
            x=fixed(1, 768), weight=kc.QuantizedSpec((3072, 768)), bias=fixed(3072), activation="gelu", **centring
        ),
        "linear_add of GPT-2": dict(
            x=fixed(1, 3072), weight=turned(768, 3072), residual=fixed(1, 768), bias=fixed(768)
        ),
        "quantized_linear of 4096 x 4096": dict(x=fixed(1, 4096), weight=kc.QuantizedSpec((4096, 4096), 4)),
        "linear_cross_entropy of GPT-2, with a bias and a soft cap": dict(
            x=spec(1024, 768),
            weight=fixed(50_257, 768),
            target=kc.TensorSpec((1024,), dtype=torch.int64),
            bias=spec(50_257),
            softcap=30.0,
        ),
        "cached_attention of Gemma 3": dict(
            q=fixed(1, 4, 1, 256),
            **dict.fromkeys("kv", fixed(1, 1, 1, 256)),
            **dict.fromkeys(("keys", "values"), fixed(1, 1, 300, 256)),
            **dict.fromkeys(("cos", "sin"), fixed(1, 1, 128)),
            **dict.fromkeys(("q_norm", "k_norm"), fixed(256)),
            offset=1.0,
        ),
        "quantized_matmul with zeros": dict(
            a=kc.TensorSpec((512, 768), dtype=torch.int8),
            b=kc.TensorSpec((768, 3072), dtype=torch.int8),
            a_zero=zero,
            b_zero=zero,
        ),
    }
    for label, specs in calls.items():
        yield f"{str(dtype).removeprefix('torch.')} {label}", models.Workload(label.split()[0], label, specs)


def _short_training(dtype: torch.dtype) -> Iterator[tuple[str, models.Workload]]:
    """The tiles and formats of quantized layers that the models' training leaves out."""
    prefix, target = f"{str(dtype).removeprefix('torch.')} short", kc.TensorSpec((48,), dtype=torch.int64)
    for rows, bits in product((16, 48), (4, 8)):
        x = kc.TensorSpec((rows, 576), dtype=dtype, requires_grad=True)
        layer = dict(x=x, weight=kc.QuantizedSpec((49_152, 576), bits))
        yield f"{prefix} quantized_linear int{bits}, {rows} rows", models.Workload("quantized_linear", "", layer)
    yield f"{prefix} linear_cross_entropy int8", models.Workload("linear_cross_entropy", "", dict(layer, target=target))


def matrix(*, everything: bool) -> Iterator[tuple[str, models.Workload]]:
    """Every model in every dtype or, by default, enough of them to reach each kernel and each kind of tile."""
    if everything:
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            yield from (step for model in models.MODELS for step in _steps(model, dtype))
            yield from _extras(dtype)
            yield from _short_training(dtype)
        return
    yield from _steps(models.LLAMA_3, torch.bfloat16)
    yield from _extras(torch.bfloat16)
    for model, dtype, wanted in (
        (models.GEMMA_2, torch.bfloat16, "(decode|prefill) attention|gated"),
        (models.SMOL, torch.float16, "(decode|prefill) (attention|quantized_linear int4)|training rms"),
        (models.SMOL, torch.float32, "prefill (attention with|quantized_matmul float)|training quantized_linear int4"),
    ):
        yield from (step for step in _steps(model, dtype) if re.search(wanted, step[0]))


def faults(binary: Binary, workload: models.Workload, arch: str) -> list[str]:
    first = next(iter(workload.specs.values()))
    # Rows of an odd width, such as GPT-2's vocabulary, do not start at multiples of 16 bytes.
    needs_wide = binary.name in MEMORY_BOUND and first.shape[-1] % 16 == 0
    needs_matrix = binary.name in PRODUCTS and first.dtype != torch.float32
    found = {
        "spills registers": binary.spilled,
        "needs too much shared memory": binary.shared > cards.target_for(arch).tuning.shared_memory,
        "has too many threads": binary.threads > 512,
        "has no 16-byte load": needs_wide and not binary.wide_loads,
        "loads many single values": binary.name == "attend" and binary.narrow_loads > _FEW_LOADS,
        "uses no matrix unit": needs_matrix and not binary.matrix_units,
    }
    return [fault for fault, present in found.items() if present]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch")
    parser.add_argument("--only", default="", metavar="PATTERN", help="only the calls whose label matches")
    parser.add_argument("--all", action="store_true", help="every model in every dtype")
    options = parser.parse_args()
    launched, backend = stub_driver(options.arch), cards.register_on_the_cpu(options.arch)
    seen, unfit = set(), 0
    for label, workload in matrix(everything=options.all):
        with kc.use(disable=through_torch(backend)):
            chosen = kc.explain(workload.op, **workload.specs, backend=backend).chosen
        if chosen is None or chosen.backend != backend or not re.search(options.only, label):
            continue
        run_on_empty_tensors(workload, chosen.id)
        for kernel in launched:
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                binary = inspected(kernel)
                found = faults(binary, workload, options.arch)
                unfit += bool(found)
                usage = f"{binary.threads:3} threads {binary.registers:3} registers {binary.shared:6} shared"
                print(f"{binary.name:22} {usage}  {label}{''.join(f'; UNFIT: {each}' for each in found)}", flush=True)
        launched.clear()
    print(f"{options.arch}: {len(seen)} binaries, {unfit} unfit")
    return int(unfit > 0 or not seen)


if __name__ == "__main__":
    sys.exit(main())
