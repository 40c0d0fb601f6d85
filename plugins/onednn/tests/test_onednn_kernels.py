"""The kernels' results, without the limits on speed. Each runs natively wherever the CPU allows."""

import platform
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from kernel_core_onednn import KERNELS, _linear, _quantized_matmul

import kernel_core as kc
from kernel_core.testing import assert_conforms, assert_matches, samples

FEATURES = {name for name, present in torch.cpu.get_capabilities().items() if present is True}
BY_NAME = {kernel.name: kernel for kernel in KERNELS}
NATIVE = {name for name, kernel in BY_NAME.items() if set(kernel.features) <= FEATURES}
HAS_VNNI = bool(NATIVE & {"avx512_vnni", "avx_vnni"})

pytestmark = pytest.mark.skipif("float32" not in NATIVE, reason=f"no AVX2 on this {platform.machine()} CPU")


@pytest.fixture
def offer():
    """Registers kernels as the backend "lifted", to which the plugin's hook does not apply."""
    offered = []
    plugin = SimpleNamespace(
        provides_backend=kc.hookimpl(lambda: kc.Backend("lifted", "cpu")), kernel_for_op=kc.hookimpl(lambda op: offered)
    )
    kc.register(plugin)
    yield lambda *kernels: offered.extend(kernels)
    kc.unregister(plugin)


@pytest.fixture(autouse=True)
def _unchecked():
    """Each test begins and ends without a remembered verdict."""
    _linear._fault.cache_clear()
    _quantized_matmul._fault.cache_clear()
    yield
    _linear._fault.cache_clear()
    _quantized_matmul._fault.cache_clear()


def right_on(kernel, cases):
    """The names of the cases that the kernel takes."""
    op, (weight,), taken = getattr(kc.ops, kernel.op), kernel.prepare, set()
    for name, given in cases:
        frozen = given | {weight: kc.freeze(given[weight])}
        if kc.explain(op, **frozen, backend="lifted").chosen:
            assert_matches(op, op(**frozen, backend="lifted"), **given)
            taken.add(name)
    return taken


@pytest.mark.parametrize("name", BY_NAME)
def test_a_kernel_is_right_on_its_ops_samples(offer, name):
    if name not in NATIVE:
        pytest.skip(f"this CPU lacks {BY_NAME[name].features[0]}")
    offer(kernel := BY_NAME[name])
    assert len(right_on(kernel, samples(kernel.op, torch.bfloat16 if name == "bfloat16" else torch.float32))) >= 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_is_right_on_any_cpu_for_weights_of_seven_bits_which_cannot_saturate(offer, dtype):
    offer(kernel := replace(BY_NAME["avx_vnni"], features=(), prepare={"b": _quantized_matmul._reordered}))
    cases = dict(samples("quantized_matmul", dtype))
    usual, longest = cases["BERT prefill"], torch.full((1 << 16, 2), 127, dtype=torch.int8)
    cases |= {
        "the longest sum": dict(a=longest.T, b=~longest),
        "one scale": usual | dict(a_scale=torch.tensor(0.5), b_scale=torch.tensor(3.0)),
        "strided": usual | dict(a=usual["a"].T.contiguous().T, b_scale=torch.rand(400)[::2]),
        "its own": _quantized_matmul._samples(dtype)[1],
    }
    taken = right_on(kernel, [(name, given | {"b": given["b"] >> 1}) for name, given in cases.items()])
    assert cases.keys() - taken == {
        *("zero points", "floating zero points", "one scale and zero", "floating a", "floating a with zeros"),
        *("scales along the sum", "square, scales along the sum", "a scale for each element", "NaN in a"),
        *("sums past 2**31", "zero terms", "zero columns"),
    }


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_one_pack_serves_any_rows_and_threads(offer, name):
    if name not in NATIVE:
        pytest.skip(f"this CPU lacks {BY_NAME[name].features[0]}")
    offer(BY_NAME[name])
    x, weight, bias = (torch.randn(shape).to(getattr(torch, name)) for shape in ((300, 200), (130, 200), (260,)))
    frozen, threads = kc.freeze(weight), torch.get_num_threads()
    try:
        for count, rows in ((1, 17), (2, 1), (3, 300), (1, 64)):
            torch.set_num_threads(count)
            result = kc.ops.linear(x[:rows], frozen, bias[::2], backend="lifted")
            assert_matches("linear", result, x[:rows], weight, bias[::2])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.slow
