import numpy as np
import pytest
import torch

import kernel_core as kc

X = torch.ones(2, 8)


def softmax(x):
    return x.softmax(-1)


@pytest.mark.parametrize(
    ("answer", "accepted"),
    [(True, True), (None, True), (False, False), ("no", False), ("", False), (np.True_, True), (np.False_, False)],
)
def test_the_answers_of_accepts_inputs(add_backend, ran, answer, accepted):
    add_backend("acme", kc.Kernel("softmax", softmax), accepts=lambda kernel, call: answer)
    assert (ran(kc.ops.softmax, X) == ["acme/softmax"]) == accepted


def test_a_hook_sees_metadata_of_calls_within_its_own_kernels_limits(add_backend):
    asked = []
    kernels = kc.Kernel("softmax", softmax, name="half", dtypes=[torch.half]), kc.Kernel("softmax", softmax)
    add_backend("acme", *kernels, accepts=lambda kernel, call: asked.append((kernel.id, call)))
    add_backend("other", kc.Kernel("softmax", softmax, accepts=lambda call: False), priority=60)
    kc.ops.softmax(X[:, 1::2])
    ((kernel, call),) = asked
    assert kernel == "acme/softmax"
    assert dict(call) == {"x": kc.TensorSpec((2, 4), (8, 2), torch.float32, "cpu", alignment=4), "dim": -1}
    assert call.device.type == "cpu"


@pytest.mark.parametrize(
    ("hook", "error"), [(lambda kernel, call: 1 / 0, ZeroDivisionError), (lambda *_: 3, TypeError)]
)
def test_a_bug_in_a_hook_reaches_the_caller_every_time(add_backend, hook, error):
    add_backend("acme", kc.Kernel("softmax", softmax), accepts=hook)
    for _ in range(2):
        with pytest.raises(error) as caught:
            kc.ops.softmax(X)
        assert "acme/softmax" in caught.value.__notes__[0]


def test_an_unavailable_kernel_is_set_aside_for_that_signature_alone(add_backend, ran):
    tried = []

    def jit(x):
        tried.append(len(x))
        if len(x) == 2:
            raise kc.KernelUnavailable("no compiler")
        return softmax(x)

    add_backend("acme", kc.Kernel("softmax", jit, priority=1), kc.Kernel("softmax", softmax))
    assert ran(kc.ops.softmax, X) == ran(kc.ops.softmax, X) == ran(kc.ops.softmax, x=X) == ["acme/softmax"]
    assert ran(kc.ops.softmax, X[:1]) == ["acme/jit"]
    assert tried == [2, 1]
    assert kc.explain("softmax", X).candidates[0].reason == "no compiler"
    with pytest.raises(kc.NoKernelError, match="no compiler"):
        kc.ops.softmax(X, backend="acme/jit")


def test_setting_a_kernel_aside_reaches_every_cached_spelling_of_the_call(add_backend, ran):
    failures = []

    def flaky(x):
        if failures:
            raise failures.pop()
        return softmax(x)

    add_backend("acme", kc.Kernel("softmax", flaky))
    assert ran(kc.ops.softmax, x=X) == ["acme/flaky"]
    failures.append(kc.KernelUnavailable("out of scratch memory"))
    assert ran(kc.ops.softmax, X) == ran(kc.ops.softmax, x=X) == [kc.explain("softmax", X).chosen.id] != ["acme/flaky"]
