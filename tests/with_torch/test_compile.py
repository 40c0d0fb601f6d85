import numpy as np
import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import kernel_core as kc
from kernel_core._calling.torch_op import flattened
from kernel_core._selection.process import find_op

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def compiled(fn, **options):
    return torch.compile(fn, fullgraph=True, **{"backend": "aot_eager", **options})


@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(op, small_call, requires_grad):
    _, _, arguments = small_call(requires_grad=requires_grad)
    contract = find_op(op)
    flat = flattened(contract, contract.bind((), arguments))
    assert set(torch.library.opcheck(getattr(torch.ops.kernel_core, op).default, flat).values()) == {"SUCCESS"}


def test_without_gradients_compiled_code_runs_eagers_kernels(small_call, ran):
    fn, tensors, _ = small_call()
    fast = compiled(fn, dynamic=True)
    assert torch.equal(fast(*tensors), fn(*tensors))
    assert ran(fast, *tensors) == ran(fn, *tensors)


def test_with_gradients_compiled_code_matches_eager(small_call):
    fn, tensors, _ = small_call(requires_grad=True)
    results = [each(*tensors) for each in (compiled(fn, dynamic=True), fn)]
    assert_close(*results)
    assert_close(*[torch.autograd.grad(result.square().sum(), tensors) for result in results])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_autocast_compiles(small_call, requires_grad):
    fn, tensors, _ = small_call(requires_grad=requires_grad)
    with torch.autocast("cpu"):
        assert_close(compiled(fn)(*tensors), fn(*tensors))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_size_and_every_scope():
    fn = compiled(lambda x: kc.ops.rms_norm(x.T) + 1, backend="inductor", dynamic=True)
    for rows in (3, 5, 9):
        x = torch.randn(16, rows)
        assert_close(fn(x), kc.ops.rms_norm(x.T) + 1)
        # Its result is the input itself, with the input's strides: Inductor is promised neither.
        with kc.use(kernels=[kc.Kernel("rms_norm", lambda x: x)]):
            before = x.clone()
            assert_close((fn(x), x), (before.T + 1, before))
    with (
        kc.use(kernels=[kc.Kernel("rms_norm", lambda x: x.half())]),
        pytest.raises(kc.KernelCoreError, match="float16"),
    ):
        fn(x)


def test_a_kernels_own_backward_is_never_dropped():
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return kc.ops.rms_norm(x, backend="cpu_simd")

        @staticmethod
        def backward(ctx, grad):
            return torch.func.vjp(kc.ops.rms_norm, *ctx.saved_tensors)[1](grad)

    x = torch.randn(3, 8, requires_grad=True)
    expected = torch.autograd.grad(kc.ops.rms_norm(x)[0, 0], x)
    with kc.use(kernels=[kc.Kernel("rms_norm", lambda x: Norm.apply(x), differentiable=True)]):
        for fn in (compiled(kc.ops.rms_norm), lambda x: torch.ops.kernel_core.rms_norm(x, None, 1e-6, 0.0)):
            assert_close(torch.autograd.grad(fn(x)[0, 0], x), expected)


def test_backend_and_arrays_compile(ran):
    x = torch.randn(3, 8)
    fn = compiled(lambda x: kc.ops.rms_norm(x, backend=["cpu_simd/portable", "cpu_ref"], device_type="cpu"))
    assert ran(fn, x) == ["cpu_simd/portable"]
    assert ran(compiled(kc.get_kernel("rms_norm", "cpu_ref")), x) == ["cpu_ref/torch"]
    np.testing.assert_allclose(compiled(kc.ops.softmax)(x.numpy()), x.softmax(-1), rtol=1e-5)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_bad_arguments_are_refused_under_compile_too(requires_grad):
    x = torch.randn(3, 8, requires_grad=requires_grad)
    with pytest.raises(kc.ArgumentError, match="'weight'"):
        torch.compile(lambda x: kc.ops.rms_norm(x, torch.ones(1)), backend="aot_eager")(x)
    with pytest.raises(kc.BackendError, match="Did you mean 'cpu_simd'"):
        torch.compile(lambda x: kc.ops.rms_norm(x, backend="cpu_smid"), backend="aot_eager")(x)


def test_transforms_inside_compiled_code():
    x = torch.randn(2, 3, 8)
    for fn in (torch.vmap(lambda x: kc.ops.rms_norm(x)), torch.func.grad(lambda x: kc.ops.rms_norm(x)[0, 0, 0])):
        assert_close(compiled(fn)(x), fn(x))


def test_a_scope_inside_compiled_code_is_obeyed():
    def fn(x):
        with kc.use(kernels=[kc.Kernel("softmax", lambda x: -x)]):
            inside = kc.ops.softmax(x + 1)
        return inside + kc.ops.softmax(x)

    x = torch.randn(4)
    assert_close(torch.compile(fn, backend="aot_eager")(x), fn(x))


