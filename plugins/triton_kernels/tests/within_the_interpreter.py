"""Run by test_interpreted.py in a process of its own, since starting the interpreter changes Triton for good."""

from dataclasses import replace
from functools import partial
from itertools import combinations
from math import inf, nan, prod
from types import SimpleNamespace

import pytest
import torch
from gpu_check import cards, compiler, interpreter, models
from kernel_core_triton import _failures, _probes, declare_kernels
from torch.utils.checkpoint import checkpoint

import kernel_core as kc
from kernel_core.testing import assert_matches

interpreter.start()
GPU = cards.register_on_the_cpu("sm_90")
UNTRIED = cards.register_on_the_cpu("sm_100")  # none of its checks comes to an end
TINY = models.Model("tiny", 48, 80, 4, 2, 16, 130, window=5, softcap=3.0)


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "debug")
    torch.manual_seed(0)


def run(op, *args, backend=GPU, **kwargs):
    with kc.use(disable=[f"{GPU}/torch", f"{GPU}/sdpa"]):
        return getattr(kc.ops, op)(*args, **kwargs, backend=backend)


def assert_right(op, *args, backend=GPU, **kwargs):
    assert_matches(op, run(op, *args, backend=backend, **kwargs), *args, **kwargs)


def random(name, spec):
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype)
    return tensor.normal_() if spec.dtype.is_floating_point else tensor.random_(2 if spec.dtype == torch.bool else 100)


def training_call(op):
    workload = next(each for each in models.workloads(TINY, torch.float32, 3, 3, training=True) if each.op == op)
    arguments = models.made(workload.specs, random)
    if op in ("quantized_linear", "linear_cross_entropy"):  # a layer of the usual scale
        shape = arguments["weight"].shape
        matrix, is_dense = torch.randn(shape) / shape[1] ** 0.5, op == "linear_cross_entropy"
        arguments["weight"] = matrix.requires_grad_() if is_dense else kc.quantize(matrix, 4)
        arguments["bias"] = torch.randn(shape[0], requires_grad=True)
    return arguments, [each for each in arguments.values() if getattr(each, "requires_grad", False)]


def summed(result):
    return sum(each.sin().sum() for each in (result if isinstance(result, tuple) else [result]))


