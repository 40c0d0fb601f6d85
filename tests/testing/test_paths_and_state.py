"""Kernels that are wrong on one path only, or only after another call, beside their right twins."""

from dataclasses import replace
from itertools import combinations, product
from types import SimpleNamespace
from typing import Literal

import pytest
import torch
from torch import Tensor

import kernel_core as kc
from kernel_core._ops.op import OPS
from kernel_core.testing import check
from kernel_core.testing._combinations import covering

F32 = [torch.float32]


def failures(add_backend, *kernels, **options):
    """By each kernel's name."""
    add_backend("acme", *kernels)
    report = check("acme", dtypes=F32, **options)
    assert not report.problems
    assert {each.status for each in report.results} <= {"passed", "failed"}
    return {each.kernel.removeprefix("acme/"): each.failures for each in report.results}


def reference(op, **arguments):
    return getattr(kc.ops, op)(**arguments, backend="cpu_ref")


@pytest.mark.parametrize("levels", [(2,), (2, 2), (3, 2, 2, 2, 2, 2, 2, 2, 2, 2), (3, 3, 3, 3, 2, 2)])
def test_few_rows_hold_every_pair_of_values(levels):
    rows = covering(levels, min(2, len(levels)))
    assert rows[0] == (0,) * len(levels)
    assert len(rows) <= 16
    for one, other in combinations(range(len(levels)), 2):
        assert {(row[one], row[other]) for row in rows} == set(product(range(levels[one]), range(levels[other])))


def attention_that(name, applies, mistake, **limits):
    """It takes only the calls on its wrong path."""

    def run(**given):
        return reference("attention", **given | mistake(SimpleNamespace(**given)))

    def accepts(call):
        return bool(applies(SimpleNamespace(**call, queries=call["q"].shape[2], keys=call["k"].shape[2])))

    return kc.Kernel("attention", run, name=name, accepts=accepts, **limits)


def first_keys(most):
    return lambda c: dict(k=c.k[:, :, :most], v=c.v[:, :, :most]) if c.mask is None else {}


@pytest.mark.slow
def test_attention_that_is_wrong_for_one_class_of_sizes_fails(add_backend):
    def only_softcap(c):
        return c.mask is c.window is c.scale is None and not c.causal and c.q.shape[:2] == (1, 2) and c.q.shape[3] == 32

    wrong = [
        attention_that("softcap of one query", lambda c: c.queries == 1, lambda c: dict(softcap=None)),
        attention_that("scale of a few", lambda c: 1 < c.queries < 5 and c.window, lambda c: dict(scale=None)),
        attention_that("mask of many", lambda c: c.queries > 32 and c.softcap, lambda c: dict(mask=None)),
        attention_that("window of a long cache", lambda c: c.keys > 4096, lambda c: dict(window=None)),
        attention_that("picky", lambda c: c.queries == 1 and only_softcap(c), lambda c: dict(softcap=None)),
        attention_that("4096 keys", lambda c: c.queries == 1, first_keys(4096)),
        attention_that("4096 keys of a prompt", lambda c: c.queries > 32, first_keys(4096)),
        attention_that("16384 keys", lambda c: c.queries == 1, first_keys(16_384)),
    ]
    found = failures(add_backend, attention_that("right", lambda c: True, lambda c: {}), *wrong)
    assert not found.pop("right")
    assert [name for name, each in found.items() if {failure.kind for failure in each} != {"values"}] == []
    assert not check("acme/right", case=found["picky"][0].case).results[0].failures
    assert check("acme/picky", case=found["picky"][0].case).results[0].failures


