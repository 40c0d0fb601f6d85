"""The definitions under torch's transforms and tracers, and on tensors without ordinary memory."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from kernel_core_cpu_ref._attention import attention
from kernel_core_cpu_ref._matmul import linear, quantized_matmul
from kernel_core_cpu_ref._rowwise import (
    add_rms_norm,
    cross_entropy,
    gated_activation,
    layer_norm,
    rms_norm,
    rope,
    softmax,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

# Each takes x: [batch, 4 heads, length, 6] and w: [6, 6].
CALLS = {
    "rms_norm": lambda x, w: rms_norm(x, w[0], offset=1.0),
    "add_rms_norm": lambda x, w: sum(add_rms_norm(x, x.sin(), w[0])),
    "layer_norm": lambda x, w: layer_norm(x, w[0], w[1]),
    "softmax": lambda x, w: softmax(x, 2),
    "gated_activation": lambda x, w: gated_activation(x, x.cos(), "gelu"),
    "rope": lambda x, w: rope(rope(x, w[0, :2], w[1, :2]), w[2, :3], w[3, :3], interleaved=True),
    "linear": lambda x, w: linear(x, w, w[0]),
    "cross_entropy": lambda x, w: cross_entropy(x[0, 0], x[0, 1].argmax(-1), reduction="none"),
    "attention": lambda x, w: attention(x, x, x),
    "causal attention": lambda x, w: attention(x, x[:, :2].sin(), x[:, 2:], causal=True),
    "masked attention": lambda x, w: attention(x[:, :, 1:], x[:, :2], x[:, 2:], x[0, 0, :, 0] > 0, causal=True),
    "capped attention": lambda x, w: attention(x, x[:, :2], x[:, 2:, :, :4], x[0, 0, :, 0], window=2, softcap=3.0),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def inputs(batch=2, length=5):
    generator = torch.Generator().manual_seed(length)
    return tuple(torch.randn(s, dtype=torch.float64, generator=generator) for s in [(batch, 4, length, 6), (6, 6)])


@each_call
@pytest.mark.parametrize("length", [3, 17])
def test_first_second_and_forward_derivatives_equal_finite_differences(call, length):
    leaves = [t.requires_grad_() for t in inputs(length=length)]
    assert torch.autograd.gradcheck(call, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@each_call
def test_function_transforms_agree_with_autograd(call):
    x, w = inputs()
    stacked = torch.stack([x, x.flip(2)])
    assert_close(torch.vmap(call, (0, None))(stacked, w), torch.stack([call(t, w) for t in stacked]))
    _, tangent = torch.func.jvp(lambda x: call(x, w), (x,), (x.cos(),))
    assert_close(tangent, torch.autograd.functional.jvp(lambda x: call(x, w), x, x.cos())[1])
    gradient = torch.func.grad(lambda x: call(x, w).square().sum())(x)
    assert_close(gradient, torch.autograd.grad(call(x.requires_grad_(), w).square().sum(), x)[0])


def test_attentions_result_may_be_changed_in_place_before_backward():
    x = inputs()[0].requires_grad_()
    expected = torch.autograd.grad((attention(x, x, x) * 2).sum(), x)
    assert_close(torch.autograd.grad(attention(x, x, x).mul_(2).sum(), x), expected)


def exported(call, args):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return call(x, w)

    sizes = {0: torch.export.Dim("batch", min=2), 2: torch.export.Dim("length", min=3)}
    return torch.export.export(Model(), args, dynamic_shapes=(sizes, None)).module()


def compiled(call, args):
    torch.compiler.reset()
    function = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    function(*args)
    return function


TRACERS = {
    "compile": compiled,
    "export": exported,
    "make_fx": lambda call, args: make_fx(call, tracing_mode="symbolic")(*args),
    "jit.trace": lambda call, args: torch.jit.trace(call, args),
}


@each_call
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.slow
def test_a_trace_is_right_at_other_sizes(call, tracer):
    traced = tracer(call, inputs(3, 5))
    assert_close(traced(*inputs(5, 19)), call(*inputs(5, 19)))


@pytest.mark.parametrize("call", [*CALLS.values(), lambda x, w: quantized_matmul(x[0, 0], w.to(torch.int8))])
def test_meta_and_fake_tensors_give_the_real_layout(call):
    real = call(*inputs())
    tensors = inputs()
    with FakeTensorMode() as mode:
        fake = call(*map(mode.from_tensor, tensors))
    for out in (fake, call(*(t.to("meta") for t in tensors))):
        assert (out.shape, out.stride(), out.dtype) == (real.shape, real.stride(), real.dtype)


def check_sharded(rank, store):
    """One of two processes. Each case gives its tensors' sharded dimensions; None is replicated."""
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x, w = inputs(length=6)
    kv, mask = x[:, :2].cos(), x[0, 0] > 0
    cases = [
        (linear, [(x[0], None), (w, 0), (w[0], 0)], {}),
        (linear, [(x[0], 2), (w, 1), (w[0], None)], {}),
        (rms_norm, [(x, 2), (w[0], None)], {}),
        (layer_norm, [(x, 2), (w[0], None), (w[1], None)], {}),
        (gated_activation, [(x, 3), (x.sin(), 3)], dict(activation="gelu")),
        (rope, [(x, 1), (w[:, :3], None), (w[:, 3:], None)], {}),
        (attention, [(x, 1), (x.sin(), 1), (x.cos(), 1)], {}),
        (attention, [(x, 1), (kv, 1), (kv.sin(), 1)], dict(causal=True, window=3)),
        (attention, [(x, 1), (kv, 1), (kv.sin(), 1), (mask, None)], dict(causal=True)),
    ]
    for function, tensors, options in cases:
        sharded = [distribute_tensor(t, mesh, [Replicate() if dim is None else Shard(dim)]) for t, dim in tensors]
        assert_close(function(*sharded, **options).full_tensor(), function(*(t for t, _ in tensors), **options))
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_tensors_sharded_over_two_processes_give_the_same_results(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


LONG_ATTENTION = """
import re, torch
from kernel_core_cpu_ref._attention import attention

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

q, kv, mask = torch.randn(1, 4, 8192, 8), torch.randn(1, 2, 8192, 8), torch.arange(8192) > 5
before = peak()
attention(q, kv, kv, mask, causal=True)
attention(q, kv, kv[..., :4], mask, softcap=30.0)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_long_masked_attention_never_holds_every_score():
    grown = int(subprocess.run([sys.executable, "-c", LONG_ATTENTION], capture_output=True, check=True).stdout)
    every_score = 4 * 8192**2 * 4
    assert grown < every_score / 2


if __name__ == "__main__":
    check_sharded(int(sys.argv[1]), sys.argv[2])
