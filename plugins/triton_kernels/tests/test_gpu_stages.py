"""The stages of `make gpu` notice a faulty backend. It is the reference under another name, so they are quick."""

import sys
import warnings
from dataclasses import replace
from functools import wraps
from itertools import islice
from types import SimpleNamespace

import kernel_core_cpu_ref
import pytest
import torch
from gpu_check import benchmark, cards, decoders, models, whole_model
from gpu_check.plain_decoder import PlainDecoder
from gpu_check.processes import Place

import kernel_core as kc

TINY = models.Model("tiny", 64, 96, 2, 1, 32, 200)
PLACE = Place("planted")
OPS = ("rms_norm", "add_rms_norm", "rope", "attention", "gated_activation", "linear", "quantized_linear")


@pytest.fixture
def plant(monkeypatch):
    """Registers the backend. `faults` are, by op, functions of the right kernel and its arguments."""
    monkeypatch.setenv("KERNEL_CORE_GPU_CHECK", "1")
    for name in ("transformers", "transformers.modeling_utils"):  # an earlier test may have imported them
        monkeypatch.setitem(sys.modules, name, None)
    plugins = []

    def register(ops=OPS, *, as_a_second_kernel=False, **faults):
        def kernel_for_op(op):
            if op.name not in ops:
                return []
            (right,) = kernel_core_cpu_ref.kernel_for_op(op)
            if op.name not in faults:
                return [right]
            faulty = wraps(right.fn)(lambda *args, **kwargs: faults[op.name](right.fn, *args, **kwargs))
            return [replace(right, fn=faulty, name="second", priority=-1), *[right] * as_a_second_kernel]

        backend = kc.Backend(PLACE.name, "cpu", priority=10)
        hooks = dict(provides_backend=kc.hookimpl(lambda: backend), kernel_for_op=kc.hookimpl(kernel_for_op))
        plugins.append(SimpleNamespace(**hooks))
        kc.register(plugins[-1])

    with torch.random.fork_rng([]):
        yield register
    kc.configure()
    for each in plugins:
        kc.unregister(each)


def problems():
    checks = islice(whole_model.check_and_time(PLACE, whole_model.ModelPlan(TINY, 2, (19,), 3)), 2)
    return {each.weights: "\n".join(each.problems) for each in checks}


def test_right_kernels_pass(plant):
    plant()
    assert problems() == {"bfloat16": "", "int4": ""}


def misses_the_newest_key(right, q, k, v, *rest, **options):
    keys = k.shape[2] - (q.shape[2] == 1)
    return right(q, k[:, :, :keys], v[:, :, :keys], *rest, **options)


WRONG = {
    "rms_norm": lambda right, x, *_, **__: right(x),
    "rope": lambda right, x, cos, sin, **options: right(x, cos, -sin, **options),
    "attention": misses_the_newest_key,
    "gated_activation": lambda right, *args, **options: right(*args, **options) * 1.1,
    "quantized_linear": lambda right, *args, **options: right(*args, **options) * 1.05,
}


@pytest.mark.parametrize("op", WRONG)
def test_a_wrong_kernel_fails_the_model(plant, op):
    plant(**{op: WRONG[op]})
    found = problems()
    assert "from the stock model's" in found["int4"]
    assert ("from the stock model's" in found["bfloat16"]) == (op != "quantized_linear")


def test_nan_fails_the_model(plant):
    plant(rope=lambda right, *args, **options: right(*args, **options) * torch.nan)
    assert "its logits are nan%" in problems()["bfloat16"]


def test_a_fallback_fails_the_model(plant):
    def unavailable(*args, **options):
        raise kc.KernelUnavailable("it cannot be built")

    plant(rope=unavailable)
    assert "rope fell back to cpu_ref" in problems()["bfloat16"]


def test_a_plugins_warning_fails_the_model(plant):
    def warns(right, *args, **options):
        warnings.warn("it disagreed on first use", kc.PluginWarning, stacklevel=1)
        return right(*args, **options)

    plant(rope=warns)
    assert problems()["bfloat16"].startswith("it disagreed on first use")


def test_a_model_that_ran_none_of_the_backends_kernels_fails(plant):
    plant(ops=())
    assert "no kernel of planted ran" in problems()["bfloat16"]


def test_layers_that_ran_as_written_fail_the_model(plant, monkeypatch):
    plant()
    layer = sys.modules[PlainDecoder.__module__].Layer
    forward = layer.forward

    def reads_a_prompts_values(self, x, *rest):
        if x.shape[1] > 1:
            x.sum().item()
        return forward(self, x, *rest)

    monkeypatch.setattr(layer, "forward", reads_a_prompts_values)
    assert "not every layer was replayed" in problems()["bfloat16"]


def test_an_unsupported_transformers_gives_way_to_the_plain_decoder(monkeypatch):
    transformers = pytest.importorskip("transformers")
    assert transformers.LlamaForCausalLM  # importing it may replace the module
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.0")
    with torch.random.fork_rng([]):
        model, source = decoders.random_decoder(TINY, 1, torch.device("cpu"))
    assert isinstance(model, PlainDecoder)
    assert "this is 4.57.0" in source


def test_the_benchmark_verifies_a_kernel_that_is_not_the_default(plant, monkeypatch):
    plant(as_a_second_kernel=True, rope=WRONG["rope"])
    monkeypatch.setattr(cards, "kernel_names", lambda plugin, op: ["torch", "second"])
    ((_, outcome),) = islice(benchmark.measure_each(PLACE, benchmark.workloads(["rope"], TINY, 20)), 1)
    assert "a result of second differs from that of eager torch" in outcome