def test_the_flags_and_literals_of_an_outsiders_op_meet_each_sample(add_backend, request):
    request.addfinalizer(lambda: OPS.pop("paths::squash"))

    @kc.define_op("paths::squash", samples=[(torch.randn(1, 5),), (torch.randn(3, 5),)])
    def squash(x: Tensor, kind: Literal["tanh", "sin", "none"] = "tanh", flip: bool = False) -> Tensor:
        return getattr(torch, kind)(-x if flip else x)  # "none" raises, so it is in no case

    def kernel(x, kind="tanh", flip=False):
        return getattr(torch, kind)(-x if flip and (kind == "tanh" or len(x) > 1) else x)

    (failure,) = failures(add_backend, kc.Kernel(squash, kernel))["kernel"]
    assert failure.case == "float32: sample 1; kind=sin, flip"


@pytest.mark.parametrize("declared", ["differentiable", "gradient"])
def test_a_gradient_that_is_right_only_for_some_sets_of_inputs_fails(declared, add_backend):
    def kernel(name, is_wrong):
        def forward(x, weight, bias=None):
            return reference("linear", x=x, weight=weight, bias=bias), (x, weight)

        def backward(grads, saved, needs):
            (grad,), (x, weight) = grads, saved
            grad = grad * (1.01 if is_wrong(set(needs)) else 1)
            return dict(x=grad @ weight, weight=grad.T @ x, bias=grad.sum(0))

        def run(x, weight, bias=None):
            needs = {
                name for name, each in dict(x=x, weight=weight, bias=bias).items() if getattr(each, "requires_grad", 0)
            }
            out = forward(x, weight, bias)[0]
            return out + (out - out.detach()) * 0.01 * is_wrong(needs)

        how = (
            dict(differentiable=True) if declared == "differentiable" else dict(gradient=kc.Gradient(forward, backward))
        )
        return kc.Kernel("linear", run, name=name, **how)

    subsets = [set(each) for count in (1, 2, 3) for each in combinations(["x", "weight", "bias"], count)]
    wrong = [kernel(" ".join(sorted(each)), each.__eq__) for each in subsets]
    own = dict(samples=[(torch.randn(3, 72), torch.randn(5, 72), torch.randn(5))])
    kernels = [replace(each, **own) for each in (kernel("right", lambda needs: False), *wrong)]
    found = failures(add_backend, *kernels, case="float32: its own sample 1")
    assert not found.pop("right")
    assert [[failure.kind for failure in each] for each in found.values()] == [["gradient"]] * 7
    assert "when only x required a gradient" in found["x"][0].message


def test_every_subset_of_many_inputs_is_tried_and_a_gradient_that_is_wrong_for_one_fails(add_backend, request):
    request.addfinalizer(lambda: OPS.pop("paths::products"))

    def body(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor) -> Tensor:
        return a * b + c * d + e * f

    # The first sample's gradients are zeros, with any factor.
    op = kc.define_op("paths::products", samples=[(torch.zeros(4),) * 6, tuple(torch.randn(6, 4))])(body)
    tried = set()

    def kernel(name, wrong_for):
        def run(a, b, c, d, e, f):
            given = dict(a=a, b=b, c=c, d=d, e=e, f=f)
            needs, out = "".join(key for key, each in given.items() if each.requires_grad), body(**given)
            tried.update([needs] * (wrong_for is None and bool(out.any())))
            return out + (out - out.detach()) * 0.01 * (needs == wrong_for)

        return kc.Kernel(op, run, name=name, differentiable=True)

    found = failures(add_backend, kernel("right", None), kernel("wrong", "bdf"), isolate=False)
    assert len(tried) == 2**6
    assert not found["right"]
    (failure,) = found["wrong"]
    assert (failure.kind, "when only b, d, f required a gradient" in failure.message) == ("gradient", True)
    assert not check("acme/wrong", case=failure.case, isolate=False).ok


def test_a_built_in_ops_samples_try_every_subset_of_its_inputs(add_backend):
    tried = set()

    def run(**given):
        tried.add(frozenset(name for name, each in given.items() if getattr(each, "requires_grad", False)))
        return kc.ops.low_rank_add(**given, backend="reference")

    kernel = kc.Kernel("low_rank_add", run, differentiable=True)
    assert not failures(add_backend, kernel, isolate=False, combinations=False)["run"]
    assert len(tried) == 2**4


