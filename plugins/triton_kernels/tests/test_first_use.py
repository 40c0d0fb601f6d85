"""The guard around a launcher. Plain torch stands in for Triton here, so that faults can be planted."""

import inspect
import sys
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpu_check import cards
from kernel_core_triton import _failures, _first_use, declare_kernels
from kernel_core_triton._reference import definition
from torch.utils.checkpoint import checkpoint

import kernel_core as kc
from kernel_core.testing import assert_matches

X = torch.linspace(-2, 3, 7 * 24).view(7, 24)


def right(x, weight, eps, offset):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + offset, eps)


def plant(kernel, launcher):
    """Puts plain torch in the place of the kernel's launchers. Its backward pass runs `launcher` again."""
    names = list(inspect.signature(kernel.fn).parameters)

    def saving(_, **arguments):
        return launcher(**arguments), [each if torch.is_tensor(each) else None for each in map(arguments.get, names)]

    def gradients(_, grads, saved, needs, **options):
        given = {name: each if each is None else each.detach() for name, each in zip(names, saved, strict=True)}
        leaves = [given[name].requires_grad_() for name in needs]
        with torch.enable_grad():
            return dict(zip(needs, torch.autograd.grad(launcher(**given | options), leaves, grads), strict=True))

    kernel.fn._launchers = _first_use._Launchers(lambda _, **arguments: launcher(**arguments), saving, gradients)


@pytest.fixture
def guarded(monkeypatch):
    """Registers the real declaration of rms_norm around `launcher`; gives the shapes that it is called with."""
    monkeypatch.setattr(_failures, "_told", set())
    monkeypatch.delenv(_failures.VARIABLE, raising=False)
    plugin = SimpleNamespace(provides_backend=kc.hookimpl(lambda: kc.Backend("guarded", "cpu")))

    def register(launcher, **target):
        (kernel,) = declare_kernels("rms_norm", lambda _: replace(cards.target_for("sm_90"), **target), "blas")
        shapes = []
        if launcher:
            plant(kernel, lambda **arguments: shapes.append(arguments["x"].shape) or launcher(**arguments))
        plugin.kernel_for_op = kc.hookimpl(lambda op: kernel)
        kc.register(plugin)
        stack.callback(kc.unregister, plugin)
        stack.enter_context(kc.use(only=["guarded", "cpu_ref"]))
        return shapes

    with ExitStack() as stack:
        yield register


def served_by(x, *args):
    with kc.trace() as trace:
        result = kc.ops.rms_norm(x, *args)
    assert_matches("rms_norm", result, x, *args)
    return [record.backend for record in trace.records]


def test_a_kernel_is_checked_once_for_each_variant_and_out_of_sight(guarded):
    shapes, state = guarded(right), torch.get_rng_state()
    assert served_by(X) == served_by(X[:3]) == served_by(X.half()) == ["guarded"]
    assert shapes == [(5, 24), (7, 24), (3, 24), (5, 24), (7, 24)]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", [lambda y: y * 1.001, lambda y: y * torch.nan, lambda y: y[:, 1:]])
def test_a_wrong_kernel_warns_once_and_the_next_one_runs(guarded, fault):
    shapes = guarded(lambda **arguments: fault(right(**arguments)))
    with pytest.warns(kc.PluginWarning, match="disagreed with the reference in output 0, when first used on sm_90"):
        assert served_by(X) == ["cpu_ref"]
    assert served_by(X[:2].bfloat16()) == ["cpu_ref"]  # whose own check would have passed
    assert shapes == [(5, 24)]
    assert "disagreed" in str(kc.explain("rms_norm", X))


def test_a_wrong_gradient_is_found_when_one_is_first_needed(guarded):
    guarded(lambda x, **rest: right(2 * x - x.detach(), **rest))
    assert served_by(X) == ["guarded"]
    with pytest.warns(kc.PluginWarning, match="the gradient of x"):
        assert served_by(X.clone().requires_grad_()) == ["cpu_ref"]


