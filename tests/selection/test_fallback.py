import logging
import warnings

import pytest
import torch

import kernel_core as kc

X = torch.zeros(4)


def declining(reason, op="softmax"):
    return kc.Kernel(op, lambda **arguments: None, name="k", accepts=lambda call: reason)


@pytest.fixture(autouse=True)
def _no_optimized_backend():
    kc.configure(disable=["cpu_simd"])


def test_on_the_cpu_it_is_one_log_record(add_backend, caplog):
    add_backend("acme", declining("too short to log twice"))
    with caplog.at_level(logging.INFO, "kernel_core"):
        for size in (1, 2, 2):
            assert kc.ops.softmax(X[:size]).sum() == 1
    (record,) = caplog.records
    assert "acme/k: too short to log twice" in record.message


def test_on_an_accelerator_it_is_one_warning_for_each_reason_at_the_callers_line(add_backend):
    # An op without tensor arguments can be dispatched for a device that the machine lacks.
    @kc.define_op("fallback_test::count")
    def count(n: int) -> torch.Tensor:
        return torch.arange(n, device="cpu")

    kernel = kc.Kernel("fallback_test::count", lambda n: None, accepts=lambda call: "odd" if call["n"] % 2 else "even")
    add_backend("acme", kernel, device_type="xpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(6):
            assert len(count(n, device_type="xpu")) == n
    assert [(each.category, each.filename) for each in caught] == [(kc.FallbackWarning, __file__)] * 2
    assert [str(each.message).split()[-1] for each in caught] == ["even", "odd"]


def test_strict_makes_it_an_error_even_once_it_is_cached(add_backend):
    add_backend("acme", declining("too short"))
    kc.ops.softmax(X)
    with kc.use(strict=True), pytest.raises(kc.NoKernelError, match=r"(?s)too short.*strict"):
        kc.ops.softmax(X)


def test_a_broken_or_unavailable_plugin_makes_a_fallback(add_backend):
    add_backend("absent", declining("unasked"), unavailable="no compiler")
    add_backend("broken", kc.Kernel("softmax", lambda wrong: None))
    with pytest.warns(kc.PluginWarning):
        fallback = kc.explain("softmax", X).fallback
    assert "absent: no compiler" in fallback
    assert "broken: failed to list" in fallback


@pytest.mark.parametrize(
    ("scope", "call"),
    [
        ({}, lambda: kc.ops.softmax(X, backend="cpu_ref")),
        ({}, lambda: kc.ops.softmax(X, backend=["acme", "cpu_ref"])),
        ({}, lambda: kc.ops.softmax(X.to("meta"))),
        ({}, lambda: torch.vmap(kc.ops.softmax)(X[None])),
        ({}, lambda: kc.ops.layer_norm(X)),
        (dict(prefer=["cpu_ref"]), lambda: kc.ops.softmax(X)),
        (dict(disable=["acme"]), lambda: kc.ops.softmax(X)),
    ],
    ids=["named", "listed", "meta", "vmap", "no optimized kernel", "preferred", "disabled"],
)
def test_what_is_not_a_fallback(add_backend, scope, call):
    add_backend("acme", declining("too short"))
    with kc.use(strict=True, **scope), kc.trace() as trace:
        call()
    assert [(each.backend, each.fallback) for each in trace.records] == [("cpu_ref", None)]
