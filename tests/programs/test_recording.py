"""Code is replayed only while all that it read stays the same, and never if it has an effect."""

import contextvars
import functools
import math
import os
import random
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import kernel_core as kc
from kernel_core._programs import replay, watch

X = torch.arange(24.0).view(2, 3, 4) / 10
SCALE, TABLE, COUNT = 2.0, {"scale": 2.0}, 0
SPACE = types.SimpleNamespace(scale=2.0, items=[1.0, 2.0])
VARIABLE = contextvars.ContextVar("scale", default=2.0)
THIS = sys.modules[__name__]


class Settings:
    scale = 2.0

    @property
    def doubled(self):
        return 2 * self.scale


SETTINGS = Settings()


def helper(x, scale=2.0, *, shift=0.0):
    return x * scale + shift


@functools.cache
def remembered():
    return SCALE


def enclosing():
    scale = 2.0
    return lambda x: x * scale


ENCLOSED = enclosing()


def forget(layer, patch):
    patch.setattr(THIS, "SCALE", 3.0)
    remembered.cache_clear()


# What the layer does, and a change that it must notice.
READS = {
    "an attribute": (lambda m, x: x * m.factor, lambda m, p: setattr(m, "factor", 3)),
    "an attribute's type": (lambda m, x: x.long() * m.factor, lambda m, p: setattr(m, "factor", 2.0)),
    "an absent attribute": (lambda m, x: x * getattr(m, "more", 1), lambda m, p: setattr(m, "more", 3)),
    "an absent class attribute": (lambda m, x: x * getattr(m, "more", 1), lambda m, p: setattr(type(m), "more", 3)),
    "a list's length": (lambda m, x: x * len(m.seen), lambda m, p: m.seen.append(0)),
    "a global": (lambda m, x: x * SCALE, lambda m, p: p.setattr(THIS, "SCALE", 3.0)),
    "a builtin": (lambda m, x: x * max(1, 2), lambda m, p: p.setattr(THIS, "max", min, raising=False)),
    "a dict": (lambda m, x: x * TABLE["scale"], lambda m, p: p.setitem(TABLE, "scale", 3.0)),
    "all of a dict": (lambda m, x: x * sum(TABLE.values()), lambda m, p: p.setitem(TABLE, "more", 3.0)),
    "a list's item": (lambda m, x: x * SPACE.items[-1], lambda m, p: p.setattr(SPACE, "items", [1.0, 2.0, 3.0])),
    "a class": (lambda m, x: x * SETTINGS.doubled, lambda m, p: p.setattr(Settings, "scale", 3.0)),
    "an instance": (lambda m, x: x * SETTINGS.doubled, lambda m, p: p.setitem(vars(SETTINGS), "scale", 3.0)),
    "a module": (lambda m, x: x * math.pi, lambda m, p: p.setattr(math, "pi", 3.0)),
    "a default": (lambda m, x: helper(x), lambda m, p: p.setattr(helper, "__defaults__", (3.0,))),
    "a named default": (lambda m, x: helper(x), lambda m, p: p.setitem(helper.__kwdefaults__, "shift", 1.0)),
    "code": (lambda m, x: helper(x), lambda m, p: p.setattr(helper, "__code__", (lambda x, y, *, shift: -x).__code__)),
    "a cell": (lambda m, x: ENCLOSED(x), lambda m, p: p.setattr(ENCLOSED.__closure__[0], "cell_contents", 3.0)),
    "a memo": (lambda m, x: x * remembered(), forget),
    "the environment": (lambda m, x: x * int(os.environ.get("KC_TEST", "2")), lambda m, p: p.setenv("KC_TEST", "3")),
    "a context variable": (lambda m, x: x * VARIABLE.get(), lambda m, p: VARIABLE.set(3.0)),
    "a tensor's method": (lambda m, x: x.sin(), lambda m, p: p.setattr(torch.Tensor, "sin", torch.Tensor.cos, False)),
    "a weight's shape": (lambda m, x: x * len(m.linear.bias), lambda m, p: setattr(m.linear.bias, "data", X[0, 0, :2])),
    "whether it learns": (lambda m, x: x * m.linear.bias.requires_grad, lambda m, p: m.requires_grad_(False)),
    "the mode": (lambda m, x: x * m.training, lambda m, p: m.eval()),
    "a hook": (lambda m, x: m.linear(x), lambda m, p: m.linear.register_forward_hook(lambda *args: -args[2])),
    "a child": (lambda m, x: m.linear(x), lambda m, p: setattr(m, "linear", torch.nn.Tanh())),
}