def test_gradients_are_checked_anew_for_another_input_that_needs_one(guarded):
    guarded(lambda weight, **rest: right(weight=2 * weight - weight.detach(), **rest))
    assert served_by(X.clone().requires_grad_(), X[0]) == ["guarded"]
    with pytest.warns(kc.PluginWarning, match="the gradient of weight"):
        assert served_by(X, X[0].clone().requires_grad_()) == ["cpu_ref"]


def test_the_check_is_hidden_from_a_checkpoint(guarded):
    guarded(right)
    x, weight = X.clone().requires_grad_(), torch.full((24,), 2.0)
    found = torch.autograd.grad(checkpoint(kc.ops.rms_norm, x, weight, use_reentrant=False), x, X.flip(1))
    torch.testing.assert_close(found, torch.autograd.grad(right(x, weight, 1e-6, 0), x, X.flip(1)))


def test_the_check_works_in_inference_mode_on_parameters(guarded):
    guarded(right)
    weight = torch.nn.Parameter(torch.ones(24))
    with torch.inference_mode():
        assert served_by(X, weight) == ["guarded"]


def test_the_check_needs_no_reference_in_scope(guarded):
    guarded(right)
    with kc.use(only=["guarded"], strict=True):
        assert served_by(X) == ["guarded"]


def test_nothing_is_checked_during_capture_but_it_is_afterwards(guarded, monkeypatch):
    shapes = guarded(right)
    with monkeypatch.context() as patch:
        patch.setattr(_first_use, "_is_capturing", lambda device: True)
        served_by(X)
    served_by(X)
    assert shapes == [(7, 24), (5, 24), (7, 24)]


@pytest.mark.parametrize(("variable", "proven"), [("0", False), ("", True)])
def test_the_variable_or_a_recorded_run_turns_the_check_off(guarded, monkeypatch, variable, proven):
    monkeypatch.setenv(_failures.VARIABLE, variable)
    shapes = guarded(right, proven=proven)
    served_by(X)
    assert shapes == [(7, 24)]


def test_a_misspelt_setting_is_an_error(guarded, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "never")
    guarded(right)
    with pytest.raises(kc.ArgumentError, match="KERNEL_CORE_GPU_CHECK: got 'never', expected 1, 0 or debug"):
        served_by(X)


def standing_in(op, launcher, name="triton"):
    """Calls the real guard of one kernel, with `launcher` inside it and the op's defaults for what is left out."""
    (kernel,) = [each for each in declare_kernels(op, lambda _: cards.target_for("sm_90"), "blas") if each.name == name]
    plant(kernel, launcher)

    def call(*args, **kwargs):
        bound = inspect.signature(definition(op)).bind(*args, **kwargs)
        bound.apply_defaults()
        if kernel.gradient and any(getattr(each, "requires_grad", False) for each in bound.arguments.values()):
            return kernel.gradient.forward(**bound.arguments)[0]
        return kernel.fn(**bound.arguments)

    return call


def assert_found_wrong(call, *args, **kwargs):
    with pytest.warns(kc.PluginWarning), pytest.raises(kc.KernelUnavailable, match="disagreed"):
        call(*args, **kwargs)


@pytest.mark.usefixtures("guarded")
def test_a_small_fault_in_a_softmax_over_a_vocabulary_is_found():
    assert_found_wrong(standing_in("softmax", lambda x, dim: x.softmax(dim) * 1.001), torch.zeros(1, 50_257))


Q, A, B = torch.ones(1, 4, 3, 16), torch.ones(3, 8), torch.ones(8, 5, dtype=torch.int8)
QKV, FLAGS = dict(q=Q, k=Q, v=Q), torch.ones(3, 3, dtype=torch.bool)


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize(
    ("op", "first", "change"),
    [
        ("attention", dict(QKV, mask=FLAGS[0]), dict(mask=FLAGS)),
        ("attention", QKV, dict(k=Q[:, :2], v=Q[:, :2])),
        ("attention", QKV, dict(v=Q[..., :8])),
        ("quantized_matmul", dict(a=A, b=B, b_scale=torch.ones(1, 5)), dict(b_scale=torch.ones(8, 1))),
        ("rope", dict(x=A, cos=A[:, :4], sin=A[:, :4]), dict(cos=A[:, :2], sin=A[:, :2])),
        ("softmax", dict(x=A, dim=0), dict(x=torch.ones(5000, 8))),
    ],
)
def test_sizes_that_choose_other_code_are_checked_anew(op, first, change):
    factor = [1]
    call = standing_in(
        op, lambda **each: definition(op)(**each) * factor[0], "tiled" if op == "attention" else "triton"
    )
    call(**first)
    factor[0] = 2
    call(**first)
    assert_found_wrong(call, **first | change)


