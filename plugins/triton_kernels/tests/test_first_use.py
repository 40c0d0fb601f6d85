"""The guard around a launcher. Plain torch stands in for Triton here, so that faults can be planted."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpu_check import cards
from kernel_core_triton import _failures, _guard, _plan, declare_kernels
from kernel_core_triton._passes import Launchers
from torch.utils.checkpoint import checkpoint

import kernel_core as kc
from kernel_core.testing import assert_matches

X = torch.linspace(-2, 3, 7 * 24).view(7, 24)


def right(x, weight, eps, offset):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + offset, eps)


def builds(*dtypes):
    """Every build succeeds."""


class Idle:
    """A kernel that does nothing, and has a binary for each dtype and alignment of its two arguments."""

    params = [SimpleNamespace(is_constexpr=False, do_not_specialize=False)] * 2

    def __init__(self, build):
        self.fn, self.started = self, []
        self._binary = cache(lambda *assumed: build(*assumed) or Binary(self.started, assumed))

    def run(self, *args, grid, warmup):
        return self._binary(*[each and (each.dtype, each.misalignment == 0) for each in args])


class Binary:
    function = packed_metadata = 0

    def __init__(self, started, assumed):
        self.run = lambda *args: started.append((assumed[0][1], args[9] % 16 == 0))


def planted(function, kernel):
    """Launchers that start `kernel`, and leave the work to `function`. The backward pass runs that again."""

    def run(draft, x, weight, eps, offset):
        draft.launch(kernel, 1, x, weight)
        return draft.call(function, x, weight, eps, offset, shape=x.shape, dtype=x.dtype)

    def saving(draft, x, weight, eps, offset):
        return run(draft, x, weight, eps, offset), (x, weight)

    def differentiated(grad, x, weight, needs, eps, offset):
        given = dict(x=x.detach(), weight=weight if weight is None else weight.detach())
        leaves = [given[name].requires_grad_() for name in needs]
        with torch.enable_grad():
            out = function(given["x"], given["weight"], eps, offset)
            return dict(zip(needs, torch.autograd.grad(out, leaves, grad), strict=True))

    def gradients(draft, grads, saved, needs, eps, offset, **_):
        draft.launch(backward[tuple(needs)], 1, *saved)
        return draft.call(differentiated, *grads, *saved, needs, eps, offset)

    backward = {needs: Idle(builds) for needs in (("x",), ("weight",), ("x", "weight"))}
    backward["weight", "x"] = backward["x", "weight"]
    return Launchers(run, saving, gradients)


@pytest.fixture
def guarded(monkeypatch):
    """Registers the real declaration of rms_norm around `function`; gives the list of the `x` that it gets."""
    monkeypatch.setattr(_failures, "_told", set())
    monkeypatch.setattr(_plan, "current_device_and_stream", lambda: (lambda: 0, lambda _: 0))
    monkeypatch.delenv(_failures.VARIABLE, raising=False)
    plugin = SimpleNamespace(provides_backend=kc.hookimpl(lambda: kc.Backend("guarded", "cpu")))

    def register(function, idle=None, **target):
        declared = declare_kernels("rms_norm", lambda _: replace(cards.target_for("sm_90"), **target), "blas", {})
        (kernel,), inputs = [each for each in declared if each.name == "triton"], []
        if function:
            noting = lambda x, *rest: inputs.append(x) or function(x, *rest)  # noqa: E731
            kernel.fn.guard.launchers = planted(noting, idle or Idle(builds))
        plugin.kernel_for_op = kc.hookimpl(lambda op: kernel)
        kc.register(plugin)
        stack.callback(kc.unregister, plugin)
        stack.enter_context(kc.use(only=["guarded", "cpu_ref"]))
        return inputs

    with ExitStack() as stack:
        yield register


def served_by(x, *args):
    with kc.trace() as trace:
        result = kc.ops.rms_norm(x, *args)
    assert_matches("rms_norm", result, x, *args)
    return [record.backend for record in trace.records]


def probes(inputs):
    """For each call, whether it was on values of the check's own."""
    return [not torch.equal(each.detach().float(), X[: len(each)].to(each.dtype).float()) for each in inputs]


def test_each_binary_is_checked_once_and_out_of_sight(guarded):
    inputs, state = guarded(right), torch.get_rng_state()
    assert served_by(X) == served_by(X[:3]) == served_by(X.half()) == ["guarded"]
    assert probes(inputs) == [True, False, False, True, False]
    assert torch.equal(torch.get_rng_state(), state)


def test_the_binary_for_another_alignment_is_checked_at_that_alignment(guarded):
    guarded(right, idle := Idle(builds))
    served_by(X)
    served_by(torch.ones(X.numel() + 1)[1:].view_as(X))
    assert idle.started == [(True, True)] * 2 + [(False, False)] * 2


def test_a_large_call_is_checked_on_a_small_one_with_its_kind_of_strides(guarded):
    inputs = guarded(right)
    kc.ops.rms_norm(torch.ones(()).expand(3, 50_000).contiguous().T.expand(70, -1, -1))
    assert (inputs[0].shape, inputs[0].stride()) == ((3, 16, 3), (0, 1, 16))


@pytest.mark.parametrize("fault", [lambda y: y * 1.001, lambda y: y * torch.nan, lambda y: y[:, 1:]])
def test_a_wrong_kernel_warns_once_and_the_next_one_runs(guarded, fault):
    inputs = guarded(lambda *arguments: fault(right(*arguments)))
    with pytest.warns(kc.PluginWarning, match="disagreed with the reference when first used on sm_90: rms_norm, out"):
        assert served_by(X) == ["cpu_ref"]
    assert served_by(X[:2].bfloat16()) == ["cpu_ref"]  # whose own check would have passed
    assert probes(inputs) == [True]
    assert "disagreed" in str(kc.explain("rms_norm", X))


