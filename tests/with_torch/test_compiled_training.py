import gc
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch._functorch import config as aot_config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernel_core as kc
from kernel_core import _cache

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _steered():
    torch.compiler.reset()
    _cache.training.steer()


def compiled(fn, backend="aot_eager", **options):
    return torch.compile(fn, fullgraph=True, backend=backend, **options)


def gradients(fn, *tensors):
    return torch.autograd.grad(fn(*tensors).square().sum(), tensors)


def cube(saving):
    """In the place of softmax, so that it shows which kernel ran."""
    forward = {
        "input": lambda x: (x**3, (x,)),
        "output": lambda x: (y := x**3, (y,)),
        "view": lambda x: (x**3, (x[None],)),
    }
    slope = {"input": lambda x: 3 * x**2, "output": lambda y: 3 * y.abs() ** (2 / 3), "view": lambda x: 3 * x[0] ** 2}
    backward = lambda grads, saved, needs: {"x": grads[0] * slope[saving](*saved)}  # noqa: E731
    return kc.Kernel("softmax", lambda x: x**3, gradient=kc.Gradient(forward[saving], backward))


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.y = x, (y := x**3)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.y / ctx.x


def test_every_op_gives_eagers_gradients_on_eagers_kernels(small_call, ran):
    fn, tensors, _ = small_call(requires_grad=True)
    fast = compiled(fn, dynamic=True)
    assert_close(gradients(fast, *tensors), gradients(fn, *tensors))
    assert ran(fast, *tensors) == ran(fn, *tensors)


def test_one_graph_trains_in_every_scope_while_inductor_reuses_its_buffers():
    def step(x, op=kc.ops.softmax):
        for _ in range(3):
            x = (op(x * 0.5 + 1.5) + 1).sin() + op((x.cos() + 2).T).T
        return x

    kernels = [
        *map(cube, ("input", "output", "view")),
        kc.Kernel("softmax", lambda x: Stashing.apply(x), differentiable=True),
    ]
    fast = compiled(step, "inductor", dynamic=True)
    x = torch.rand(6, 5, dtype=torch.float64, requires_grad=True)
    assert_close(gradients(fast, x), gradients(step, x))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, kernel in enumerate(kernels, 7):
            x = torch.rand(rows, 5, dtype=torch.float64, requires_grad=True)
            with kc.use(kernels=[kernel]):
                loss = fast(x).square().sum()
            expected = gradients(lambda x: step(x, lambda x: x**3), x)
            assert_close(torch.autograd.grad(loss, x), expected, rtol=1e-5, atol=1e-5)


def test_strict_mode_registries_and_profiles_hold(add_backend, ran, tmp_path):
    add_backend("acme", cube("input"), priority=-1)
    fast, x = compiled(lambda x: kc.ops.softmax(x + 1)), torch.rand(4, requires_grad=True)
    with kc.use(strict=True), pytest.raises(kc.NoKernelError, match="strict mode"):
        fast(x.double())  # cpu_simd declines it
    with kc.use(prefer="acme"), kc.trace() as trace:
        fast(x)
    trace.save(tmp_path / "profile.json")
    with kc.use(profile=tmp_path / "profile.json"):
        assert_close(fast(x), (x + 1) ** 3)
    bound = compiled(kc.use(kernels=[cube("output")])(lambda x: kc.ops.softmax(x)))
    assert_close(gradients(bound, x), (6 * x**5,))


def test_the_reference_is_inlined_until_the_program_steers(monkeypatch, ran):
    @kc.define_op("training::shares")  # no plugin has a gradient for it
    def shares(x: Tensor) -> Tensor:
        return x.softmax(-1)

    monkeypatch.setattr(_cache, "training", _cache.Training())
    graphs = []
    fast = compiled(lambda x: shares(x), lambda graph, inputs: graphs.append(graph.code) or graph)
    x = torch.rand(4, requires_grad=True)
    fast(x)
    assert ran(fast, x) == [kc.explain("training::shares", x).chosen.id]
    assert _cache.training.may_inline
    for kernel in (cube("input"), cube("output")):
        with kc.use(kernels=[replace(kernel, op="training::shares")]):
            assert_close(fast(x), x**3)
    assert_close(fast(x), x.softmax(-1))
    assert ["kernel_core" in each for each in graphs] == [False, True]


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_checkpoint_recomputes_with_the_same_kernel(place):
    def block(x):
        return kc.ops.softmax(x + 1).sin()

    inside = compiled(lambda x: checkpoint(block, x, use_reentrant=False))
    outside = lambda x: checkpoint(compiled(block), x, use_reentrant=False)  # noqa: E731
    x = torch.rand(4, requires_grad=True)
    with kc.use(kernels=[cube("output")]):
        loss = (inside if place == "inside" else outside)(x).square().sum()
    assert_close(torch.autograd.grad(loss, x), gradients(lambda x: ((x + 1) ** 3).sin(), x))