@pytest.mark.usefixtures("guarded")
def test_a_growing_cache_is_checked_once():
    calls = []
    call = standing_in("attention", lambda **each: calls.append(1) or definition("attention")(**each), "decode")
    for keys in range(1, 20):
        cache = torch.ones(1, 2, keys, 16)
        call(Q[:, :, :1], cache, cache, torch.ones(1, 1, 1, keys, dtype=torch.bool))
    assert len(calls) == 19 + 2  # the check has a short cache and a long one


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("width", [0, 1, 2, 3, 13, 50_257])
def test_rounding_and_another_default_device_raise_no_alarm(width, dtype):
    x, vector = torch.ones(2, width, dtype=dtype, requires_grad=True), torch.ones(width, requires_grad=True)
    calls = {
        "rms_norm": (x, vector),
        "add_rms_norm": (x, x, vector),
        "layer_norm": (x, vector, vector),
        "softmax": (x,),
        "gated_activation": (x, x),
        "rope": (x, x[:, : width // 2], x[:, : width // 2]),
        "cross_entropy": (x[:0], torch.zeros(0, dtype=torch.int64)),
        "quantized_matmul": (x.detach(), torch.ones(width, 3, dtype=torch.int8)),
        "quantized_linear": (x.detach(), kc.quantize(torch.ones(3, width), 4)),
        "attention": [x.detach()[None, None, :, :16]] * 3,
    }
    for op, args in calls.items():
        call = standing_in(op, definition(op), "tiled" if op in ("attention", "quantized_linear") else "triton")
        with torch.device("meta"):
            result = call(*args)
        torch.testing.assert_close(result, definition(op)(*args), equal_nan=True)


def no_float32_build(x, **rest):
    if x.dtype == torch.float32:
        raise kc.KernelUnavailable("ptxas failed") from OSError()
    return right(x, **rest)


def test_a_failed_build_is_not_tried_again_for_each_length_and_spares_other_variants(guarded):
    shapes = guarded(no_float32_build)
    with pytest.warns(kc.PluginWarning, match="ptxas failed"):
        assert [served_by(X[:rows]) for rows in (1, 2, 3)] == [["cpu_ref"]] * 3
    assert len(shapes) == 1
    assert served_by(X.half()) == ["guarded"]


def test_debugging_lets_a_failed_build_reach_the_caller(guarded, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "debug")
    guarded(no_float32_build)
    with pytest.raises(RuntimeError, match="ptxas failed"):
        served_by(X)


def test_without_triton_the_fallback_gives_that_reason(guarded, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    guarded(None)
    with pytest.warns(kc.PluginWarning, match="Triton cannot be imported"), kc.trace() as trace:
        kc.ops.rms_norm(X)
    assert "install the version that your torch requires" in trace.records[0].fallback


def test_without_a_c_compiler_the_fallback_gives_that_reason(python, tmp_path):
    """Triton's real driver starts by building a module of its own; only the card's library is stood in for."""
    code = """
import warnings, torch, triton, kernel_core as kc
from gpu_check import cards
from triton.backends.nvidia import driver
driver.library_dirs = list
driver.CudaDriver.is_active = staticmethod(lambda: True)
cards.register_on_the_cpu("sm_90")
with kc.use(only=["sm_90", "cpu_ref"]), kc.trace() as trace, warnings.catch_warnings(record=True) as told:
    kc.ops.rms_norm(torch.ones(2, 8))
print(trace.records[0].backend, trace.records[0].fallback, len(told))
"""
    output = python("-c", "import os; os.environ.pop('CC', None)" + code, PATH=str(tmp_path), TRITON_HOME=str(tmp_path))
    assert output.startswith("cpu_ref ")
    assert "Failed to find C compiler" in output
    assert output.endswith(" 1\n")
