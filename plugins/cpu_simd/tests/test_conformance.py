import inspect

import pytest
import torch
from kernel_core_cpu_simd._gradients import GRADIENTS
from kernel_core_cpu_simd._native import variants

import kernel_core as kc
from kernel_core.testing import assert_conforms

from .natives import op_of

OPS = sorted({op_of(name) for name, *_ in variants})
TAKE_EVERY_LAYOUT = {"rms_norm", "add_rms_norm", "layer_norm", "softmax", "gated_activation", "rope", "cross_entropy"}


@pytest.mark.slow
def test_every_variant_that_this_cpu_runs_keeps_its_ops_contract():
    features = {name for name, value in torch.cpu.get_capabilities().items() if value is True}
    runnable = {(op_of(name), f"cpu_simd/{each}") for name, each, needs, _ in variants if {*needs.split()} <= features}
    report = assert_conforms("cpu_simd", ops=sorted({op for op, _ in runnable}))
    passed = [each for each in report.results if each.status == "passed" and each.kernel != "cpu_simd/torch"]
    assert ("cpu_simd/torch", "passed") in {(each.kernel, each.status) for each in report.results}
    assert {(each.op, each.kernel) for each in passed} == runnable
    for each in passed:  # declining is no way to pass
        assert each.cases >= 20, each
        assert each.op not in TAKE_EVERY_LAYOUT or not each.declined, each
        assert each.op not in GRADIENTS or each.gradients >= 20, each


@pytest.mark.parametrize("op", OPS)
def test_parameters_and_defaults_are_the_ops(op, native):
    def parameters(fn):
        listed = inspect.signature(fn).parameters.values()
        return [(p.name, p.kind, p.default) for p in listed if p.name not in ("backend", "device_type")]

    assert parameters(native(op)) == parameters(getattr(kc.ops, op))
