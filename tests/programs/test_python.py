"""Python's less usual corners mean the same in a recording, or the code runs as written."""

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import threading
import types
import typing
import weakref

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

X = torch.arange(24.0).view(2, 3, 4) / 10
Pair = collections.namedtuple("Pair", "low high")
SPACE = types.SimpleNamespace()


class Doubling(property):
    pass


class Holder:
    scale = 2.0
    doubled = Doubling(lambda self: 2 * self.scale)

    def method(self):
        pass


class Slotted:
    __slots__ = ("scale",)


class Plain(enum.Enum):
    LOW, HIGH = 1, 2


class Mode(enum.Enum):
    LOW = 1

    def scale(self):
        return SPACE.scale


@typing.runtime_checkable
class Scaled(typing.Protocol):
    more: float


def local(**values):
    made = threading.local()
    vars(made).update(values)
    return made


def quotient(m, x):
    try:
        return x * (6 // (x.shape[0] - m.factor))
    except ZeroDivisionError:
        return -x


def item(m, x):
    try:
        return x * m.seen[1]
    except IndexError:
        return -x


def mixed(m, x):
    size = x.shape[0]
    for _ in range(40):
        size = (size * 5 + 1) % 7
    return x * size


def on_another_device(m, x):
    ones = torch.ones(1)
    with torch.device("meta"):
        return x * ones * (1 + torch.ones(1).is_meta)


def setting(**values):
    return lambda m: [setattr(m, name, each) for name, each in values.items()]


def scaling(value):
    return lambda m: setattr(SPACE, "scale", value)


def tie(m):
    m.other.weight = m.linear.weight


# The code, how its module is set up, and a change that gives another result.
REPLAYED = {
    "a named tuple": (lambda m, x: x * m.pair.high * m.pair[0], setting(pair=Pair(1, 2)), setting(pair=Pair(1, 3))),
    "a kind of property": (
        lambda m, x: x * m.holder.doubled,
        lambda m: setattr(m, "holder", Holder()),
        lambda m: setattr(m.holder, "scale", 3.0),
    ),
    "a method's name": (lambda m, x: x * len(m.f.__name__), setting(f=Holder().method), setting(f=Pair(1, 2)._replace)),
    "equal lists": (lambda m, x: x * (m.a == m.b), setting(a=[1], b=[1]), setting(b=[2])),
    "equal dicts": (lambda m, x: x * (m.a == m.b), setting(a={1: 2}, b={1: 2}), setting(b={1: 3})),
    "joined lists": (lambda m, x: x * sum(m.a + m.b), setting(a=[1], b=[1]), setting(b=[2])),
    "one list or two": (lambda m, x: x * (m.a is m.b), setting(a=[1], b=[1]), lambda m: setattr(m, "b", m.a)),
    "one tuple or two": (lambda m, x: x * (m.a is m.b), setting(a=(X,), b=(X,)), lambda m: setattr(m, "b", m.a)),
    "tied weights": (
        lambda m, x: x * (m.other.weight is m.linear.weight),
        lambda m: setattr(m, "other", torch.nn.Linear(4, 4)),
        tie,
    ),
    "a frozenset": (
        lambda m, x: x * (type(m.linear) in m.kinds),
        setting(kinds=frozenset({torch.nn.Linear})),
        setting(kinds=frozenset({torch.nn.Tanh})),
    ),
    "an id": (lambda m, x: x * (id(m) in m.ids), lambda m: setattr(m, "ids", set()), lambda m: m.ids.add(id(m))),
    "an enum": (lambda m, x: x * m.mode.value, setting(mode=Plain.LOW), setting(mode=Plain.HIGH)),
    "an enum's method": (lambda m, x: x * Mode.LOW.scale(), scaling(2.0), scaling(3.0)),
    "a division by zero": (quotient, setting(factor=2), setting(factor=1)),
    "an item beyond the end": (item, setting(seen=[1.0]), setting(seen=[1.0, 2.0])),
    "a shape as text": (lambda m, x: x * len(f"{(m.factor,) + x.shape}"), setting(factor=2), setting(factor=20)),  # noqa: RUF005
    "a view of all": (lambda m, x: x * m.factor * (x.view_as(x) is not x), setting(factor=2), setting(factor=3)),
    "a long sum of sizes": (lambda m, x: mixed(m, x) * m.factor, setting(factor=2), setting(factor=3)),
}
AS_WRITTEN = {
    "a thread's own": (lambda m, x: x * getattr(m.own, "scale", 1), setting(own=local()), setting(own=local(scale=2))),
    "a weak proxy": (
        lambda m, x: x * getattr(m.weak, "factor", 1),
        lambda m: setattr(m, "weak", weakref.proxy(vars(m).setdefault("holder", Holder()))),
        lambda m: setattr(m.holder, "factor", 3),
    ),
    "a slot": (
        lambda m, x: x * getattr(m.slotted, "scale", 1),
        lambda m: setattr(m, "slotted", Slotted()),
        lambda m: setattr(m.slotted, "scale", 3),
    ),
    "a protocol": (
        lambda m, x: x * isinstance(m.holder, Scaled),
        lambda m: setattr(m, "holder", Holder()),
        lambda m: setattr(m.holder, "more", 3),
    ),
    "a legacy type": (lambda m, x: x * m.factor * isinstance(x + 1, torch.FloatTensor), setting(), setting(factor=3)),
    "contiguity": (lambda m, x: x * m.factor * (x.contiguous() is x), setting(), setting(factor=3)),
    "a default device": (lambda m, x: on_another_device(m, x) * m.factor, setting(), setting(factor=3)),
    "dicts in order": (
        lambda m, x: x * (m.a == m.b),
        setting(a=collections.OrderedDict(x=1, y=2), b=collections.OrderedDict(x=1, y=2)),
        setting(b=collections.OrderedDict(y=2, x=1)),
    ),
}


@pytest.mark.parametrize("name", REPLAYED | AS_WRITTEN)
def test_the_result_is_the_codes_own_before_a_change_and_after(name, twins):
    code, *steps = (REPLAYED | AS_WRITTEN)[name]
    stock, model = twins(code)
    results = []
    for step in steps:
        for each in (stock, model):
            step(each.layers[0])
        results.append(stock(X))
        assert_close([model(X), model(X)], results[-1:] * 2)
        assert ("as written" in model.status()) == (name in AS_WRITTEN), model.status()
    assert not torch.equal(*results)


def test_keywords_keep_their_order(twins):
    stock, model = twins(lambda m, **parts: torch.cat(list(parts.values())))
    for parts in (dict(a=X, b=-X), dict(b=-X, a=X)):
        assert_close(model(**parts), stock(**parts))


def test_a_list_that_is_changed_may_be_the_one_that_is_read(twins):
    def code(m, x, written, read):
        written.append(1)
        return x * len(read)

    _, model = twins(code)
    assert_close(model(X, [], []), X * 0)
    assert_close(model(X, one := [], one), X)
    assert_close(model(X, model.layers[0].seen, model.layers[0].seen), X)


def test_a_view_of_all_of_an_input_is_another_tensor(twins):
    _, model = twins(lambda m, x: (x[:], m.linear.weight.view(4, 4), x.mT.mT, x.float()))
    whole, weight, turned, cast = model(X)
    assert [each is X for each in (whole, turned, cast)] == [False, False, True]
    assert type(weight) is torch.Tensor
    assert whole.data_ptr() == turned.data_ptr() == X.data_ptr()
    assert model.status().startswith("replayed as")


def after_a_write(m, x, ids):
    m.linear.bias.add_(1)
    try:
        return x[ids] + m.linear.bias
    except IndexError:
        return -x


def after_a_draw(m, x, ids):
    x = x + torch.rand(1)
    with contextlib.suppress(IndexError):
        return x[ids]
    return x


def before_either(m, x, ids):
    try:
        x = x[ids]
    except IndexError:
        x = -x
    return x + torch.rand(1)


@pytest.mark.parametrize(
    "code", [after_a_write, after_a_draw, before_either, lambda m, x, ids: (x + torch.rand(1))[ids]]
)
def test_a_failing_call_meets_the_codes_own_handler_and_nothing_happens_twice(code, twins):
    def run(model):
        torch.manual_seed(0)
        results = []
        for last in (1, 7, 1):
            with contextlib.suppress(IndexError):
                results.append(model(X, torch.tensor([0, last])))
        return results, torch.rand(1)

    stock, model = twins(code)
    assert_close(run(model), run(stock))


def test_a_memo_that_draws_does_so_in_its_turn(twins):
    noise = functools.cache(lambda: torch.rand(4))

    def run(model):
        torch.manual_seed(0), noise.cache_clear()
        return model(X), model(X)

    stock, model = twins(lambda m, x: x * torch.rand(4) + noise())
    assert_close(run(model), run(stock))


def test_functions_that_share_a_variable_see_each_others_value(twins):
    def code(m, x):
        nonlocal scale
        old, scale = scale, 3.0
        result, scale = scaled(x), old
        return result

    def scaled(x):
        return x * scale

    scale = 2.0
    assert_close(twins(code)[1](X), X * 3)


def test_the_codes_own_error_comes_after_its_effects(twins):
    def code(m, x, state):
        state.token = object() if x.ndim == 3 else None
        raise FileNotFoundError(x.shape)

    _, model = twins(code)
    for x in (X, X[0]):
        with pytest.raises(FileNotFoundError) as caught:
            model(x, state := types.SimpleNamespace())
        assert type(caught.value.args[0]) is torch.Size
        assert "token" in vars(state)


@pytest.mark.parametrize("test", [lambda level: level == 2, lambda level: level > 0], ids=["equal", "greater"])
def test_a_layer_is_replayed_again_once_a_setting_has_turned_its_effect_off(test, twins):
    _, model = twins(lambda m, x: (test(m.factor) and m.seen.append(1)) or x + 1)
    model(X)
    model.layers[0].factor = 0
    model(X)
    assert model.layers[0].seen == [1]
    assert model.status().startswith("replayed as")


def test_globals_that_were_replaced_are_soon_let_go(twins):
    _, model = twins(lambda m, x: x + SPACE.steering.vector)
    vectors = []
    for _ in range(8):
        SPACE.steering = types.SimpleNamespace(vector=torch.ones(4))
        vectors.append(weakref.ref(SPACE.steering.vector))
        model(X)
    gc.collect()
    assert [each() for each in vectors[:5]] == [None] * 5


@pytest.mark.parametrize("kind", [set, frozenset, list, dict.fromkeys])
@pytest.mark.parametrize("copied", [lambda ids: ids, set], ids=["itself", "a copy"])
def test_like_layers_are_told_apart_by_their_ids(kind, copied):
    layer = type("Layer", (torch.nn.Module,), {"forward": lambda m, x: x * (2 + (id(m) in copied(SPACE.ids)))})
    layers = torch.nn.ModuleList(layer() for _ in range(3))
    for each in layers:
        each.linear = torch.nn.Linear(4, 4)
    SPACE.ids = kind([id(layers[1])])
    model = kc.kernelize(torch.nn.ModuleDict(dict(layers=layers)))
    assert_close([each(X) for each in layers], [X * 2, X * 3, X * 2])
    assert sum(each.detail == "replayed as torch calls" for each in kc.report(model).replaced) == 3


def test_a_table_of_one_column_is_broadcast_and_is_no_partial_rotation(twins):
    def code(m, x, cos, sin):
        first, second = x.chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    stock, model = twins(code)
    for width in (2, 1):
        arguments = X[None], torch.rand(3, width), torch.rand(3, width)
        assert_close(model(*arguments), stock(*arguments))
        assert ("rope" in model.status()) == (width == 2)


def test_queries_that_were_scaled_before_attention_need_no_call_of_their_own(twins):
    def code(m, x):
        q, k = (each.view(2, -1, 2, 2).transpose(1, 2) for each in (m.linear(x) * 0.3, x))
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, scale=2.0).contiguous()

    stock, model = twins(code)
    assert_close(model(X), stock(X))
    scales = []
    with kc.use(kernels=kc.Kernel("attention", lambda q, k, v, *, scale: scales.append(scale) or q.contiguous())):
        model(X)
    assert scales == [pytest.approx(0.6)]


@pytest.mark.parametrize("gated", [False, True])
def test_a_relu_joins_the_norm_and_the_projection_before_it(gated, twins):
    def code(m, x):
        normed = torch.nn.functional.layer_norm(x, (4,))
        out = torch.relu(m.linear(normed))
        return out * torch.nn.functional.linear(normed, m.linear.weight.T) if gated else out

    def fused(**arguments):
        seen.append((arguments["activation"], arguments["gate_weight"] is not None))
        return contextvars.Context().run(kc.ops.norm_linear, **arguments, backend="cpu_ref")

    (stock, model), seen = twins(code), []
    with kc.use(kernels=kc.Kernel("norm_linear", fused)):
        assert_close(model(X), stock(X))
    assert seen == [("relu", gated)]


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


def test_an_autograd_function_is_its_forward_pass_only_without_gradients(twins):
    stock, model = twins(lambda m, x: Tripled.apply(m.linear(x)))
    assert_close(model(X), stock(X))
    assert model.status().startswith("replayed")
    with torch.enable_grad():
        assert_close(*[torch.autograd.grad(each(X).sum(), each.layers[0].linear.weight) for each in (model, stock)])
