import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import kernel_core as kc

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*", "ignore:There is a performance drop")


class Wrapped(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


TRACERS = {
    "make_fx": lambda fn, x: make_fx(fn)(x),
    "make_fx before dispatch": lambda fn, x: make_fx(fn, pre_dispatch=True)(x),
    "make_fx with symbolic sizes": lambda fn, x: make_fx(fn, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
    "jit.trace": lambda fn, x: torch.jit.trace(fn, x, check_trace=False),
    "export": lambda fn, x: torch.export.export(Wrapped(fn), (x,)).module(),
    "strict export": lambda fn, x: torch.export.export(Wrapped(fn), (x,), strict=True).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_record_the_reference_and_freeze_nothing(small_call, trap, tracer):
    fn, (x, *_), _ = small_call()
    with trap:
        traced = TRACERS[tracer](fn, x)
    assert "ops.kernel_core" not in traced.code
    other = torch.randn_like(x)
    assert_close(traced(other), fn(other))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_cached_call_is_traced_too(tracer):
    x, other = torch.randn(2, 3, 8)

    def fn(x):
        return kc.ops.rms_norm(x)

    fn(x)
    assert_close(TRACERS[tracer](fn, x)(other), fn(other))


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_the_reference_whatever_was_asked_for(strict):
    model = Wrapped(lambda x: kc.ops.rms_norm(x, backend="cpu_simd"))
    rows = {"x": {0: torch.export.Dim("rows")}}
    with kc.use(strict=True):
        program = torch.export.export(model, (torch.randn(3, 8),), dynamic_shapes=rows, strict=strict)
    x = torch.randn(7, 8)
    assert_close(program.module()(x), model(x))


def test_symbolic_trace_keeps_an_op_as_one_node():
    model, x = Wrapped(lambda x: kc.ops.rms_norm(x + 1, eps=0.5)), torch.randn(3, 8)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_torch_func(small_call, trap):
    fn, (x, *_), _ = small_call()
    batch = torch.randn(2, *x.shape)
    looped = torch.stack([fn(each) for each in batch])
    jacobian = torch.autograd.functional.jacobian(fn, x)
    with trap:
        assert_close(torch.vmap(fn)(batch), looped)
        assert_close(torch.func.jacrev(fn)(x), jacobian)
        assert_close(torch.func.jacfwd(fn)(x), jacobian)
        assert_close(torch.func.functionalize(fn)(batch[0]), looped[0])


def test_meta_and_fake_tensors_get_shapes(op, small_call, trap):
    fn, tensors, arguments = small_call()
    expected = fn(*tensors)
    meta = {name: value.to("meta") if hasattr(value, "to") else value for name, value in arguments.items()}
    with trap, kc.use(strict=True):
        results = [getattr(kc.ops, op)(**meta)]
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            results.append(fn(*map(mode.from_tensor, tensors)))
    for result in results:
        result = result[0] if isinstance(result, tuple) else result
        assert (result.shape, result.stride(), result.dtype) == (expected.shape, expected.stride(), expected.dtype)


def test_lazy_negation_and_subclasses_reach_the_reference(small_call, trap):
    class Tagged(torch.Tensor):
        pass

    fn, (x, *_), _ = small_call()
    expected = fn(-x)
    assert_close(fn(torch._neg_view(x)), expected)  # the same metadata as the cached call
    with trap:
        tagged = fn((-x).as_subclass(Tagged))
    assert type(tagged) is Tagged
    assert_close(tagged.as_subclass(torch.Tensor), expected)


def test_a_dispatch_mode_sees_the_work():
    x = torch.randn(1, 64)
    kc.ops.linear(x, x)
    with FlopCounterMode(display=False) as counter:
        kc.ops.linear(x, x)
    assert counter.get_total_flops() == 128