@pytest.mark.parametrize("backward", [False, True])
def test_what_a_kernel_saved_goes_with_the_graph(backward):
    memories = []

    def forward(x):
        memories.append(weakref.ref((square := x**2).untyped_storage()))
        return x**3, (square,)

    gradient = kc.Gradient(forward, lambda grads, saved, needs: {"x": 3 * grads[0] * saved[0]})
    fast, x = compiled(lambda x: kc.ops.softmax(x + 1)), torch.rand(4, requires_grad=True)
    with kc.use(kernels=[kc.Kernel("softmax", lambda x: x, gradient=gradient)]):
        fast(x)
        gc.collect()
        loss = fast(x).sum()
    assert memories[-1]() is not None
    if backward:
        loss.backward()
    else:
        del loss
    assert [each() for each in memories] == [None, None]


def test_an_op_that_writes_to_its_argument_runs_its_kernel(ran):
    @kc.define_op("training::scale_", mutates=["x"])
    def scale_(x: Tensor, by: Tensor) -> None:
        x.mul_(by)

    def step(x, by):
        scale_((hidden := x + 1)[1:], by)
        return hidden

    tensors = [torch.randn(size, requires_grad=True) for size in (4, 3)]
    with kc.use(kernels=[kc.Kernel(scale_, scale_.__wrapped__, differentiable=True)]):
        assert_close(gradients(compiled(step), *tensors), gradients(step, *tensors))
        assert ran(compiled(step), *tensors) == ["scope/scale_"]


def test_frozen_weights_keep_their_packs(add_backend):
    packs = []
    prepare = {"weight": lambda weight: packs.append(1) or weight.dequantize()}
    add_backend(
        "acme", kc.Kernel("quantized_linear", lambda x, weight: x @ weight.T, prepare=prepare, differentiable=True)
    )
    fast, x = compiled(lambda x, weight: kc.ops.quantized_linear(x + 1, weight)), torch.randn(3, 8, requires_grad=True)
    for weight in [kc.freeze(kc.quantize(torch.randn(5, 8))) for _ in range(2)]:
        expected = lambda x, weight=weight: (x + 1) @ weight.thaw().dequantize().T  # noqa: E731
        assert_close(fast(x.detach(), weight), expected(x.detach()))
        assert_close(gradients(lambda x, weight=weight: fast(x, weight), x), gradients(expected, x))
    assert len(packs) == 2


def test_a_write_to_a_saved_tensor_raises_as_in_eager_code():
    @kc.define_op("training::careless")
    def careless(x: Tensor) -> Tensor:
        return x.sigmoid().mul_(x)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(compiled(careless), torch.rand(4, requires_grad=True))


def test_a_body_or_a_kernel_may_keep_tensors_on_ctx():
    @kc.define_op("training::stashing", composite=True)
    def stashing(x: Tensor) -> Tensor:
        return Stashing.apply(x)

    def step(x, op):
        return op((op(x * 0.5 + 1.5) + 1).sin() + 2).cos() + op(x).sin()

    x = torch.nn.Parameter(torch.rand(6, 5, dtype=torch.float64) + 1)
    assert_close(
        gradients(compiled(lambda x: step(x, stashing), "inductor"), x), gradients(lambda x: step(x, lambda x: x**3), x)
    )


@aot_config.patch(donated_buffer=False)
def test_a_backward_may_return_what_was_saved():
    gradient = kc.Gradient(lambda x: (x**3, (3 * x**2,)), lambda grads, saved, needs: {"x": saved[0]})
    x = torch.rand(4, requires_grad=True)
    with kc.use(kernels=[kc.Kernel("softmax", lambda x: x, gradient=gradient)]):
        loss = compiled(lambda x: kc.ops.softmax(x * 2).sum(), "inductor")(x)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, x, retain_graph=True), (24 * x**2,))


def test_an_inlined_body_hands_out_no_view_of_a_frozen_weight(monkeypatch):
    @kc.define_op("training::rows")
    def rows(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return x * 2, weight[:2]

    monkeypatch.setattr(_cache, "training", _cache.Training())
    weight = kc.freeze(torch.ones(4, 4))
    compiled(rows)(torch.ones(2, requires_grad=True), weight)[1].zero_()
    assert weight.thaw().all()


def test_an_outside_plugin_packs_fuses_and_trains(add_distribution, run_python):
    source = (Path(__file__).parent / "outside_plugin.py").read_text()
    assert len(source.splitlines()) < 100
    add_distribution("outside", source)
    code = """
        import torch, kernel_core as kc, torch.nn.functional as F
        from torch.testing import assert_close

        x, gain, weight = torch.randn(6, 8), torch.randn(8), torch.randn(5, 8)
        frozen = kc.freeze(weight)
        for _ in range(1000):
            result = kc.ops.linear(x, frozen)
        assert_close(result, x @ weight.T)

        from outside_kernels import counts, norm_linear
        print(*[each.id for each in kc.explain(norm_linear, x, gain, weight).candidates[:2]])

        def train(fn):
            parameters = [torch.nn.Parameter(each.clone()) for each in (gain, weight)]
            optimizer = torch.optim.SGD(parameters, lr=0.05)
            for _ in range(5):
                optimizer.zero_grad()
                fn(x, *parameters).backward()
                optimizer.step()
            return parameters

        fast = torch.compile(lambda x, g, w: norm_linear(x + 1, g, w).tanh().sum(), fullgraph=True)
        assert_close(train(fast), train(lambda x, g, w: (F.rms_norm(x + 1, [8], g, 1e-6) @ w.T).tanh().sum()))
        print(counts["packs"], counts["backward"])
    """
    assert run_python(code).split() == ["outside/fused", "parts", "1", "5"]
