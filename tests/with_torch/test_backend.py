"""`torch.compile(backend="kernel_core")`. Most tests leave Inductor out, as a machine without a compiler does."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import kernel_core as kc
from kernel_core import _backend

CLOSE = dict(rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """Those that were compiled."""
    seen = []
    monkeypatch.setattr(_backend, "inductor", lambda *_: lambda module, inputs: seen.append(module) or module.forward)
    return seen


@pytest.fixture
def gpt(request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks.handmade import GPT

    return lambda layers=2: GPT(32, 2, layers, 50).eval()


def ours(function, **options):
    return torch.compile(function, backend="kernel_core", **options)


def ran(compiled, function, *args):
    """The ops of a call, which must give what the function does."""
    compiled(*copy.deepcopy(args))
    mine, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with kc.trace() as trace:
        result = compiled(*mine)
    assert_close((result, mine), (function(*theirs), theirs), **CLOSE)
    return {each.op: each.backend for each in trace.records}


def norm(x, gain):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


def scoped_norm():
    return kc.use(kernels=[kc.Kernel("rms_norm", lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps))])


@pytest.mark.slow
def test_a_handmade_gpt_reaches_plugins_and_a_scoped_kernel_through_inductor(gpt):
    model, tokens = gpt(), torch.randint(50, (2, 9))
    compiled = ours(model, fullgraph=True, options={"max_fusion_size": 32})
    assert set(ran(compiled, model, tokens).values()) == {"cpu_simd"}
    with scoped_norm(), torch.compiler.set_stance("fail_on_recompile"):
        found = ran(compiled, model, tokens)
    assert (found["rms_norm"], found["linear"], found["attention"]) == ("scope", "cpu_simd", "cpu_simd")


@pytest.mark.slow
def test_without_a_compiler_the_rest_runs_in_eager_torch(run_python):
    code = """
        import os
        os.environ["CXX"] = "/no/compiler"
        import torch, kernel_core as kc
        function = lambda x: torch.nn.functional.linear(x, x).sin() + 1
        with kc.trace() as trace:
            result = torch.compile(function, backend="kernel_core")(x := torch.ones(3, 3))
        print(torch.allclose(result, function(x)), trace.records[0].op)
    """
    assert run_python(code).split() == ["True", "linear"]


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_serves_all_lengths(gpt, graphs, dynamic):
    compiled = ours(model := gpt(), fullgraph=True, dynamic=dynamic)
    for length in (9, 12, 17, 33, 64):
        assert {"norm_linear", "attention", "linear_add"} <= ran(compiled, model, torch.randint(50, (3, length))).keys()
    assert len(graphs) == (1 if dynamic else 2)


def test_a_long_graph_is_matched_in_stretches(gpt, graphs):
    ran(ours(model := gpt(8)), model, torch.randint(50, (2, 5)))
    assert graphs[0].code.count("kernel_core.attention") == 8
    assert "rsqrt" not in graphs[0].code


def test_what_a_match_assumes_of_a_size_is_guarded(graphs):
    def function(x, gain):
        return norm(x, gain[: x.shape[1] - 2].sum() + torch.ones(x.shape[1]))[:, :7]

    compiled = ours(function, dynamic=True)
    for width in (9, 12, 5, 3):
        assert ran(compiled, function, torch.randn(4, width), torch.randn(20)) == {"rms_norm": "cpu_simd"}


def test_a_changed_number_is_obeyed(gpt, graphs):
    compiled, tokens = ours(model := gpt(1), dynamic=True), torch.randint(50, (2, 5))
    for model.blocks[0].eps in (1e-5, 0.5, 2.0):
        assert "norm_linear" in ran(compiled, model, tokens)


@pytest.mark.slow
def test_a_number_that_no_op_takes_stays_dynamic():
    def function(x, temperature):
        return F.linear(x, x) / temperature

    compiled = ours(function, dynamic=True)
    ran(compiled, function, torch.randn(3, 8), 0.7)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert ran(compiled, function, torch.randn(3, 8), 1.3) == {"linear": "cpu_simd"}


def test_a_rotation_is_not_matched_by_the_values_of_one_calls_tables(graphs):
    def rotate(x, cos, sin):
        return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin

    compiled, x, table = ours(rotate), torch.randn(3, 8), torch.randn(3, 8)
    for each in (table[:, :4].repeat(1, 2), table):
        assert not ran(compiled, rotate, x, each, each.cos())


@pytest.mark.parametrize("fill", [-math.inf, -2.0])
def test_only_a_fill_of_minus_infinity_is_a_mask(graphs, fill):
    def attend(q, hidden):
        return (q @ q.transpose(2, 3) / 3.0).masked_fill(hidden, fill).softmax(-1) @ q

    found = ran(ours(attend), attend, torch.randn(1, 1, 5, 8), torch.ones(5, 5).triu(1).bool())
    assert ("attention" in found) == (fill == -math.inf)


def test_writes_views_and_calls_that_cannot_be_recorded_keep_their_effects(graphs):
    def function(x, weight, cache):
        squares = x.pow(2).mean(-1, keepdim=True)
        x.mul_(2)  # between the two halves of a norm
        y = F.linear(x * torch.rsqrt(squares + 1e-6), weight)
        first, second = y.chunk(2, -1)
        torch.as_strided(y, (2,), (1,)).add_(1)
        cache[1:] = F.linear(first, weight[:, :4])
        return y, second, torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), F.linear(cache, weight).max(1)

    assert "linear" in ran(ours(function), function, torch.randn(3, 8), torch.randn(8, 8), torch.zeros(4, 8))


def test_a_size_that_depends_on_values_is_left_to_torch(graphs):
    def function(x, weight):
        return F.linear(x[x[:, 0] > 0], weight), norm(x, weight[0])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = ours(function, fullgraph=True)
        for _ in range(2):
            assert ran(compiled, function, torch.randn(9, 8), torch.randn(4, 8)) == {"rms_norm": "cpu_simd"}


def test_modes_that_the_code_sets_itself_are_kept(graphs):
    def function(x, weight):
        with torch.autocast("cpu"):
            low = F.linear(x, weight)
        with torch.no_grad():
            constant = norm(x, weight[0])
        return low, constant, F.linear(x, weight)

    with torch.enable_grad():
        x, weight = torch.randn(3, 8), torch.randn(4, 8, requires_grad=True)
        assert ran(compiled := ours(function), function, x, weight) == {"rms_norm": "cpu_simd", "linear": "cpu_simd"}
        assert [each.requires_grad for each in compiled(x, weight)] == [True, False, True]


def test_under_autocast_a_kernel_gets_the_lower_dtype(graphs):
    function, x = (lambda x: F.linear(x, x)), torch.randint(-4, 4, (3, 8)).float()
    with torch.autocast("cpu"):
        assert ran(ours(function), function, x) == {"linear": "cpu_simd"}


def test_what_only_the_reference_would_serve_is_left_to_inductor(gpt, graphs):
    model, tokens = gpt(1).double(), torch.randint(50, (2, 5))
    assert not ran(ours(model), model, tokens)


def test_training_reaches_a_kernel_that_has_a_gradient(gpt, graphs, add_backend):
    kernel = lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps)  # noqa: E731
    add_backend("acme", kc.Kernel("rms_norm", kernel, name="norm", differentiable=True))
    model, tokens = gpt(1), torch.randint(50, (2, 5))
    with torch.enable_grad(), kc.trace() as trace:
        found, expected = (
            torch.autograd.grad(each(tokens).square().sum(), list(model.parameters())) for each in (ours(model), model)
        )
    served = {(each.op, each.backend) for each in trace.records}
    assert served == {("rms_norm", "acme"), ("linear", "cpu_simd"), ("attention", "cpu_simd")}
    assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("form", ["stock", "kernelized", "int8"])
def test_a_model_of_transformers_gives_its_own_logits(graphs, family, form):
    sizes = dict(vocab_size=64, hidden_size=32, num_attention_heads=2, num_hidden_layers=2, intermediate_size=64)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, use_cache=False)).eval()
    if form != "stock":
        kc.kernelize(model, quantize="int8" if form == "int8" else None)
    compiled, tokens = ours(model), torch.randint(64, (2, 7))
    with kc.trace() as trace:
        logits = compiled(tokens).logits
    assert_close(logits, model(tokens).logits, rtol=0, atol=0.02 if form == "int8" else 1e-4)
    assert form == "int8" or "attention" in {each.op for each in trace.records}


def test_a_view_that_changes_nothing_is_still_another_tensor(graphs):
    def function(x, weight):
        with torch.no_grad():
            y, same, diagonal = F.linear(x, weight), weight[:], weight.diagonal().detach()
        return (2 * same).sum() + weight.sum() + y.sum(), x.view(-1, 8), diagonal

    x, weight = torch.randn(3, 8), torch.randn(8, 8, requires_grad=True)
    with torch.enable_grad():
        loss, view, diagonal = ours(function)(x, weight)
        assert_close(torch.autograd.grad(loss, weight)[0], torch.ones(8, 8))
    assert "kernel_core.linear" in graphs[0].code
    assert view is not x
    assert not diagonal.requires_grad


@pytest.mark.parametrize(
    "rest", [lambda y: y / math.sqrt(y.shape[0]), lambda y: sum(y.chunk(2)), lambda y: y.new_zeros(y.shape[0] ** 2)]
)
def test_code_that_the_recorder_knows_only_for_one_size_stays_dynamic(graphs, rest):
    def function(x, weight):
        return rest(F.linear(x, weight))

    compiled, weight = ours(function, dynamic=True), torch.nn.Parameter(torch.randn(3, 8))
    for rows in (4, 6, 10):
        assert "linear" in ran(compiled, function, torch.randn(rows, 8), weight)
    assert len(graphs) == 1


def test_a_tangent_is_not_lost(graphs):
    def function(x, weight):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, 2 * x), weight)).tangent

    assert not ran(ours(function), function, torch.randn(3, 8), torch.randn(4, 8))


def filled_in_place(x):
    turned = 2 * x[0, 0].t()
    return turned.masked_fill_(turned > 0, 0), F.linear(x, x[0, 0])


def copied_twice(x):
    normed = norm(x[0].transpose(1, 2), 1)
    first, second = normed.contiguous(), normed.contiguous()
    first.fill_diagonal_(0)
    return first, second


@pytest.mark.parametrize(
    "function", [lambda x: [norm(x.clone(memory_format=torch.channels_last), 1)], filled_in_place, copied_twice]
)
def test_the_order_of_memory_is_torchs_where_it_can_be_seen(graphs, function):
    x = torch.randn(2, 8, 8, 8)
    found, expected = ours(function)(x), function(x)
    assert_close(found, expected, **CLOSE)
    assert [each.stride() for each in found] == [each.stride() for each in expected]
