import inspect

import pytest
import torch
from kernel_core_cpu_simd._native import variants

import kernel_core as kc
from kernel_core.testing import assert_matches, samples

OPS = sorted({op for op, *_ in variants})
DECLINED = {
    "scales along the sum",
    "square, scales along the sum",
    "a scale for each element",
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_every_sample_matches_the_reference(op, dtype, variant, native):
    native(op)
    ran = 0
    for name, kwargs in samples(op, dtype):
        try:
            if op == "quantized_matmul" and (name in DECLINED or kwargs["a"].is_floating_point()):
                with pytest.raises(kc.NoKernelError, match=r"varies along K|int8 by int8"):
                    kc.ops.quantized_matmul(**kwargs, backend=f"cpu_simd/{variant}")
                continue
            assert_matches(op, getattr(kc.ops, op)(**kwargs, backend=f"cpu_simd/{variant}"), **kwargs)
            ran += 1
        except Exception as error:
            error.add_note(f"sample: {name}")
            raise
    assert ran >= 20


@pytest.mark.parametrize("op", OPS)
def test_parameters_and_defaults_are_the_ops(op, native):
    def parameters(fn):
        listed = inspect.signature(fn).parameters.values()
        return [(p.name, p.kind, p.default) for p in listed if p.name not in ("backend", "device_type")]

    assert parameters(native(op)) == parameters(getattr(kc.ops, op))