def assert_like_the_reference(function):
    torch.testing.assert_close(function(GPU), function("cpu_ref"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_80", torch.float32), ("gfx942", torch.bfloat16), ("gfx950", torch.float16)]
)
def test_every_kernel_passes_its_own_check_on_first_use(arch, dtype, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "1")
    backend = cards.register_on_the_cpu(arch)
    for tokens, training in ((1, False), (40, False), (3, True)):
        for each in models.workloads(TINY, dtype, tokens, 40, training=training):
            for kernel in kc.explain(each.op, **each.specs, backend=backend).candidates:
                if kernel.backend == backend and not kernel.reason:
                    assert_right(each.op, **models.made(each.specs, random), backend=kernel.id)


@pytest.mark.parametrize("width", [0, 1, 2, 3, 13, 50_257])
def test_rounding_and_odd_sizes_raise_no_alarm_on_first_use(width, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "1")
    x, vector = torch.ones(2, width).half().requires_grad_(), torch.ones(width, requires_grad=True)
    calls = {
        "rms_norm": (x, vector),
        "add_rms_norm": (x, x, vector),
        "layer_norm": (x, vector, vector),
        "softmax": (x,),
        "gated_activation": (x, x),
        "cross_entropy": (x[: 2 * bool(width)], torch.zeros(2 * bool(width), dtype=torch.uint8)),
        "rope": (x[:, :99], *[x[:, : min(width, 99) // 2]] * 2),
        "quantized_matmul": (x.detach(), torch.ones(width, 3, dtype=torch.int8)),
        "quantized_linear": (x if width < 99 else x.detach(), kc.quantize(torch.ones(3, width), 4)),
        "linear_cross_entropy": (x[:, :13], torch.ones(3, min(width, 13)).half(), torch.zeros(2, dtype=torch.uint8)),
        "attention": [x.detach()[None, None, :, :16]] * 3,
    }
    for op, args in calls.items():
        assert_right(op, *args)


@pytest.mark.parametrize(
    "model", [models.LLAMA_2, models.LLAMA_70B, models.GEMMA_2, models.GPT_2], ids=lambda m: m.name
)
def test_a_real_models_call_is_checked_on_a_small_one(model, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "1")
    sizes = {}

    class Measured(Exception):
        pass

    def measure(self, probe, device):
        raise Measured(sum(prod(getattr(each, "shape", [0])) for each in probe.values()))

    monkeypatch.setattr(_probes.Draw, "call", measure)
    for tokens, keys, training in ((1, 32_001, False), (8, 4000, False), (4096, 4096, False), (4096, 4096, True)):
        for each in models.workloads(model, torch.bfloat16, tokens, keys, training=training):
            for kernel in kc.explain(each.op, **each.specs, backend=UNTRIED).candidates:
                is_torchs = kernel.name == "torch" or (each.op.startswith("linear") and kernel.name == "cublas")
                if kernel.backend == UNTRIED and not kernel.reason and not is_torchs:
                    with pytest.raises(Measured) as raised:
                        compiler.run_on_empty_tensors(each, kernel.id)
                    sizes[tokens, each.label, kernel.name] = raised.value.args[0]
    assert len(sizes) > 50
    assert {key: size for key, size in sizes.items() if size > 30e6} == {}


@pytest.mark.parametrize("op", models.WITH_A_BACKWARD_KERNEL)
def test_gradients_of_gradients(op):
    arguments, leaves = training_call(op)

    def second(backend):
        first = torch.autograd.grad(summed(run(op, **arguments, backend=backend)), leaves, create_graph=True)
        return torch.autograd.grad(summed(first), leaves, materialize_grads=True)

    assert_like_the_reference(second)


@pytest.mark.parametrize("op", models.WITH_A_BACKWARD_KERNEL)
def test_incoming_gradients_that_are_expanded_negated_or_batched(op):
    arguments, leaves = training_call(op)

    def gradients(backend):
        result = run(op, **arguments, backend=backend)
        out = result[0] if isinstance(result, tuple) else result
        given = torch.linspace(-1, 2, out.numel()).view_as(out)
        grad = partial(torch.autograd.grad, out, leaves, retain_graph=True)
        negated = torch.complex(given, given).conj().imag
        assert negated.is_neg()
        return (
            grad(torch.ones(()).expand_as(out)),
            grad(negated),
            grad(torch.stack([given, -given]), is_grads_batched=True),
        )

    assert_like_the_reference(gradients)


@pytest.mark.parametrize("op", models.WITH_A_BACKWARD_KERNEL)
def test_each_input_alone_needs_a_gradient_under_a_checkpoint(op):
    arguments, leaves = training_call(op)
    for leaf in leaves:
        alone = {
            name: each.detach() if each is not leaf and torch.is_tensor(each) else each
            for name, each in arguments.items()
        }

        def gradient(backend, alone=alone, leaf=leaf):
            return torch.autograd.grad(summed(checkpoint(run, op, **alone, backend=backend, use_reentrant=False)), leaf)

        assert_like_the_reference(gradient)


@pytest.mark.parametrize("interleaved", [False, True])
def test_learnt_rope_tables_pass_the_check_on_first_use_and_need_no_fallback(interleaved, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "1")
    x, *tables = torch.randn(2, 3, 5, 11), *torch.randn(2, 5, 4, requires_grad=True)
    for cos, sin in (tables, (tables[0].detach(), tables[1])):
        rope = partial(run, "rope", x, cos, sin, interleaved=interleaved)
        leaves = [each for each in (cos, sin) if each.requires_grad]
        with kc.use(strict=True):
            found = torch.autograd.grad(summed(rope()), leaves)
        torch.testing.assert_close(found, torch.autograd.grad(summed(rope(backend="cpu_ref")), leaves))


def test_compiled_training_runs_the_kernels_of_both_passes_and_their_check(monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "1")
    x, weight = (torch.randn(*shape, requires_grad=True) for shape in ((3, 300), (300,)))

    def loss(backend):
        out, total = kc.ops.add_rms_norm(x, x.sin(), weight, backend=backend)
        return kc.ops.cross_entropy(
            kc.ops.gated_activation(out, total, backend=backend), torch.arange(3), backend=backend
        )

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    with kc.use(disable=f"{GPU}/torch"), torch.profiler.profile() as profile:
        found = torch.autograd.grad(compiled(GPU), (x, weight))
    torch.testing.assert_close(found, torch.autograd.grad(loss("cpu_ref"), (x, weight)))
    ran = {each.name for each in profile.events()}
    assert {f"kc::{op} {GPU}/triton backward" for op in ("add_rms_norm", "gated_activation", "cross_entropy")} <= ran


def test_only_the_sum_of_add_rms_norm_is_used():
    arguments, _ = training_call("add_rms_norm")
    leaves = arguments["x"], arguments["residual"]
    assert_like_the_reference(
        lambda backend: torch.autograd.grad(summed(run("add_rms_norm", **arguments, backend=backend)[1]), leaves)
    )


def test_two_losses_on_one_logits_tensor():
    arguments, leaves = training_call("cross_entropy")
    loss = partial(run, "cross_entropy", **arguments)
    assert_like_the_reference(
        lambda name: torch.autograd.grad(loss(backend=name) + 2 * loss(backend=name, reduction="sum"), leaves)
    )


def test_a_backward_kernel_that_cannot_be_built_leaves_the_gradient_to_the_reference(monkeypatch):
    from kernel_core_triton._kernels import norms

    monkeypatch.setenv(_failures.VARIABLE, "0")
    monkeypatch.setattr(norms, "norm_backward", SimpleNamespace(params=norms.norm_backward.params, fn=None))
    arguments, leaves = training_call("add_rms_norm")
    arguments["eps"] = 0.125  # a signature without a plan
    with pytest.warns(kc.PluginWarning, match="backward kernel"):
        assert_like_the_reference(
            lambda name: torch.autograd.grad(summed(run("add_rms_norm", **arguments, backend=name)), leaves)
        )


@pytest.mark.parametrize("target", [-1, 10, 2**40])
def test_a_target_out_of_range_trips_the_kernels_own_assertion(target):
    kernel = declare_kernels("cross_entropy", lambda _: cards.target_for(GPU), "blas", {})[-1]
    with pytest.raises(AssertionError, match="neither a class nor ignore_index"):  # as the interpreter reports it
        kernel.fn(torch.zeros(2, 10), torch.tensor([3, target]))  # on the CPU, the core would object first


@pytest.mark.parametrize("target", [-1, 10, 15, 2**40])
def test_a_target_out_of_a_heads_range_trips_it_too_though_rows_are_padded(target):
    (kernel,) = declare_kernels("linear_cross_entropy", lambda _: cards.target_for(GPU), "blas", {})
    with pytest.raises(AssertionError, match="neither a class nor ignore_index"):
        kernel.fn(torch.zeros(2, 8), torch.zeros(10, 8), torch.tensor([3, target]))


def head_call(bits, dtype=torch.float32, rows=40, classes=37):
    weight = torch.randn(classes, 24) / 4
    target = torch.randint(classes, (rows,)).index_fill(0, torch.arange(1, rows, 7), -100)
    given = dict(x=torch.randn(rows, 24).to(dtype), target=target, bias=torch.randn(classes).to(dtype))
    return dict(given, weight=kc.quantize(weight, bits) if bits else weight.to(dtype))


def head_gradients(given, of, incoming, backend):
    """The reference's are in float64."""
    floats = {name: each for name, each in given.items() if torch.is_tensor(each) and each.is_floating_point()}
    floats = {name: (each if backend == GPU else each.double()).detach() for name, each in floats.items()}
    leaves = [floats[name].requires_grad_() for name in of]
    with kc.use(strict=backend == GPU):
        loss = run("linear_cross_entropy", **given | floats, backend=backend)
        return [each.double() for each in (loss, *torch.autograd.grad(loss, leaves, incoming.to(loss)))]


def assert_head_right(given, of, incoming, share):
    found, expected = (head_gradients(given, of, incoming, backend) for backend in (GPU, "cpu_ref"))
    for ours, true in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, true, rtol=0, atol=share * float(true.detach().abs().max()))


@pytest.mark.parametrize(("bits", "reduction"), [(0, "mean"), (4, "none"), (8, "sum")])
def test_a_head_in_uneven_chunks_for_every_subset_of_gradients(bits, reduction, monkeypatch):
    from kernel_core_triton._kernels import linear_cross_entropy as launcher

    for name in ("_SHORTEST", "_LONGEST", "_WHOLE_TILES"):
        monkeypatch.setattr(launcher, name, 16)
    monkeypatch.setattr(launcher, "_CLASSES_IN_A_STEP", 4)  # so that sums are split
    given = dict(head_call(bits), reduction=reduction, softcap=3.5)
    names, incoming = ["x", "bias", "weight"][: 2 if bits else 3], torch.randn(40 if reduction == "none" else ())
    for of in (each for count in range(len(names)) for each in combinations(names, count + 1)):
        assert_head_right(given, of, incoming, 2e-5)


def test_an_ignored_row_reaches_no_gradient_whatever_it_holds_or_is_given():
    given, incoming = dict(head_call(0), reduction="none"), torch.randn(40)
    given["x"][1], incoming[8] = nan, inf
    assert_head_right(given, ["x", "weight", "bias"], incoming, 2e-5)


@pytest.mark.parametrize("scale", [2.0**10, 2.0**17])
def test_float16_keeps_the_gradients_of_unlikely_classes_under_a_loss_scale(scale):
    given = head_call(0, torch.float16)
    given["bias"][20:], given["target"] = -13.0, given["target"] % 20
    found, expected = (head_gradients(given, ["weight"], torch.tensor(scale), each)[1] for each in (GPU, "cpu_ref"))
    torch.testing.assert_close(found[20:], expected[20:], rtol=0, atol=4e-3 * float(expected[20:].abs().max()))


@pytest.mark.parametrize("bits", [0, 8])
def test_float16_keeps_the_gradient_of_x_under_a_loss_scale_however_small_it_is_without(bits):
    weight, target = torch.randn(37, 24) / 100, torch.full((9,), 5)
    bias = torch.zeros(37).index_fill(0, target, 11.5)  # the model is sure, and right
    given = dict(x=torch.randn(9, 24).half(), weight=kc.quantize(weight, 8) if bits else weight.half(), bias=bias)
    found, expected = (
        head_gradients(dict(given, target=target), ["x"], torch.tensor(2.0**16), each)[1] for each in (GPU, "cpu_ref")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1.5e-3 * float(expected.abs().max()))


def test_a_head_trains_where_torch_may_accumulate_in_float16():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert_head_right(head_call(0, torch.float16), ["x", "weight"], torch.ones(()), 4e-3)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_a_chunk_of_one_row_raises_no_alarm_on_first_use(monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "1")
    (kernel,) = declare_kernels("linear_cross_entropy", lambda _: cards.target_for(GPU), "blas", {})
    given = head_call(4, rows=17)  # the check cuts them in two, after 16
    assert_matches("linear_cross_entropy", kernel.fn(**given), **given)


@pytest.mark.parametrize(
    ("op", "rows"), [("quantized_linear", 2), ("quantized_linear", 9), ("linear_cross_entropy", 9)]
)
def test_a_quantized_layer_trains_from_its_codes_alone_compiled_too(op, rows, monkeypatch):
    given = head_call(4, rows=rows)
    x, saved = given["x"].requires_grad_(), []
    if op == "quantized_linear":
        del given["target"]
    expected = torch.autograd.grad(summed(run(op, **given, backend="cpu_ref")), x)
    monkeypatch.delattr(kc.QuantizedWeight, "dequantize")
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        result = run(op, **given)
    torch.testing.assert_close(torch.autograd.grad(summed(result), x), expected)
    assert op != "quantized_linear" or all(each.ndim == 1 for each in saved)
    compiled = torch.compile(lambda: getattr(kc.ops, op)(**given, backend=GPU), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(summed(compiled()), x), expected)


def test_a_large_head_needs_a_small_part_of_its_logits_and_a_frozen_one_two_products():
    from kernel_core_triton import _blas, _buffers

    (kernel,) = declare_kernels("linear_cross_entropy", lambda _: cards.target_for(GPU), "blas", {})
    rows, classes = 32_768, 128_256
    for is_trained, products in ((False, 2), (True, 4)):
        x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
        weight = x.new_empty(classes, 4096).requires_grad_(is_trained)
        given = _buffers.layouts_of(dict(x=x, weight=weight, target=x.new_empty(rows, dtype=torch.int64)))
        given |= dict(bias=None, ignore_index=-100, reduction="mean", softcap=None)
        passes = kernel.fn.guard.launchers.passes(cards.target_for(GPU), given, saves=True)
        others = [each for one in passes for each in one.buffers if each.shape not in (x.shape, weight.shape)]
        assert max(each.numel() for each in others) <= rows * classes / 64
        calls = [each.arguments for one in passes for each in one.steps if each[0] is _blas.multiply_into]
        assert sum(out.numel() * left.shape[1] for out, left, *_ in calls) == products * rows * classes * 4096


@pytest.fixture(scope="module")
def far_apart():
    """Tensors whose last entry along `axis` lies past element 2**31. Pages that are never touched cost nothing."""
    memory = torch.empty(2**32 + 2**24, dtype=torch.uint8)

    def make(*shape, axis=0, dtype=torch.float16):
        values = torch.randn(shape).mul(3).to(dtype)
        strides = list(values.stride())
        strides[axis] = 2**31 // (shape[axis] - 1) + 16
        return memory.view(dtype).as_strided(shape, strides).copy_(values)

    return make


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_2_to_the_31_in_rows(far_apart, axis):
    x, table = far_apart(5, 8, axis=axis), torch.rand(5, 4)
    calls = {
        "rms_norm": [],
        "add_rms_norm": [x],
        "layer_norm": [],
        "softmax": [],
        "gated_activation": [x],
        "rope": [table, table],
    }
    for op, others in (calls | {"cross_entropy": [torch.arange(3, 8)]}).items():
        assert_right(op, x, *others)
        found = []
        for leaf in (x.detach().requires_grad_(), x.contiguous().requires_grad_()):
            result = run(op, leaf, *others)
            out = result[0] if isinstance(result, tuple) else result
            found += torch.autograd.grad(out, leaf, leaf.detach() if out.ndim else None)
        assert torch.equal(*found)
    assert_right("quantized_linear", x, kc.quantize(torch.randn(3, 8), 4))
    assert_right("quantized_linear", x[1:], kc.quantize(torch.randn(3, 8), 4), backend=f"{GPU}/decode")
    assert_right("linear_cross_entropy", x, kc.quantize(torch.randn(3, 8), 4), torch.arange(5) % 3)
    for weight in (x[:3], x.T[:, :4].T):
        assert_right("linear_add", x[1:], weight, x[1:, : len(weight)], backend=f"{GPU}/dense")
    assert_right("quantized_matmul", x, torch.ones(8, 3, dtype=torch.int8))
    assert_right("quantized_matmul", torch.randn(2, 5), far_apart(5, 8, axis=axis, dtype=torch.int8))


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_2_to_the_31_in_attention(far_apart, axis):
    x = far_apart(3, 3, 4, 4, axis=axis)
    assert_right("attention", x, x, x, x, backend=f"{GPU}/tiled")
    new, table = torch.randn(3, 3, 1, 4).half(), torch.rand(1, 1, 2)
    assert_right("cached_attention", new, new, new, x, x.contiguous(), table, table, backend=f"{GPU}/decode")


@pytest.mark.parametrize(
    "options",
    [
        dict(causal=True),
        dict(causal=True, window=600),
        dict(window=555, softcap=30.0),
        dict(mask=torch.arange(1100) >= 700),  # whole splits see nothing
        dict(mask=torch.zeros(3, 1, dtype=torch.bool)),
        dict(mask=torch.linspace(-3, 3, 4 * 3 * 1100).view(4, 3, 1100), causal=True),
    ],
)
def test_split_keys_with_several_queries(options):
    q, k, v = torch.randn(1, 4, 3, 16), torch.randn(1, 2, 1100, 16), torch.randn(1, 2, 1100, 16)
    assert_right("attention", q, k, v, **options, backend=f"{GPU}/decode")


@pytest.mark.parametrize("kernel", ["decode", "tiled"])
def test_nan_that_one_head_or_the_window_hides_does_not_reach_it(kernel):
    q, k, v = torch.randn(1, 2, 2, 16), torch.randn(1, 1, 40, 16), torch.randn(1, 1, 40, 16)
    v[0, 0, 7] = torch.nan
    mask = torch.stack([torch.arange(40) != 7, torch.ones(40, dtype=torch.bool)])[:, None]
    assert_right("attention", q, k, v, mask, backend=f"{GPU}/{kernel}")
    assert_right("attention", q, k, v, window=31, backend=f"{GPU}/{kernel}")


def test_a_mask_of_the_lowest_float_does_not_overflow():
    q, k = torch.randn(1, 1, 2, 16), torch.randn(1, 1, 5, 16)
    mask = torch.tensor([[0.0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]) * torch.finfo(torch.float32).min
    assert_right("attention", q, k, k, mask)


def test_more_row_tiles_than_a_band_and_more_rows_than_programs():
    assert_right(
        "quantized_matmul", torch.randn(9 * 128 + 1, 8).half(), torch.randint(-9, 9, (8, 70), dtype=torch.int8)
    )
    small = declare_kernels("layer_norm", lambda _: replace(cards.target_for(GPU), processors=1), "blas", {})[-1]
    leaves = [each.requires_grad_() for each in (torch.randn(21, 2000), torch.randn(2000), torch.randn(2000))]
    with kc.use(kernels=[small]):
        found = torch.autograd.grad(summed(run("layer_norm", *leaves, backend="scope")), leaves)
    expected = torch.autograd.grad(summed(run("layer_norm", *leaves, backend="cpu_ref")), leaves)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("checked", ["0", "1"])
def test_codes_at_an_odd_address(checked, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, checked)
    weight = kc.quantize(torch.randn(20, 64), 4)
    codes = torch.empty(weight.codes.numel() + 1, dtype=torch.uint8)[1:].view_as(weight.codes).copy_(weight.codes)
    assert_right(
        "quantized_linear", torch.randn(1 + int(checked), 64), kc.QuantizedWeight(codes, weight.scales, (20, 64), 4, 32)
    )