def test_the_backend_conforms():
    report = assert_conforms("onednn")
    assert {each.kernel for each in report.results if each.status == "passed"} == {f"onednn/{name}" for name in NATIVE}


@pytest.mark.slow
def test_the_kernels_conform_outside_the_limits_on_speed(offer):
    offer(*[replace(kernel, samples=None) for kernel in KERNELS])
    passed = [each for each in assert_conforms("lifted").results if each.status == "passed"]
    assert {each.kernel for each in passed if each.cases >= 30} == {f"lifted/{name}" for name in NATIVE}


@pytest.mark.skipif(HAS_VNNI, reason="the CPU must be one on which oneDNN saturates")
def test_a_saturating_product_is_found_and_the_next_kernel_runs(offer):
    offer(replace(BY_NAME["avx_vnni"], features=()))
    given = dict(samples("quantized_matmul"))["-128 and 127"]
    frozen = given | {"b": kc.freeze(given["b"])}
    assert_matches("quantized_matmul", kc.ops.quantized_matmul(**frozen), **given)
    assert "it saturates without VNNI" in str(kc.explain("quantized_matmul", **frozen))


def test_torchs_unsafe_cache_is_refused(monkeypatch):
    monkeypatch.setenv("ONEDNN_CACHE_CONTEXT_UNSAFE", "1")
    with pytest.raises(kc.KernelUnavailable, match="ONEDNN_CACHE_CONTEXT_UNSAFE"):
        _quantized_matmul.pack(torch.ones(4, 4, dtype=torch.int8))


@pytest.mark.skipif(bool(FEATURES & {"avx512_bw", "avx_ne_convert"}), reason="the CPU must be one that torch refuses")
def test_torchs_refusal_of_bfloat16_is_a_reason():
    with pytest.raises(kc.KernelUnavailable, match="torch cannot run"):
        _linear.pack(torch.ones(4, 4, dtype=torch.bfloat16))


def in_float32(x, weight, bias):
    return F.linear(x.float(), weight.float(), bias.float()).to(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "product", "is_right"),
    [
        (torch.float32, in_float32, True),
        (torch.float32, lambda x, weight, bias: in_float32(x.half().float(), weight, bias), False),  # as TF32 does
        (torch.bfloat16, in_float32, True),
        (torch.bfloat16, lambda x, weight, bias: in_float32(x, weight, 0 * bias) + bias, False),
    ],
)
def test_the_known_answer_tells_a_right_linear_from_one_that_rounds_early(monkeypatch, dtype, product, is_right):
    monkeypatch.setattr(_linear, "_reordered", lambda weight: weight)
    monkeypatch.setattr(_linear, "linear", product)
    assert (_linear._fault(dtype) is None) == is_right


@pytest.mark.parametrize(("corrected_in", "is_right"), [(torch.float64, True), (torch.float32, False)])
def test_the_known_answer_tells_an_exact_int8_product_from_a_rounded_one(monkeypatch, corrected_in, is_right):
    def product(a, b):
        return (((a.double() + 128) @ b.double()).to(corrected_in) - 128 * b.sum(0)).float()

    monkeypatch.setattr(_quantized_matmul, "_reordered", lambda b: b)
    monkeypatch.setattr(_quantized_matmul, "quantized_matmul", product)
    assert (_quantized_matmul._fault() is None) == is_right