@pytest.mark.parametrize("checker", [watch.Checker, watch.python_checker], ids=["as built", "in Python"])
@pytest.mark.parametrize("name", READS)
def test_a_change_to_what_the_code_read_is_noticed(name, checker, twins, monkeypatch):
    def run():
        remembered.cache_clear()
        code, change = READS[name]
        stock, model = twins(code)
        before = model(X)
        assert_close((before, model(X)), (stock(X), stock(X)))
        for each in (stock, model):
            change(each.layers[0], monkeypatch)
        assert stock(X).dtype != before.dtype or not torch.equal(stock(X), before)
        assert_close(model(X), stock(X))
        assert model.status().startswith("replayed as")
        assert "as written" not in model.status()

    monkeypatch.setattr(watch, "Checker", checker)
    contextvars.copy_context().run(run)


def count_globally(m, x):
    global COUNT
    COUNT += 1
    return x


def count_in_an_attribute(m, x):
    m.factor += 1
    return x * m.factor


def count_in_a_class(m, x):
    type(m).calls = getattr(type(m), "calls", 0) + 1
    return x * m.calls


def extend_in_place(m, x):
    seen = m.seen
    seen += [x.shape[0]]
    return x * len(m.seen)


def catch_everything(m, x):
    try:
        m.seen.append(1)
    except:  # noqa: E722
        return -x
    return x * len(m.seen)


def counting_in_a_cell():
    def code(m, x):
        nonlocal calls
        calls += 1
        return x * (1 + calls % 3 * 0 + (calls % 3 == 0))

    calls = 0
    return code


def leave_a_variable_set(m, x):
    VARIABLE.set(len(m.seen))
    return x


EFFECTS = {
    "assigns to a global": count_globally,
    "sets the attribute factor": count_in_an_attribute,
    "sets the attribute calls": count_in_a_class,
    "changes a list, with __iadd__": extend_in_place,
    "changes a list": catch_everything,
    "assigns to a variable of an enclosing function": counting_in_a_cell(),
    "leaves a context variable set": leave_a_variable_set,
    "calls Random.random": lambda m, x: x * random.random(),
    "calls RandomState.rand": lambda m, x: x * np.random.rand(),
    "calls print": lambda m, x: print(x.shape[0]) or x,
    "calls warn": lambda m, x: warnings.warn("careful", stacklevel=1) or x,
    "reads a tensor's values": lambda m, x: -x if x.sum() > 0 else x,
    "calls nonzero|reads a tensor's values": lambda m, x: x[x > 1],
}


@pytest.mark.parametrize("reason", EFFECTS)
def test_code_with_an_effect_runs_as_written_once_for_each_call(reason, twins, capsys):
    def run(model):
        random.seed(0), np.random.seed(0)
        start = COUNT
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [contextvars.copy_context().run(model, X) for _ in range(3)]
        return results, (COUNT - start, len(caught), capsys.readouterr().out, model.layers[0].seen)

    stock, model = twins(EFFECTS[reason])
    (results, effects), (expected, expected_effects) = run(model), run(stock)
    assert_close(results, expected)
    assert effects == expected_effects
    assert model.status().endswith(reason.rpartition("|")[2])


def test_torchs_generator_is_drawn_from_as_the_code_draws(twins):
    def code(m, x):
        torch.rand(3)
        return torch.nn.functional.dropout(m.linear(x), 0.5) + torch.randn_like(x)

    def run(model):
        torch.manual_seed(1)
        return model(X), model(X), torch.rand(2)

    stock, model = twins(code)
    assert_close(run(model), run(stock))
    assert model.status() == "replayed as linear"


