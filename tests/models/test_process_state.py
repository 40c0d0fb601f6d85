"""`kernelize` changes one model, wholly or not at all, and nothing else in the process."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from torch import nn

import kernel_core as kc


def at_every_call(action, fn):
    """Runs `action` each time that `fn` enters a Python function, as another thread or a signal might."""
    sys.setprofile(lambda frame, event, _: action(frame) if event == "call" else None)
    try:
        return fn()
    finally:
        sys.setprofile(None)


def snapshot(model):
    tables = ("_parameters", "_state_dict_hooks", "_load_state_dict_pre_hooks")
    held = [each for module in model.modules() for each in (vars(module), *(vars(module)[name] for name in tables))]
    return [{name: id(value) for name, value in each.items()} for each in held], model.config.to_dict()


@pytest.mark.parametrize("earlier", [False, True])
def test_ctrl_c_at_any_point_of_the_last_step_changes_nothing(earlier, build, ids):
    model = build(num_hidden_layers=1, tie_word_embeddings=True)
    if earlier:
        kc.kernelize(model, kernel_registry=kc.Kernel("softmax", lambda x: x))
    before, logits = snapshot(model), model(ids).logits

    def interrupter(step):
        calls = []

        def action(frame):
            if calls or frame.f_code.co_name == "commit":
                calls.append(None)
                if len(calls) == step:
                    raise KeyboardInterrupt

        return action

    for step in (int(1.6**power) for power in count()):
        try:
            at_every_call(interrupter(step), lambda: kc.kernelize(model, quantize="int8"))
        except KeyboardInterrupt:
            if "lm_head.weight" in model.state_dict():
                assert snapshot(model) == before
                assert torch.equal(model(ids).logits, logits)
                continue
        break
    assert step > 500
    assert sum(name.endswith("_codes") for name in model.state_dict()) == 8


class Noisy(nn.Module):
    """Looks like a linear layer, and draws."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, 8))

    def forward(self, x):
        return x @ self.weight + torch.randn_like(x)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_the_generator_and_the_warning_filters_are_never_touched(family, build):
    kc.kernelize(build(family), quantize="int8")  # imports may add filters
    model = build(family, **(dict(attention_dropout=0.5) if family == "llama" else {})).train()
    model.noisy = Noisy()
    filters, state, changed = warnings.filters, torch.get_rng_state(), set()
    contents = list(filters)

    def action(frame):
        if warnings.filters is not filters or filters != contents:
            changed.add(f"the filters, in {frame.f_code.co_qualname}")
        if frame.f_code.co_name in ("manual_seed", "set_rng_state", "fork_rng"):
            changed.add(frame.f_code.co_name)

    at_every_call(action, lambda: kc.kernelize(model, quantize="int8"))
    assert not changed
    assert torch.equal(torch.get_rng_state(), state)
    assert {each.name: each.detail for each in kc.report(model).left}[
        "noisy"
    ] == "its code does not come down to a linear layer"


def test_models_are_kernelized_in_a_pool_while_another_thread_samples(build, ids):
    kc.kernelize(build())
    models, drawn, done = [build(family) for family in ("llama", "gpt2", "qwen3")], [], threading.Event()
    expected, filters = [each(ids).logits for each in models], list(warnings.filters)

    def sample():
        while not done.wait(0.001):
            drawn.append(torch.rand(()).item())

    torch.manual_seed(5)
    with ThreadPoolExecutor(4) as pool:
        pool.submit(sample)
        try:
            list(pool.map(kc.kernelize, models))
        finally:
            done.set()
    torch.manual_seed(5)
    assert drawn
    assert drawn == [torch.rand(()).item() for _ in drawn]
    assert warnings.filters == filters
    for model, logits in zip(models, expected, strict=True):
        torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)
    assert "layer" in {each.kind for each in kc.report(models[0]).replaced}


@pytest.mark.parametrize("version", ["4.57.1", "5.16.1", "6.0.0.dev0"])
def test_a_transformers_that_we_do_not_support_is_named_with_the_one_we_need(version, build, ids, monkeypatch):
    model = build()
    expected = model(ids).logits
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    both = f"from 5.17 on, and this is {version}"
    torch.testing.assert_close(kc.kernelize(model)(ids).logits, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(kc.ArgumentError, match=both):
        kc.kernelize(model, quantize="int8")
    monkeypatch.delitem(sys.modules, "kernel_core.hf_quantizer", raising=False)
    with pytest.raises(ImportError, match=both):
        import kernel_core.hf_quantizer  # noqa: F401