def test_a_kernel_that_is_found_wrong_stops_serving_the_calls_that_it_had(guarded):
    guarded(lambda x, *rest: right(x, *rest) * (1 + (x.dtype == torch.float16)))
    assert served_by(X) == ["guarded"]
    with pytest.warns(kc.PluginWarning, match="disagreed"):
        served_by(X.half())
    assert served_by(X) == ["cpu_ref"]


def test_a_kernel_that_raises_in_its_check_gives_way_unless_the_device_has_faulted(guarded):
    errors = [torch.AcceleratorError("an illegal memory access"), RuntimeError("too many resources requested")]

    def raising(*arguments):
        raise errors.pop(0)

    guarded(raising)
    with pytest.raises(torch.AcceleratorError):
        served_by(X)
    with pytest.warns(kc.PluginWarning, match="too many resources"):
        assert served_by(X) == ["cpu_ref"]


def test_a_wrong_gradient_is_found_when_one_is_first_needed(guarded):
    guarded(lambda x, *rest: right(2 * x - x.detach(), *rest))
    assert served_by(X) == ["guarded"]
    with pytest.warns(kc.PluginWarning, match="the gradient of x"):
        assert served_by(X.clone().requires_grad_()) == ["cpu_ref"]


def test_gradients_are_checked_anew_for_another_input_that_needs_one(guarded):
    guarded(lambda x, weight, *rest: right(x, 2 * weight - weight.detach(), *rest))
    assert served_by(X.clone().requires_grad_(), X[0]) == ["guarded"]
    with pytest.warns(kc.PluginWarning, match="the gradient of weight"):
        assert served_by(X, X[0].clone().requires_grad_()) == ["cpu_ref"]


def test_no_unchecked_backward_binary_runs_on_tensors_that_a_hook_has_moved(guarded):
    guarded(right)
    x = X.clone().requires_grad_()
    shifted = lambda saved: torch.empty(saved.numel() + 1)[1:].view_as(saved).copy_(saved)  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, shifted):
        out = kc.ops.rms_norm(x)
    with pytest.warns(kc.PluginWarning, match="layout for which it was not checked"):
        found = torch.autograd.grad(out, x, X.flip(1))
    torch.testing.assert_close(found, torch.autograd.grad(right(x, None, 1e-6, 0), x, X.flip(1)))


def test_the_check_is_hidden_from_a_checkpoint(guarded):
    guarded(right)
    x, weight = X.clone().requires_grad_(), torch.full((24,), 2.0)
    found = torch.autograd.grad(checkpoint(kc.ops.rms_norm, x, weight, use_reentrant=False), x, X.flip(1))
    torch.testing.assert_close(found, torch.autograd.grad(right(x, weight, 1e-6, 0), x, X.flip(1)))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_check_works_on_parameters_in_any_mode(guarded, context):
    guarded(right)
    weight = torch.nn.Parameter(torch.ones(24))
    with context(), kc.trace() as trace:
        kc.ops.rms_norm(X, weight)
    assert [record.backend for record in trace.records] == ["guarded"]


def test_the_check_needs_no_reference_in_scope(guarded):
    guarded(right)
    with kc.use(only=["guarded"], strict=True):
        assert served_by(X) == ["guarded"]


def test_nothing_is_checked_during_capture_but_it_is_afterwards(guarded, monkeypatch):
    inputs = guarded(right)
    with monkeypatch.context() as patch:
        patch.setattr(_guard, "is_capturing", lambda device: True)
        served_by(X)
    served_by(X)
    assert probes(inputs) == [False, True, False]


@pytest.mark.parametrize(("variable", "proven"), [("0", False), ("", True)])
def test_the_variable_or_a_recorded_run_turns_the_check_off(guarded, monkeypatch, variable, proven):
    monkeypatch.setenv(_failures.VARIABLE, variable)
    inputs = guarded(right, proven=proven)
    served_by(X)
    assert probes(inputs) == [False]


def test_a_misspelt_setting_is_an_error(guarded, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "never")
    guarded(right)
    with pytest.raises(kc.ArgumentError, match="KERNEL_CORE_GPU_CHECK: got 'never', expected 1, 0 or debug"):
        served_by(X)


def without_float32(tries):
    def build(x, weight):
        tries.append(x)
        if x[0] == torch.float32:
            raise OSError("ptxas failed")

    return Idle(build)


def test_a_failed_build_is_not_tried_again_for_each_length_and_spares_other_binaries(guarded):
    guarded(right, without_float32(tries := []))
    with pytest.warns(kc.PluginWarning, match="ptxas failed"):
        assert [served_by(X[:rows]) for rows in (1, 2, 3)] == [["cpu_ref"]] * 3
    assert len(tries) == 1
    assert served_by(X.half()) == ["guarded"]


def test_debugging_lets_a_failed_build_reach_the_caller(guarded, monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "debug")
    guarded(right, without_float32([]))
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
    kc.ops.gated_activation(torch.ones(2, 8), torch.ones(2, 8))
print(trace.records[0].backend, trace.records[0].fallback, len(told))
"""
    output = python("-c", "import os; os.environ.pop('CC', None)" + code, PATH=str(tmp_path), TRITON_HOME=str(tmp_path))
    assert output.startswith("cpu_ref ")
    assert "Failed to find C compiler" in output
    assert output.endswith(" 1\n")
