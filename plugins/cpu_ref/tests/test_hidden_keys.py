"""A key or value that is not finite reaches only the queries that see it."""

from functools import partial
from math import inf, nan

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kernel_core as kc
from kernel_core.testing import samples

N, BAD = 40, 25
LOWER = torch.ones(N, N, dtype=torch.bool).tril()
# The options, and the queries that see the key BAD.
WAYS = {
    "causal": (dict(causal=True), range(BAD, N)),
    "window": (dict(causal=True, window=3), range(BAD, BAD + 3)),
    "window alone": (dict(window=3), range(BAD + 3)),
    "softcap": (dict(causal=True, softcap=5.0), range(BAD, N)),
    "negative scale": (dict(causal=True, scale=-0.2), range(BAD, N)),
    "padding": (dict(causal=True, mask=torch.arange(N) > 2), range(BAD, N)),
    "boolean mask": (dict(mask=LOWER), range(BAD, N)),
    "additive mask": (dict(mask=torch.where(LOWER, 0.5, -inf).expand(2, 4, N, N)), range(BAD, N)),
}
attention = partial(kc.ops.attention, backend="cpu_ref")


def inputs(name=None, value=None):
    generator = torch.Generator().manual_seed(0)
    given = {each: torch.randn(2, 4 if each == "q" else 2, N, 8, generator=generator) for each in "qkv"}
    if name:
        given[name][1, 1, BAD, 3] = value
    return given


def reached(way):
    rows = torch.zeros(2, 4, N, dtype=torch.bool)
    rows[1, 2:, list(WAYS[way][1])] = True
    return rows


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", "kv")
@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_the_other_queries_keep_their_results_and_gradients(way, name, value):
    def run(given):
        out = attention(given["q"].requires_grad_(), given["k"], given["v"], **WAYS[way][0])
        return out.detach(), *torch.autograd.grad(out[~rows].sum(), given["q"])

    rows = reached(way)
    (out, gradient), (clean, clean_gradient) = run(inputs(name, value)), run(inputs())
    torch.testing.assert_close((out[~rows], gradient[~rows]), (clean[~rows], clean_gradient[~rows]))
    if name == "v":
        clean[..., 3][rows] = value
        torch.testing.assert_close(out, clean, equal_nan=True)
    elif value != value:
        assert out[rows].isnan().all()
    if kc.has_kernel("attention", "cpu_simd"):
        native = kc.ops.attention(**inputs(name, value), **WAYS[way][0], backend="cpu_simd")
        torch.testing.assert_close(out, native, equal_nan=True)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", "kv")
def test_so_they_do_past_a_number_whose_products_overflow(way, name):
    def run(q, k, v):
        out = attention(q.requires_grad_(), k, v, **WAYS[way][0])[~reached(way)]
        return out, torch.autograd.grad(9 * out.sum(), q)[0][~reached(way)]

    torch.testing.assert_close(run(**inputs(name, 3e38)), run(**inputs()))


class Calling(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, q, k, v):
        return self.fn(q, k, v)


TRACERS = {
    "compile": lambda fn, example: torch.compile(
        lambda q, k, v: fn(q, k, v), backend="aot_eager", fullgraph=True, dynamic=False
    ),
    "export": lambda fn, example: torch.export.export(Calling(fn), example).module(),
    "make_fx": lambda fn, example: make_fx(lambda q, k, v: fn(q, k, v))(*example),
    "vmap": lambda fn, example: lambda *given: torch.vmap(fn)(*(each[None] for each in given))[0],
}


@pytest.mark.parametrize("way", ["causal", "window", "softcap", "boolean mask"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_so_they_do_in_a_program_traced_on_finite_inputs(way, tracer):
    torch.compiler.reset()
    fn = partial(attention, **WAYS[way][0])
    clean, rows = fn(**inputs()), reached(way)
    traced = TRACERS[tracer](fn, tuple(inputs().values()))
    for name in "kv":
        q, k, v = inputs(name, nan).values()
        out = traced(q.requires_grad_(), k, v)
        torch.testing.assert_close(out[~rows], clean[~rows])
        assert out[..., 3][rows].isnan().all()


def test_a_block_keeps_a_later_token_from_the_earlier_ones():
    given = next(each for _, each in samples("attention_block") if each["x"].shape[1] > 2 and each.get("mask") is None)
    clean = kc.ops.attention_block(**given, backend="cpu_ref")
    given["x"][:, -1] = nan
    out = kc.ops.attention_block(**given, backend="cpu_ref")
    torch.testing.assert_close(out[:, :-1], clean[:, :-1])
    assert out[:, -1].isnan().all()
