"""The native key and the Python one must tell the same calls apart, and refuse the same."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import kernel_core as kc
from kernel_core._calling.signature import python_signature, signature

OP, OTHER_OP = object(), object()
BASE = torch.ones(256)


def shrunk(offset, keep):
    tensor = torch.ones(64)[offset : offset + 8]
    tensor.untyped_storage().resize_(keep)
    return tensor


def values():
    for shape, strides in [((), ()), ((4,), (1,)), ((4,), (2,)), ((4,), (0,)), ((1, 4), (4, 1)), ((1, 4), (9, 1))]:
        for offset in (0, 1, 2, 3, 8, 16, 32):
            yield BASE.as_strided(shape, strides, offset)
    for dtype in (torch.float16, torch.bfloat16, torch.int16, torch.uint8, torch.int8, torch.bool, torch.complex64):
        yield torch.ones(4, dtype=dtype)
    for dtype in (torch.int4, torch.int2, torch.uint4, torch.uint1):  # DLPack has no codes of their own for these
        yield torch.ones(4, dtype=torch.uint8).view(dtype)
    yield from (torch.ones(4, dtype=torch.float8_e4m3fn), torch.ones(4, dtype=torch.float8_e5m2))
    yield from (torch.ones(0, 4), torch.ones(4, 0), torch.ones((1,) * 200), shrunk(0, 32))
    yield from (torch.ones(4, requires_grad=True), torch.nn.Parameter(torch.ones(4)))
    yield from (None, True, False, 0, 1, 0.0, -0.0, 1.0, math.inf, 2**70, torch.float16, torch.float32)
    yield from ("", "a", "a\0", "abcdefgh", "abcdefghi", "\ud800", "x" * 5000, [], [1], (1,), [[1], 2], [[1, 2]])
    yield from ([BASE], [BASE, BASE])
    for shape, bits, group_size in [((3, 30), 8, 32), ((3, 31), 8, 32), ((3, 30), 4, 32), ((3, 30), 8, 16)] * 2:
        yield kc.quantize(torch.ones(shape), bits, group_size)


def uncacheable():
    class Tagged(torch.Tensor):
        pass

    yield from (np.ones(4), np.float32(1), object(), {}, kc.TensorSpec((4,)), [np.ones(4)])
    yield from (BASE.as_subclass(Tagged), BASE.to("meta"), BASE.to_sparse(), BASE.to_mkldnn(), torch._neg_view(BASE))
    yield from (torch.ones(4, dtype=torch.complex64).conj(), torch._efficientzerotensor(4))
    yield from (torch._to_functional_tensor(BASE.clone()), torch.nested.nested_tensor([BASE, BASE[1:]]))
    yield from (shrunk(0, 0), shrunk(16, 0), shrunk(0, 31), shrunk(16, 64))


def test_this_install_has_the_native_key():
    assert type(signature(OP, (BASE,), {})) is bytes


def test_both_keys_tell_the_same_calls_apart():
    calls = [((value,), {}) for value in values()]
    calls += [((), {"a": 1}), ((), {"b": 1}), (("a", 1), {}), ((1,), {"a": 1}), ((), {"a": 1, "b": 1})]
    states = [contextlib.nullcontext, torch.no_grad, lambda: kc.use(strict=True), torch.autograd.graph.save_on_cpu]
    kc.configure()  # until calls are steered, the native key has no need to see hooks
    classes = []
    for key in (signature, python_signature):
        first, found = {}, []
        for op, state in itertools.product((OP, OTHER_OP), states):
            with state():
                found += [first.setdefault(key(op, *call), len(first)) for call in calls]
        assert None not in first
        classes.append(found)
    assert classes[0] == classes[1]


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("key", [signature, python_signature])
def test_neither_key_vouches_for_anything_but_plain_memory(key):
    assert [index for index, value in enumerate(uncacheable()) if key(OP, (value,), {}) is not None] == []
    for state in (forward_ad.dual_level(), FlopCounterMode(display=False)):
        with state:
            assert key(OP, (BASE,), {}) is None
    seen = []
    torch.vmap(lambda x: seen.append(key(OP, (BASE,), {})) or x)(BASE)
    assert seen == [None]


@pytest.mark.parametrize("key", [signature, python_signature])
def test_autocast_enters_the_key(key):
    keys = {key(OP, (BASE,), {})}
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype):
            keys.add(key(OP, (BASE,), {}))
    assert len(keys) == 3


def test_a_default_device_changes_no_key():
    with torch.device("meta"):
        inside = signature(OP, (BASE,), {})
    assert inside == signature(OP, (BASE,), {})


def test_the_core_works_without_the_native_key(run_python):
    code = """
        import sys, torch
        sys.modules["kernel_core._calling._key"] = None
        import kernel_core as kc
        with torch.device("cpu"):
            print([kc.ops.softmax(torch.ones(2)).tolist() for _ in range(2)])
        """
    assert run_python(code).strip() == "[[0.5, 0.5], [0.5, 0.5]]"
