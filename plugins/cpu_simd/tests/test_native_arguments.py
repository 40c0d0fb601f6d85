"""Calls straight to the builtin functions, with none of the core's checks in front."""

import inspect
import sys
import textwrap
import warnings

import pytest
import torch


def good_calls():
    x, row, table, int8 = torch.ones(3, 8), torch.ones(8), torch.ones(3, 4), torch.ones(8, 8, dtype=torch.int8)
    column = row[:, None]
    return {
        "rms_norm": dict(x=x, weight=row, eps=1e-6, offset=0.0),
        "add_rms_norm": dict(x=x, residual=x, weight=row, eps=1e-6, offset=0.0),
        "layer_norm": dict(x=x, weight=row, bias=row, eps=1e-5),
        "gated_activation": dict(gate=x, up=x, activation="silu"),
        "rope": dict(x=x, cos=table, sin=table, interleaved=False),
        "quantized_matmul": dict(a=int8, b=int8, a_scale=column, a_zero=column, b_scale=row, b_zero=row),
    }


def backward_calls(x, row, table):
    targets, flags = torch.full((len(x),), x.shape[1] - 1), (True, True)
    return {
        "rms_norm_backward": (x, x, row, 1e-6, 0.0, *flags),
        "add_rms_norm_backward": (x, x, x, x, row, 1e-6, 0.0, *flags),
        "layer_norm_backward": (x, x, row, row, 1e-5, True, *flags),
        "gated_activation_backward": (x, x, x, "gelu", *flags),
        "rope_backward_tables": (x, x, table, table, False, *flags),
        "softmax_backward": (x, x),
        "softmax_backward_columns": (x[None], x[None]),
        "cross_entropy_backward": (x[:, 0], x, targets, -100, "none"),
    }


OPS = sorted(good_calls())
BACKWARD = backward_calls(torch.ones(3, 8), torch.ones(8), torch.ones(3, 4))


class Subclass(torch.Tensor):
    pass


def shrunk(good, keep_bytes):
    tensor = torch.cat([good, good])[len(good) :]
    tensor.untyped_storage().resize_(keep_bytes)
    return tensor


def bad_values(good):
    yield from ([1.0], "text", object(), 10**400, torch.Tensor)
    if not torch.is_tensor(good):
        yield from (None, torch.ones(()))
        return
    yield from (good.numpy(), good.to("meta"), good.to_sparse(), good.as_subclass(Subclass), torch._neg_view(good))
    yield from (good.bool(), good.to(torch.complex64), good.to(torch.float8_e5m2), good.to(torch.uint16))
    yield good.new_ones([size + 1 for size in good.shape])
    yield from (shrunk(good, 0), shrunk(good, 2 * good.nbytes - 1))
    yield torch._efficientzerotensor(good.shape, dtype=good.dtype)
    yield torch._to_functional_tensor(torch.cat([good, good])[len(good) :])
    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([good, good])
    yield nested


@pytest.mark.parametrize("op", OPS)
def test_every_bad_argument_is_refused(op, native):
    fn, good = native(op), good_calls()[op]
    fn(**good)
    for name, value in good.items():
        for bad in bad_values(value):
            with pytest.raises((TypeError, ValueError), match=f"^{op}: "):
                fn(**{**good, name: bad})


@pytest.mark.parametrize("name", BACKWARD)
def test_so_is_every_one_of_a_backward_kernel(name, native):
    fn, good = native(name), BACKWARD[name]
    fn(*good)
    for index, value in enumerate(good):
        for bad in bad_values(value):
            with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
                fn(*good[:index], bad, *good[index + 1 :])


def test_the_gradient_of_an_absent_weight_is_refused(native):
    with pytest.raises(ValueError, match="needs_weight is set, but there is no such tensor"):
        native("rms_norm_backward")(torch.ones(8), torch.ones(8), None, 1e-6, 0.0, True, True)


@pytest.mark.parametrize("op", OPS)
def test_any_rank_is_served_or_refused(op, native):
    fn, good = native(op), good_calls()[op]
    refused = 0
    for name, value in good.items():
        for shape in [(), (0,), (1,), (0, 8), (8, 0), (2, 2, 3, 8)] if torch.is_tensor(value) else []:
            try:
                fn(**{**good, name: value.new_ones(shape)})
            except ValueError:
                refused += 1
    assert refused >= 6


@pytest.mark.parametrize("op", OPS)
def test_calls_that_do_not_fit_the_signature_are_refused(op, native):
    fn, good = native(op), good_calls()[op]
    first = next(iter(inspect.signature(fn).parameters))
    for args, kwargs, message in [
        ((), {}, f"{first} is required"),
        ((None,) * 40, {}, "at most"),
        ((None,), good, f"two values for {first}"),
        ((), {**good, "colour": 1}, "unexpected keyword argument 'colour'"),
        ((), {**good, first: None}, f"{first} must be a plain torch.Tensor, got NoneType"),
    ]:
        with pytest.raises(TypeError, match=message):
            fn(*args, **kwargs)


