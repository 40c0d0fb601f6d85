import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_matches, samples

pytestmark = pytest.mark.filterwarnings("error")
HAS_STRINGS = hasattr(np.dtypes, "StringDType")
BASE = np.random.default_rng(0).standard_normal((6, 16)).astype(np.float32)


def memory_map(folder):
    np.save(folder / "x.npy", BASE)
    return np.load(folder / "x.npy", mmap_mode="r")


def field(padding):
    records = np.zeros(BASE.shape, [("tag", padding), ("value", "f4")])
    records["value"] = BASE
    return records["value"]


SHARED = {
    "plain": lambda _: BASE.copy(),
    "Fortran order": lambda _: np.asfortranarray(BASE),
    "every other column": lambda _: BASE.copy()[:, ::2],
    "broadcast": lambda _: np.broadcast_to(BASE[0], (3, 16)),
    "sliding windows": lambda _: np.lib.stride_tricks.sliding_window_view(BASE[0], 4),
    "read-only memory map": memory_map,
    "from bytes": lambda _: np.frombuffer(BASE.tobytes(), np.float32),
    "aligned field": lambda _: field("i4"),
    "matrix": lambda _: BASE.view(np.matrix),
    "nothing masked": lambda _: np.ma.array(BASE),
    "float16": lambda _: BASE.astype(np.float16),
    "float64": lambda _: BASE.astype(np.float64),
    "bfloat16": lambda _: BASE.astype(ml_dtypes.bfloat16).T,
    "dtype with metadata": lambda _: BASE.astype(np.dtype("f4", metadata={"unit": "m"})),
}
COPIED = {
    "reversed": lambda _: BASE[::-1, ::-1],
    "reversed single row": lambda _: BASE[:1][::-1],
    "reversed bfloat16": lambda _: BASE.astype(ml_dtypes.bfloat16)[::-1],
    "big-endian": lambda _: BASE.astype(">f4"),
    "packed field": lambda _: field("i1"),
    "unaligned": lambda _: np.frombuffer(b"x" + BASE.tobytes(), np.float32, offset=1),
    "empty and read-only": lambda _: np.frombuffer(b"", np.float32),
}


def as_tensor(array):
    return torch.tensor(np.asarray(array).astype(np.float64).tolist(), dtype=torch.float64).to(
        getattr(torch, array.dtype.name)
    )


@pytest.mark.parametrize("name", SHARED | COPIED)
def test_an_array_is_ordinary_input_however_it_lies_in_memory(name, tmp_path):
    array = (SHARED | COPIED)[name](tmp_path)
    before, writable = array.tobytes(), array.flags.writeable
    result = kc.ops.rms_norm(array)
    assert type(result) is np.ndarray
    assert result.flags.writeable
    assert_matches("rms_norm", as_tensor(result), as_tensor(array))
    assert (array.tobytes(), array.flags.writeable) == (before, writable)


@pytest.mark.parametrize("name", SHARED)
def test_no_copy_is_made_in_either_direction(name, tmp_path):
    array, pointers = SHARED[name](tmp_path), []

    def spy(x):
        output = x.clone()
        pointers.extend([x.data_ptr(), output.data_ptr()])
        return output

    with kc.use(kernels=[kc.Kernel("rms_norm", spy)]):
        result = kc.ops.rms_norm(x=array)
    assert pointers == [array.ctypes.data, result.ctypes.data]


@pytest.mark.parametrize("op", kc.ops.__all__)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_every_op_takes_arrays_and_answers_in_kind(op, convert):
    _, given = next(samples(op))
    arrays = {name: convert(v.numpy()) if isinstance(v, torch.Tensor) else v for name, v in given.items()}
    arrays |= {name: given[name].numpy().copy() for name in ("keys", "values") if name in given}  # JAX's are immutable
    result = getattr(kc.ops, op)(**arrays)
    results = result if isinstance(result, tuple) else (result,)
    assert all(type(each) is type(convert(BASE)) for each in results)
    assert_matches(op, tuple(torch.tensor(np.array(each)) for each in results), **given)
    assert kc.explain(op, **arrays).chosen == kc.explain(op, **given).chosen


def test_the_first_array_in_the_signature_decides_the_kind():
    tensor = torch.from_numpy(BASE)
    assert isinstance(kc.ops.rms_norm(weight=BASE[0], x=tensor), torch.Tensor)
    assert isinstance(kc.ops.rms_norm(weight=tensor[0], x=BASE), np.ndarray)
    assert kc.ops.rms_norm(jnp.asarray(BASE, jnp.bfloat16), BASE[0]).dtype == jnp.bfloat16


def test_a_bare_dlpack_producer_gives_a_tensor_even_with_negative_strides():
    class Bare:
        def __dlpack__(self, **options):
            return BASE[::-1].__dlpack__(**options)

        def __dlpack_device__(self):
            return BASE.__dlpack_device__()

    assert_matches("softmax", kc.ops.softmax(Bare()), as_tensor(BASE[::-1]))


def test_numpy_scalars_serve_as_numbers_and_as_tensors():
    result = kc.ops.rms_norm(BASE, eps=np.float32(0.5))
    assert_matches("rms_norm", as_tensor(result), as_tensor(BASE), eps=0.5)
    ones = np.ones((2, 2), np.int8)
    assert kc.ops.quantized_matmul(ones, ones, a_scale=np.float32(0.25)).tolist() == [[0.5, 0.5]] * 2
    for dtype in (np.longlong, np.int_, ">i4"):
        assert kc.ops.cross_entropy(np.zeros((1, 2)), np.ones(1, dtype)) == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("weight", "came"),
    [
        ([1.0] * 16, "a list"),
        ("ones", "str 'ones'"),
        (2.0, "float 2.0"),
        (np.ones(16, np.int32), "int32"),
        (np.ones(16, np.complex64), "complex64"),
        (np.ones(16, object), "an array of object"),
        (np.ones(16, "U1"), "an array of <U1"),
        (np.ones(16, "M8[s]"), "an array of datetime64"),
        pytest.param(
            np.ones(16, np.dtypes.StringDType()) if HAS_STRINGS else None,
            "an array of StringDType",
            marks=pytest.mark.skipif(not HAS_STRINGS, reason="StringDType came with NumPy 2"),
        ),
        (np.ones(16, ml_dtypes.float8_e4m3fn), "an array of float8"),
        (np.ma.masked_less(BASE[0], 0), "a masked array"),
    ],
)
def test_anything_else_is_refused_by_name(weight, came):
    with pytest.raises(kc.ArgumentError, match=f"rms_norm: argument 'weight': got {came}.*, expected "):
        kc.ops.rms_norm(BASE, weight)


def test_an_array_result_never_drops_a_gradient():
    weight = torch.nn.Parameter(torch.ones(16))
    with pytest.raises(kc.ArgumentError, match="needs a gradient"):
        kc.ops.rms_norm(BASE, weight)
    with torch.no_grad():
        assert isinstance(kc.ops.rms_norm(BASE, weight), np.ndarray)


def test_a_mutated_array_is_written_even_through_a_copy():
    @kc.define_op("arrays::count", mutates=["out"])
    def count(out: torch.Tensor) -> None:
        out.copy_(torch.arange(len(out)))

    target = np.zeros(3, np.float32)
    count(target[::-1])
    assert target.tolist() == [2, 1, 0]
    for frozen in (np.broadcast_to(target, 3), jnp.zeros(3)):
        with pytest.raises(kc.ArgumentError, match="writable"):
            count(frozen)