def test_writes_to_tensors_reach_their_aliases_and_the_caller(twins):
    def code(m, x):
        y = m.linear(x)
        before, flat = y * 2, y.view(-1)
        flat[::2] = 0
        x += y
        m.linear.bias.add_(1)
        return before + m.linear(x), y

    def run(model):
        x = X.clone()
        return model(x), model(x), x

    stock, model = twins(code)
    assert_close(run(model), run(stock))
    assert model.status().startswith("replayed as")


def test_what_came_with_the_call_may_be_changed_and_may_be_one_object_or_two(twins):
    def code(m, x, y, state):
        state.calls, state.last = state.calls + x.shape[1], (x + 1, x.shape[1])
        state.made.append(Settings())
        return -x if x is y else x + y

    def run(model):
        state = types.SimpleNamespace(calls=0, made=[])
        results = [model(X, y, state) for y in (X + 1, X, X + 1)]
        assert [type(each) for each in (state.calls, state.last[1], *state.made)] == [int, int, *[Settings] * 3]
        return results, state.calls, state.last

    stock, model = twins(code)
    assert_close(run(model), run(stock))
    assert model.status() == "replayed as torch calls"


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], replay.record
    monkeypatch.setattr(replay, "record", lambda *args: made.append(record(*args)) or made[-1])
    return made


def test_one_recording_serves_all_sizes_and_all_like_layers(recordings):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=5, num_attention_heads=4, vocab_size=50)
    model = kc.kernelize(transformers.LlamaModel(transformers.LlamaConfig(**sizes)).eval(), skip="norm")
    for length in (5, 32, 9, 70):
        cache = model(torch.ones(1, length, dtype=torch.long)).past_key_values
        for _ in range(3):
            model(torch.ones(1, 1, dtype=torch.long), past_key_values=cache)
    assert len(recordings) == 2


def test_code_that_reads_something_new_on_each_call_is_soon_left_alone_and_memory_stays_bounded(twins, recordings):
    stock, model = twins(lambda m, x, scale: x * scale)
    for step in range(400):
        assert_close(model(X, step / 7), stock(X, step / 7))
    assert len(recordings) < 40
    assert "changes from call to call" in model.status()
    for _ in range(200):
        model(X, 0.3)
    assert model.status().startswith("replayed as")


def test_a_bad_input_gets_the_codes_own_error_and_leaves_good_ones_replayed(twins):
    def code(m, x, ids):
        assert x.shape[0] < 5, "too many"
        return m.linear(x)[ids]

    _, model = twins(code)
    model(X, torch.tensor([0, 1]))
    with pytest.raises(AssertionError, match="too many"):
        model(X.repeat(3, 1, 1), torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(X[..., :3], torch.tensor([0, 1]))
    with pytest.raises(IndexError, match="out of bounds"):
        model(X, torch.tensor([0, 7]))
    model(X, torch.tensor([0, 1]))
    assert model.status().startswith("replayed as")


def test_a_function_mode_and_a_subclass_see_the_codes_own_calls(twins):
    class Negating(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return -result if function is torch.nn.functional.linear else result

    class Marked(torch.Tensor):
        pass

    stock, model = twins(lambda m, x: m.linear(x))
    model(X)
    with Negating():
        assert_close(model(X), stock(X))
    assert type(model(X.as_subclass(Marked))) is Marked


def test_torchs_defaults_and_autocast_are_obeyed(twins):
    stock, model = twins(lambda m, x: (torch.ones(2), m.linear(x) + 1))
    model(X)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert_close(model(X), stock(X), rtol=0.02, atol=0.02)
    with torch.device("meta"):
        assert model(X)[0].is_meta
    assert "as written" not in model.status()


def test_other_threads_see_nothing_of_a_recording(twins):
    _, model = twins(lambda m, x: helper(m.linear(x)))
    layer, seen = model.layers[0], set()
    before = dict(vars(layer)), dict(vars(torch.Tensor)), dict(vars(THIS))

    def look():
        seen.add((vars(layer), vars(torch.Tensor), vars(THIS)) == before and type(torch.ones(1) + 1) is torch.Tensor)

    def at_call(frame, event, _):
        if event == "call" and frame.f_code is helper.__code__:
            thread = threading.Thread(target=look)
            thread.start(), thread.join()

    sys.setprofile(at_call)
    try:
        model(X)
    finally:
        sys.setprofile(None)
    assert seen == {True}
