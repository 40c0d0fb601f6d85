import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernel_core as kc

X = torch.ones(4)


def test_it_counts_calls_by_kernel_and_fallback_reason(add_backend):
    kc.configure(disable=["cpu_simd"])
    add_backend("acme", kc.Kernel("softmax", lambda x: x.softmax(-1), name="k", contiguous=True))
    with kc.trace() as trace:
        for x in (X, X[::2], X[:3], X):
            kc.ops.softmax(x)
    assert trace.records == [
        kc.TraceRecord("softmax", "acme", "k", 3, None),
        kc.TraceRecord("softmax", "cpu_ref", "torch", 1, "acme/k: x is not contiguous"),
    ]
    assert str(trace).splitlines()[1].split() == ["softmax", "acme/k", "3"]
    assert str(trace).endswith("acme/k: x is not contiguous")


def test_traces_nest_and_end_with_their_blocks():
    with kc.trace() as outer:
        kc.ops.softmax(X)
        with pytest.raises(kc.ArgumentError), kc.trace() as inner:
            kc.ops.softmax(kc.ops.softmax(X), dim=5)
        kc.ops.softmax(X)
    kc.ops.softmax(X)
    assert (outer.records[0].calls, inner.records[0].calls) == (3, 1)


def test_other_threads_and_explanations_are_not_counted():
    with kc.trace() as trace, ThreadPoolExecutor(1) as pool:
        pool.submit(kc.ops.softmax, X).result()
        kc.explain("softmax", X)
    assert trace.records == []


def test_a_timed_trace_gives_each_kernel_its_own_seconds(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds, then=lambda x: x):
        def run(x):
            clock[0] += seconds
            return then(x)

        return run

    kernels = [kc.Kernel("softmax", taking(2, kc.ops.rms_norm)), kc.Kernel("rms_norm", taking(0.5))]
    with kc.use(kernels=kernels), kc.trace() as plain, kc.trace(time=True) as timed:
        kc.ops.softmax(kc.ops.rms_norm(torch.ones(2)))
    assert [(each.op, each.calls, each.seconds) for each in timed.records] == [("rms_norm", 2, 1), ("softmax", 1, 2)]
    assert [each.seconds for each in plain.records] == [None, None]
    assert str(timed).split()[:8] == ["op", "kernel", "calls", "ms", "rms_norm", "scope/run", "2", "1000.000"]


def test_a_trace_can_take_in_other_threads():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(kc.ops.softmax, torch.ones(4, 3)))
        with kc.trace() as own, kc.trace(threads=True) as everyone:
            list(pool.map(kc.ops.softmax, torch.ones(4, 3)))
            kc.ops.softmax(torch.ones(3))
        list(pool.map(kc.ops.softmax, torch.ones(4, 3)))
    assert [each.calls for each in (*own.records, *everyone.records)] == [1, 5]


def test_torchs_profiler_shows_each_kernel_by_name():
    gradient = kc.Gradient(lambda x: (x * 2, ()), lambda grads, saved, needs: {"x": grads[0] * 2})
    x = torch.ones(3, requires_grad=True)
    with kc.use(kernels=[kc.Kernel("softmax", lambda x: x * 2, name="mine", gradient=gradient)]):
        kc.ops.softmax(x)
        with torch.profiler.profile() as profile:
            kc.ops.softmax(kc.ops.softmax(x)).sum().backward()
    ours = {each.key: each.count for each in profile.key_averages() if each.key.startswith("kc::")}
    assert ours == {"kc::softmax scope/mine": 2, "kc::softmax scope/mine backward": 2}
