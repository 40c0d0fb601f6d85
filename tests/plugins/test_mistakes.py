"""Slips that a plugin's author makes, and how each is told."""

from types import SimpleNamespace

import pytest
import torch

import kernel_core as kc


def softmax(x, dim=-1):
    return x.softmax(dim)


def hooks(**changes):
    marked = dict(
        provides_backend=kc.hookimpl(lambda: kc.Backend("acme", "cpu")),
        kernel_for_op=kc.hookimpl(lambda op: kc.Kernel("softmax", softmax)),
    )
    return SimpleNamespace(**marked | changes)


@pytest.fixture
def served_by(ran):
    def serve(plugin):
        try:
            kc.register(plugin)
            kc.backends()
            return ran(kc.ops.softmax, torch.ones(3))[0]
        finally:
            kc.unregister(plugin)

    return serve


@pytest.mark.parametrize("hook", ["provides_backend", "kernel_for_op", "accepts_inputs"])
def test_a_hook_without_its_marker_is_not_ignored(hook, served_by):
    with pytest.warns(kc.PluginWarning, match=f"{hook} is not marked as a hook"):
        assert served_by(hooks(**{hook: lambda: False})) != "acme/softmax"


@pytest.mark.parametrize("answer", [softmax, "softmax", {"softmax": softmax}])
def test_an_answer_that_holds_no_kernels_is_named(answer, served_by):
    with pytest.warns(kc.PluginWarning, match="kernel_for_op must return a Kernel"):
        assert served_by(hooks(kernel_for_op=kc.hookimpl(lambda op: answer))) != "acme/softmax"


def test_a_misspelt_op_warns_once_and_an_op_of_the_future_does_not(served_by):
    kernels = [kc.Kernel(op, softmax) for op in ("softmax", "rmsnorm", "convolution", "acme::softmax")]
    with pytest.warns(kc.PluginWarning, match="'rmsnorm', which is not an op.*Did you mean 'rms_norm'") as caught:
        assert served_by(hooks(kernel_for_op=kc.hookimpl(lambda op: kernels))) == "acme/softmax"
    assert len(caught) == 1


@pytest.mark.parametrize("fail", [lambda op: op.nmae, lambda op: kc.Kernel("softmax", softmax, alignment=3)])
def test_a_contained_error_points_at_the_plugins_own_line(fail, served_by):
    with pytest.warns(kc.PluginWarning, match=rf"\(at .*test_mistakes.py:{fail.__code__.co_firstlineno}\)"):
        served_by(hooks(kernel_for_op=kc.hookimpl(lambda op: fail(op))))