def test_a_defined_op_compiles_with_mutation_and_lists(ran):
    @kc.define_op("compile::append", mutates=["cache"])
    def append(cache: Tensor, parts: list[Tensor], at: int, scale: float | None = None) -> Tensor:
        cache[at] = sum(parts)
        return (cache * (scale or 1)).T

    def step(cache, x, at):
        return append(cache, [x, x], at) + cache.T

    cache, twin, x = torch.zeros(4, 3), torch.zeros(4, 3), torch.randn(3)
    fast = compiled(step, backend="inductor", dynamic=True)
    for at in (2, 3):
        assert_close((fast(cache, x, at), cache), (step(twin, x, at), twin))
    with kc.use(kernels=[kc.Kernel(append, append.__wrapped__, name="mine")]):
        assert ran(fast, cache, x, 2) == ["scope/mine"]
    x.requires_grad_()
    assert_close(*[torch.autograd.grad(fn(cache.clone(), x, 1).sum(), x) for fn in (compiled(step), step)])
    torch.library.opcheck(torch.ops.kernel_core.compile__append.default, (cache, [x.detach()], 1, 2.0))


def test_the_first_call_of_a_process_may_be_a_compiled_one(run_python):
    code = """
        import torch, kernel_core as kc
        fn = torch.compile(lambda x: kc.ops.softmax(kc.ops.rms_norm(x)), fullgraph=True, backend="aot_eager")
        print(fn(torch.ones(2, requires_grad=True)).tolist())
        """
    assert run_python(code).strip() == "[0.5, 0.5]"


def times(factor):
    return [kc.Kernel("softmax", lambda x: x * factor)]


class Twice(torch.nn.Module):
    def forward(self, x):
        return kc.ops.softmax(x + 1) + 1

    def with_a_break(self, x):
        x = kc.ops.softmax(x)
        torch._dynamo.graph_break()
        return kc.ops.softmax(x)

    def stream(self, x):
        yield kc.ops.softmax(x)
        yield kc.ops.softmax(x + 1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_any_number_of_bound_functions_compile_whole_each_with_its_own_kernels():
    x = torch.randn(4)
    for factor in range(torch._dynamo.config.recompile_limit + 1):
        assert_close(compiled(kc.use(kernels=times(factor))(Twice()))(x), (x + 1) * factor + 1)
    assert_close(compiled(kc.Module(Twice()).load_forward(times(5)))(x), (x + 1) * 5 + 1)
    assert_close(compiled(kc.use(kernels=times(7))(compiled(kc.ops.softmax)))(x), x * 7)


def test_bound_functions_nest_in_one_graph_and_under_the_callers_scope():
    inner = kc.Module(Twice()).load_forward(times(2))
    outer = kc.use(kernels=times(3))(lambda x: kc.ops.softmax(inner(x)))
    fast, x = compiled(lambda x: kc.ops.softmax(outer(x)), backend="inductor"), torch.randn(4)
    expected = ((x + 1) * 2 + 1) * 3
    assert_close(fast(x), expected.softmax(-1))
    with kc.use(kernels=times(5)):
        assert_close(fast(x), expected * 5)


def test_a_registry_survives_graph_breaks_and_generators_and_does_not_leak():
    module, x = kc.Module(Twice()), torch.randn(4)
    broken, stream = (module.load_method(name, times(2)) for name in ("with_a_break", "stream"))

    def fn(x):
        return kc.ops.softmax(broken(x)), [kc.ops.softmax(each) for each in stream(x)]

    for _ in range(2):
        result = torch.compile(fn, backend="aot_eager")(x)
        assert_close(result, ((x * 4).softmax(-1), [(x * 2).softmax(-1), (x * 2 + 2).softmax(-1)]))
    assert_close(compiled(kc.ops.softmax)(x), x.softmax(-1))


def test_compiled_training_never_ignores_backend_or_device_type(add_backend):
    add_backend("acme", kc.Kernel("softmax", lambda x: x * 2, differentiable=True))
    add_backend("forward_only", kc.Kernel("softmax", lambda x: x))
    x = torch.randn(4, requires_grad=True)

    def run(fullgraph=False, **options):
        torch.compiler.reset()
        return torch.compile(lambda x: kc.ops.softmax(x + 1, **options), backend="aot_eager", fullgraph=fullgraph)(x)

    assert_close(torch.autograd.grad(run(backend="acme").sum(), x)[0], torch.full((4,), 2.0))
    with pytest.raises(kc.NoKernelError, match="not differentiable"):
        run(backend="forward_only")
    with pytest.raises(kc.ArgumentError, match="'x' is on cpu"):
        run(device_type="cuda")
    assert_close(run(fullgraph=True, backend="acme"), (x + 1) * 2)
    for backend in ("cpu", ["cpu_simd", "cpu_ref"]):
        expected = kc.ops.softmax(x + 1, backend=backend)
        assert_close(run(fullgraph=True, backend=backend, device_type="cpu"), expected)


def test_a_defined_op_compiles_with_lists_of_arrays_and_holds_kernels_to_its_dtype():
    @kc.define_op("compile::join")
    def join(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts)

    fast, array = compiled(lambda x: join([x, x])), np.ones(2, np.float32)
    assert isinstance(fast(array), np.ndarray)
    assert fast(array).tolist() == [1] * 4
    with (
        kc.use(kernels=[kc.Kernel(join, lambda parts: torch.cat(parts).half())]),
        pytest.raises(kc.KernelCoreError, match=r"float16.*expected.*float32"),
    ):
        fast(array)
