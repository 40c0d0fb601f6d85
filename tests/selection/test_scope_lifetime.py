"""An ended scope holds nothing, and leaves nothing that a later one must look through."""

import gc
import weakref
from functools import partial

import pytest
import torch

import kernel_core as kc
from kernel_core import _cache

X = torch.ones(2, 8)


@pytest.fixture(autouse=True)
def _no_collector():
    """A large tensor must not wait for it."""
    kc.configure()
    gc.disable()
    yield
    gc.enable()


def cached():
    return [len(table) for table in (*vars(_cache.tables).values(), _cache.scope_keys)]


class Holder:
    def __init__(self, held):
        self.held = held

    def __call__(self, x):
        return self.held


class WithoutWeakReferences:
    __slots__ = ("held",)
    __init__, __call__ = Holder.__init__, Holder.__call__


def unavailable(held, x):
    raise kc.KernelUnavailable("no compiler")


def plain(x):
    return x


KERNELS = {
    "lambda": lambda held: kc.Kernel("softmax", lambda x: held),
    "partial": lambda held: kc.Kernel("softmax", partial(lambda held, x: held, held)),
    "object": lambda held: kc.Kernel("softmax", Holder(held)),
    "method": lambda held: kc.Kernel("softmax", Holder(held).__call__),
    "object with slots": lambda held: kc.Kernel("softmax", WithoutWeakReferences(held)),
    "accepts": lambda held: kc.Kernel("softmax", plain, accepts=lambda call: held is not None),
    "samples": lambda held: kc.Kernel("softmax", plain, samples=[(held,)]),
    "set aside": lambda held: kc.Kernel("softmax", partial(unavailable, held)),
}


def calls():
    with kc.use(disable="cpu_simd"):
        kc.ops.rms_norm(X)
    kc.explain("softmax", X)
    return kc.ops.softmax(X)


def in_a_block(kernel):
    with kc.use(kernels=[kernel]):
        return calls()


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("run", [in_a_block, lambda kernel: kc.Module(calls).load_forward([kernel])()])
def test_an_ended_scope_frees_what_its_kernel_holds(kind, run):
    held = torch.ones(2, 8)
    alive = weakref.ref(held)
    assert (run(KERNELS[kind](held)) is held) == (kind not in ("accepts", "samples", "set aside"))
    del held
    assert alive() is None


def test_500_scopes_with_new_lambdas_each_run_their_own_and_leave_the_caches_as_they_were():
    calls()
    before = cached()
    for value in range(500):
        assert in_a_block(KERNELS["lambda"](value)) == value
    assert all(now <= then for now, then in zip(cached(), before, strict=True))


def test_kernels_that_the_program_keeps_are_not_compared_with_each_new_one(monkeypatch):
    kernels, compared = [KERNELS["lambda"](value) for value in range(100)], []
    monkeypatch.setattr(kc.Kernel, "__eq__", lambda one, other: compared.append(1) or vars(one) == vars(other))
    assert [in_a_block(each) for each in kernels] == list(range(100))
    assert not compared


def test_a_method_that_is_named_again_keeps_its_plans():
    holder, asked = Holder(X), []

    def accepts(call):
        asked.append(call)

    for _ in range(3):
        with kc.use(kernels=[kc.Kernel("softmax", holder.__call__, accepts=accepts)]):
            kc.ops.softmax(X)
    assert len(asked) == 1