def test_the_ops_own_cases_take_the_sets_of_inputs_in_turns(add_backend):
    def kernel(alone):
        def run(x, weight=None):
            given = dict(x=x, weight=weight)
            if weight is not None and x.requires_grad != weight.requires_grad and given[alone].requires_grad:
                given[alone] = 2 * given[alone] - given[alone].detach()
            return reference("rms_norm", **given)

        return kc.Kernel("rms_norm", run, name=alone, differentiable=True)

    found = failures(add_backend, kernel("x"), kernel("weight"), quick=True)
    assert [{failure.kind for failure in each} for each in found.values()] == [{"gradient"}] * 2


@pytest.mark.parametrize(
    ("op", "name"),
    [("rms_norm", "x"), ("rms_norm", "weight"), ("cross_entropy", "target"), ("quantized_linear", "weight")],
)
def test_a_copy_that_is_kept_by_address_fails(op, name, add_backend):
    kept = {}

    def run(**given):
        if (value := given[name]) is not None:
            tensor = getattr(value, "codes", value)
            key = tensor.data_ptr(), tensor._version, tensor.shape, id(tensor)
            given[name] = kept.setdefault(key, (tensor, kc.freeze(value)))[1].thaw()  # no other tensor gets its address
        return reference(op, **given)

    assert {each.kind for each in failures(add_backend, kc.Kernel(op, run), quick=True)["run"]} == {"stale"}


def test_packs_are_given_frozen_weights_and_held_to_their_contract(add_backend):
    kept = {}

    def transposed(weight):
        return SimpleNamespace(matrix=weight.T.float().clone(), scratch=[torch.zeros(1)], rows=None)

    def product_of(x, weight):
        return (x @ weight.matrix).contiguous()

    def consumes(weight):
        pack = transposed(weight)
        weight.zero_()
        return pack

    def zeroes(x, weight):
        out = (x @ weight.T).contiguous()
        weight.zero_()
        return out

    def keeps_a_sum(x, weight):
        weight.scratch[0] += 1
        return product_of(x, weight)

    def plans_once(x, weight):
        weight.rows = weight.rows or len(x)
        out = product_of(x, weight)
        out[weight.rows :] = 0
        return out

    def by_address(weight):
        return kept.setdefault((weight.data_ptr(), weight.shape), (weight, transposed(weight)))[1]

    kernels = {
        "right": (transposed, product_of),
        "pack writes": (consumes, product_of),
        "run writes the weight": (lambda weight: weight, zeroes),
        "run writes the pack": (transposed, keeps_a_sum),
        "by shape": (lambda weight: kept.setdefault(weight.shape, transposed(weight)), product_of),
        "by address": (by_address, product_of),
        "first rows": (transposed, plans_once),
    }
    made = [
        kc.Kernel("linear", run, name=name, prepare={"weight": pack}, dtypes=F32)
        for name, (pack, run) in kernels.items()
    ]
    found = {name: "\n".join(map(str, each)) for name, each in failures(add_backend, *made, quick=True).items()}
    assert not found["right"]
    assert "memory: it wrote to 'weight'" in found["pack writes"]
    assert "memory: it wrote to 'weight'" in found["run writes the weight"]
    assert "memory: it wrote to its pack of 'weight'" in found["run writes the pack"]
    assert "values: " in found["by shape"]
    assert "stale: " in found["by address"]
    assert "another number of rows" in found["first rows"]


def test_a_quantized_weight_is_frozen_for_a_pack_too(add_backend):
    def run(x, weight):
        return (x @ weight.T).contiguous()

    kernel = kc.Kernel("quantized_linear", run, prepare={"weight": kc.QuantizedWeight.dequantize})
    assert failures(add_backend, kernel, quick=True) == {"run": ()}
