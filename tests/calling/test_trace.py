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