@pytest.mark.parametrize("op", OPS)
def test_no_reference_is_leaked(op, native):
    fn, good = native(op), good_calls()[op]
    first = next(iter(good.values()))
    before = sys.getrefcount(first)
    result = fn(**good)
    counts = sys.getrefcount(first), sys.getrefcount(result)
    assert counts == (before, 2)


def test_softmax_refuses_bad_arguments(native):
    fn, x = native("softmax"), torch.ones(3, 8)
    for dim in (2, -3, 2**62, 10**400, 1.0, None):
        with pytest.raises((TypeError, ValueError), match=r"^softmax: dim "):
            fn(x, dim)
    for bad in (shrunk(x, 0), shrunk(x, 2 * x.nbytes - 1), x.long(), torch._neg_view(x)):
        with pytest.raises((TypeError, ValueError), match=r"^softmax: x "):
            fn(bad)


def test_cross_entropy_refuses_targets_that_it_cannot_index_by(native):
    fn, logits = native("cross_entropy"), torch.ones(2, 8)
    for value in (8, -1, 2**62, -(2**63)):
        with pytest.raises(ValueError, match=f"from 0 to 7, or ignore_index; got {value}$"):
            fn(logits, torch.tensor([0, value]))
    zeros = torch.zeros(2, dtype=torch.int64)
    for args in [(logits[:, :0], zeros), (logits[0], zeros), (logits, zeros[:1]), (logits, zeros.float())]:
        with pytest.raises((TypeError, ValueError), match=r"^cross_entropy: "):
            fn(*args)
    with pytest.raises(ValueError, match="target reaches beyond its storage"):
        fn(logits, shrunk(zeros, 24))
    assert fn(logits[:, :0], zeros, ignore_index=0, reduction="sum") == 0


def test_outputs_follow_inference_mode(native):
    x = torch.ones(3, 8)
    with torch.inference_mode():
        assert native("rms_norm")(x).is_inference()
    assert not native("rms_norm")(x).is_inference()


def test_outputs_are_ordinary_cpu_tensors_whatever_the_defaults(native):
    x = torch.ones(8, 3).T
    with torch.device("meta"):
        out = native("rms_norm")(x, eps=0)
    assert out.is_contiguous()
    assert torch.equal(out.resize_(100)[:24], torch.ones(24))


def test_an_output_too_large_to_allocate_is_an_error(native):
    with pytest.raises(RuntimeError, match="allocate"):
        native("rms_norm")(torch.ones(1).expand(2**30, 2**29))


def test_scratch_memory_too_large_to_allocate_is_an_error(native):
    a = torch.ones(1, dtype=torch.int8).expand(1, 2**62)
    with pytest.raises(MemoryError):
        native("quantized_matmul")(a, a.T)


def test_nothing_is_read_past_the_end_of_a_misaligned_or_aligned_tensor(run_python):
    script = """
        import ctypes, mmap, torch
        from kernel_core_cpu_simd._native import variants

        size = 16 * mmap.PAGESIZE
        memory = mmap.mmap(-1, size + mmap.PAGESIZE)
        guard = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + size
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0

        def at_guard(dtype, *shape):
            count = torch.Size(shape).numel()
            start = size - count * dtype.itemsize - misalignment
            return torch.frombuffer(memory, dtype=dtype, count=count, offset=start).view(shape)

        runnable = [(op, fn) for op, _, features, fn in variants
                    if all(map(torch.cpu.get_capabilities().get, features.split()))]
        calls = 0
        for n in range(2, 70):
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                for misalignment in (0, 1):
                    for x in (at_guard(dtype, 17, n), at_guard(dtype, n, 17).T):
                        row, table = at_guard(dtype, n), at_guard(dtype, n // 2)
                        a = at_guard(torch.int8, 17, n) if x.is_contiguous() else at_guard(torch.int8, n, 17).T
                        args = dict(rms_norm=(x, row), add_rms_norm=(x, x, row), gated_activation=(x, x),
                                    layer_norm=(x, row, row), softmax=(x,), cross_entropy=(x, torch.full((17,), n - 1)),
                                    rope=(x, table, table), quantized_matmul=(a, a.T), **backward_calls(x, row, table))
                        for op, fn in runnable:
                            if op not in args:
                                continue
                            fn(*args[op])
                            if op == "rope":
                                fn(*args[op], interleaved=True)
                            if op == "softmax":
                                fn(x, 0)
                            calls += 1
        print(calls)
    """
    assert int(run_python(inspect.getsource(backward_calls) + textwrap.dedent(script))) >= 12 * 68 * 12


def test_a_narrow_dtype_is_not_taken_for_the_byte_that_holds_it(native):
    with pytest.raises(TypeError, match=r"target must be .*got torch\.uint4"):
        native("cross_entropy")(torch.ones(2, 8), torch.ones(2, dtype=torch.uint8).view(torch.uint4))
    with pytest.raises(TypeError, match=r"b must be .*got torch\.int4"):
        native("quantized_matmul")(torch.ones(2, 8), torch.ones(8, 8, dtype=torch.int8).view(torch.int4))
