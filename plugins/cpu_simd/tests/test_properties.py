"""Any shape, strides, offset and mix of dtypes gives the reference's values, and leaves the inputs alone."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_core.testing import assert_matches

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)
floats = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
batches = st.lists(st.sampled_from([1, 2, 3, 5, 18, 0]), max_size=3).filter(lambda sizes: math.prod(sizes) <= 200)
widths = st.integers(0, 70) | st.sampled_from([127, 128, 129, 1031, 4097])


@st.composite
def tensors(draw, shape, dtype=None):
    """A view with its dimensions in any order in memory, each dense, padded, stepped or expanded."""
    dtype = dtype or draw(floats)
    order = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    strides, extent = [0] * len(shape), 1
    for dim in reversed(order):
        step, padding = draw(st.sampled_from([(1, 0), (1, 0), (1, 3), (2, 0), (0, 0)]))
        strides[dim] = extent * step
        extent = max(extent, strides[dim] * (shape[dim] + padding))
    offset = draw(st.integers(0, 17))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    if dtype.is_floating_point:
        storage = (2 * torch.randn(offset + extent, generator=generator)).to(dtype)
    else:
        storage = torch.randint(-128, 128, (offset + extent,), generator=generator).to(dtype)
    return storage.as_strided(shape, strides, offset)


def check(op, fn, **kwargs):
    before = {name: value.clone() for name, value in kwargs.items() if torch.is_tensor(value)}
    result = fn(**kwargs)
    assert all(torch.equal(kwargs[name], value) for name, value in before.items())
    assert_matches(op, result, **kwargs)


def norm_arguments(draw):
    shape = (*draw(batches), draw(widths))
    weight = draw(tensors(shape[-1:]) | st.none())
    return dict(
        x=draw(tensors(shape)), weight=weight, eps=draw(st.sampled_from([1e-6, 1])), offset=draw(st.integers(0, 1))
    )


def for_any(op, fn, arguments):
    @seeded
    @given(st.composite(arguments)())
    def holds(kwargs):
        check(op, fn, **kwargs)

    holds()


def test_rms_norm(native):
    for_any("rms_norm", native("rms_norm"), norm_arguments)


def test_add_rms_norm(native):
    def arguments(draw):
        kwargs = norm_arguments(draw)
        return dict(kwargs, residual=draw(tensors(kwargs["x"].shape)))

    for_any("add_rms_norm", native("add_rms_norm"), arguments)


def test_layer_norm(native):
    def arguments(draw):
        kwargs = norm_arguments(draw)
        del kwargs["offset"]
        return dict(kwargs, bias=draw(tensors(kwargs["x"].shape[-1:]) | st.none()))

    for_any("layer_norm", native("layer_norm"), arguments)


def test_softmax(native):
    def arguments(draw):
        shape = draw(st.permutations((*draw(batches), draw(widths))))
        return dict(x=draw(tensors(shape)), dim=draw(st.integers(-len(shape), len(shape) - 1)))

    for_any("softmax", native("softmax"), arguments)


def test_cross_entropy(native):
    def arguments(draw):
        rows, classes = draw(st.integers(0, 20)), 1 + draw(widths)
        target = draw(tensors((rows,), draw(st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64]))))
        reduction = draw(st.sampled_from(["mean", "sum", "none"]))
        kwargs = dict(logits=draw(tensors((rows, classes))), target=target % min(classes, 100), reduction=reduction)
        return dict(kwargs, ignore_index=draw(st.sampled_from([-100, 0])))

    for_any("cross_entropy", native("cross_entropy"), arguments)


def test_gated_activation(native):
    def arguments(draw):
        shape = (*draw(batches), draw(widths))
        activation = draw(st.sampled_from(["silu", "gelu", "gelu_tanh"]))
        return dict(gate=draw(tensors(shape)), up=draw(tensors(shape)), activation=activation)

    for_any("gated_activation", native("gated_activation"), arguments)


def test_rope(native):
    def arguments(draw):
        batch, width = draw(batches), draw(widths)
        table = [draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]]
        table.append(draw(st.just(width // 2) | st.integers(0, width // 2)))
        cos, sin = draw(tensors(table)), draw(tensors(table))
        return dict(x=draw(tensors((*batch, width))), cos=cos, sin=sin, interleaved=draw(st.booleans()))

    for_any("rope", native("rope"), arguments)


def test_quantized_matmul(native):
    def arguments(draw):
        m, k, n = (draw(st.integers(0, 20) | st.sampled_from([63, 64, 67, 150])) for _ in range(3))
        kwargs = dict(a=draw(tensors((m, k), torch.int8)), b=draw(tensors((k, n), torch.int8)))
        for matrix, shapes in (("a", [(m, 1), (1,), ()]), ("b", [(1, n), (n,), ()])):
            scale = draw(floats | st.just(torch.float64))
            zero = draw(floats | st.sampled_from([torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]))
            for name, dtype in ((f"{matrix}_scale", scale), (f"{matrix}_zero", zero)):
                kwargs[name] = draw(tensors(draw(st.sampled_from(shapes)), dtype) | st.none())
        return kwargs

    for_any("quantized_matmul", native("quantized_matmul"), arguments)
